"""How the layers that get no gradient have run, if at all."""

from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ...model.names import NamedModule, NamedParameter
from ...options import Options
from ...step.loop import Loop
from ...step.signal import Signal
from ...step.step import Step
from ...tensors import hooks


class _Question(NamedTuple):
    """The layers to watch in an optimizer's next step, each with its parameters that lack a gradient.

    `control` is a layer that does get one. If even that is not seen to run, hooks tell nothing here.
    """

    optimizer: int
    layers: dict[NamedModule, list[str]]
    control: NamedModule | None


class Forwards(Signal):
    """A hook for one step after some layers first lack a gradient.

    It is torch's hook for all modules, which leaves the model as it is for whoever copies or scripts it.
    """

    every_step = True
    purpose = "which layers run"

    def __init__(self, options: Options, loop: Loop) -> None:
        super().__init__(options, loop)
        self._asked: set[str] = set()
        self._question: _Question | None = None
        self._watched: dict[int, NamedModule] = {}
        self._ran: dict[NamedModule, str] = {}
        self._handle: RemovableHandle | None = None

    def before_forward(self, may_be_due: bool) -> None:
        if self._question and not self._handle and (self.options.guard or may_be_due):
            hook = hooks.PassiveHook(self._on_call)
            self._handle = nn.modules.module.register_module_forward_pre_hook(hook)

    def before_update(self, step: Step) -> None:
        question = self._question
        if question is None:
            if step.is_checked:
                step.when_ready(self.contained(partial(self._ask, step)))
        elif question.optimizer == step.optimizer and (self._handle or self._ran):
            self.end_batch()
            step.evidence.forwards = self._answer(question)
            self._question, self._watched, self._ran = None, {}, {}

    def end_batch(self) -> None:
        if self._handle:
            self._handle.remove()
            self._handle = None

    def _ask(self, step: Step) -> None:
        seen = step.observation
        entries = [step.inventory.parameters[index] for index in step.part.indices]
        lacking = list(compress(entries, (seen.trainable & ~seen.has_grad).tolist()))
        if step.is_empty or self._asked.issuperset(entry.name for entry in lacking):
            return
        self._asked.update(entry.name for entry in lacking)
        if hooks.has_compiled_parts(self.loop.model):  # A hook could make it compile again.
            return
        layers: dict[NamedModule, list[str]] = {}
        for entry in filter(_is_seen_by_hooks, lacking):
            layers.setdefault(entry.holders[0], []).append(entry.name)
        having = filter(_is_seen_by_hooks, compress(entries, seen.has_grad.tolist()))
        reached = (entry.holders[0] for entry in having)
        control = next((layer for layer in reached if layer.is_leaf and layer not in layers), None)
        self._question = _Question(step.optimizer, layers, control)
        self._watched = {id(layer.module): layer for layer in (*layers, control) if layer}

    def _answer(self, question: _Question) -> dict[str, str] | None:
        hooks_work = question.control in self._ran if question.control else bool(self._ran)
        if not hooks_work:
            return None
        ways = {layer: "never" for layer in question.layers if layer not in self._ran}
        for layer, way in self._ran.items():
            if layer.is_leaf or way != "called":  # That a block ran says nothing of its own parameters.
                ways[layer] = way
        return {name: way for layer, way in ways.items() for name in question.layers.get(layer, ())}

    def _on_call(self, module: nn.Module, *_: Any) -> None:
        layer = self._watched.get(id(module))
        if layer and self._ran.get(layer) != "called":
            self.contained(partial(self._note, layer))()

    def _note(self, layer: NamedModule) -> None:
        if not self.loop.is_in_step() or hooks.is_recomputing():
            return
        if torch.is_grad_enabled():
            self._ran[layer] = "called"
        else:
            self._ran[layer] = "reentrant" if hooks.is_recording_graph() else "no_grad"


def _is_seen_by_hooks(parameter: NamedParameter) -> bool:
    """A scripted module, and the fused forward of torch's encoder layer, call no module within them."""
    opaque = torch.jit.ScriptModule, nn.TransformerEncoderLayer
    return not any(isinstance(entry.module, opaque) for entry in parameter.ancestors())
