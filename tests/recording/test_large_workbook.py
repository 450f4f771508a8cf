"""A large workbook is kept off the training's path. Here every log counts as large."""

import os
import subprocess
import threading
from pathlib import Path

import fsspec
import pandas as pd
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_gradlog import GradientRecorder, GradlogWarning
from lightning_gradlog.recording import workbook
from tests.training import At, Module, batches, finish, fit, mlp, monitor, python

WORKBOOK = "log/gradients.xlsx"


@pytest.fixture(autouse=True)
def helpers(monkeypatch):
    """The processes that are started. None is left at the end, and no thread."""
    started, threads = [], set(threading.enumerate())

    class Noted(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__(command, **options)
            started.extend([self] * ("workbook.job" in str(command)))

    monkeypatch.setattr(workbook, "_QUICK_BYTES", 0)
    monkeypatch.setattr(subprocess, "Popen", Noted)
    yield started
    assert all(helper.returncode is not None for helper in started)
    assert all(thread.daemon for thread in set(threading.enumerate()) - threads)


def steps_in(path=WORKBOOK):
    with fsspec.open(path) as file:
        return pd.read_excel(file, "grad rms", engine="openpyxl")["global_step"].tolist()


@pytest.mark.parametrize("folder", ["log", "memory://large/log"])
def test_a_helper_writes_it_during_the_run_and_the_end_makes_it_current(folder, helpers):
    Path("random.py").write_text("raise SystemExit(1)")  # The helper must not import from here.
    path, seen = f"{folder}/gradients.xlsx", []
    watcher = monitor(dirpath=folder, excel=True, flush_every_n_steps=3)
    waiting = At(3, lambda _: seen.append(helpers[0].wait(120)))
    fit(Module(), batches(8), watcher, waiting, At(5, lambda _: seen.append(steps_in(path))))
    assert (seen, len(helpers)) == ([0, [0, 1, 2]], 1)
    assert steps_in(path) == list(range(8))


def test_a_checkpoint_does_not_wait_for_it_and_flush_does(helpers):
    watcher, seen = monitor(excel=True), []

    def save(trainer):
        trainer.save_checkpoint("a.ckpt")
        seen.extend([helpers[0].poll(), os.path.exists(WORKBOOK)])
        watcher.flush()
        seen.append(steps_in())

    fit(Module(), batches(4), watcher, At(2, save))
    assert seen == [None, False, [0, 1]]


def test_after_an_exception_it_is_written_once_the_checkpoint_is_safe():
    class Saving(OnExceptionCheckpoint):
        def on_exception(self, *arguments):
            seen.append(os.path.exists(WORKBOOK))
            super().on_exception(*arguments)
            trainers.append(arguments[0])

    seen, trainers = [], []
    with pytest.raises(ZeroDivisionError):
        fit(
            Module(),
            batches(9),
            monitor(excel=True),
            monitor(excel=True, name="second"),
            At(5, lambda _: 1 / 0),
            Saving("."),
            enable_checkpointing=True,
        )
    assert (seen, steps_in()) == ([False], list(range(5)))
    assert steps_in("log/second.xlsx") == list(range(5))
    assert "LastWord" not in [type(callback).__name__ for callback in trainers[0].callbacks]


def test_at_the_end_it_is_written_after_the_last_checkpoint():
    class Saving(ModelCheckpoint):
        def on_train_end(self, *_):
            seen.append(os.path.exists(WORKBOOK))

    seen = []
    fit(Module(), batches(3), monitor(excel=True), Saving(save_top_k=0), enable_checkpointing=True)
    assert (seen, steps_in()) == ([False], [0, 1, 2])


def test_a_helper_that_fails_gives_a_warning(helpers):
    watcher = monitor(excel=True, flush_every_n_steps=2)
    with pytest.warns(GradlogWarning, match="helper process could not write"):
        fit(Module(), batches(3), watcher, At(2, lambda _: (helpers[0].kill(), helpers[0].wait())))
    assert steps_in() == [0, 1, 2]


def test_after_an_exception_in_a_plain_loop_flush_writes_it():
    net = mlp()
    recorder = GradientRecorder(net, dirpath="log")
    net(batches(1)[0][0]).sum().backward()
    recorder.step()
    with pytest.raises(ZeroDivisionError), recorder:
        raise ZeroDivisionError
    assert not os.path.exists(WORKBOOK)
    recorder.flush()
    assert steps_in() == [0]


@pytest.mark.parametrize("ending", ["with recorder: 1 / 0", "1 / 0"])
def test_after_an_exception_in_a_plain_loop_the_exit_writes_it(ending):
    script = f"""
from tests.training import *
from lightning_gradlog import GradientRecorder, GradlogWarning
from lightning_gradlog.recording import workbook
workbook._QUICK_BYTES, net = 0, mlp()
recorder = GradientRecorder(net, dirpath="log")
net(batches(1)[0][0]).sum().backward()
recorder.step()
{ending}
"""
    finish(python("-c", script), code=1)
    assert steps_in() == [0]


@pytest.mark.skipif(os.name != "posix", reason="needs named pipes")
def test_a_helper_ends_with_the_process_that_started_it():
    os.mkdir("log")
    os.mkfifo("log/gradients.json")  # Reading this never ends.
    helper = python(
        "-m", "lightning_gradlog.report.workbook.job", *["log", "gradients"] * 2, "rms", stdin=subprocess.PIPE
    )
    assert finish(helper, code=1) == ""
