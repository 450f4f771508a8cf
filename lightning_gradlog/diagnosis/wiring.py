"""Rules for mistakes in how the model, the loss and the optimizer are connected."""

from typing import Any

import numpy as np

from ..notices import counted, listed
from .evidence import Finding, Layers, Mask, Observation, Rule, as_modules


class NoGrad(Rule):
    """A trainable parameter has had no gradient so far."""

    id = "no_grad"
    # A healthy routed expert can go unused for 30 steps. At the end of a run there is no more waiting.
    PATIENCE, PATIENCE_AT_END = 60, 10

    _layers: Layers | None = None
    _reached: Mask

    def initial_state(self) -> dict[str, Any]:
        return {"reached": [], "waiting": {}}

    def observe(self, seen: Observation) -> None:
        self.state["steps"] += 1
        if self._layers is not seen.layers:
            reached = set(self.state["reached"])
            self._layers, self._reached = (
                seen.layers,
                np.array([n in reached for n in seen.layers.names], bool),
            )
        if self._reached.all() and not self.state["waiting"]:
            return
        self.state["reached"] += seen.layers.named(seen.has_grad & ~self._reached)
        self._reached |= seen.has_grad
        waiting = self.state["waiting"]
        self.state["waiting"] = {
            name: [waiting.get(name, [seen.step])[0], waiting.get(name, [0, 0])[1] + 1]
            for name in seen.layers.named(seen.trainable & seen.layers.in_optimizer & ~self._reached)
        }

    def findings(self, *, finished: bool) -> list[Finding]:
        waiting = self.state["waiting"]
        longest = max((steps for _, steps in waiting.values()), default=0)
        if not longest or (longest < self.PATIENCE and not finished):
            return []
        names = [name for name, (_, steps) in waiting.items() if steps >= min(longest, self.PATIENCE)]
        modules = as_modules(names, self._layers.names if self._layers else list(waiting))
        message = (
            f"No gradient has reached {listed(modules)} ({counted(len(names), 'trainable tensor')}) in "
            f"{counted(min(waiting[name][1] for name in names), 'step')}. Look for a .detach(), a "
            "torch.no_grad() or an unused layer on the way to the loss; if it should not learn, freeze it."
        )
        severity = "warning" if longest >= self.PATIENCE_AT_END else "note"
        return [Finding(self.id, severity, modules[0], min(waiting[name][0] for name in names), message)]


class NotInOptimizer(Rule):
    """A trainable parameter is in no optimizer."""

    id = "not_in_optimizer"

    def observe(self, seen: Observation) -> None:
        self.state["steps"] += 1
        found = self.state["found"]
        if seen.layers.in_optimizer.all() or (found and found[0][0] == "warning"):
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
        elif left_out.any() and not found:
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
