"""Rules for single steps that stand out. Healthy runs have them too, so they are only notes."""

import math
from statistics import median
from typing import Any

import numpy as np

from ..evidence import Applied, Observation
from ..rule import CALM_STEPS, Rule


class Spike(Rule):
    """The total norm leaps above all recent steps."""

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

    def calm_below(self) -> float:
        """By the norms that will still be in the window of the last of those steps."""
        return self.FACTOR * float(max(self.state["norms"][CALM_STEPS - 1 - self.WINDOW :], default=0))

    def observe(self, seen: Observation) -> None:
        if seen.last_update:
            self._add_clipping(seen.last_update)
        seen.has_ordinary_norm = seen.total_norm <= self.FACTOR * max(self.state["norms"], default=0)
        if not seen.has_ordinary_norm and self.fires(seen):
            _keep_largest(self.state, *self._describe(seen), self.KEPT)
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
            f"At {seen.when} the total gradient norm was {seen.total_norm:.2e}, {self._ratio(seen):.3g} "
            f"times the largest of the {len(self.state['norms'])} steps before, mostly in {carriers}. "
            "If the loss jumped too, look at that batch."
        )
        return self._ratio(seen), ["note", seen.layers.names[top[0]], seen.step, message]

    def _add_clipping(self, update: Applied) -> None:
        for found in self.state["found"]:
            if found[2] == update.step and update.was_clipped:
                found[3] += f" Clipping acted: the optimizer got a norm of {update.applied:.3g}."
            elif found[2] == update.step and update.applied:
                found[3] += " Nothing clipped it: to do so, clip after the backward and before the step."


class LossSpike(Rule):
    """One step's loss leaps though its gradient does not, as with a wild target under an L1 loss."""

    id = "loss_spike"
    steps_needed = 20
    requires = "every_step"
    needs = "needs 20 steps with a loss"
    FACTOR, FACTOR_OVER_MEDIAN, KEPT = 4, 10, 5

    def initial_state(self) -> dict[str, Any]:
        return {"ratios": []}

    def observe(self, seen: Observation) -> None:
        self.state["steps"] = self.losses.count
        if not (seen.has_ordinary_norm and self.losses.is_current) or self.losses.count <= self.steps_needed:
            return
        *before, loss = self.losses.latest
        if (
            loss > self.FACTOR * max(before)
            and loss > self.FACTOR_OVER_MEDIAN * (usual := abs(median(before))) > 0
        ):
            message = (
                f"At {seen.when} the loss was {loss:.3g}, {loss / usual:.3g} times the median of the "
                f"{len(before)} steps before, while the gradient norm was ordinary. Look at that batch."
            )
            _keep_largest(self.state, loss / usual, ["note", "", seen.step, message], self.KEPT)


def _keep_largest(state: dict[str, Any], ratio: float, found: list[Any], most: int) -> None:
    ranked = [*zip(state["ratios"], state["found"], strict=True), (ratio, found)]
    ranked = sorted(ranked, key=lambda spike: -spike[0])[:most]
    # In one go, as a signal handler may save a checkpoint at any moment.
    state.update(ratios=[ratio for ratio, _ in ranked], found=[found for _, found in ranked])
