"""What one step costs, for gradients that are already there."""

import importlib.util
import multiprocessing
import os
import statistics
import sys
import time
from contextlib import ExitStack

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import grad_norm

from benchmarks import models
from benchmarks.overhead import trainer
from benchmarks.timing import on_kernel, quietly, race, seconds, table, verdict
from lightning_gradlog import GradientRecorder

MODELS = {"ResNet-18": models.resnet18, "GPT-2": models.gpt2, "1,000 tensors": models.small_tensors}


def call_per_statistic(net):
    for parameter in net.parameters():
        g = parameter.grad
        figures = (
            g.mean(),
            g.std(),
            g.norm(),
            g.abs().mean(),
            g.min(),
            g.max(),
            (g == 0).sum(),
            g.isfinite().sum(),
        )
        for figure in figures:
            figure.item()


class Logging(LightningModule):
    def __init__(self, net):
        super().__init__()
        self.nets = [net]  # In a list, it keeps its gradients.
        self.automatic_optimization, self.starts = False, []

    def training_step(self, batch):
        self.starts.append(time.perf_counter())
        self.log_dict(grad_norm(self.nets[0], 2))

    def configure_optimizers(self):
        return None


def with_log_dict(net):
    trainer(logger=CSVLogger("."), log_every_n_steps=1).fit(module := Logging(net), range(9))
    return statistics.median(b - a for a, b in zip(module.starts[1:], module.starts[2:], strict=False))


def with_torchlens(net):
    """Its hooks are on the optimizer, so this is one that does nothing."""
    from torchlens import trackers

    class Idle(torch.optim.SGD):
        def step(self, closure=None):
            pass

    optimizer = Idle(net.parameters())
    watcher = trackers.watch(net, to=trackers.MemorySink(), optimizer=optimizer, every=1)
    times = []
    for step in range(3):

        def work(step=step):
            with watcher.step(step):
                optimizer.step()

        times.append(seconds(work))
    watcher.close()
    return statistics.median(times)


def measure(net):
    with quietly(), ExitStack() as recorders:

        def step(**options):
            recorder = recorders.enter_context(GradientRecorder(net, excel=False, **options))
            return lambda: recorder.step(loss=loss)

        loss, gradients = torch.tensor(1.0), [parameter.grad for parameter in net.parameters()]
        rivals = {
            "One read (`sum`)": lambda: [g.sum() for g in gradients],
            "`grad_norm`": lambda: grad_norm(net, 2),
        }
        for label, kernel in (("`fast`", "numba"), ("torch alone", "torch")):
            rivals[f"**Sample, {label}**"] = on_kernel(kernel, step(every_n_steps=1))
            rivals[f"**Guard, {label}**"] = on_kernel(kernel, step(every_n_steps=10**9))
            rivals[f"**Sample with histograms, {label}**"] = on_kernel(
                kernel, step(every_n_steps=1, stats="histogram")
            )
        rivals["`torch.histc`"] = lambda: [torch.histc(g, 64) for g in gradients]
        rivals["**Other steps, `guard=False`**"] = step(every_n_steps=10**9, guard=False)
        rivals["A call per statistic"] = lambda: call_per_statistic(net)
        times = race(rivals)
    times["`grad_norm`, `log_dict`, `CSVLogger`"] = with_log_dict(net)
    if importlib.util.find_spec("torchlens"):
        times["TorchLens `trackers.watch`"] = with_torchlens(net)
    return times


def report(threads):
    results = [measure(models.with_gradients(build())) for build in MODELS.values()]
    rows = [[name, *(f"{times[name] * 1e3:,.2f}" for times in results)] for name in results[0]]
    for label, ours, peer, limit, at_least in (
        ("Sample, `fast` / `grad_norm`: at most 1.5", "**Sample, `fast`**", "`grad_norm`", 1.5, False),
        (
            "A call per statistic / sample, torch alone: at least 3",
            "A call per statistic",
            "**Sample, torch alone**",
            3,
            True,
        ),
        (
            "With histograms, `fast` / `grad_norm`: at most 4",
            "**Sample with histograms, `fast`**",
            "`grad_norm`",
            4,
            False,
        ),
        ("Guard, `fast` / `grad_norm`: at most 1", "**Guard, `fast`**", "`grad_norm`", 1, False),
        ("Guard, torch alone / `grad_norm`: at most 1", "**Guard, torch alone**", "`grad_norm`", 1, False),
    ):
        rows.append(
            [label, *(verdict(times[ours] / times[peer], limit, at_least=at_least) for times in results)]
        )
    table(f"One step in milliseconds, and ratios, threads: {threads}", ["", *MODELS], rows)


def kilobytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


def _peak_growth(kernel, dtype):
    os.environ["GRADLOG_KERNEL"] = kernel
    for size in (1000, 250_000_000):  # The first round loads the code.
        net = torch.nn.Linear(size, 1, bias=False, dtype=dtype)
        net.weight.grad = torch.ones_like(net.weight)
        with quietly(), GradientRecorder(net, every_n_steps=2, excel=False) as recorder:
            with open("/proc/self/clear_refs", "w") as peak:
                peak.write("5")
            before = kilobytes("VmRSS")
            recorder.step()
            recorder.step()
            growth = kilobytes("VmHWM") - before
    return growth / 1024


def report_memory():
    if sys.platform == "linux":
        cases = [("numba", torch.float32), ("torch", torch.float32), ("torch", torch.bfloat16)]
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            peaks = pool.starmap(_peak_growth, cases, chunksize=1)
        rows = [[*case, verdict(peak, 64, form="{:.1f}")] for case, peak in zip(cases, peaks, strict=True)]
        table(
            "Extra peak memory for a sample and a guard step, one tensor of 250M elements",
            ["Kernel", "Type", "MB: under 64"],
            rows,
        )
