"""What writing and reading a log costs."""

import io
import statistics
import subprocess
import sys

import pandas as pd
import torch

from benchmarks import models
from benchmarks.timing import quietly, race, seconds, table, verdict
from lightning_gradlog import GradientRecorder, read
from lightning_gradlog.report.workbook import write_workbook


def record(folder, steps):
    """1,000 rows a step. Returns the seconds of each flush, one every 10 steps."""
    net, flushes = models.small_tensors(), []
    with (
        quietly(),
        GradientRecorder(
            net, dirpath=folder, every_n_steps=1, flush_every_n_steps=10**9, excel=False
        ) as recorder,
    ):
        for step in range(1, steps + 1):
            models.with_gradients(net)
            recorder.step(loss=torch.rand(()))
            if step % 10 == 0:
                flushes.append(seconds(recorder.flush))
    return flushes


def command(*arguments):
    return lambda: subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)


def report():
    flushes = record("large", 1000)
    record("small", 1)
    early, late = statistics.median(flushes[5:15]), statistics.median(flushes[-10:])

    run = read("large")
    wide = run.wide("rms")
    ours = race({"ours": lambda: write_workbook(run, io.BytesIO(), ["rms"])})["ours"]
    theirs = seconds(lambda: wide.to_excel(io.BytesIO(), engine="openpyxl"))

    shows = {name: command("-m", "lightning_gradlog", "show", name) for name in ("large", "small")}
    reading = race(shows | {"pandas": lambda: pd.read_csv("large/gradients.csv")}, rounds=(7, 7))
    show = reading["large"] - reading["small"]
    rows = [
        [
            "The workbook of 1M cells; `to_excel`",
            f"{ours:.2f} s",
            f"{theirs:.1f} s",
            verdict(theirs / ours, 8, at_least=True, form="{:.0f}") + " times faster: at least 8",
        ],
        [
            "A flush at step 1,000; at step 100",
            f"{late * 1e3:.1f} ms",
            f"{early * 1e3:.1f} ms",
            verdict(late / early, 1.3) + ": at most 1.3",
        ],
        [
            f"`gradlog show` of 1M rows, less {reading['small']:.2f} s of start-up; `read_csv`",
            f"{show:.2f} s",
            f"{reading['pandas']:.2f} s",
            verdict(show / reading["pandas"], 1.5) + ": at most 1.5",
        ],
    ]
    table("Files", ["", "First", "Second", "Ratio"], rows)
