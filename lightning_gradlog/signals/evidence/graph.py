"""The structure of the model, from the autograd graph of its loss."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ...diagnosis.structure import Structure
from ...graph.structure import structure_of
from ...model.selection import Trainable
from ...options import Options
from ...step.loop import Loop
from ...step.signal import Signal
from ...step.step import Step

# A step under manual optimization may follow several backwards, each with a graph of its own.
_MOST_GRAPHS = 4


class Graph(Signal):
    """A walk of the graph at each checked step, when the model changes, and at a step with NaN.

    The nodes outlive their backward, which frees only their tensors. So the walk can wait for the step.
    """

    every_step = True
    purpose = "the autograd graph"

    def __init__(self, options: Options, loop: Loop) -> None:
        super().__init__(options, loop)
        self._roots: list[tuple[Any, Tensor]] = []  # In torch 2.6, a custom node dies with its tensor.
        self._has_stepped = False
        self._order: tuple[object, list[int]] = None, []
        self._known: dict[int, tuple[Structure, Trainable]] = {}

    def with_loss(self, loss: Tensor) -> None:
        if self._has_stepped:
            self.end_batch()
        if loss.grad_fn is not None:
            self._roots = [*self._roots[1 - _MOST_GRAPHS :], (loss.grad_fn, loss)]

    def before_update(self, step: Step) -> None:
        self._has_stepped = True
        structure, trainable = self._known.get(step.optimizer, (None, None))
        if self._roots and (step.is_checked or trainable is not step.trainable):
            structure = self._walk(step)
            self._known[step.optimizer] = structure, step.trainable
            self._note_order(step, structure)
        step.evidence.graph = structure

    def examine(self, step: Step) -> None:
        if self._roots and step.observation.has_nonfinite:
            step.evidence.graph = self._walk(step)

    def metadata(self) -> dict[str, Any]:
        return {"forward_order": self._order[1]}

    def _note_order(self, step: Step, structure: Structure) -> None:
        """The graph that shows the most parameters counts, such as a generator's, which has both networks."""
        inventory, order = self._order
        if inventory is not step.inventory or len(structure.uses) > len(order):
            indices = {name: index for index, name in enumerate(step.inventory.names)}
            self._order = step.inventory, [indices[name] for name in structure.uses if name in indices]

    def _walk(self, step: Step) -> Structure:
        structure = structure_of([node for node, _ in self._roots], step.inventory)
        strays = [stray for stray in structure.strays if stray.name or self.loop.has_whole_model]
        return replace(structure, strays=strays)

    def end_batch(self) -> None:
        self._roots, self._has_stepped = [], False
