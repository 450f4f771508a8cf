"""Gradient that is cut off, zeroed or shrunk on its way back."""

import torch

from .base import Fault, OutputFault, map_floats


class Blocked(OutputFault):
    """The finding may also name a module around the layer, if all of that module is starved."""

    def starved(self, probe):
        raise NotImplementedError

    def took_effect(self, probe):
        return probe.under(self.place) <= self.starved(probe)

    def is_right_name(self, name, probe):
        is_around = name in probe.names_around(self.place) and probe.under(name) <= self.starved(probe)
        return is_around or super().is_right_name(name, probe)


class Detached(Blocked):
    name, rule = "detached output", "no_grad"

    def change(self, output):
        return output.detach()

    def starved(self, probe):
        return probe.without_gradient()


class Rounded(Blocked):
    name, rule, steps = "rounded output", "zero_grad", 30

    def change(self, output):
        return torch.round(output * 2**16) / 2**16

    def starved(self, probe):
        return probe.without_signal()


class Vanishing(Fault):
    """Shrinks the gradient at a late block's output, or else at the last weight layer's input."""

    name, rule, steps = "shrunk gradient", "vanishing", 45

    @classmethod
    def places(cls, healthy, chance):
        blocks, last = healthy.survey.late_blocks(), healthy.survey.weight_layers()[-1]
        return dict.fromkeys([chance.choice([*blocks, last]), last])

    def on_fit_start(self, trainer, module):
        place = module.get_submodule(self.place)
        if self.place in self.healthy.survey.weight_layers():
            place.register_forward_pre_hook(lambda layer, inputs: map_floats(shrink_gradient, inputs))
        else:
            place.register_forward_hook(lambda block, inputs, output: map_floats(shrink_gradient, output))

    def took_effect(self, probe):
        """No gradient may get round the place. A weight that is tied to a later layer is excused."""
        shrunk = self.shrunk(probe)
        front = self.healthy.survey.before(self.place, self.healthy.layers)
        return bool(shrunk) and all(probe.under(layer) & shrunk or probe.is_tied(layer) for layer in front)

    def is_right_name(self, name, probe):
        return name in self.shrunk(probe)

    def shrunk(self, probe):
        healthy, faulty = early_peaks(self.healthy.outcome.probe), early_peaks(probe)
        return {name for name, peak in faulty.items() if peak < 1e-4 * healthy[name]}


def shrink_gradient(tensor):
    """The same values, with 1e-7 times the gradient."""
    return tensor.detach() + 1e-7 * (tensor - tensor.detach())


def early_peaks(probe):
    """Each parameter's largest gradient in the first steps, while two runs are still alike."""
    steps = probe.gradients[:4]
    return {name: max((step.get(name, 0) for step in steps), default=0) for name in probe.parameters}
