"""Rules for the course of the loss."""

import math
from statistics import fmean, median, stdev
from typing import Any

from ..evidence import Observation
from ..history import WINDOW
from ..rule import Rule


class NoLoss(Rule):
    """Step after step has no loss, or one that is not finite, though no gradient shows it.

    Steps before the first loss do not count: a replay buffer may be filling.
    """

    id = "no_loss"
    needs = "needs a step with a loss"
    hides = ("loss_flat",)
    PATIENCE = 50

    def initial_state(self) -> dict[str, Any]:
        return {"streak": 0, "since": 0}

    def observe(self, seen: Observation) -> None:
        if seen.loss is None:
            return
        self.state["steps"] += 1
        if not math.isfinite(seen.loss):
            why = "though the gradients were finite. Look for a term that is a mean over nothing."
            self._count(seen.step, f"The loss was {seen.loss}", why)
            return
        self.state["streak"] = 0
        if self.severity == "warning":
            self.soften(f"By step {seen.step} there was a finite loss again.")

    def observe_empty(self, step: int) -> None:
        if self.state["steps"]:
            why = "so nothing is learned. If it skips a NaN loss, the weights may be spoiled for good."
            self._count(step, "training_step returned None", why)

    def _count(self, step: int, what: str, why: str) -> None:
        self.state["streak"] += 1
        if self.state["streak"] == 1:
            self.state["since"] = step
        if self.state["streak"] == self.PATIENCE:
            since = self.state["since"]
            self.report("warning", "", since, f"{what} from step {since} to step {step}, {why}")


class LossRising(Rule):
    """The loss has run away, and stays there."""

    id = "loss_rising"
    steps_needed = WINDOW
    needs = "needs 20 steps with a loss"
    hides = ("loss_flat", "fading")
    OVER_START, OVER_BEST = 3, 5

    def initial_state(self) -> dict[str, Any]:
        return {"best": None, "streak": 0, "since": 0, "window_start": None}

    def observe(self, seen: Observation) -> None:
        if self.state["window_start"] is None:
            self.state["window_start"] = seen.step
        self.state["steps"] = self.losses.count
        if not self.losses.ends_window:
            return
        window, began = sorted(self.losses.latest[-WINDOW:]), self.state["window_start"]
        level, start = median(window), max(self.losses.first[:3])
        best = min(level, start) if self.state["best"] is None else min(level, self.state["best"])
        # The lower quartile must be high too: a few hard batches are no runaway.
        is_far = self._is_far(window[WINDOW // 4], start, best)
        is_back = best > 0 and level > max(self.OVER_BEST * best, 0.8 * start)
        streak = self.state["streak"] + 1 if is_far or is_back else 0
        self.state |= {"best": best, "streak": streak, "window_start": None}
        if streak == 1:
            self.state["since"] = began
        if streak >= 2 and (not self.severity or (is_far and self.severity == "note")):
            self._report(seen, level, start, best, is_far)
        elif not streak and self.severity == "warning":
            self.soften(f"By step {seen.step} it was back at {level:.3g}.")

    def _is_far(self, level: float, start: float, best: float) -> bool:
        if best > 0:
            return level > self.OVER_START * start or level > max(self.OVER_BEST * best, 1.5 * start)
        # A loss that can be negative has no natural zero, so its own range is the measure.
        first = self.losses.first
        return level - start > (self.OVER_START - 1) * max(abs(start), start - best, 5 * stdev(first))

    def _report(self, seen: Observation, level: float, start: float, best: float, is_far: bool) -> None:
        advice = "If the task has not changed, try a lower learning rate, and check the sign of the loss."
        if self.sight.has_rivals:
            advice = "With several optimizers, that may only mean that another one is winning."
        message = (
            f"The loss has risen to {level:.3g} (median of {WINDOW} steps up to step {seen.step}). It "
            f"started at {start:.3g}, and was {best:.3g} at its best. {advice}"
        )
        severity = "warning" if is_far and not self.sight.has_rivals else "note"
        self.report(severity, "", self.state["since"], message)


class LossFlat(Rule):
    """The loss has never fallen. That is only a note: noise hides slow progress, as in diffusion models."""

    id = "loss_flat"
    steps_needed = 100
    needs = "needs 100 steps with a loss"

    def initial_state(self) -> dict[str, Any]:
        return {"has_fallen": False, "since": None}

    def observe(self, seen: Observation) -> None:
        if self.state["since"] is None:
            self.state["since"] = seen.step
        self.state["steps"] = self.losses.count
        if not self.losses.ends_window or self.state["has_fallen"] or self.sight.has_rivals:
            return
        if self.losses.has_fallen():
            self.state |= {"has_fallen": True, "found": []}
        elif self.state["steps"] >= self.steps_needed and any(self.losses.first):
            message = (
                f"The loss has not fallen by step {seen.step}: its mean was {fmean(self.losses.first):.3g} "
                f"in the first {WINDOW} steps, and is {fmean(self.losses.latest[-2 * WINDOW :]):.3g} in the "
                f"last {2 * WINDOW}. Check the learning rate, and that inputs and targets belong together. "
                "A model that can learn will overfit a single batch."
            )
            self.report("note", "", self.state["since"], message)
