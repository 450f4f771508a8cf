"""Timing rivals in turns, so that a change in the machine's speed hits them all alike."""

import io
import statistics
import time
from contextlib import contextmanager, redirect_stdout

import torch

from lightning_gradlog.tensors import kernels as kernel_choice


def kernels(device):
    """By their labels. The first is the faster one."""
    return (
        {"`fast`": "numba", "torch alone": "torch"}
        if device == "cpu"
        else {"Triton": "triton", "torch alone": "torch"}
    )


def seconds(work):
    """With the work that it leaves in a GPU's queue."""
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def race(rivals, budget=1.5, rounds=(3, 40)):
    """The median seconds of each callable, after a warm-up. Each runs until it has spent `budget`."""
    times = {name: [] for name in rivals}
    for work in rivals.values():
        work()
    for done in range(rounds[1]):
        for name, work in rivals.items():
            if done < rounds[0] or sum(times[name]) < budget:
                times[name].append(seconds(work))
    return {name: statistics.median(taken) for name, taken in times.items()}


def on_kernel(kernel, work):
    def run():
        kernel_choice.WANTED = kernel
        return work()

    return run


@contextmanager
def quietly():
    with redirect_stdout(io.StringIO()):
        yield


def table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)


def verdict(figure, limit, *, at_least=False, form="{:.2f}"):
    is_met = figure >= limit if at_least else figure <= limit
    return form.format(figure) + ("" if is_met else " (missed)")
