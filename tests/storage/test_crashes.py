"""Real processes, real signals."""

import os
import signal
from pathlib import Path

import pandas as pd
import pytest

from lightning_gradlog import read
from tests.reference import assert_rows, plain_loop, singly
from tests.training import At, Module, batches, finish, fit, mlp, monitor, python

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def assert_complete(steps):
    assert_rows(read("log").frame, plain_loop(mlp(), singly(batches(steps)))["grad"])
    sheet = pd.read_excel("log/gradients.xlsx", "grad rms", engine="openpyxl")
    assert sheet["global_step"].tolist() == list(range(steps))


def test_after_an_exception_every_sampled_step_is_in_the_csv_and_the_workbook():
    with pytest.raises(ZeroDivisionError, match="zero"):
        fit(Module(), batches(9), monitor(excel=True), At(5, lambda _: 1 / 0))
    assert_complete(5)


@pytest.mark.parametrize(("number", "steps"), [(signal.SIGINT, 5), (signal.SIGTERM, 6)])
def test_after_a_signal_every_sampled_step_is_in_the_csv_and_the_workbook(number, steps):
    """Lightning lets the batch finish after SIGTERM."""
    script = f"""
import os, signal
from tests.training import *
signal.signal(signal.SIGINT, signal.default_int_handler)
fit(Module(), batches(9), monitor(excel=True), At(5, lambda _: os.kill(os.getpid(), {int(number)})))
"""
    finish(python("-c", script), code=None)
    assert_complete(steps)


def test_kills_at_random_moments_lose_no_flush_and_a_resume_mends_the_log():
    assert "12 rounds passed" in finish(python("-m", "tests.storage.crashing", 12))


def test_jobs_that_start_together_in_one_folder_each_get_a_log():
    script = """
import multiprocessing
from tests.training import *
class Together(Callback):
    def on_train_start(self, *_):
        gate.wait()
context = multiprocessing.get_context("fork")
gate = context.Barrier(4)
jobs = [context.Process(target=fit, args=(Module(), batches(n), Together(), monitor())) for n in (3, 4, 5, 6)]
[job.start() for job in jobs]
[job.join() for job in jobs]
"""
    finish(python("-c", script))
    runs = sorted((read(path) for path in Path("log").glob("*.json")), key=lambda run: len(run.frame))
    for run, steps in zip(runs, (3, 4, 5, 6), strict=True):
        assert_rows(run.frame, plain_loop(mlp(), singly(batches(steps)))["grad"])
