"""Kill training at seeded random moments, and check the log after each kill and after a resume.

For a longer check than the tests make: python -m tests.storage.crashing 100
"""

import itertools
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import pandas as pd
import torch
from lightning.pytorch import Callback
from openpyxl import load_workbook
from torch import nn

from lightning_gradlog import read
from tests.training import Module, batches, fit, monitor, seeded

STEPS, FLUSH_EVERY = 40, 2


class Marks(Callback):
    """Tells the parent how far training is, and saves checkpoints that a kill cannot tear."""

    def __init__(self, folder, step):
        self.folder, self.step = folder, step

    def on_train_batch_end(self, trainer, *_):
        self.step.value = trainer.global_step
        if trainer.global_step % 8 == 2:
            trainer.save_checkpoint(self.folder / "draft.ckpt")
            os.replace(self.folder / "draft.ckpt", self.folder / "last.ckpt")


def train(folder, step):
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    net = seeded(lambda: nn.Sequential(*(nn.Linear(4, 4) for _ in range(5)), nn.Linear(4, 3)))
    watcher = monitor(dirpath=folder / "log", flush_every_n_steps=FLUSH_EVERY, excel=True)
    checkpoint = next(folder.glob("last.ckpt"), None)
    with redirect_stdout(None):
        fit(Module(net), batches(1) * STEPS, watcher, Marks(folder, step), ckpt_path=checkpoint)


def run(folder, kill_after=None, delay=0.0):
    """Train in a new process, and kill it `delay` seconds after a step. Returns the steps it had done."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.training", "lightning_gradlog.tensors.kernel_numba"])
    step = context.Value("i", 0, lock=False)
    process = context.Process(target=train, args=(folder, step))
    process.start()
    if kill_after is not None:
        while step.value < kill_after and process.is_alive():
            time.sleep(0.001)
        time.sleep(delay)
        process.kill()
    process.join(120)
    assert process.exitcode in (0, -9)
    return step.value


def check_rounds(root, rounds, seed=0):
    """Returns how many kills left a half-written file behind."""
    run(root / "whole")
    whole, chance, torn = read(root / "whole/log"), random.Random(seed), 0
    for number in range(rounds):
        folder = root / str(number)
        done = run(folder, kill_after=chance.randrange(3, STEPS - 4), delay=chance.uniform(0, 0.05))
        flushed = done - done % FLUSH_EVERY
        torn += any(folder.glob("log/.*.tmp")) or not (folder / "log/gradients.csv").read_text().endswith(
            "\n"
        )

        frame = read(folder / "log").frame
        pd.testing.assert_frame_equal(frame, whole.frame[: len(frame)])
        assert len(frame) >= len(whole.frame.query(f"global_step < {flushed}"))
        sheet = load_workbook(folder / "log/gradients.xlsx")["grad rms"]
        assert [row[0] for row in itertools.islice(sheet.values, 1, 3)] == [0, 1]

        run(folder)
        pd.testing.assert_frame_equal(read(folder / "log").frame, whole.frame)
        pd.testing.assert_frame_equal(read(folder / "log").scalars, whole.scalars)
        assert not list(folder.glob("log/.*"))
    return torn


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torn = check_rounds(Path(scratch), int(sys.argv[1]))
    print(f"{sys.argv[1]} rounds passed; {torn} of the kills fell in the middle of writing a file")
