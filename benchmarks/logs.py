"""What writing and reading a log costs."""

import io
import statistics

import torch

from benchmarks import models
from benchmarks.timing import quietly, race, seconds, table, verdict
from lightning_gradlog import GradientRecorder, read
from lightning_gradlog.report.workbook.write import write_workbook


def recorder(net, folder):
    return GradientRecorder(net, dirpath=folder, every_n_steps=1, flush_every_n_steps=10**9, excel=False)


def advance(log, net, steps):
    """1,000 rows a step. Returns the seconds of the flush after them."""
    for _ in range(steps):
        models.with_gradients(net)
        log.step(loss=torch.rand(()))
    return seconds(log.flush)


def flush_times():
    """Of 10 steps in a long log and in a short one, taken in turns. Leaves the log `large`, of 1M rows."""
    net = models.small_tensors()
    with quietly(), recorder(net, "large") as large, recorder(net, "short") as short:
        advance(large, net, 820)
        turns = [(advance(large, net, 10), advance(short, net, 10)) for _ in range(18)]
    return map(statistics.median, zip(*turns, strict=True))


def report():
    late, early = flush_times()
    run = read("large")
    wide = run.wide("rms")
    ours = race({"ours": lambda: write_workbook(run._contents, io.BytesIO(), ["rms"])})["ours"]
    theirs = seconds(lambda: wide.to_excel(io.BytesIO(), engine="openpyxl"))

    rows = [
        [
            "The workbook of 1M cells; `to_excel`",
            f"{ours:.2f} s",
            f"{theirs:.1f} s",
            verdict(theirs / ours, 8, at_least=True, form="{:.0f}") + " times faster: at least 8",
        ],
        [
            "A flush around step 900; around step 90",
            f"{late * 1e3:.1f} ms",
            f"{early * 1e3:.1f} ms",
            verdict(late / early, 1.3) + ": at most 1.3",
        ],
    ]
    table("Files", ["", "First", "Second", "Ratio"], rows)
