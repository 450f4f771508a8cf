"""Whether gradients are cleared between steps."""

from collections import defaultdict
from contextlib import suppress

import numpy as np
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ...model.inventory import Inventory
from ...options import Options
from ...step.loop import Loop
from ...step.reading import Reading
from ...step.signal import Signal
from ...step.step import Step
from ...tensors import sharding
from ...tensors.hooks import untraced
from ...tensors.measure import measure_norms
from ...tensors.measurement import Measurement

_MOST_LOOKS = 64


class Leftovers(Signal):
    """A look at one small gradient of each optimizer before every backward.

    One look that finds it cleared is enough: in a GAN, the other network's backward may come first.
    """

    allows_routine = True
    purpose = "whether gradients are cleared"

    def __init__(self, options: Options, loop: Loop) -> None:
        super().__init__(options, loop)
        self._probes: defaultdict[int, _Probe] = defaultdict(_Probe)

    @property
    def is_wanted(self) -> bool:
        return self.options.guard or self.loop.every_n_steps == 1

    def before_backward(self, loss: Tensor) -> None:
        for probe in self._probes.values():
            probe.look()

    def with_gradients(self, reading: Reading, may_be_due: bool) -> None:
        for probe in self._probes.values():
            reading.pending += probe.looks

    def before_update(self, step: Step) -> None:
        probe = self._probes[step.optimizer]
        looks, was_cleared = probe.take_looks()

        def finish() -> None:
            if was_cleared or looks:
                step.evidence["leftover"] = not was_cleared and all(look.squares()[0] for look in looks)
            probe.choose_parameter(step, with_hook=self.loop.is_plain)

        step.when_ready(self.sparing(finish), *looks)

    def is_cleared(self) -> bool:
        """For a routine step, in place of `before_backward`."""
        if not self.loop.is_plain:
            self._probes[0].look()
        return self._probes[0].was_cleared

    def forget_looks(self) -> None:
        self._probes[0].take_looks()

    def close(self) -> None:
        for probe in self._probes.values():
            probe.forget_parameter()


class _Probe:
    """The parameter that is watched for one optimizer, and the looks at it since that one's last step."""

    def __init__(self) -> None:
        self.looks: list[Measurement] = []
        self.was_cleared = False
        self._watched: tuple[Inventory, int, int] | None = None  # With the index, and the row in a step.
        self._hook: RemovableHandle | None = None

    def look(self) -> None:
        if self._watched is None or self.was_cleared:
            return
        inventory, index, _ = self._watched
        [gradient] = inventory.gradients([index])
        if gradient is None:
            self.was_cleared = True
        elif len(self.looks) < _MOST_LOOKS:
            self.looks.append(measure_norms([sharding.own_part(gradient)]))
        else:
            self._watched, self.looks = None, []

    def take_looks(self) -> tuple[list[Measurement], bool]:
        taken, self.looks, self.was_cleared = (self.looks, self.was_cleared), [], False
        return taken

    def choose_parameter(self, step: Step, *, with_hook: bool) -> None:
        """Keep or find one whose gradient was not zero in this step."""
        inventory, indices, seen = step.inventory, step.part.indices, step.gradients
        if (
            self._watched
            and self._watched[0] is inventory
            and seen.applied[row := self._watched[2]]
            and seen.squares[row]
        ):
            return
        usable = seen.applied & (seen.squares != 0)
        self.forget_parameter()
        # Between steps, FSDP's flat shards keep their gradients where `.grad` does not show them.
        if usable.any() and not inventory.is_flattened:
            row = min(np.flatnonzero(usable).tolist(), key=lambda row: inventory.numel(indices[row]))
            self._watched = inventory, indices[row], row
            if with_hook and (tensor := inventory.tensors[indices[row]]).requires_grad:
                self._hook = tensor.register_hook(untraced(self._look_from_hook))

    def forget_parameter(self) -> None:
        if self._hook:
            self._hook.remove()
        self._watched = self._hook = None

    def _look_from_hook(self, _: Tensor) -> None:
        """A plain loop reports no backward, but a parameter's hook runs before its gradient is added up."""
        with suppress(Exception):  # What cannot be measured fails again in the step, and is reported there.
            self.look()
