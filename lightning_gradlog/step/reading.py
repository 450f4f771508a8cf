"""The gradients after a backward, measured before anything can clip them."""

import math
import weakref
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

from ..diagnosis.evidence import Observation
from ..model.selection import Selection
from ..schema import Floats, Mask
from ..tensors import moments
from ..tensors.measure import measure, measure_norms
from ..tensors.moments import NONFINITE, SEEN, SQUARES
from ..tensors.pending import Numbers, Pending, fetch
from ..tensors.scaling import loss_scale
from .loop import Loop
from .window import Window


class Result(NamedTuple):
    """A reading's numbers, unscaled and merged over shards.

    Attributes:
        table: The moments of each of `Selection.indices`.
        scale: The loss scale, if there is a scaler.
        divisor: What the gradients had to be divided by.
        others: By index in the inventory, the norms of the optimizers' unselected gradients, if they were
            taken.
    """

    table: Floats
    scale: float | None
    divisor: float
    loss: float | None
    others: Floats | None


class Reading:
    """A measurement of all selected gradients. It starts at once, and only its results wait for it.

    One reading can serve several optimizers, if they step after the same backward.

    Args:
        is_full: Take all moments, and not only norms.
        is_scaled: Whether the gradients still have the loss scale in them.
        with_bins: Take histograms too.
        ahead: The optimizers whose coming step is the last before one of their samples.

    Attributes:
        pending: What has to be fetched. Add to it to have more come in the same transfer.
        used_by: The optimizers that have stepped since.
    """

    def __init__(
        self,
        loop: Loop,
        selection: Selection,
        window: Window,
        *,
        is_full: bool,
        is_scaled: bool,
        with_bins: bool,
        ahead: Sequence[int],
    ) -> None:
        self.selection, self.is_full, self._loop, self._is_scaled = selection, is_full, loop, is_scaled
        self.is_manual, self.ahead = loop.is_manual, ahead
        self.used_by: set[int] = set()
        self._observations: dict[int, Observation] = {}
        inventory, ranks, scale = selection.inventory, loop.ranks, loss_scale(loop.scaler, loop.device)
        gradients = inventory.gradients(selection.indices)
        # Under manual optimization, the user's code can replace them before the step.
        self._gradients = [g if g is None else weakref.ref(g) for g in gradients] if loop.is_manual else None
        unit = (scale if is_scaled and scale is not None else 1.0) if with_bins else None
        how = partial(measure, bin_unit=unit) if is_full else measure_norms
        self._selected = inventory.measure(selection.indices, gradients, ranks, how)
        self._has_scale = scale is not None
        self._numbers = Numbers([1.0 if scale is None else scale, *window.losses])
        count, accumulation = window.loss_count, loop.accumulation()
        self._loss_factor = (accumulation / count if accumulation else 1) if count else None
        self.pending: list[Pending] = [self._selected, self._numbers]

        # Clipping and a loss scaler go by all gradients, selected or not.
        self._others = others = selection.others if is_full or self._has_scale or loop.max_norm else []
        if others:
            self._rest = inventory.measure(others, inventory.gradients(others), ranks, measure_norms)
            self.pending.append(self._rest)

    @cached_property
    def result(self) -> Result:
        fetch(self.pending)
        scale, *losses = self._numbers.values()
        divisor, table, others, loss = scale if self._is_scaled else 1.0, self._selected.table, None, None
        if self._others:
            others = moments.empty(len(self.selection.inventory.tensors))
            others[self._others] = moments.divided(self._rest.table, divisor)
        if self._loss_factor is not None:
            # A scale that halves for ever ends at zero.
            loss = sum(losses) * self._loss_factor / ((scale or math.nan) if self._loop.scales_loss else 1)
        table = table if divisor == 1 else moments.divided(table, divisor)
        return Result(table, scale if self._has_scale else None, divisor, loss, others)

    def serves(self, optimizer: int) -> bool:
        """Whether these are the gradients that the optimizer is about to apply, give or take clipping."""
        if optimizer in self.used_by or optimizer >= len(self.selection.by_optimizer):
            return False
        inventory, part = self.selection.inventory, self.selection.by_optimizer[optimizer]
        if self._gradients is None or inventory.is_sharded:  # Ranks that hold shards must all decide alike.
            return True
        then = (self._gradients[row] for row in part.rows)
        now = inventory.gradients(part.indices)
        return all((old and old()) is new for old, new in zip(then, now, strict=True))

    def observation(self, optimizer: int, step: int, trainable: Mask) -> Observation:
        """What the gradients alone tell the rules."""
        known = self._observations.get(optimizer)
        if known and known.step == step and known.trainable is trainable:
            return known
        part, result = self.selection.by_optimizer[optimizer], self.result
        table = result.table if len(part.rows) == len(result.table) else result.table[part.rows]
        skipped = result.scale is not None and (
            bool(table[part.layers.in_optimizer, NONFINITE].any())
            or (result.others is not None and bool(result.others[part.others, NONFINITE].any()))
        )
        self._observations[optimizer] = observation = Observation(
            step=step,
            layers=part.layers,
            trainable=trainable,
            has_grad=trainable & (table[:, SEEN] > 0),
            nonfinite=table[:, NONFINITE] > 0,
            rms=moments.rms(table),
            squares=table[:, SQUARES],
            loss=result.loss,
            scale=result.scale,
            skipped=skipped,
        )
        return observation
