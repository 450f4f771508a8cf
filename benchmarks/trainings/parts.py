"""What the sick and the healthy trainings share: data, modules, and how one is run."""

import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

from lightning_gradlog import GradientMonitor, GradlogWarning

WITH_OUTPUTS = ("grad", "output")


class Outcome(NamedTuple):
    findings: list
    warnings: list[str]
    last_loss: float


@dataclass
class Training:
    """A module and its data.

    Attributes:
        cause: The rule that must fire, and how the name of its layer must start. None if all is well.
        spoil: Is given the list of batches, to change it.
        options: Makes the Trainer's further options.
    """

    module: Callable[[], LightningModule]
    cause: tuple[str, str] | None = None
    steps: int = 200
    batch_size: int = 64
    track: tuple[str, ...] = ("grad",)
    spoil: Callable[[list], None] = lambda batches: None
    options: Callable[[], dict] = field(default=dict)

    def run(self, seed):
        torch.manual_seed(seed)
        module, data = self.module(), batches(self.steps, self.batch_size)
        self.spoil(data)
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            monitor = GradientMonitor(track=self.track, dirpath=folder, excel=False)
            Trainer(
                callbacks=[monitor],
                accelerator="cpu",
                max_epochs=1,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                **self.options(),
            ).fit(module, DataLoader(data, batch_size=None))
            run = monitor.run
        told = [str(warning.message) for warning in caught if warning.category is GradlogWarning]
        return Outcome(list(run.findings.itertuples()), told, run.scalars["loss"].iloc[-1])

    def passes(self, outcome):
        """A sick run has its cause named in at most three warnings; a healthy one has no warning."""
        alarms = [finding for finding in outcome.findings if finding.severity != "note"]
        if self.cause is None:
            return not alarms and not outcome.warnings
        rule, layer = self.cause
        is_named = any(found.rule == rule and found.name.startswith(layer) for found in outcome.findings)
        return is_named and max(len(alarms), len(outcome.warnings)) <= 3


@cache
def digits():
    data = load_digits()
    return torch.tensor(data.data, dtype=torch.float32) / 16, torch.tensor(data.target)


def batches(count, size):
    images, labels = digits()
    return [
        (images[rows], labels[rows]) for rows in (torch.randperm(len(labels))[:size] for _ in range(count))
    ]


def adam(lr=1e-3):
    return lambda net: torch.optim.Adam(net.parameters(), lr)


def sgd(lr, momentum=0.0):
    return lambda net: torch.optim.SGD(net.parameters(), lr, momentum)


def float16(**scaler):
    """Trainer options for float16 with a real loss scaler, on the CPU."""
    return {"plugins": MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **scaler))}


def mlp(depth=2, activation=nn.ReLU, sizes=(64, 10), width=64):
    widths = pairwise([sizes[0], *[width] * depth])
    hidden = [layer for pair in widths for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*hidden, nn.Linear(width, sizes[1]))


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Classifier(LightningModule):
    def __init__(self, net, optimizer=None, loss=F.cross_entropy):
        super().__init__()
        self.net, self.make_optimizer, self.loss = net, optimizer or adam(), loss

    def training_step(self, batch, batch_idx):
        return self.loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return self.make_optimizer(self.net)


class Manual(Classifier):
    """Steps after every `accumulation` batches."""

    def __init__(self, net, accumulation=1, clears=True):
        super().__init__(net)
        self.automatic_optimization, self.accumulation, self.clears = False, accumulation, clears

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx) / self.accumulation)
        if (batch_idx + 1) % self.accumulation == 0:
            self.optimizers().step()
            if self.clears:
                self.optimizers().zero_grad()


class Gan(LightningModule):
    def __init__(self, clears=True):
        super().__init__()
        leaky = partial(nn.LeakyReLU, 0.2)
        self.generator = nn.Sequential(*mlp(2, leaky, sizes=(16, 64)), nn.Sigmoid())
        self.critic = mlp(2, leaky, sizes=(64, 1))
        self.automatic_optimization, self.clears = False, clears

    def training_step(self, batch, batch_idx):
        real, (for_critic, for_generator) = batch[0], self.optimizers()
        fake = self.generator(torch.randn(len(real), 16))
        self.descend(for_critic, F.softplus(-self.critic(real)) + F.softplus(self.critic(fake.detach())))
        self.descend(for_generator, F.softplus(-self.critic(fake)))

    def descend(self, optimizer, losses):
        if self.clears:
            optimizer.zero_grad()
        self.manual_backward(losses.mean())
        optimizer.step()

    def configure_optimizers(self):
        return [
            torch.optim.Adam(net.parameters(), 1e-3, (0.5, 0.999)) for net in (self.critic, self.generator)
        ]
