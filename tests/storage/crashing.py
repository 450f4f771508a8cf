"""Signal and kill training at seeded random moments, and check the log after each kill and a resume.

For a longer check than the tests make: python -m tests.storage.crashing 1000 [SEED]
"""

import logging
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import torch
from lightning.pytorch import Callback
from openpyxl import load_workbook
from torch import nn

from lightning_gradlog import GradlogWarning, read
from tests.training import Module, fit, monitor

STEPS, FLUSH_EVERY = 10, 2


class Marks(Callback):
    """Tells the parent how far training is, and saves checkpoints that a kill cannot tear.

    It saves in a signal handler too, as Lightning does when SLURM asks for a requeue.
    """

    def __init__(self, folder, step, timer):
        self.folder, self.step, self.timer, self.is_saving = folder, step, timer, False

    def on_train_start(self, trainer, *_):
        signal.signal(signal.SIGALRM, lambda *_: self.on_signal(trainer))
        self.set_timer()

    def on_train_batch_end(self, trainer, *_):
        self.step.value = trainer.global_step
        if trainer.global_step % 4 == 2:
            self.save(trainer)

    def on_train_end(self, *_):
        self.timer = None
        signal.setitimer(signal.ITIMER_REAL, 0)

    def on_signal(self, trainer):
        self.save(trainer)
        self.set_timer()

    def set_timer(self):
        if self.timer:
            signal.setitimer(signal.ITIMER_REAL, self.timer.uniform(0.001, 0.02))

    def save(self, trainer):
        if not self.is_saving and trainer.global_step < STEPS:  # A resume must have a step to take.
            self.is_saving = True
            trainer.save_checkpoint(self.folder / "draft.ckpt")
            os.replace(self.folder / "draft.ckpt", self.folder / "last.ckpt")
            self.is_saving = False


class Counting(Module):
    """Its loss depends only on the step, as a signal can save weights that are one step further."""

    def training_step(self, batch, batch_idx):
        weights = enumerate(self.parameters(), 1)
        return sum(n * self.global_step * (p - p.detach() + 1).sum() for n, p in weights)


def has_workbook(folder):
    """Only each fourth round has. It takes so much of the time that few signals would land elsewhere."""
    return not folder.name.isdigit() or int(folder.name) % 4 == 0


def workbook_steps(folder):
    book = load_workbook(folder / "log/gradients.xlsx")
    return [row[0] for row in book["grad rms"].values][1:] if "grad rms" in book else []


def train(folder, step, seed):
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", GradlogWarning)
    torch.set_num_threads(1)
    net = nn.Sequential(*(nn.Linear(4, 4) for _ in range(6)))
    watcher = monitor(dirpath=folder / "log", flush_every_n_steps=FLUSH_EVERY, excel=has_workbook(folder))
    marks = Marks(folder, step, None if seed is None else random.Random(seed))
    checkpoint = next(folder.glob("last.ckpt"), None)
    with redirect_stdout(None):
        fit(Counting(net), [0] * 2 * STEPS, watcher, marks, ckpt_path=checkpoint, max_steps=STEPS)


def run(folder, seed=None, kill_after=None, delay=0.0):
    """Train in a new process, and kill it `delay` seconds after a step. Returns the steps it had done."""
    context = multiprocessing.get_context("fork")
    step = context.Value("i", 0, lock=False)
    process = context.Process(target=train, args=(folder, step, seed))
    process.start()
    if kill_after is not None:
        while step.value < kill_after and process.is_alive():
            time.sleep(0.001)
        time.sleep(delay)
        process.kill()
    process.join(60)
    code = process.exitcode
    process.kill()
    assert code in (0, -9), f"{folder} ended with {code}"
    return step.value


def check_rounds(root, rounds, seed=0):
    """Returns how many kills left a half-written file behind."""
    train(root / "whole", SimpleNamespace(), None)  # In this process, so that the others start warm.
    whole, chance, torn = read(root / "whole/log"), random.Random(seed), 0
    for number in range(rounds):
        folder = root / str(number)
        done = run(
            folder, chance.random(), kill_after=chance.randrange(3, STEPS - 1), delay=chance.uniform(0, 0.02)
        )
        flushed = done - done % FLUSH_EVERY
        torn += any(folder.glob("log/.*.tmp")) or not (folder / "log/gradients.csv").read_text().endswith(
            "\n"
        )

        frame = read(folder / "log").frame
        pd.testing.assert_frame_equal(frame, whole.frame[: len(frame)])
        assert len(frame) >= len(whole.frame.query(f"global_step < {flushed}"))
        if has_workbook(folder):  # It may lag, but it opens.
            steps = workbook_steps(folder)
            assert steps == list(range(len(steps)))

        run(folder, chance.random())
        resumed = read(folder / "log")
        pd.testing.assert_frame_equal(resumed.frame, whole.frame)
        pd.testing.assert_frame_equal(resumed.scalars, whole.scalars)
        pd.testing.assert_series_equal(resumed.steps["total_norm"], whole.steps["total_norm"])
        assert resumed._contents.metadata.tallies[0].norms == whole._contents.metadata.tallies[0].norms
        assert not has_workbook(folder) or workbook_steps(folder) == list(range(STEPS))
        assert not list(folder.glob("log/.*")), os.listdir(folder / "log")
        shutil.rmtree(folder)
    return torn


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torn = check_rounds(Path(scratch), *map(int, sys.argv[1:]))
    print(f"{sys.argv[1]} rounds passed; {torn} of the kills fell in the middle of writing a file")
