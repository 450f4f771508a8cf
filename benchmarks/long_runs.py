"""What a long run costs in memory, and how large and quick its web page is."""

import multiprocessing
import shutil
from pathlib import Path

import torch
from torch import nn

from benchmarks import models
from benchmarks.steps import kilobytes
from benchmarks.timing import quietly, seconds, table, verdict
from lightning_gradlog import GradientRecorder
from lightning_gradlog.cli import main


def _growth_over_steps(steps=1_000_000):
    """In MB from a tenth of the run on: of the heap, and of the peak with the last workbook."""
    net = models.with_gradients(nn.Linear(4, 4, bias=False))
    with (
        quietly(),
        GradientRecorder(net, dirpath="steps", every_n_steps=10_000, ignore="stale_grad") as recorder,
    ):
        for step in range(steps):
            recorder.step(loss=1 / (1 + step))
            if step == steps // 10:
                early, resident = kilobytes("RssAnon"), kilobytes("VmRSS")
        late = kilobytes("RssAnon")
    return (late - early) / 1024, (kilobytes("VmHWM") - resident) / 1024


def _page():
    """Of 500 tensors at 2,000 samples, with their histograms."""
    net = nn.Sequential(*(nn.Sequential(*(nn.Linear(16, 16) for _ in range(5))) for _ in range(50)))
    with (
        quietly(),
        GradientRecorder(net, dirpath="page", every_n_steps=1, stats="histogram", excel=False) as recorder,
    ):
        for _ in range(2000):
            models.with_gradients(net)
            recorder.step(loss=torch.rand(()))
    with quietly():
        written = seconds(lambda: main(["export", "page", "-o", "page.html"]))
    ready = float("nan")
    if shutil.which("chromedriver"):
        from tests.report.browser import load, start_browser

        with start_browser() as browser:
            ready = sorted(load(browser, Path("page.html")) for _ in range(3))[1]
    return written, Path("page.html").stat().st_size / 1e6, ready


def report():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        growth, peak = pool.apply(_growth_over_steps)
    table(
        "A million steps",
        ["Growth of the heap in MB", "Growth of the peak"],
        [[f"{growth:.1f}", f"{peak:.0f}"]],
    )


def report_page():
    written, size, ready = _page()
    header = ["Seconds to write", "MB: under 15", "Seconds until drawn: at most 3"]
    table(
        "The page of 500 tensors and 2,000 samples",
        header,
        [[f"{written:.0f}", verdict(size, 15), verdict(ready, 3)]],
    )
