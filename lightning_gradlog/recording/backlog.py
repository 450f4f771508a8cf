"""Steps that have been measured, and are judged later."""

import time
from collections import deque
from collections.abc import Callable, Iterator

from ..diagnosis.rule import CALM_STEPS
from ..step.reading import Reading
from ..step.step import Step
from ..tensors.devices import Download

_LONGEST_WAIT_SECONDS = 0.1
# After a failure, the device may be stuck in a collective that another rank has left.
_PATIENCE_SECONDS = 5


class Backlog:
    """A queue of steps between samples. They wait for one of two reasons.

    A late step waits for its numbers, until the next step. A calm step, whose norm shows that nothing has
    to be done at once, waits for others if steps are quick: many are judged faster in one go than each
    after a backward that has emptied the processor's caches.

    Args:
        calm_below: The rules' limit for an optimizer's total norm.
        in_batches: Whether calm steps may wait.
    """

    def __init__(self, calm_below: Callable[[int], float], *, in_batches: bool) -> None:
        self._calm_below, self._in_batches = calm_below, in_batches
        self._steps: deque[Step] = deque()
        self._downloads: list[Download] = []
        self._limits: dict[int, float] = {}
        self._selection: object = None
        self._emptied_at = 0.0

    def is_calm(self, reading: Reading, optimizer: int) -> bool:
        if (limit := self._limits.get(optimizer)) is None:
            limit = self._limits[optimizer] = self._calm_below(optimizer)
        return reading.norm_at_most(optimizer) < limit

    def keep(self, step: Step) -> bool:
        """Take the step, if it may wait."""
        is_like_the_last, self._selection = step.selection is self._selection, step.selection
        if step.is_late:
            self._downloads = step.start_transfer()
        elif not (
            self._in_batches
            and is_like_the_last
            and not (step.is_recorded or step.is_checked)
            and len(self._steps) < CALM_STEPS - 1
            and time.monotonic() < self._emptied_at + _LONGEST_WAIT_SECONDS
            and self.is_calm(step.reading, step.optimizer)
        ):
            return False
        self._steps.append(step)
        return True

    def take(self, *, without_waiting: bool = False) -> Iterator[Step]:
        """The oldest first. `without_waiting` leaves the last if it is late."""
        while self._steps and not (without_waiting and len(self._steps) == 1 and self._steps[0].is_late):
            yield self._steps.popleft()
        self._limits, self._emptied_at = {}, time.monotonic()

    def drop_if_stuck(self) -> None:
        """Forget a late step whose numbers do not come."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while self._steps and not all(download.has_arrived for download in self._downloads):
            if time.monotonic() > deadline:
                self._steps.clear()
            time.sleep(0.01)
