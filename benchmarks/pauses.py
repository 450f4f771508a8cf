"""How long a large log holds up the training, and what it costs to open."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from zlib import crc32

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader

from benchmarks.timing import quietly, seconds, table, verdict
from lightning_gradlog import GradientMonitor

LONGEST_PAUSE = 0.5
ROWS = Path("log/gradients.csv")


class Tensors(LightningModule):
    def __init__(self, count):
        super().__init__()
        self.weights = nn.ParameterList(torch.randn(4) for _ in range(count))

    def training_step(self, batch, batch_idx):
        return (torch.cat(list(self.weights)) - batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Timed(GradientMonitor):
    """Its third batch ends with a checkpoint and an exception. Each of the others ends with a flush."""

    def __init__(self):
        super().__init__(dirpath="log", every_n_steps=1, flush_every_n_steps=1)
        self.times, self.batches = {}, 0

    def time(self, label, hook, *arguments):
        self.times[label] = max(self.times.get(label, 0), seconds(lambda: hook(*arguments)))

    def on_train_start(self, *arguments):
        self.time("start", super().on_train_start, *arguments)

    def on_train_batch_end(self, trainer, *arguments):
        self.time("flush", super().on_train_batch_end, trainer, *arguments)
        self.batches += 1
        if self.batches == 3:
            self.time("checkpoint", self.state_dict)
            trainer.save_checkpoint("last.ckpt")
            raise InterruptedError

    def on_exception(self, *arguments):
        self.time("exception", super().on_exception, *arguments)
        self.times["workbook"] = -time.perf_counter()


def fit(tensors, monitor, checkpoint=None):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    trainer = Trainer(callbacks=[monitor], accelerator="cpu", max_epochs=1, **quiet)
    with quietly(), suppress(InterruptedError):
        trainer.fit(Tensors(tensors), DataLoader(torch.rand(10)), ckpt_path=checkpoint)
    return monitor


def lengthen(tensors, steps):
    """Make the log and its checkpoint as a run of so many steps would have left them."""
    header, *lines = ROWS.read_bytes().splitlines(keepends=True)
    rests, crc = [line.partition(b",")[2] for line in lines[:tensors]], crc32(header)
    with ROWS.open("wb") as file:
        file.write(header)
        for step in range(steps):
            block = (start := b"%d," % step) + start.join(rests)
            crc = crc32(block, crc)
            file.write(block)
    checkpoint = torch.load("last.ckpt", weights_only=False)
    [state] = checkpoint["callbacks"].values()
    state["log"]["known"][".csv"] |= {"size": ROWS.stat().st_size, "crc": crc}
    progress = checkpoint["loops"]["fit_loop"]["epoch_loop.automatic_optimization.optim_progress"]
    progress["optimizer"]["step"]["total"] = {"ready": steps, "completed": steps}
    torch.save(checkpoint, "last.ckpt")


def show():
    """The seconds and the peak megabytes of `gradlog show`, in a process of its own."""
    script = (
        "import lightning_gradlog.cli as c; c.main(['show', 'log']); print(open('/proc/self/status').read())"
    )
    start = time.perf_counter()
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    peak = output.partition("VmHWM:")[2].split()[:1] or ["nan"]
    return time.perf_counter() - start, float(peak[0]) / 1e3


def measure(tensors, steps):
    fit(tensors, Timed())
    lengthen(tensors, steps)
    times = fit(tensors, Timed(), "last.ckpt").times
    workbook = times["workbook"] + time.perf_counter()
    shown, peak = show()
    with ROWS.open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(b",,,,")
    damaged, _ = show()
    shutil.rmtree("log")
    pauses = (verdict(times[label], LONGEST_PAUSE) for label in ("flush", "checkpoint", "exception"))
    others = (f"{figure:.1f}" for figure in (times["start"], workbook, shown, damaged))
    return [f"{tensors * steps / 1e6:g}M rows of {tensors:,} tensors", *pauses, *others, f"{peak:.0f}"]


def mistyped():
    model, monitor = Tensors(50_000), GradientMonitor("wieghts.4*", dirpath="typo")
    trainer = Trainer(
        callbacks=[monitor], logger=False, enable_model_summary=False, enable_progress_bar=False
    )
    start = time.perf_counter()
    with suppress(ValueError):
        trainer.fit(model, DataLoader([0]))
    return time.perf_counter() - start


def report():
    header = [
        "Log",
        "Flush",
        "Checkpoint",
        "Exception",
        "Resume",
        "Last workbook",
        "`show`",
        "`show`, damaged",
    ]
    rows = [measure(*size) for size in ((1000, 1200), (1000, 12_000), (50_000, 10))]
    table(f"Seconds; the first three at most {LONGEST_PAUSE}", [*header, "`show`, MB"], rows)
    print(f"\nA fit with a mistyped pattern, at 50,000 tensors: {mistyped():.1f} s")
