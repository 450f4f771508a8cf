"""Gradient that arrives, and an optimizer that does not apply it as it should."""

from .base import Fault, LayerFault


class Unmoved(LayerFault):
    """The layer gets gradient and stays where it is, while other weights move."""

    tolerance = 0

    def took_effect(self, probe):
        own, unmoved = probe.under(self.place), probe.unmoved(self.tolerance)
        return own <= unmoved < probe.parameters.keys() and not own <= probe.without_signal()

    def remove_from(self, optimizer):
        """Take the layer's weights out of an optimizer, and return those that were in it."""
        own, removed = set(self.weights), []
        for group in optimizer.param_groups:
            removed += [p for p in group["params"] if p in own]
            group["params"] = [p for p in group["params"] if p not in own]
        return removed


class LeftOut(Unmoved):
    name, rule = "left out of optimizer", "not_in_optimizer"

    def on_fit_start(self, trainer, module):
        for optimizer in trainer.optimizers:
            self.remove_from(optimizer)


class Unregistered(Unmoved):
    name, rule = "unregistered layer", "unregistered"

    def setup(self, trainer, module, stage):
        super().setup(trainer, module, stage)
        for name, parameter in list(self.layer.named_parameters()):
            delattr(self.layer, name)
            vars(self.layer)[name] = parameter

    def is_right_name(self, name, probe):
        return name in probe.names_of(self.place) or name.rpartition(".")[0] in probe.names_of(self.place)


class Stuck(Unmoved):
    rule, steps = "stuck_weights", 60


class ZeroRate(Stuck):
    name, rate = "rate of 0", 0.0

    def on_fit_start(self, trainer, module):
        for optimizer in trainer.optimizers:
            if removed := self.remove_from(optimizer):
                optimizer.add_param_group({"params": removed, "lr": self.rate})


class TinyRate(ZeroRate):
    name, rate, tolerance = "rate of 1e-10", 1e-10, 1e-7


class PutBack(Stuck):
    name = "weights put back"

    def on_fit_start(self, trainer, module):
        self.initial = [weight.detach().clone() for weight in self.weights]
        for optimizer in trainer.optimizers:
            optimizer.register_step_post_hook(self.put_back)

    def put_back(self, optimizer, args, kwargs):
        for weight, initial in zip(self.weights, self.initial, strict=True):
            weight.detach().copy_(initial)


class ClearedEarly(Fault):
    name, rule, word, steps = "cleared before the step", "stuck_weights", "cleared", 60

    def on_before_optimizer_step(self, trainer, module, optimizer):
        optimizer.zero_grad()

    def took_effect(self, probe):
        return probe.without_signal() < probe.unmoved() == probe.parameters.keys()


class NeverCleared(Fault):
    name, rule = "never cleared", "stale_grad"
    stale_steps = 0

    def on_fit_start(self, trainer, module):
        for optimizer in trainer.optimizers:
            optimizer.zero_grad = lambda set_to_none=True: None

    def on_before_backward(self, trainer, module, loss):
        self.stale_steps += any(p.grad is not None and bool(p.grad.any()) for p in module.parameters())

    def took_effect(self, probe):
        return self.stale_steps == self.steps - 1 and probe.first_nonfinite_gradient() is None
