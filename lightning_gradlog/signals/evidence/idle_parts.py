"""Which experts, heads or other parts of a tensor get no gradient."""

from itertools import compress

import numpy as np
import torch.distributed as dist
from torch import Tensor

from ...diagnosis.evidence import Parts
from ...model.selection import Selection
from ...schema import Mask
from ...step.reading import Reading
from ...step.signal import Signal
from ...step.step import Step
from ...tensors import sharding
from ...tensors.measure import measure_norms
from ...tensors.measurement import Measurement
from ...tensors.moments import ABS_SUM, SEEN

# A parameter's index in the inventory, and the number of one of its parts.
Part = tuple[int, int]


class IdleParts(Signal):
    """A part that is zero at a sample is watched on each step, until it gets a gradient.

    Samples alone would take a rare expert for a dead one. Each rank watches its own shard, and they
    tell each other only at the next sample.
    """

    every_step = True

    def select(self, selection: Selection) -> None:
        super().select(selection)
        self._silent: dict[int, Mask] = {}  # The parts that are zero since the last sample.
        self._look: tuple[list[Part], Measurement] | None = None

    def with_gradients(self, reading: Reading, may_be_due: bool) -> None:
        self._look = None
        if not self._silent:
            return
        watched = [index for index, is_silent in self._silent.items() if is_silent.any()]
        inventory, parts = self.selection.inventory, []
        views: list[Tensor] = []
        for index, gradient in zip(watched, inventory.gradients(watched), strict=True):
            if gradient is None:
                continue
            split = self.selection.splits[index]
            for first, values in inventory.slabs(index, gradient, sharding.own_part(gradient), split):
                for place in np.flatnonzero(self._silent[index][first : first + len(values)]).tolist():
                    parts.append((index, first + place))
                    views.append(values.select(0, place))
        if views:
            self._look = parts, measure_norms(views)

    def before_update(self, step: Step) -> None:
        look = self._look
        if look:
            step.when_ready(lambda: self._wake(step, *look), look[1])
        if step.is_due and self.selection.splits:
            step.when_ready(lambda: self._conclude(step))

    def _wake(self, step: Step, parts: list[Part], norms: Measurement) -> None:
        if step.totals.skipped:
            return
        for index, part in compress(parts, (norms.squares() != 0).tolist()):
            if index in self._silent and step.inventory.names[index] in step.part.layers.index:
                self._silent[index][part] = False

    def _conclude(self, step: Step) -> None:
        """With shards, this is a collective. All ranks know which parts are zero, as those are merged."""
        if step.totals.skipped:
            return
        splits, ranks = step.selection.splits, self.loop.ranks
        tables = step.reading.by_part(step.trainable_indices)
        tables = {index: table for index, table in tables.items() if table[0, SEEN]}
        before = {index: self._silent.pop(index) for index in step.part.indices if index in self._silent}
        zeros, woken = {}, []
        for index, table in tables.items():
            if not table[:, ABS_SUM].all():
                zeros[index] = table[:, ABS_SUM] == 0
                woken.append(~before.get(index, zeros[index]))
        if woken and step.inventory.is_sharded and ranks.size > 1:
            anywhere = ranks.reduce(np.concatenate(woken).astype(float), dist.ReduceOp.MAX) > 0
            woken = np.split(anywhere, np.cumsum(list(map(len, woken)))[:-1])
        found = {}
        for (index, is_zero), was_woken in zip(zeros.items(), woken, strict=True):
            found[step.inventory.names[index]] = Parts(splits[index].noun, is_zero, was_woken)
            if self.options.guard:
                self._silent[index] = is_zero.copy()
        if tables:
            step.evidence.idle_parts = found
