"""Rules for mistakes in how the model, the loss and the optimizer are connected."""

from typing import Any

import numpy as np

from ..notices import counted, listed
from ..schema import Finding, Mask
from .evidence import Layers, Observation, Rule, as_modules, extended_streaks


class NoGrad(Rule):
    """A trainable parameter has had no gradient so far."""

    id = "no_grad"
    # A healthy routed expert can go unused for 30 steps. At the end of a run there is no more waiting.
    PATIENCE, PATIENCE_AT_END = 60, 10

    _layers: Layers | None = None
    _reached: Mask

    def initial_state(self) -> dict[str, Any]:
        return {"reached": [], "waiting": {}, "overdue": [], "modules": []}

    def observe(self, seen: Observation) -> None:
        self.state["steps"] += 1
        if self._layers is not seen.layers:
            reached = set(self.state["reached"])
            self._layers = seen.layers
            self._reached = np.array([name in reached for name in seen.layers.names], bool)
        if self._reached.all() and not self.state["waiting"]:
            return
        self.state["reached"] += seen.layers.named(seen.has_grad & ~self._reached)
        self._reached |= seen.has_grad
        unreached = seen.layers.named(seen.trainable & seen.layers.in_optimizer & ~self._reached)
        self.state["waiting"] = waiting = extended_streaks(self.state["waiting"], unreached, seen.step)
        longest = max((length for _, length in waiting.values()), default=0)
        overdue = [name for name, (_, length) in waiting.items() if length >= min(longest, self.PATIENCE)]
        if overdue != self.state["overdue"]:  # Grouping names is too slow for every step.
            self.state |= {"overdue": overdue, "modules": as_modules(overdue, seen.layers.names)}

    def findings(self, *, finished: bool) -> list[Finding]:
        streaks, modules = [self.state["waiting"][n] for n in self.state["overdue"]], self.state["modules"]
        steps = min((length for _, length in streaks), default=0)
        if steps < (1 if finished else self.PATIENCE):
            return []
        message = (
            f"No gradient has reached {listed(modules)} ({counted(len(streaks), 'trainable tensor')}) in "
            f"{counted(steps, 'step')}. Look for a .detach(), a torch.no_grad() or an unused layer on the "
            "way to the loss; if it should not learn, freeze it."
        )
        severity = "warning" if steps >= self.PATIENCE_AT_END else "note"
        return [Finding(self.id, severity, modules[0], min(since for since, _ in streaks), message)]


class NotInOptimizer(Rule):
    """A trainable parameter is in no optimizer."""

    id = "not_in_optimizer"
    requires = "optimizers"

    def observe(self, seen: Observation) -> None:
        self.state["steps"] += 1
        if seen.layers.in_optimizer.all() or self.severity == "warning":
            return
        left_out = seen.trainable & ~seen.layers.in_optimizer
        if (left_out & seen.has_grad).any():
            modules = as_modules(seen.layers.named(left_out & seen.has_grad), seen.layers.names)
            message = (
                f"No optimizer holds {listed(modules)}, so these weights never change, and since nothing "
                "clears their gradients, those pile up from step to step. Pass them to the optimizer, or "
                "freeze them with requires_grad_(False)."
            )
            self.report("warning", modules[0], seen.step, message)
        elif left_out.any() and not self.severity:
            modules = as_modules(seen.layers.named(left_out), seen.layers.names)
            message = (
                f"No optimizer holds {listed(modules)}, and no gradient arrives there. That is right for a "
                "teacher or an averaged copy; freeze it with requires_grad_(False) to say so."
            )
            self.report("note", modules[0], seen.step, message)


class StaleGrad(Rule):
    """An optimizer's gradients are not cleared between its steps."""

    id = "stale_grad"
    steps_needed = 3
    needs = "needs 4 steps of an optimizer whose gradients can be watched"
    hides = ("spike",)
    requires = "every_step"

    def initial_state(self) -> dict[str, Any]:
        return {"streak": 0, "since": 0}

    def observe(self, seen: Observation) -> None:
        if seen.leftover is None or self.state["found"] or not seen.applied.any():
            return
        self.state["steps"] += 1
        self.state["streak"] = self.state["streak"] + 1 if seen.leftover else 0
        if self.state["streak"] == 1:
            self.state["since"] = seen.step
        if self.state["streak"] == self.steps_needed:
            name = seen.layers.named(seen.applied)[0]
            message = (
                f"The gradients of the optimizer that holds {name!r} were still there at the backward after "
                f"its step, {self.steps_needed} times running from step {self.state['since']}, so each step "
                "adds to all before it. Call optimizer.zero_grad() once per step."
            )
            self.report("warning", name, self.state["since"], message)
