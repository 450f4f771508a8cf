"""The course of one optimizer's loss, which several rules judge by."""

import math
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np

WINDOW, KEPT = 20, 50


class LossHistory:
    """The first `WINDOW` finite losses of a run and the latest ones: this step's, and `KEPT` before it.

    Attributes:
        is_current: The step that is being judged has added one.
    """

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.first: list[float] = state.get("first", [])
        self.latest: list[float] = state.get("latest", [])
        self.count: int = state.get("count", 0)
        self.is_current = False

    def add(self, loss: float | None) -> None:
        self.is_current = loss is not None and math.isfinite(loss)
        if loss is not None and self.is_current:
            self.count += 1
            self.first += [loss] * (len(self.first) < WINDOW)
            self.latest = [*self.latest[-KEPT:], loss]

    @property
    def ends_window(self) -> bool:
        """Windows overlap by half."""
        return self.is_current and self.count >= WINDOW and self.count % (WINDOW // 2) == 0

    def has_fallen(self) -> bool | None:
        """Whether the latest losses are below the first by more than their noise. None if it is too early."""
        if self.count < 3 * WINDOW:
            return None
        recent = self.latest[-2 * WINDOW :]
        noise, level = float(np.std(recent, ddof=1)), fmean(recent)
        # A loss that falls within a few steps is low for most of the first window, so two count as well.
        return any(
            fmean(self.first[:n]) - level > max(sigmas * noise / math.sqrt(n), 0.01 * abs(level))
            for n, sigmas in ((WINDOW, 2.5), (2, 3))
        )

    def state(self) -> dict[str, Any]:
        return {"first": self.first, "latest": self.latest, "count": self.count}
