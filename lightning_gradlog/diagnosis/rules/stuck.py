"""The rule for weights that do not move."""

import math
from typing import Any

import numpy as np

from ...notices import counted, listed
from ...schema import Mask
from ..evidence import Movement, Observation
from ..rule import Rule, as_modules

CAUSES = ("", "cleared", "zero_rate", "tiny_rate", "rounding", "unchanged")


class StuckWeights(Rule):
    """Weights get a gradient and stay as they are, or nearly so."""

    id = "stuck_weights"
    requires = "optimizers"
    needs = "needs 4 steps"
    PATIENCE = 20
    # A weight's change in a step, relative to its size: slow, and about float32's resolution.
    SLOW, STILL = 3e-6, 1e-7
    # The rates that may be, and that surely are, next to zero. And a gap that no layer-wise decay has.
    SMALL_RATE, TINY_RATE, RATE_GAP = 1e-5, 1e-8, 1000
    FEWEST_ELEMENTS = 8

    @property
    def hides(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("no_grad", "zero_grad", "loss_flat") if self.state["is_cleared"] else ("loss_flat",)

    def initial_state(self) -> dict[str, Any]:
        return {"cause": [], "since": [], "has_learned": [], "is_cleared": False}

    def observe(self, seen: Observation) -> None:
        if not (movement := seen.movement):
            return
        self.state["steps"] += 1
        count = len(seen.layers.names)
        if len(self.state["cause"]) != count:
            self.state |= {"cause": [0] * count, "since": [0] * count, "has_learned": [False] * count}
        cause = self._causes(seen, movement)
        since = np.where((cause > 0) & (cause == self.state["cause"]), self.state["since"], movement.since)
        self.state |= {"cause": cause, "since": since}
        overdue = (cause > 0) & (movement.until - since >= self.PATIENCE)
        found = [
            self._found(name, names, seen, movement)
            for code, name in enumerate(CAUSES)
            for names in self.apart(seen.layers.named(overdue & (cause == code)))
        ]
        self.state["is_cleared"] = bool((overdue & (cause == CAUSES.index("cleared"))).any())
        if found:
            self.state["found"] = sorted(found, key=lambda one: one[0] == "note")
        elif self.severity == "warning" and not cause.any():
            self.state["found"] = [
                ["note", name, step, f"{message} By step {movement.until} they moved.", names]
                for _, name, step, message, names in self.state["found"]
            ]

    def _causes(self, seen: Observation, movement: Movement) -> Any:
        """For each layer, an index into `CAUSES`."""
        held, is_matrix = seen.trainable & (movement.group >= 0), seen.layers.is_matrix
        probed, rms = held & (movement.probed > 0), np.where(seen.has_grad, seen.rms, 0)
        speed = movement.drift / max(movement.until - movement.since, 1)
        # An index of -1 finds the NaN at the end.
        lr, earlier_lr, eps = (
            np.array([*values, math.nan], dtype=float)[movement.group]
            for values in (
                [group.lr for group in movement.groups],
                [group.lr for group in movement.earlier_groups],
                [group.eps for group in movement.groups],
            )
        )
        is_slow = np.zeros_like(held)
        for group in np.unique(movement.group[probed]).tolist():
            members = probed & (movement.group == group)
            # A vector that starts at zero moves far, relative to its size, at any rate.
            judged = members & is_matrix if (members & is_matrix).any() else members
            is_slow |= members & (speed[judged].max() < self.SLOW)
        is_tiny = (lr > 0) & ((is_slow & (lr <= self.SMALL_RATE)) | (lr <= self.TINY_RATE))
        enough = probed & (movement.probed >= self.FEWEST_ELEMENTS)
        is_rounded = enough & movement.is_narrow & (movement.changed < 0.5)
        is_rounded |= enough & (lr > 0) & ~movement.has_moved[probed].any()
        with np.errstate(all="ignore"):
            expected = lr * np.where(np.isnan(eps), rms, rms / (rms + eps))
        is_unchanged = enough & ~movement.has_moved & (expected > 30 * movement.spacing)
        # Schedules begin and end next to zero. So a rate must not be rising, nor have done its work before.
        is_rising = lr > 1.01 * earlier_lr
        has_learned = np.asarray(self.state["has_learned"]) | (
            probed & movement.has_moved & ~is_tiny & ~is_rounded
        )
        self.state["has_learned"] = has_learned
        from_start = probed & ~has_learned & ~is_rising
        conditions = [
            self._cleared(seen, movement, held, speed),
            probed & ~movement.has_moved & (lr == 0) & (earlier_lr == 0),
            from_start & is_tiny,
            from_start & is_rounded & ~is_unchanged,
            is_unchanged,
        ]
        return np.select(conditions, range(1, len(CAUSES)), default=0)

    def _cleared(self, seen: Observation, movement: Movement, held: Mask, speed: Any) -> Mask:
        """Backward reaches these weights, and yet the optimizer has no gradient at all."""
        reached, update = np.zeros_like(held), seen.last_update
        if update and update.measured > 0 and update.applied == 0:
            reached = seen.has_grad
        elif seen.graph and not seen.has_grad.any():
            reached[seen.layers.indices(seen.graph.in_graph)] = True
        reached = np.logical_and(reached, held)
        # Some optimizers clear the gradients themselves, once they have used them.
        is_still = ~movement.has_moved | (speed < self.STILL)
        judged = reached & seen.layers.is_matrix if (reached & seen.layers.is_matrix).any() else reached
        return reached if is_still[judged].all() else np.zeros_like(reached)

    def _found(self, cause: str, names: list[str], seen: Observation, movement: Movement) -> list[Any]:
        rows = seen.layers.indices(names)
        modules, since = as_modules(names, seen.layers.names), int(self.state["since"][rows].min())
        groups = [movement.groups[index] for index in np.unique(movement.group[rows]).tolist()]
        subject = f"The weights of {listed(modules)} ({counted(len(names), 'tensor')})"
        span, lr = f"from step {since} to step {movement.until}", max(group.lr for group in groups)
        rate = f"the learning rate of {', '.join(group.label for group in groups[:3])}"
        is_grave = True
        if cause == "cleared":
            message = (
                f"{subject} have learned nothing {span}: their gradients are cleared before the optimizer "
                "steps. Call zero_grad() before the backward or after the step, not between them."
            )
        elif cause == "zero_rate":
            message = (
                f"{subject} have not moved {span}, since {rate} is 0. If a scheduler sets it, check how "
                "often "
                'that steps: Lightning\'s default is once an epoch, unless you give "interval": "step".'
            )
        elif cause == "tiny_rate":
            speed = float(np.median(movement.drift[rows])) / (movement.until - movement.since)
            higher = min((group.lr for group in movement.groups if group.lr > lr), default=0)
            is_grave = (
                lr <= self.TINY_RATE
                or speed < self.STILL
                or higher >= self.RATE_GAP * lr * 0.999
                or self.losses.has_fallen() is False
            )
            message = (
                f"{subject} have hardly moved {span}, by {speed:.0e} of their size in a step, since {rate} "
                f"is only {lr:.1e}. Raise it, or check the scheduler that sets it."
            )
        elif cause == "rounding":
            is_grave = bool(seen.layers.is_matrix[rows].any())
            advice = "Keep them in float32, as mixed precision does, or raise the rate."
            message = (
                f"{subject} lose their updates to rounding: at a learning rate of {lr:.1e}, "
                f"{1 - movement.changed[rows].mean():.0%} of the values looked at stayed as they were, "
                f"{span}. "
                f"{advice if movement.is_narrow[rows].any() else 'Raise the rate, or scale up the loss.'}"
            )
        else:
            message = (
                f"{subject} have not changed {span}, though they get gradients and {rate} is {lr:.1e}. Check "
                "that the optimizer steps, and look for code that puts them back or drops their gradients."
            )
        return ["warning" if is_grave else "note", modules[0], since, message, names]
