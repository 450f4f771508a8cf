"""What one step costs, for gradients that are already there."""

import importlib.util
import multiprocessing
import statistics
import sys
import time
from contextlib import ExitStack
from functools import partial

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities import grad_norm

from benchmarks import models
from benchmarks.overhead import trainer
from benchmarks.timing import kernels, on_kernel, quietly, race, seconds, table, verdict
from lightning_gradlog import GradientRecorder
from lightning_gradlog.tensors import kernels as kernel_choice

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


def stepping(recorders, net, **options):
    """A call of a new recorder's `step`."""
    recorder = recorders.enter_context(GradientRecorder(net, excel=False, **options))
    loss = next(net.parameters()).new_ones(())
    return lambda: recorder.step(loss=loss)


def measure(net, device):
    with quietly(), ExitStack() as recorders:
        step, gradients = partial(stepping, recorders, net), [each.grad for each in net.parameters()]
        rivals = {
            "One read (`sum`)": lambda: [g.sum() for g in gradients],
            "`grad_norm`": lambda: grad_norm(net, 2),
        }
        for label, kernel in kernels(device).items():
            rivals[f"Sample, {label}"] = on_kernel(kernel, step(every_n_steps=1))
            rivals[f"Guard, {label}"] = on_kernel(kernel, step(every_n_steps=10**9))
            rivals[f"Histograms, {label}"] = on_kernel(kernel, step(every_n_steps=1, stats="histogram"))
        rivals["`torch.histc`"] = lambda: [torch.histc(g, 64) for g in gradients]
        rivals["Other steps, `guard=False`"] = step(every_n_steps=10**9, guard=False)
        rivals["A call per statistic"] = lambda: call_per_statistic(net)
        times = race(rivals)
    times["`grad_norm`, `log_dict`, `CSVLogger`"] = with_log_dict(net)
    if importlib.util.find_spec("torchlens"):
        times["TorchLens `trackers.watch`"] = with_torchlens(net)
    return times


def report(threads, device):
    results = [measure(models.with_gradients(build().to(device)), device) for build in MODELS.values()]
    rows = [[name, *(f"{times[name] * 1e3:,.2f}" for times in results)] for name in results[0]]
    fast, plain = kernels(device)
    for ours, peer, limit, at_least in (
        (f"Sample, {fast}", "`grad_norm`", 1, False),
        ("A call per statistic", f"Sample, {plain}", 3, True),
        (f"Histograms, {fast}", "`grad_norm`", 4, False),
        (f"Guard, {fast}", "`grad_norm`", 1, False),
        (f"Guard, {plain}", "`grad_norm`", 1, False),
    ):
        ratios = (verdict(times[ours] / times[peer], limit, at_least=at_least) for times in results)
        rows.append([f"{ours} / {peer}: at {'least' if at_least else 'most'} {limit}", *ratios])
    table(f"One step in milliseconds, and ratios, threads: {threads}", ["", *MODELS], rows)


def report_many(threads, device):
    net = models.with_gradients(models.many_tensors().to(device))
    with quietly(), ExitStack() as recorders:
        rivals = {"`grad_norm`": lambda: grad_norm(net, 2)}
        for label, kernel in kernels(device).items():
            rivals[f"Guard, {label}"] = on_kernel(kernel, stepping(recorders, net, every_n_steps=10**9))
        times = race(rivals, rounds=(9, 9))
    peer = times.pop("`grad_norm`")
    rows = [[name, f"{taken * 1e3:.0f}", verdict(taken / peer, 0.5)] for name, taken in times.items()]
    header = ["", "ms", f"Relative to `grad_norm` ({peer * 1e3:.0f} ms): at most 0.5"]
    table(f"50,000 small tensors, threads: {threads}", header, rows)


def kilobytes(field):
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


def _peak_growth(kernel, dtype):
    kernel_choice.WANTED = kernel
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
