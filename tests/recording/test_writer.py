"""Locked files, full disks and vanished folders cost neither rows nor the training."""

import builtins
import gc
import json
import os
import shutil
import signal
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch import nn

from lightning_gradlog import GradientRecorder, GradlogWarning, read, watch
from lightning_gradlog.recording import writer
from lightning_gradlog.storage import appending, thinning
from tests.reference import assert_rows, plain_loop, singly
from tests.training import At, Gan, Module, batches, fit, mlp, monitor

STEPS = 12


def train(*callbacks, **options):
    return fit(Module(), batches(STEPS), monitor(flush_every_n_steps=2, excel=True, **options), *callbacks)


def assert_complete(rows="log/gradients.csv", workbook="log/gradients.xlsx"):
    assert_rows(read(rows).frame, plain_loop(mlp(), singly(batches(STEPS)))["grad"])
    assert len(read(rows).scalars) == len(pd.read_excel(workbook, "grad rms", engine="openpyxl")) == STEPS


@contextmanager
def warned(*patterns):
    with pytest.warns(GradlogWarning) as caught:
        yield
    messages = [str(warning.message) for warning in caught if warning.category is GradlogWarning]
    assert len(messages) == len(patterns), messages
    for message, pattern in zip(messages, patterns, strict=True):
        assert pattern in message


@pytest.fixture
def locked(monkeypatch):
    """Files named in this set behave as on Windows while Excel has them open: readable, and no more."""
    names, real_open, real_replace = set(), open, os.replace

    def refuse(path):
        if isinstance(path, str | Path) and os.path.basename(path) in names:
            raise PermissionError(13, "The file is being used by another process", str(path))

    monkeypatch.setattr(
        builtins,
        "open",
        lambda f, mode="r", *a, **k: (mode in ("r", "rb") or refuse(f), real_open(f, mode, *a, **k))[1],
    )
    monkeypatch.setattr(os, "replace", lambda old, new: refuse(new) or real_replace(old, new))
    return names


@pytest.mark.parametrize("file", ["gradients.csv", "gradients.xlsx", "gradients.json"])
def test_a_lock_gives_one_warning_and_the_rows_follow_when_it_is_lifted(locked, file):
    with warned("open in Excel"):
        train(At(3, lambda _: locked.add(file)), At(9, lambda _: locked.clear()))
    assert_complete()


def test_a_workbook_that_stays_locked_goes_to_a_named_fallback(locked):
    with warned("open in Excel", "gradients-rescued.xlsx"):
        train(At(3, lambda _: locked.add("gradients.xlsx")))
    assert_complete(workbook="log/gradients-rescued.xlsx")


def test_a_csv_that_stays_locked_goes_to_a_named_fallback_that_a_resume_continues(locked):
    with warned("open in Excel", "gradients-rescued.csv"):
        run = train(
            At(3, lambda _: locked.add("gradients.csv")), At(10, lambda t: t.save_checkpoint("at10.ckpt"))
        )
    assert_complete("log/gradients-rescued.csv", "log/gradients-rescued.xlsx")
    with warned("opening the newest, 'gradients-rescued.csv'"):
        assert read("log").frame.equals(run.frame)
    resumed = fit(Module(), batches(STEPS), monitor(), ckpt_path="at10.ckpt", max_steps=11)
    assert resumed.frame[:40].equals(run.frame[:40])


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file sizes")
def test_a_disk_that_fills_up_in_the_middle_of_a_line():
    import resource

    limit, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def fill(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("log/gradients.csv") + 200, limit[1]))

    def free(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        assert not Path("log/gradients.csv").read_text().endswith("\n")

    try:
        with warned("File too large"):
            train(At(3, fill), At(9, free))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limit)
        signal.signal(signal.SIGXFSZ, handler)
    assert_complete()


@pytest.mark.skipif(os.name != "posix", reason="only there does an open file outlive its folder")
def test_a_vanished_folder_comes_back_with_all_its_rows():
    with warned(f"vanished. The log goes on in {os.path.abspath('log/gradients.csv')}, with all its rows"):
        train(At(5, lambda _: shutil.rmtree("log")))
    assert_complete()


@pytest.mark.skipif(os.name != "posix", reason="only there does an open file outlive its folder")
def test_a_folder_that_cannot_come_back_is_rescued_into_the_current_one():
    with warned("Cannot write", os.path.abspath("gradients-rescued.csv")):
        train(At(5, lambda _: (shutil.rmtree("log"), Path("log").touch())))
    assert_complete("gradients-rescued.csv", "gradients-rescued.xlsx")


