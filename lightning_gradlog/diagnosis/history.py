"""What several rules judge by: the course of one optimizer's loss, and how fast it moves the weights."""

import math
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from .evidence import Observation

WINDOW = 20
KEPT = 50
# How many of the first losses stand for the start, and by how many standard errors the loss must fall below
# them. One that falls within a few steps is low for most of the first window, so two count as well.
_STARTS = ((WINDOW, 2.5), (2, 3.0))
_SMALLEST_FALL = 0.01
_FIRST_FEW = 5
_WILD = 30  # Times the median distance from the median.
# A runaway rate changes most matrices by about their whole size within a few steps.
_WHOLE_SIZE = 0.9
_FEW_STEPS = 10
_RUNAWAY_SPEED = 1 / 3  # Of their size in a step.


@dataclass
class LossHistory:
    """The first `WINDOW` finite losses of a run and the latest ones: this step's, and `KEPT` before it.

    Attributes:
        is_current: The step that is being judged has added one.
    """

    first: list[float] = field(default_factory=list)
    latest: list[float] = field(default_factory=list)
    count: int = 0
    is_current: bool = False

    def add(self, loss: float | None) -> None:
        self.is_current = loss is not None and math.isfinite(loss)
        if loss is not None and self.is_current:
            if len(self.first) < WINDOW:
                self.first.append(loss)
            self.latest = [*self.latest[-KEPT:], loss]
            self.count += 1

    @property
    def ends_window(self) -> bool:
        """Windows overlap by half."""
        return self.is_current and self.count >= WINDOW and self.count % (WINDOW // 2) == 0

    @property
    def hovers_at_zero(self) -> bool:
        """It starts at zero, or on both sides of it, as a policy's loss with centred advantages does."""
        start = self.first[:_FIRST_FEW]  # Soon after, a log-likelihood may have fallen through zero.
        return min(start) <= 0 <= max(start)

    def has_fallen(self) -> bool | None:
        """Whether the latest losses are below the first by more than their noise. None if it is too early."""
        if self.count < 3 * WINDOW:
            return None
        recent = np.array(self.latest[-2 * WINDOW :])
        # One wild batch must not drown all progress in noise.
        middle = np.median(recent)
        distances = np.abs(recent - middle)
        recent = recent[distances <= _WILD * np.median(distances)] if np.median(distances) else recent
        noise = float(np.std(recent, ddof=1))
        level = float(recent.mean())
        for count, sigmas in _STARTS:
            least = max(sigmas * noise / math.sqrt(count), _SMALLEST_FALL * abs(level))
            if fmean(self.first[:count]) - level > least:
                return True
        return False


@dataclass
class RunawayRate:
    """The first learning rate that has thrown the weights far from where they were, if any, and by when."""

    runaway_rate: float | None = None
    step: int = 0

    def add(self, seen: Observation) -> None:
        movement = seen.evidence.movement
        if not movement or self.runaway_rate or movement.until - movement.since > _FEW_STEPS:
            return
        matrices = seen.trainable & seen.layers.is_matrix & (movement.group >= 0)
        enough = min(_WHOLE_SIZE, _RUNAWAY_SPEED * (movement.until - movement.since))
        if matrices.any() and np.median(movement.drift[matrices]) > enough:
            self.step = movement.until
            self.runaway_rate = float(movement.rates(movement.earlier_groups)[matrices].max())

    @property
    def advice(self) -> str:
        """For faults that such a rate brings about."""
        if not (self.runaway_rate and math.isfinite(self.runaway_rate)):
            return ""
        return (
            f"By step {self.step}, a learning rate of {self.runaway_rate:.3g} had changed the weights by "
            "about their whole size within a few steps, so try a lower one first."
        )
