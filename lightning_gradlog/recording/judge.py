"""The half of a run that needs only numbers: the queue of steps, the row of each, and the rules."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from ..diagnosis.diagnosis import Diagnosis
from ..diagnosis.evidence import EmptyStep, step_in_words
from ..diagnosis.old_checkpoints import diagnosis_state_in
from ..diagnosis.rule import Setup
from ..schema import STEPS, Finding, Records
from ..step.loop import Loop
from ..step.step import Step
from ..storage.tally import Tally
from .writer import Start

# Code that runs between two steps finds the processor's caches emptied, and takes three times as long.
# So quiet steps wait, up to these limits, and are judged together.
_MOST_WAITING, _LONGEST_WAIT_SECONDS = 50, 0.25
# After a failure, the device may have failed too, or wait for a rank that has left.
_PATIENCE_SECONDS = 5
# In bfloat16, a clipped norm is this far from the clip value.
_ROUNDING = 0.02


class Judge:
    """Every step joins its queue once the optimizer has the gradients, and leaves it judged and written.

    Args:
        write: Takes a step's rows.

    Attributes:
        trouble: A description of the last step, if its gradients were not finite.
    """

    def __init__(
        self, loop: Loop, setup: Setup, ignore: Sequence[str], start: Start, write: Callable[[Step], None]
    ) -> None:
        self._loop, self._write = loop, write
        self.diagnosis = Diagnosis(setup, diagnosis_state_in(start.state), start.step, ignore)
        as_of_release_0_2 = start.state.get("signals", {}).get("Steps", [])
        tallies = start.state.get("tallies") or as_of_release_0_2
        self.step_table = StepTable(loop.max_norm if loop.clips_as_told else None, tallies)
        self.trouble: str | None = None
        self._news: list[Finding] = []
        self._queue: deque[Step] = deque()
        self._deadline = math.inf

    def add(self, step: Step) -> None:
        if step.is_late or step.is_recorded:
            step.start_transfer()
        self._queue.append(step)
        self._set_deadline(step)

    @property
    def is_due(self) -> bool:
        return len(self._queue) >= _MOST_WAITING or time.monotonic() >= self._deadline

    def drain(self, *, may_wait: bool) -> None:
        """Judge the steps in their order. The newest stays if it would mean waiting for the device."""
        queue = self._queue
        while queue and (may_wait or len(queue) > 1 or not queue[0].is_late):
            self._judge_first()
        self._deadline = math.inf
        if queue:
            self._set_deadline(queue[0])

    def finish(self, *, failed: bool) -> None:
        """Judge the rest. After a failure, a second one must not keep the findings so far from the log."""
        with suppress(Exception) if failed else nullcontext():
            self.drain(may_wait=False)
            if failed and self._queue:
                newest = self._queue.pop()
                if newest.arrives_within(_PATIENCE_SECONDS):
                    self._queue.append(newest)
            self.drain(may_wait=True)

    def take_news(self, *, finished: bool = False) -> list[Finding]:
        """The warnings and errors that have not been taken before, each as it was when it came up."""
        news, self._news = self._news + self.diagnosis.news(finished=finished), []
        return news

    def state(self) -> dict[str, Any]:
        """A signal handler may ask while steps wait. Their rows then go into the checkpoint."""
        table = self.step_table.copy()
        waiting = [[step.number, step.epoch, *table.add(step).values[0]] for step in list(self._queue)]
        return {"diagnosis": self.diagnosis.state(), "tallies": table.state(), "waiting_steps": waiting}

    def _set_deadline(self, step: Step) -> None:
        may_wait = step.is_quiet and not step.evidence.alarm.is_nonfinite
        self._deadline = min(self._deadline, time.monotonic() + _LONGEST_WAIT_SECONDS if may_wait else 0)

    def _judge_first(self) -> None:
        step = self._queue[0]
        try:
            step.finish()
            step.rows.append(self.step_table.add(step))
            self._write(step)
        finally:
            self._queue.popleft()
        if not step.is_empty:
            if not step.had_backward and step.gradients.applied.any():
                self._loop.on_step_without_backward()
            self.trouble = self.diagnosis.observe(step.optimizer, step.gradients)
        elif not self._loop.is_manual:
            self.diagnosis.observe_event(step.optimizer, EmptyStep(step.number))
        self._news += self.diagnosis.news()


class StepTable:
    """It makes the rows, and keeps a tally of them for each optimizer.

    Args:
        max_norm: The value at which the loop clips, if nothing else is known to change the gradients.
    """

    def __init__(self, max_norm: float | None, state: Sequence[Any]) -> None:
        self._max_norm = max_norm
        self.tallies = [Tally.from_json(tally) for tally in state]

    def add(self, step: Step) -> Records:
        seen, batches, total = step.gradients, step.window.batches, step.total_norm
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