def test_a_csv_saved_by_a_spreadsheet_during_the_run_is_left_alone_and_the_log_goes_on_beside_it():
    def save(_):
        table = pd.read_csv("log/gradients.csv")
        table.to_csv("log/gradients.csv", sep=";", decimal=",", index=False)

    with warned("changed by another program"):
        train(At(5, save))
    assert_complete("log/gradients-rescued.csv", "log/gradients-rescued.xlsx")
    assert ";" in Path("log/gradients.csv").read_text()
    assert "went on in" in json.loads(Path("log/gradients.json").read_text())["stopped_by"]


def test_a_checkpoint_from_before_a_move_resumes_the_log_that_went_on():
    saving = At(4, lambda trainer: trainer.save_checkpoint("at4.ckpt"))
    with warned("gradients.scalars.csv has vanished"):
        train(saving, At(5, lambda _: os.remove("log/gradients.scalars.csv")))
    run = fit(Module(), batches(STEPS), monitor(), ckpt_path="at4.ckpt", max_steps=6)
    assert (Path(run.path).name, run.scalars.index.tolist()) == ("gradients-rescued.csv", list(range(6)))


def test_rows_that_an_editor_saves_over_are_counted_as_lost():
    opened = []
    steps = (
        At(3, lambda _: opened.append(Path("log/gradients.csv").read_bytes())),
        At(9, lambda _: Path("log/gradients.csv").write_bytes(opened[0])),
    )
    with warned("24 earlier rows could not be recovered", "24 rows could not be kept"):
        assert train(*steps).wide("rms").index.tolist() == [0, 1, 8, 9, 10, 11]


def test_a_csv_that_is_saved_and_left_open_holds_up_nothing(locked):
    def save(_):
        Path("log/gradients.csv").write_text(Path("log/gradients.csv").read_text().replace(",", ";"))
        locked.add("gradients.csv")

    with warned("changed by another program"):
        train(At(3, save))
    assert_complete("log/gradients-rescued.csv", "log/gradients-rescued.xlsx")


@pytest.mark.parametrize("file", ["gradients.csv", "gradients.scalars.csv"])
def test_a_resume_of_a_locked_log_goes_on_in_a_copy_and_loses_nothing(locked, file):
    def resume(step):
        return fit(Module(), batches(1) * 20, monitor(), ckpt_path=f"at{step}.ckpt", max_steps=STEPS)

    saves = (
        At(step, lambda trainer: trainer.save_checkpoint(f"at{trainer.global_step}.ckpt")) for step in (4, 10)
    )
    whole = fit(Module(), batches(1) * 20, monitor(), *saves, max_steps=STEPS)
    locked.add(file)
    with warned("its copy is"):
        copy = resume(4)
    locked.clear()
    for run in (copy, resume(10)):
        assert run.frame.equals(whole.frame)
        assert run.scalars.equals(whole.scalars)


def test_a_checkpoint_carries_the_rows_that_never_reached_the_file(locked):
    def save(trainer):
        trainer.save_checkpoint("at8.ckpt")
        locked.clear()
        shutil.copytree("log", "as_killed")

    data = batches(1) * STEPS
    with warned("open in Excel"):
        whole = fit(Module(), data, monitor(), At(3, lambda _: locked.add("gradients.csv")), At(8, save))
    shutil.rmtree("log")
    os.rename("as_killed", "log")
    assert pd.read_csv("log/gradients.csv").empty
    assert fit(Module(), data, monitor(), ckpt_path="at8.ckpt").frame.equals(whole.frame)


def test_a_csv_that_is_overwritten_with_notes_costs_only_the_rows_that_it_held():
    with warned("16 earlier rows could not be recovered", "16 rows could not be kept"):
        run = train(At(5, lambda _: Path("log/gradients.csv").write_text("my notes\n")))
    assert run.wide("rms").index.tolist() == list(range(4, STEPS))


def test_with_several_ranks_samples_are_written_at_once_and_other_steps_wait(monkeypatch):
    start, opened, real_open = writer.FileWriter.__init__, [], open

    def as_with_ranks(*given, at_once):
        start(*given, at_once=True)

    def count_from_now(_):
        monkeypatch.setattr(builtins, "open", lambda *a, **k: opened.append(a[0]) or real_open(*a, **k))

    def look(_):
        monkeypatch.setattr(builtins, "open", real_open)
        assert not [path for path in opened if str(path).endswith(".steps.csv")]
        assert read("log").wide("rms").index.tolist() == [0, 5, 10]

    monkeypatch.setattr(writer.FileWriter, "__init__", as_with_ranks)
    run = fit(Module(), batches(STEPS), monitor(every_n_steps=5), At(2, count_from_now), At(11, look))
    assert opened
    assert len(run.steps) == STEPS


