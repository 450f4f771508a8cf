"""Small models, data and a real Trainer, shared by the tests."""

import os
import subprocess
import sys
from collections import OrderedDict
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins import MixedPrecision
from torch import nn

from lightning_gradlog import GradientMonitor
from tests.reference import mse

ROOT = Path(__file__).parent.parent
# From `pytest --device`. Only the tests that ask for it leave the CPU.
DEVICE = os.environ.get("GRADLOG_TEST_DEVICE", "cpu")
LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


needs_saved_tensors = pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "unpack_hook"),
    reason="this torch does not show what a graph saves",
)


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(fc1=nn.Linear(4, 7), act=nn.Tanh(), fc2=nn.Linear(7, 3)))


def batches(count, shape=(5, 4), outputs=3, dtype=torch.float32):
    source = torch.Generator().manual_seed(1)
    sizes = shape, (*shape[:-1], outputs)
    return [tuple(torch.randn(size, generator=source).to(dtype) for size in sizes) for _ in range(count)]


def loader(items):
    return torch.utils.data.DataLoader(items, batch_size=None)


def sgd(net):
    return torch.optim.SGD(net.parameters(), 0.1)


class Module(LightningModule):
    def __init__(self, net=None, loss=mse, optimizer=sgd):
        super().__init__()
        self.net, self.loss, self.make_optimizer = mlp() if net is None else net, loss, optimizer

    def training_step(self, batch, batch_idx):
        return self.loss(self.net, batch)

    def configure_optimizers(self):
        return self.make_optimizer(self.net)


class Gan(LightningModule):
    """The discriminator steps in each batch, and the generator in every `generator_every`-th."""

    def __init__(self, generator_every=1):
        super().__init__()
        torch.manual_seed(0)
        self.g, self.d = nn.Linear(4, 3), nn.Linear(3, 1)
        self.automatic_optimization, self.generator_every = False, generator_every

    def d_loss(self, batch):
        return (self.d(self.g(batch[0]).detach()) - self.d(batch[1])).tanh().mean()

    def g_loss(self, batch):
        return -self.d(self.g(batch[0])).tanh().mean()

    def training_step(self, batch, batch_idx):
        turns = list(zip(self.optimizers(), (self.d_loss, self.g_loss), strict=True))
        for optimizer, loss in turns[: 1 if batch_idx % self.generator_every else 2]:
            optimizer.zero_grad()
            self.manual_backward(loss(batch))
            optimizer.step()

    def configure_optimizers(self):
        return sgd(self.d), sgd(self.g)


class At(Callback):
    """Calls `action(trainer)` before the batch that starts at a step."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            self.action(trainer)


def monitor(include="*", **options):
    return GradientMonitor(include, **{"every_n_steps": 1, "excel": False, "dirpath": "log"} | options)


def trainer(*callbacks, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    defaults = quiet | {"enable_model_summary": False, "accelerator": "cpu", "max_epochs": 1}
    return Trainer(callbacks=list(callbacks), **defaults | options)


def fit(module, data, *callbacks, ckpt_path=None, validation=None, **options):
    """Returns the run of the first callback."""
    trainer(*callbacks, **options).fit(
        module, loader(data), validation and loader(validation), ckpt_path=ckpt_path
    )
    return getattr(callbacks[0], "run", None) if callbacks else None


def scaled(**options):
    """Real float16 loss scaling, on the CPU."""
    return MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", **options))


def exactly_scaled(init_scale=1024.0, **options):
    """The scaler without autocast, so that the results are those of float32."""
    plugin = scaled(init_scale=init_scale, **options)
    plugin.autocast_context_manager = partial(torch.autocast, "cpu", enabled=False)
    return plugin


def python(*arguments, env=None, **options):
    """Start a Python process that can import the tests."""
    env = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True} | options
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=env, **options)


def finish(process, timeout=240, code=0):
    """Wait for a process, check its exit code unless `code` is None, and return its output."""
    try:
        output = process.communicate(timeout=timeout)[0]
    finally:
        process.terminate()  # Unlike a kill, this lets a launcher end its workers.
    assert code in (None, process.returncode), output
    return output
