"""Faults that show in the loss."""

import math
from functools import wraps

import torch

from .base import Fault

ONSET = 40


class Runaway(Fault):
    """Gradient ascent. The rate is raised too, or a normalized network would take long to get far."""

    name, rule, steps = "runaway loss", "loss_rising", 95

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_step >= ONSET:
            loss.register_hook(torch.neg)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step == ONSET:
            for group in optimizer.param_groups:
                group["lr"] *= 20

    def took_effect(self, probe):
        start = max(probe.losses[:5], default=0)
        is_finite = all(map(math.isfinite, probe.losses)) and probe.first_nonfinite_gradient() is None
        return is_finite and start > 0 and min(probe.losses[-40:]) > 4 * start

    def is_diagnosed(self, outcome):
        """Much else goes wrong in such a run, so other rules may warn too."""
        return any(finding.rule == self.rule for finding in outcome.alarms)


class Spike(Fault):
    """Adds a constant to what one `training_step` returns, which leaves the gradient as it was."""

    name, rule, steps = "loss spike", "loss_spike", 50

    def on_fit_start(self, trainer, module):
        training_step = module.training_step
        self.usual = max(map(abs, self.healthy.outcome.probe.losses))

        @wraps(training_step)
        def with_spike(*args, **kwargs):
            result = training_step(*args, **kwargs)
            return add_to_loss(result, 100 * self.usual) if trainer.global_step == ONSET else result

        module.training_step = with_spike

    def took_effect(self, probe):
        return [step for step, loss in enumerate(probe.losses) if loss > 50 * self.usual] == [ONSET]

    def is_diagnosed(self, outcome):
        is_noted = any(note.rule == self.rule and note.first_step == ONSET for note in outcome.notes)
        return is_noted and not outcome.alarms


def add_to_loss(result, constant):
    return result | {"loss": result["loss"] + constant} if isinstance(result, dict) else result + constant
