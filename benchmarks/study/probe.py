"""What really happened in a training, measured in plain PyTorch and without the monitor."""

import math
from statistics import fmean

from .callback import Callback


class Probe(Callback):
    """Records a run. A parameter goes by the name that `named_parameters` gave it before any fault.

    Attributes:
        parameters: The trainable parameters by name.
        losses: The loss of each step.
        gradients: For each backward, the largest absolute gradient of each parameter that has one.
    """

    def __init__(self):
        self.parameters, self.losses, self.gradients = {}, [], []

    def setup(self, trainer, module, stage):
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        self._modules = dict(module.named_modules(remove_duplicate=False))
        first_names = {p: name for name, p in self.parameters.items()}
        every_name = module.named_parameters(remove_duplicate=False)
        self._aliases = {alias: first_names[p] for alias, p in every_name if p.requires_grad}

    def on_train_start(self, trainer, module):
        self._initial = {name: p.detach().clone() for name, p in self.parameters.items()}
        held = {p for optimizer in trainer.optimizers for g in optimizer.param_groups for p in g["params"]}
        self.optimized = {name for name, p in self.parameters.items() if p in held}

    def on_after_backward(self, trainer, module):
        grads = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        self.gradients.append({name: grad.abs().max().item() for name, grad in grads.items()})

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.losses.append(float(outputs["loss"]))

    # Names. A shared layer or a tied weight has several.

    def under(self, name):
        """The trainable parameters that a module's or a parameter's name stands for."""
        return {first for alias, first in self._aliases.items() if f"{alias}.".startswith(f"{name}.")}

    def names_of(self, layer):
        return {name for name, module in self._modules.items() if module is self._modules[layer]}

    def names_in(self, layer):
        """Every name of a layer and of its parameters."""
        own = self.under(layer)
        return self.names_of(layer) | {alias for alias, first in self._aliases.items() if first in own}

    def names_around(self, layer):
        paths = [name.split(".") for name in self.names_of(layer)]
        return {".".join(path[:end]) for path in paths for end in range(1, len(path))}

    def is_tied(self, layer):
        """Whether another layer has one of its parameters too."""
        names = self.names_of(layer)
        return any(weight.rpartition(".")[0] not in names for weight in self.names_in(layer) - names)

    # Measurements

    def without_gradient(self):
        return self.parameters.keys() - {name for step in self.gradients for name in step}

    def without_signal(self):
        """The parameters whose gradient was always None or exactly zero."""
        return self.parameters.keys() - {name for step in self.gradients for name in step if step[name]}

    def unmoved(self, tolerance=0):
        changes = {name: p.detach() - self._initial[name] for name, p in self.parameters.items()}
        return {name for name, change in changes.items() if change.abs().max() <= tolerance}

    def first_nonfinite_gradient(self):
        spoiled = (not all(map(math.isfinite, step.values())) for step in self.gradients)
        return next((step for step, is_spoiled in enumerate(spoiled) if is_spoiled), None)

    def first_and_last_loss(self):
        return fmean(self.losses[:5] or [math.nan]), fmean(self.losses[-20:] or [math.nan])
