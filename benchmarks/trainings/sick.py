"""Trainings with one planted fault each."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from .parts import WITH_OUTPUTS, Apply, Classifier, Gan, Manual, Training, adam, float16, mlp, sgd


def with_operation(function):
    """The function sits between `net.2` and `net.4`."""
    net = mlp(3)
    net[3] = Apply(function)
    return Classifier(net)


def nan_pixel(batches):
    batches[73][0][0, 20] = math.nan


def unscaled_pixels(batches):
    batches[123][0].mul_(16)


def squared_error(logits, labels):
    return F.mse_loss(logits, F.one_hot(labels, 10).float(), reduction="sum")


class NeverCleared(Classifier):
    def optimizer_zero_grad(self, *args):
        pass


def first_layer_left_out():
    return Classifier(mlp(), lambda net: torch.optim.Adam(net[1:].parameters()))


def dead_by_bias():
    net = mlp(3)
    nn.init.constant_(net[2].bias, -3)
    return Classifier(net)


def dead_by_learning_rate():
    return Classifier(mlp(4), adam(1.0))


def all_zero():
    net = mlp()
    for parameter in net.parameters():
        nn.init.zeros_(parameter)
    return Classifier(net)


SICK = {
    "NaN in a batch": Training(lambda: Classifier(mlp()), ("nonfinite", ""), spoil=nan_pixel),
    "diverging learning rate": Training(
        lambda: Classifier(mlp(2, nn.LeakyReLU), sgd(0.5), squared_error), ("nonfinite", "net")
    ),
    "NaN in backward only": Training(
        lambda: with_operation(lambda x: (x * (x > 0)).sqrt()), ("nonfinite", "net.2")
    ),
    "persistent float16 overflow": Training(
        lambda: with_operation(lambda x: (x * 100).exp()), ("nonfinite", "net"), steps=100, options=float16
    ),
    "detach": Training(lambda: with_operation(torch.detach), ("no_grad", "net.2")),
    "layer left out of the optimizer": Training(first_layer_left_out, ("not_in_optimizer", "net.0")),
    "no zero_grad, automatic": Training(lambda: NeverCleared(mlp()), ("stale_grad", "net")),
    "no zero_grad, manual": Training(lambda: Manual(mlp(), clears=False), ("stale_grad", "net")),
    "no zero_grad, GAN": Training(lambda: Gan(clears=False), ("stale_grad", "critic")),
    "6 sigmoids": Training(lambda: Classifier(mlp(6, nn.Sigmoid)), ("vanishing", "net.0")),
    "20 sigmoids": Training(lambda: Classifier(mlp(20, nn.Sigmoid)), ("vanishing", "net.0")),
    "60 sigmoids, underflow": Training(
        lambda: Classifier(mlp(60, nn.Sigmoid)), ("vanishing", "net"), steps=60
    ),
    "dead ReLUs by bias": Training(dead_by_bias, ("zero_grad", "net.4")),
    "dead ReLUs by bias, outputs": Training(dead_by_bias, ("dead_units", "net.3"), track=WITH_OUTPUTS),
    "dead ReLUs by learning rate": Training(dead_by_learning_rate, ("zero_grad", "net")),
    "dead ReLUs by learning rate, outputs": Training(
        dead_by_learning_rate, ("dead_units", "net"), track=WITH_OUTPUTS
    ),
    "all-zero initialization": Training(all_zero, ("zero_grad", "net.4")),
    "rounding": Training(lambda: with_operation(lambda x: (x * 8).round() / 8), ("zero_grad", "net.2")),
    "single bad batch": Training(lambda: Classifier(mlp()), ("spike", "net"), spoil=unscaled_pixels),
}
