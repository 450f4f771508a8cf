"""How the layers that get no gradient have run, if at all."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.hooks import RemovableHandle

from ...model.names import Named, NamedModule
from ...model.selection import Selection
from ...options import Options
from ...step.loop import Loop
from ...step.signal import Signal
from ...step.step import Step
from ...tensors import hooks


class Forwards(Signal):
    """Hooks on those layers, for one step after they first lack a gradient.

    A layer that does get one is hooked too. If even that is not seen to run, hooks tell nothing here.
    """

    sleeps = True
    purpose = "which layers run"

    def __init__(self, options: Options, loop: Loop) -> None:
        super().__init__(options, loop)
        self._asked: set[str] = set()
        self._wanted: tuple[int, dict[NamedModule, list[str]], NamedModule | None] | None = None
        self._ran: dict[NamedModule, str] = {}
        self._handles: list[RemovableHandle] = []

    @property
    def is_waiting(self) -> bool:
        return self._wanted is not None

    def before_forward(self, selection: Selection, may_be_due: bool) -> None:
        if self._wanted and not self._handles and (self.options.guard or may_be_due):
            _, layers, control = self._wanted
            for entry in {*layers, *filter(None, [control])}:
                with suppress(RuntimeError):  # Scripted modules take no hooks.
                    hook = hooks.PassiveHook(partial(self._note, entry))
                    self._handles.append(entry.module.register_forward_pre_hook(hook))

    def before_update(self, step: Step) -> None:
        if self._wanted and self._wanted[0] == step.optimizer and (self._handles or self._ran):
            (_, layers, control), ran = self._wanted, self._ran
            self._wanted, self._ran = None, {}
            self.end_batch()
            if ran.keys() - layers.keys() or (control is None and ran):
                never = {entry: "never" for entry in layers if entry not in ran}
                how = never | {entry: how for entry, how in ran.items() if entry.is_leaf or how != "called"}
                step.evidence["forwards"] = {
                    name: how[entry] for entry in how for name in layers.get(entry, ())
                }
        elif step.is_checked and not self._wanted:
            step.when_ready(self.sparing(partial(self._choose, step)))

    def end_batch(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _choose(self, step: Step) -> None:
        seen, entries = step.gradients, [step.inventory.parameters[index] for index in step.part.indices]
        lacking = [entries[row] for row in np.flatnonzero(seen.trainable & ~seen.has_grad).tolist()]
        if step.is_empty or self._asked.issuperset(entry.name for entry in lacking):
            return
        self._asked.update(entry.name for entry in lacking)
        # Adding a hook could make a compiled model compile again.
        if not hooks.has_compiled_parts(self.loop.model):
            layers: dict[NamedModule, list[str]] = {}
            for entry in filter(_may_hook, lacking):
                layers.setdefault(entry.holders[0], []).append(entry.name)
            having = filter(_may_hook, (entries[row] for row in np.flatnonzero(seen.has_grad).tolist()))
            reached = (entry.holders[0] for entry in having)
            control = next((entry for entry in reached if entry.is_leaf and entry not in layers), None)
            self._wanted = step.optimizer, layers, control

    def _note(self, entry: NamedModule, *_: Any) -> None:
        @self.sparing
        def note() -> None:
            if self.loop.is_in_step() and not hooks.is_recomputing() and self._ran.get(entry) != "called":
                how = "reentrant" if hooks.is_recording_graph() else "no_grad"
                self._ran[entry] = "called" if torch.is_grad_enabled() else how

        note()


def _may_hook(parameter: Named) -> bool:
    """Any hook within torch's encoder layer turns off its fused forward, which rounds differently."""
    kinds = (type(entry.module) for entry in parameter.ancestors())
    return not any(issubclass(kind, torch.nn.TransformerEncoderLayer) for kind in kinds)
