"""The one question that cannot wait for the rules: is this step a NaN or a spike?"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .saving import NOT_SAVED, as_builtins

# A spike is a total norm of so many times the high level of the steps before. Spikes stay out of that window,
# so that one does not hide the next.
_SPIKE_FACTOR = 4
_WINDOW = 50
# A few steps say little of how much the norm varies, so until there are enough, the leap must be larger.
_FEWEST_STEPS = 3
_ENOUGH_STEPS = 20
_EARLY_SPIKE_FACTOR = 30
# A spike gets rows if it is among the highest so far, up to a limit for the run.
_HIGHEST_SPIKES = 5
_MOST_RECORDED_SPIKES = 50
# A scaler halves its scale at each overflow. If so many in a row do not help, the scale is not the cause.
_MOST_OVERFLOWS = 40
_MOST_OVERFLOWS_WITHOUT_SCALING = 3
# So many are skipped in a row. The next NaN ends the run, and the next spike is taken for a new level.
_MOST_SKIPPED_NONFINITE = 9
_MOST_SKIPPED_SPIKES = 3


class Totals(NamedTuple):
    """An optimizer's gradients at a glance. They are the same on all ranks, and so is the guard's answer.

    Attributes:
        norm: Of the selected gradients that the optimizer applies.
        has_nonfinite: A selected gradient holds NaN or inf.
        scale: The loss scale, if there is a scaler.
        skipped: The scaler skips this step, or we do once the guard has said so.
        tensors: How many trainable tensors the norm is over.
    """

    norm: float
    has_nonfinite: bool = False
    scale: float | None = None
    skipped: bool = False
    tensors: int = 0


class Alarm(NamedTuple):
    """What the guard makes of a step.

    Attributes:
        is_nonfinite: There is NaN or inf, and no loss scaler is about to get rid of it.
        overflows: The steps in a row that the scaler has skipped, from `overflows_since` up to this one.
        usual: The median total norm of the `window` steps before, or 0 if there are too few to tell a spike.
        spike: The total norm over that, if this is a spike. Otherwise 0.
        wants_rows: The step should be recorded in full, also if it falls between samples.
        is_skipped: The user has asked that such a step be left out.
        limit: The total norm above which this step is a spike, or 0 if that cannot be told.
    """

    is_nonfinite: bool = False
    overflows: int = 0
    overflows_since: int = 0
    usual: float = 0.0
    spike: float = 0.0
    window: int = 0
    wants_rows: bool = False
    is_skipped: bool = False
    limit: float = 0.0

    @property
    def spoils_weights(self) -> bool:
        """Whether NaN is about to reach the weights, or has stopped the training."""
        return self.is_nonfinite and not self.is_skipped


@dataclass
class _Recent:
    """What the guard remembers of one optimizer's steps.

    `last` is the latest norm that was applied, spike or not. The skipped steps are those since then.
    `level` is the alarm of the next step, if that is an ordinary one.
    """

    last: float = 0.0
    tensors: int = 0
    norms: list[float] = field(default_factory=list)
    spikes: list[float] = field(default_factory=list)
    recorded: int = 0
    overflows: int = 0
    overflows_since: int = 0
    skipped_spikes: int = 0
    skipped_nonfinite: int = 0
    has_had_nonfinite: bool = False
    level: Alarm = field(default=Alarm(), metadata=NOT_SAVED)


class Guard:
    """It judges each step by its totals alone, so that a bad one can be recorded before it is over.

    Args:
        sees_every_step: Otherwise there is no telling a spike.
        state: From `state()`, to go on where a checkpoint was made.
        step: The step that training goes on from.
    """

    def __init__(
        self,
        sees_every_step: bool,
        state: Mapping[str, Any] | None = None,
        step: int = 0,
        *,
        skips_nonfinite: bool = False,
        skips_spikes: bool = False,
    ) -> None:
        state = state or {"recent": [], "nonfinite_at": None}
        self._sees_every_step = sees_every_step
        self._skips_nonfinite, self._skips_spikes = skips_nonfinite, skips_spikes
        self._recent: defaultdict[int, _Recent] = defaultdict(_Recent)
        for optimizer, recent in state["recent"]:
            self._recent[optimizer] = _Recent(**recent)
            self._recent[optimizer].level = self._level(self._recent[optimizer])
        # A checkpoint made by an exception can know of a step that the optimizer never took.
        self._nonfinite_at: int | None = state["nonfinite_at"]
        if self._nonfinite_at is not None and self._nonfinite_at >= step:
            self._nonfinite_at = None

    def preview(self, optimizer: int, step: int, totals: Totals) -> Alarm:
        """The alarm that these gradients would raise. Another backward may yet change them."""
        recent = self._recent[optimizer]
        is_first = self._nonfinite_at is None  # After a NaN, every step would be remarkable.
        level = Alarm() if _has_thawed(recent, totals) else recent.level
        if totals.skipped and totals.scale is not None:
            overflows = recent.overflows + 1
            most = _MOST_OVERFLOWS if totals.scale > 1 else _MOST_OVERFLOWS_WITHOUT_SCALING
            since = recent.overflows_since if recent.overflows else step
            alarm = level._replace(overflows=overflows, overflows_since=since)
            if overflows >= most:
                return alarm._replace(is_nonfinite=True, wants_rows=is_first)
            return alarm._replace(is_skipped=self._skips_nonfinite)
        if totals.has_nonfinite and totals.scale is None:
            is_skipped = self._skips_nonfinite and recent.skipped_nonfinite < _MOST_SKIPPED_NONFINITE
            wants_rows = not recent.has_had_nonfinite if is_skipped else is_first
            return level._replace(is_nonfinite=True, wants_rows=wants_rows, is_skipped=is_skipped)
        if not 0 < level.limit < totals.norm < math.inf:
            return level
        spike = totals.norm / level.usual
        is_among_highest = len(recent.spikes) < _HIGHEST_SPIKES or spike > recent.spikes[-1]
        wants_rows = is_first and is_among_highest and recent.recorded < _MOST_RECORDED_SPIKES
        is_skipped = self._skips_spikes and recent.skipped_spikes < _MOST_SKIPPED_SPIKES
        return level._replace(spike=spike, wants_rows=wants_rows, is_skipped=is_skipped)

    def take(self, optimizer: int, step: int, totals: Totals) -> Alarm:
        """Judge the optimizer's next step, and remember it."""
        alarm = self.preview(optimizer, step, totals)
        recent = self._recent[optimizer]
        recent.overflows, recent.overflows_since = alarm.overflows, alarm.overflows_since
        if alarm.spoils_weights and self._nonfinite_at is None:
            self._nonfinite_at = step
        if alarm.is_nonfinite and alarm.is_skipped:
            recent.skipped_nonfinite += 1
            recent.has_had_nonfinite = True
        if alarm.is_nonfinite or totals.skipped:
            return alarm
        if _has_thawed(recent, totals):
            recent.norms = []
        if alarm.spike:
            recent.spikes = sorted([*recent.spikes, alarm.spike], reverse=True)[:_HIGHEST_SPIKES]
            recent.recorded += alarm.wants_rows
        else:
            recent.norms = [*recent.norms[1 - _WINDOW :], totals.norm]
        if alarm.is_skipped:
            recent.skipped_spikes += 1
        else:
            recent.last = totals.norm
            recent.skipped_spikes = recent.skipped_nonfinite = 0
            recent.tensors = max(recent.tensors, totals.tensors)
        recent.level = self._level(recent)
        return alarm

    def state(self) -> dict[str, Any]:
        recent = [[optimizer, as_builtins(each)] for optimizer, each in self._recent.items()]
        return {"recent": recent, "nonfinite_at": self._nonfinite_at}

    def _level(self, recent: _Recent) -> Alarm:
        if not self._sees_every_step or len(recent.norms) < _FEWEST_STEPS:
            return Alarm()
        norms = sorted(recent.norms)
        usual = norms[len(norms) // 2]
        # The largest may be a spike that came too early to be told. After a leap, a new level is no news.
        high = max(norms[-2], recent.last)
        factor = _SPIKE_FACTOR if len(norms) >= _ENOUGH_STEPS else _EARLY_SPIKE_FACTOR
        return Alarm(usual=usual, window=len(norms), limit=factor * high if usual else 0.0)


def _has_thawed(recent: _Recent, totals: Totals) -> bool:
    """The norms so far are then those of a smaller model."""
    return 0 < recent.tensors < totals.tensors