def test_past_the_bound_the_oldest_rows_are_dropped_and_counted(locked, monkeypatch):
    monkeypatch.setattr(appending, "MAX_UNWRITTEN_BYTES", 2000)
    with warned("open in Excel", "could not be kept"):
        train(At(2, lambda _: locked.add("gradients.csv")), At(11, lambda _: locked.clear()))
    run = read("log")
    steps = run.wide("rms").index.tolist()
    assert steps == [0, 1, *range(steps[2], STEPS)]
    assert run._contents.metadata.dropped_rows == 4 * STEPS - len(run.frame) > 0


def test_ctrl_c_right_after_a_write_does_not_write_the_rows_twice(monkeypatch):
    def interrupt(_):
        crc32 = appending.crc32

        def once(*_):
            monkeypatch.setattr(appending, "crc32", crc32)
            raise KeyboardInterrupt

        monkeypatch.setattr(appending, "crc32", once)

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit, match="1"):
        train(At(STEPS - 1, interrupt))
    signal.signal(signal.SIGINT, handler)
    assert_complete()


@pytest.mark.parametrize("small_bytes", [0, 1 << 20], ids=["in chunks", "at once"])
def test_a_long_workbook_keeps_even_steps_of_each_optimizer_the_last_and_those_of_findings(
    monkeypatch, small_bytes
):
    monkeypatch.setattr(thinning, "MAX_CELLS", 600)
    monkeypatch.setattr(thinning, "_SMALL_BYTES", small_bytes)

    class Spiky(Gan):
        def manual_backward(self, loss):
            super().manual_backward(loss * (1000 if self.global_step == 154 else 1))

    run = fit(Spiky(), batches(100), monitor(excel=True))
    sheets = pd.read_excel("log/gradients.xlsx", None, engine="openpyxl", index_col=0)
    kept = sheets["grad rms"]
    assert (
        sum(sheet.size for name, sheet in sheets.items() if name.startswith(("grad", "Scalars")))
        <= 600 + 5 * 15
    )
    assert {0, 1, 154, 198, 199} <= set(kept.index)
    for name in ("d.weight", "g.weight"):
        steps = kept[name].dropna().index.difference([*run.findings["first_step"], 198, 199])
        assert len(steps) > 10
        assert all(gap % min(steps.diff().dropna()) == 0 for gap in steps.diff().dropna())
    assert "gradlog export" in sheets["Summary"].to_csv()
    assert len(run.wide("rms")) == 200


def test_the_objects_that_a_run_holds_do_not_grow_with_its_length():
    net = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 1))

    def held_after(steps):
        for _ in range(steps):
            net.zero_grad()
            net(torch.ones(2, 4)).sum().backward()
            recorder.step(loss=1.0)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    with GradientRecorder(
        net, "2", track=("grad", "update", "output_grad"), every_n_steps=1, excel=False
    ) as recorder:
        held_after(100)
        tracemalloc.start()
        try:
            before, after = held_after(100), held_after(600)
        finally:
            tracemalloc.stop()
    assert after - before < 20_000  # The rows of these steps take 300,000 bytes.


@pytest.mark.parametrize(
    "name", ["0.10", "007", "NA", "层一", 'a,"b"', "=1+1", "+x", "-x", "@x", "'x", "a\nb"]
)
def test_names_stay_text_from_the_model_to_every_file(name):
    with GradientRecorder(net := nn.Linear(1, 1), every_n_steps=1) as recorder:
        watch(name, net(torch.ones(1))).backward()
        recorder.step(**{name: 1})
    run = read("gradlog")
    assert (list(run.wide("rms", "output")), list(run.scalars)[-1]) == ([name], name)
    plain = pd.read_csv("gradlog/gradients.csv")["name"].iloc[-1]
    assert isinstance(plain, str)
    assert plain[0] not in "=+-@"
    assert (
        pd.read_excel(
            "gradlog/gradients.xlsx",
            "output rms",
            header=None,
            dtype=object,
            na_filter=False,
            engine="openpyxl",
        ).iloc[0, 1]
        == name
    )
