"""The table that has a row for every step: its batches, loss and total norm, before and after clipping."""

import math
from collections.abc import Sequence
from typing import Any

from ..diagnosis.evidence import step_in_words
from ..schema import STEPS, Records
from ..step.step import Step
from ..storage.tally import Tally

# In bfloat16, a clipped norm is this far from the clip value.
_ROUNDING = 0.02


class StepTable:
    """It makes the rows, and keeps a tally of them for each optimizer.

    Args:
        max_norm: The value at which the loop clips, if nothing else is known to change the gradients.
    """

    def __init__(self, max_norm: float | None, state: Sequence[Any]) -> None:
        self._max_norm = max_norm
        self.tallies = [Tally.from_json(tally) for tally in state]

    def add(self, step: Step) -> Records:
        seen, batches, total = step.observation, step.window.batches, step.total_norm
        if step.is_empty and not total:
            total = None
        applied = None
        if total is not None and not seen.skipped:
            applied = self._applied_norm(total, step.applied_norm)

        while len(self.tallies) <= step.optimizer:
            self.tallies.append(Tally())
        tally = self.tallies[step.optimizer]
        tally.set_max_norm(self._max_norm, step.number)
        tally.add(
            step.number, step_in_words(step.number, batches), seen.loss, total, applied, skipped=seen.skipped
        )

        first, number = (batches.first, batches.number) if batches else (None, None)
        norms = seen.selected_norm, total, applied
        has_nonfinite = seen.has_nonfinite or seen.evidence.alarm.is_nonfinite
        row = first, number, step.optimizer, step.lr, seen.loss, *norms, seen.skipped, has_nonfinite
        return Records(STEPS, [row])

    def state(self) -> list[Any]:
        return [tally.as_json() for tally in self.tallies]

    def copy(self) -> "StepTable":
        return StepTable(self._max_norm, self.state())

    def _applied_norm(self, total: float, measured: float | None) -> float | None:
        """What `clip_grad_norm_` leaves, until a sample shows that something else changes the gradients."""
        if self._max_norm is None or not math.isfinite(total):
            return measured
        expected = total * min(self._max_norm / (total + 1e-6), 1)
        if measured is None or math.isclose(measured, expected, rel_tol=_ROUNDING):
            return expected
        self._max_norm = None
        return measured
