"""What the monitor adds to a whole `fit`, files included, as the difference of runs that take turns."""

import statistics

import torch

from benchmarks import models
from benchmarks.overhead import Learner, fit
from benchmarks.timing import kernels, on_kernel, table, verdict
from lightning_gradlog import GradientMonitor


def compare(title, train, steps, rounds, rivals, limit):
    """A rival is a kernel and the monitor's options. Each of its runs is set against the two beside it."""

    def watched(kernel, options, steps):
        return on_kernel(kernel, lambda: train(steps, callbacks=GradientMonitor(**options)))()

    for rival in rivals.values():
        watched(*rival, 3)
    plain, shares = [train(steps)], {label: [] for label in rivals}
    for _ in range(rounds):
        for label, rival in rivals.items():
            taken = watched(*rival, steps)
            plain.append(train(steps))
            shares[label].append(taken / statistics.fmean(plain[-2:]) - 1)
    rows = [
        [label, verdict(statistics.median(own), limit, form="{:.1%}"), f"{min(own):.1%} to {max(own):.1%}"]
        for label, own in shares.items()
    ]
    step = statistics.median(plain) / steps
    table(
        f"{title}, {steps:,} steps of {step * 1e3:.2f} ms", ["", f"Added: at most {limit:.0%}", "Range"], rows
    )


def trainings(build, batch, **fixed):
    return lambda steps, **options: fit(Learner(build()), batch, steps, **fixed, **options)


def report_small(device):
    torch.set_num_threads(1)
    train = trainings(models.mlp, (torch.randn(128, 64), torch.randint(10, (128,))), accelerator=device)
    rivals = {label: (kernel, {}) for label, kernel in kernels(device).items()}
    compare("A 3-layer MLP", train, 10_000, 9, rivals, 0.25)


def report_gpt2(device):
    """On a CPU, this only shows that it runs."""
    shape, steps, precision = ((1, 8), 2, "32-true") if device == "cpu" else ((8, 1024), 300, "bf16-mixed")
    ids = torch.randint(50257, shape)
    train = trainings(models.gpt2, (ids, ids.roll(1)), accelerator=device, precision=precision)
    rivals = {
        f"{when}, {label}": (kernel, {"every_n_steps": interval})
        for when, interval in (("Defaults", None), ("Every step", 1))
        for label, kernel in kernels(device).items()
    }
    compare("GPT-2", train, steps, 1 if device == "cpu" else 3, rivals, 0.01)
