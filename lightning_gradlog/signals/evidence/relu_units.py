"""Which units of a ReLU are alive, also where it is a function and no module."""

from collections.abc import Iterator

import torch

from ...diagnosis.evidence import Units
from ...diagnosis.structure import REARRANGING, Structure
from ...step.signal import Signal
from ...step.step import Step
from ...tensors.pending import Elements

# Behind these, a unit still has the place that it had in the layer's output.
_KEEPING_UNITS = REARRANGING | {"Add"}


class ReluUnits(Signal):
    """A look at the gradient of each layer that feeds only a ReLU: a dead unit's part of it is zero."""

    purpose = "the units behind ReLUs"

    def before_update(self, step: Step) -> None:
        graph, inventory, layers = step.evidence.graph, step.inventory, step.part.layers
        if not step.is_checked or graph is None or not graph.is_exact or inventory.is_sharded:
            return
        found, vectors = [], []
        for names, shape in _before_relus(graph):
            indices = [step.part.indices[row] for row in layers.indices(names).tolist()]
            present = [each for each in inventory.gradients(indices) if each is not None]
            gradients = [each for each in present if each.layout is torch.strided]
            # A bias has an element for each unit. Without one, a weight has a row for each.
            gradient = min(gradients, key=torch.Tensor.dim, default=None)
            if gradient is not None and gradient.dim() and gradient.numel() and len(gradient) in shape[1:]:
                found.append((names[0], shape[0]))
                vectors.append(gradient.ne(0).reshape(len(gradient), -1).any(1))
        elements = Elements(vectors)

        def finish() -> None:
            for (name, examples), vector in zip(found, elements.vectors(), strict=True):
                units = Units(len(vector), Units.bits(vector != 0), examples, is_from_gradient=True)
                step.evidence.units[name] = [units]

        step.when_ready(self.contained(finish), elements)


def _before_relus(graph: Structure) -> Iterator[tuple[tuple[str, ...], tuple[int, ...]]]:
    """The parameters of each layer whose output goes nowhere but into a ReLU, and that one's shape."""
    for place, node in enumerate(graph.nodes):
        while node.parameters and len(graph.users[place]) == 1:
            [place] = graph.users[place]
            user = graph.nodes[place]
            if user.operation == "Relu" and user.shape:
                yield node.parameters, user.shape
            if user.operation not in _KEEPING_UNITS or user.parameters:
                break
