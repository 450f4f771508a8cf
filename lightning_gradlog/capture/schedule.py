"""Which steps are sampled, and when the log is flushed."""

from collections import Counter
from collections.abc import Sequence


class Schedule:
    """Each optimizer's own steps are counted, or `step % 2` would sample only one network of a GAN.

    Attributes:
        step: The optimizer steps done so far, by all optimizers.
    """

    def __init__(
        self, every: int, flush_every: int, step: int, optimizers: int, counts: Sequence[int]
    ) -> None:
        self.every, self._flush_every, self.optimizers = every, flush_every, optimizers
        self.step = self._flushed_at = step
        if sum(counts) != step:  # The checkpoint was made without us: suppose that they took turns.
            counts = [step // max(optimizers, 1)] * optimizers
        self._counts = Counter(dict(enumerate(counts)))

    @property
    def counts(self) -> list[int]:
        return [self._count(optimizer) for optimizer in range(self.optimizers)]

    def is_due(self, optimizer: int) -> bool:
        return self._count(optimizer) % self.every == 0

    @property
    def is_any_due(self) -> bool:
        return any(map(self.is_due, range(self.optimizers)))

    def advance(self, optimizer: int) -> None:
        self._counts[optimizer] = self._count(optimizer) + 1
        self.step += 1

    def take_flush(self) -> bool:
        """True once for each multiple of the interval that the steps have reached."""
        is_time = self.step // self._flush_every > self._flushed_at // self._flush_every
        self._flushed_at = self.step
        return is_time

    def _count(self, optimizer: int) -> int:
        return self.step if self.optimizers == 1 else self._counts[optimizer]
