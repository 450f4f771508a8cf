"""Whether gradients are cleared between steps."""

from collections import defaultdict
from itertools import compress

from torch import Tensor

from ...model.inventory import Inventory
from ...options import Options
from ...step.loop import Loop
from ...step.reading import Reading
from ...step.signal import Signal
from ...step.step import Step
from ...tensors import sharding
from ...tensors.measure import measure_norms
from ...tensors.measurement import Measurement

_MOST_LOOKS = 64


class Leftovers(Signal):
    """A look at one small gradient of each optimizer before every backward.

    One look that finds it cleared is enough: in a GAN, the other network's backward may come first.
    """

    every_step = True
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
            step.evidence.leftover = all(look.squares()[0] for look in looks)

        if was_cleared:
            step.evidence.leftover = False
        elif looks:
            step.when_ready(self.contained(finish), *looks)
        if step.is_checked:
            step.when_ready(self.contained(lambda: probe.choose_parameter(step)))


class _Probe:
    """The parameter that is watched for one optimizer, and the looks at it since that one's last step."""

    def __init__(self) -> None:
        self.looks: list[Measurement] = []
        self._was_cleared = False
        self._watched: tuple[Inventory, int] | None = None

    def look(self) -> None:
        if self._watched is None or self._was_cleared:
            return
        inventory, index = self._watched
        [gradient] = inventory.gradients([index])
        if gradient is None:
            self._was_cleared = True
        elif len(self.looks) < _MOST_LOOKS:
            self.looks.append(measure_norms([sharding.own_part(gradient)]))
        else:
            self._watched, self.looks = None, []

    def take_looks(self) -> tuple[list[Measurement], bool]:
        taken = self.looks, self._was_cleared
        self.looks, self._was_cleared = [], False
        return taken

    def choose_parameter(self, step: Step) -> None:
        """The smallest one whose gradient was not zero in this step."""
        inventory, seen = step.inventory, step.observation
        usable = list(compress(step.part.indices, seen.applied & (seen.squares != 0)))
        if self._watched and self._watched[0] is inventory and self._watched[1] in usable:
            return
        self._watched = None
        # Between steps, FSDP's flat shards keep their gradients where `.grad` does not show them.
        if usable and not inventory.is_flattened:
            self._watched = inventory, min(usable, key=inventory.numel)
