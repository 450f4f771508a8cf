"""Rules for gradients that are too large or not numbers at all."""

import math
from typing import Any

import numpy as np

from ..notices import counted
from .evidence import Observation, Rule


class NonFinite(Rule):
    """A gradient has NaN or inf, and no loss scaler is about to get rid of it."""

    id = "nonfinite"
    # A scaler halves its scale at each overflow. If that does not help, the scale is not the cause.
    LONGEST_STREAK, STREAK_WITHOUT_SCALING = 40, 3
    # Growth since the first step that no healthy run comes near. LoRA reaches some hundreds.
    DIVERGENCE = 1e4

    def initial_state(self) -> dict[str, Any]:
        return {"streak": 0, "since": 0, "first_norm": 0.0, "last_norm": 0.0}

    def fires(self, seen: Observation) -> bool:
        if seen.scale is None or not seen.skipped:
            return seen.is_spoiled
        limit = self.STREAK_WITHOUT_SCALING if seen.scale <= 1 else self.LONGEST_STREAK
        return bool(self.state["streak"] + 1 >= limit)

    def observe(self, seen: Observation) -> None:
        fires = self.fires(seen)
        self.state["steps"] += 1
        self.state["streak"] = self.state["streak"] + 1 if seen.skipped else 0
        if self.state["streak"] <= 1:
            self.state["since"] = seen.step
        if fires and not self.state["found"]:
            self.report("error", *self.describe(seen))
        if not (fires or seen.skipped):
            self.state["first_norm"] = self.state["first_norm"] or seen.total_norm
            self.state["last_norm"] = seen.total_norm

    def describe(self, seen: Observation) -> tuple[str, int, str]:
        """The layer, the first step and the message."""
        bad = np.flatnonzero(seen.nonfinite & seen.has_grad)
        name = seen.layers.names[bad[-1]] if len(bad) else ""
        if seen.skipped:
            first_step = self.state["since"]
            what = (
                f"The loss scaler has skipped {self.state['streak']} steps in a row since step {first_step}, "
                f"down to a scale of {seen.scale:g}, so nothing is being learned."
            )
        else:
            first_step = seen.step
            what = (
                f"At step {first_step}, NaN or inf appeared in {len(bad)} of "
                f"{counted(int(seen.has_grad.sum()), 'gradient')}."
            )
        if len(bad):
            later = np.flatnonzero(seen.has_grad[bad[-1] + 1 :])
            what += f" Going backward, the first is {name!r}" + (
                f", and the last finite one is {seen.layers.names[bad[-1] + 1 + later[0]]!r}."
                if len(later)
                else "."
            )
        return name, first_step, f"{what} {self._advice(seen)}"

    def _advice(self, seen: Observation) -> str:
        first, last = self.state["first_norm"], self.state["last_norm"]
        is_finite = seen.loss is not None and math.isfinite(seen.loss)
        loss = f"The loss was finite ({seen.loss:.3g})" if is_finite else f"The loss was already {seen.loss}"
        if last > self.DIVERGENCE * first:
            return ("" if seen.loss is None else f"{loss}. ") + (
                f"The total norm had grown from {first:.1e} to {last:.1e}, so the training diverged: try a "
                "lower learning rate, a warm-up or gradient clipping."
            )
        if seen.loss is None:
            return (
                "Check the batch and the learning rate; torch.autograd.detect_anomaly() names the operation."
            )
        if is_finite:
            return (
                f"{loss}, so it arose in the backward pass: look for a sqrt, log, norm or division at zero "
                "there, or use torch.autograd.detect_anomaly()."
            )
        if seen.skipped:
            return (
                f"{loss}, so it arose in the forward pass, where no scale helps: look for values past "
                "float16's 65,504, or try bfloat16."
            )
        return (
            f"{loss}, so it arose in the forward pass: check this batch for NaN, and the model for a log or "
            "division at zero, or try a lower learning rate."
        )


class Spike(Rule):
    """The total norm leaps above all recent steps. Healthy runs do this too, so it is only a note."""

    id = "spike"
    needs = "needs 20 steps"
    steps_needed = 20
    FACTOR, WINDOW = 4, 50
    KEPT, MOST_RECORDED = 5, 50
    requires = "every_step"

    def initial_state(self) -> dict[str, Any]:
        return {"norms": [], "ratios": [], "recorded": 0}

    def fires(self, seen: Observation) -> bool:
        """Whether this step is among the largest spikes so far."""
        ratios = self.state["ratios"]
        return self._ratio(seen) > (ratios[-1] if len(ratios) == self.KEPT else self.FACTOR)

    def wants_rows(self, seen: Observation) -> bool:
        return self.state["recorded"] < self.MOST_RECORDED and self.fires(seen)

    def observe(self, seen: Observation) -> None:
        if self.fires(seen):
            ranked = [*zip(self.state["ratios"], self.state["found"], strict=True), self._describe(seen)]
            ranked = sorted(ranked, key=lambda spike: -spike[0])[: self.KEPT]
            self.state["ratios"], self.state["found"] = ([spike[part] for spike in ranked] for part in (0, 1))
            self.state["recorded"] += 1
        self.state["steps"] += 1
        self.state["norms"] = [*self.state["norms"][1 - self.WINDOW :], seen.total_norm]

    def _ratio(self, seen: Observation) -> float:
        norms = self.state["norms"]
        if len(norms) < self.steps_needed or not math.isfinite(seen.total_norm) or not (peak := max(norms)):
            return 0
        return float(seen.total_norm / peak)

    def _describe(self, seen: Observation) -> tuple[float, list[Any]]:
        shares = np.where(seen.applied, seen.squares, 0) / seen.total_norm**2
        top = [index for index in np.argsort(-shares)[:3] if shares[index] >= min(0.1, shares.max())]
        carriers = ", ".join(f"{seen.layers.names[index]!r} ({shares[index]:.0%})" for index in top)
        message = (
            f"At step {seen.step} the total gradient norm was {seen.total_norm:.2e}, {self._ratio(seen):.3g} "
            f"times the largest of the {len(self.state['norms'])} steps before, mostly in {carriers}. "
            "If the loss jumped too, look at that batch, or clip the gradients."
        )
        return self._ratio(seen), ["note", seen.layers.names[top[0]], seen.step, message]
