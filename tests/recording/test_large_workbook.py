"""A large workbook is kept off the training's path. Here every log counts as large."""

import os
import subprocess
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import fsspec
import openpyxl
import pandas as pd
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint

from lightning_gradlog import GradientRecorder, GradlogWarning
from lightning_gradlog.recording import workbook
from lightning_gradlog.report.workbook import job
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


def wait_for(steps, path=WORKBOOK, meanwhile=lambda: None):
    """The test's own time limit ends this if they never come."""
    store, inner = fsspec.core.url_to_fs(path)
    while not (store.exists(inner) and steps_in(path) == steps):
        time.sleep(0.05)
        meanwhile()


def test_one_helper_catches_up_with_each_flush_while_the_training_stands_still(helpers):
    Path("random.py").write_text("raise SystemExit(1)")  # The helper must not import from here.
    waits = [At(step, lambda _, step=step: wait_for(list(range(step)))) for step in (2, 8)]
    fit(Module(), batches(9), monitor(excel=True, flush_every_n_steps=2), *waits)
    assert (steps_in(), len(helpers)) == (list(range(9)), 1)


def test_a_flush_during_a_write_is_met_by_another_write(monkeypatch):
    def write(*_):
        writes.append(len(writes))
        if len(writes) == 2:
            raise SystemExit
        requests[0].set()

    def listen(requested):
        requests.append(requested)
        requested.set()

    writes, requests = [], []
    monkeypatch.setattr(job, "_write", write)
    monkeypatch.setattr(job, "_listen", listen)
    with pytest.raises(SystemExit):
        job.serve(None, None, 0, ["rms"])
    assert writes == [0, 1]


def test_a_remote_workbook_is_uploaded_at_the_next_step_and_not_the_next_flush():
    def step():
        net.zero_grad()
        net(batches(1)[0][0]).sum().backward()
        recorder.step()

    net, path = mlp(), "memory://large/log/gradients.xlsx"
    options = {"dirpath": "memory://large/log", "every_n_steps": 1, "flush_every_n_steps": 10**6}
    with GradientRecorder(net, **options) as recorder:
        step()
        recorder._session.flush()
        wait_for([0], path, meanwhile=step)
        with fsspec.open(path) as file:
            assert "had not ended" in openpyxl.load_workbook(file)["Summary"]["B1"].value
    assert steps_in(path) == recorder.run.steps.index.tolist()


def test_a_helper_does_not_stay_with_the_files_that_its_log_has_left(helpers):
    def look(_):
        wait_for([0, 1, 2, 3], "log/gradients-rescued.xlsx")
        ended.extend(helper.poll() is not None for helper in helpers)

    ended, removing = [], At(3, lambda _: os.remove("log/gradients.scalars.csv"))
    with pytest.warns(GradlogWarning, match="has vanished"):
        fit(Module(), batches(5), monitor(excel=True, flush_every_n_steps=2), removing, At(4, look))
    assert ended == [True, False]


def test_on_windows_the_helper_is_set_apart_by_flags(monkeypatch):
    flags = {
        "CREATE_NEW_PROCESS_GROUP": 0x200,
        "BELOW_NORMAL_PRIORITY_CLASS": 0x4000,
        "CREATE_NO_WINDOW": 1 << 27,
    }
    monkeypatch.setattr(workbook, "subprocess", SimpleNamespace(**flags))
    monkeypatch.setattr(workbook, "sys", SimpleNamespace(platform="win32"))
    assert workbook._in_the_background() == {"creationflags": 0x8004200}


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
    arguments = *["log", "gradients"] * 2, "0", "rms"
    helper = python("-m", job.__name__, *arguments, stdin=subprocess.PIPE)
    helper.stdin.write(".")
    helper.stdin.flush()
    with open("log/gradients.json", "w"):  # This returns once the helper is reading.
        assert finish(helper, code=1) == ""
