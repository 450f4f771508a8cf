"""What a fault is: a callback that plants it, a check that it took effect, and the right verdict."""

import re

import torch
from lightning_utilities import apply_to_collection

from ..callback import Callback


class Fault(Callback):
    """A fault of the whole training, for which the finding may name anything.

    Attributes:
        name: What the report calls it.
        rule: The rule that must fire.
        word: A word that the finding's message must have.
        steps: How long the faulty run is.
        may_crash: Whether the run counts even if the model ends it with an exception.
    """

    name = rule = word = ""
    steps = 12
    may_crash = False

    def __init__(self, place, healthy):
        self.place, self.healthy = place, healthy

    def __str__(self):
        return f"{self.name} ({self.place})" if self.place else self.name

    @classmethod
    def places(cls, healthy, chance):
        """Where to plant it. Each place is tried in turn, until the fault takes effect."""
        return [None]

    def took_effect(self, probe):
        raise NotImplementedError

    def is_right_name(self, name, probe):
        return True

    def is_right(self, finding, probe):
        has_word = not self.word or re.search(rf"\b{self.word}\b", finding.message, re.IGNORECASE)
        return finding.rule == self.rule and has_word and self.is_right_name(finding.name, probe)

    def is_diagnosed(self, outcome):
        is_found = any(self.is_right(finding, outcome.probe) for finding in outcome.alarms)
        return is_found and all(finding.rule == self.rule for finding in outcome.alarms)


class LayerFault(Fault):
    """A fault in one layer, which the finding must name."""

    @classmethod
    def places(cls, healthy, chance):
        return [chance.choice(healthy.layers)]

    def setup(self, trainer, module, stage):
        self.trainer, self.layer = trainer, module.get_submodule(self.place)
        self.weights = [p for p in self.layer.parameters() if p.requires_grad]

    def is_right_name(self, name, probe):
        return name in probe.names_in(self.place)


class OutputFault(LayerFault):
    """A fault that changes the layer's output."""

    def on_fit_start(self, trainer, module):
        self.layer.register_forward_hook(lambda layer, inputs, output: map_floats(self.change, output))

    def change(self, output):
        raise NotImplementedError


def map_floats(function, nest):
    return apply_to_collection(nest, torch.Tensor, lambda x: function(x) if x.is_floating_point() else x)
