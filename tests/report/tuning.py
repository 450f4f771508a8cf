"""A small real training with all that someone who tunes a run would switch on."""

import torch

from lightning_gradlog import watch_losses
from tests.reference import mse
from tests.training import Module, batches, fit, monitor

CLIP, CORRUPT = 2.4, 45
DATA = [(x, (y + 2) * (40 if index == CORRUPT else 1)) for index, (x, y) in enumerate(batches(60))]
STATS = ("rms", "histogram", "cosine", "noise_scale")


def two_groups(net):
    parts = ("body", net.fc1, 1e-2), ("head", net.fc2, 1e-3)
    return torch.optim.SGD(
        [{"name": name, "params": layer.parameters(), "lr": lr} for name, layer, lr in parts]
    )


def two_losses(net, batch):
    error = mse(net, batch)
    watch_losses(fit=error, rival=-0.25 * error)
    return 0.75 * error


def tuned_run(include="*", trainer=None, **options):
    watcher = monitor(include, track=("grad", "update"), stats=STATS, every_n_steps=3, **options)
    module = Module(loss=two_losses, optimizer=two_groups)
    return fit(module, DATA, watcher, accumulate_grad_batches=2, gradient_clip_val=CLIP, **trainer or {})
