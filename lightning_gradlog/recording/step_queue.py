"""The steps that have been measured, and wait to be judged."""

import math
import time
from collections import deque

from ..step.step import Step

# Code that runs between two steps finds the processor's caches emptied, and takes three times as long.
# So quiet steps wait, up to these limits, and are judged together.
_MOST_WAITING, _LONGEST_WAIT_SECONDS = 50, 0.25
# After a failure, the device may have failed too, or wait for a rank that has left.
_PATIENCE_SECONDS = 5


class StepQueue:
    """Every step joins it once the optimizer has the gradients."""

    def __init__(self) -> None:
        self.steps: deque[Step] = deque()
        self._deadline = math.inf

    @property
    def is_due(self) -> bool:
        return len(self.steps) >= _MOST_WAITING or time.monotonic() >= self._deadline

    def add(self, step: Step) -> None:
        if step.is_late or step.is_recorded:
            step.start_transfer()
        self.steps.append(step)
        self._set_deadline(step)

    def first(self, *, may_wait: bool) -> Step | None:
        """The step to judge next. The newest stays for now if it would mean waiting for the device."""
        steps = self.steps
        if steps and (may_wait or len(steps) > 1 or not steps[0].is_late):
            return steps[0]
        self._deadline = math.inf
        if steps:
            self._set_deadline(steps[0])
        return None

    def drop_newest_unless_it_arrives(self) -> None:
        if self.steps:
            newest = self.steps.pop()
            if newest.arrives_within(_PATIENCE_SECONDS):
                self.steps.append(newest)

    def _set_deadline(self, step: Step) -> None:
        may_wait = step.is_quiet and not step.evidence.alarm.is_nonfinite
        self._deadline = min(self._deadline, time.monotonic() + _LONGEST_WAIT_SECONDS if may_wait else 0)
