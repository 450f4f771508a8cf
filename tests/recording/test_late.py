"""Steps that are judged after they are over: late ones on CUDA, and quiet ones anywhere."""

import math
import threading
import warnings
from contextlib import contextmanager

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.overrides import TorchFunctionMode

from lightning_gradlog import GradientRecorder, GradlogWarning, NonFiniteError, read
from lightning_gradlog.recording import step_queue
from lightning_gradlog.recording.session import Session
from lightning_gradlog.schema import KINDS
from tests.diagnosis.test_guard import warns_of, with_targets_times
from tests.diagnosis.trainings import Net, alarms, assert_only, examples, learner, with_change
from tests.recording.test_cost import Logging, Transfers
from tests.reference import assert_rows, every, mse, plain_loop, singly, statistics
from tests.training import At, Gan, Module, batches, fit, mlp, monitor, sgd

EVENTS = "start_batch", "before_backward", "after_backward", "before_step", "before_apply", "end_batch"


@pytest.fixture(autouse=True)
def _as_with_slow_steps(monkeypatch):
    monkeypatch.setattr(step_queue, "_LONGEST_WAIT_SECONDS", 0)


@pytest.fixture
def on(device):
    return {"accelerator": device, "devices": 1}


def assert_steps(run, data):
    expected = plain_loop(mlp(), singly(data))
    norms = [statistics(list(step.values()))["norm"] for step in expected["grad"].values()]
    assert run.steps.index.tolist() == list(range(len(data)))
    assert run.steps["total_norm"].tolist() == pytest.approx(norms, rel=1e-4)
    assert run.steps["loss"].tolist() == pytest.approx(list(expected["loss"].values()), rel=1e-4)
    return expected


@contextmanager
def noting_reads(steps, step, device):
    """On a GPU, torch itself tells of any operation that waits for it."""
    with Transfers() as transfers, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("warn")
        yield
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    if transfers.count or any("called a synchronizing" in str(each.message) for each in caught):
        steps.add(step)


@pytest.fixture
def steps_that_read(device, monkeypatch):
    steps = set()

    def watched(method):
        def run(own, *args, **kwargs):
            step = own._schedule.step - (method.__name__ in ("before_apply", "end_batch"))
            with noting_reads(steps, step, device):
                method(own, *args, **kwargs)

        return run

    for name in EVENTS:
        monkeypatch.setattr(Session, name, watched(getattr(Session, name)))
    return steps


@pytest.mark.parametrize(
    ("module", "watch", "options", "samples"),
    [
        (Logging, {}, {"gradient_clip_val": 0.1}, {0, 30}),
        (Logging, {"include": "fc1", "track": KINDS, "stats": "cosine"}, {"gradient_clip_val": 0.1}, {0, 30}),
        (Module, {}, {"accumulate_grad_batches": 2}, {0}),
        (Gan, {}, {}, {0, 1, 60, 61}),
    ],
)
def test_only_samples_wait_for_the_device(steps_that_read, on, module, watch, options, samples):
    watcher = monitor(every_n_steps=30, flush_every_n_steps=7, **watch)
    run = fit(module(), batches(35), watcher, **on, **options)
    assert steps_that_read == samples
    assert run.steps["total_norm"].notna().all()


def test_a_plain_loop_waits_only_in_samples_too(steps_that_read, device):
    net, data = mlp().to(device), batches(12)
    with GradientRecorder(net, optimizer=(optimizer := sgd(net)), every_n_steps=8, excel=False) as recorder:
        for batch in data:
            optimizer.zero_grad()
            (loss := mse(net, [tensor.to(device) for tensor in batch])).backward()
            recorder.step(loss=loss)
            optimizer.step()
    assert steps_that_read == {0, 8}
    assert_steps(recorder.run, data)


def test_numbers_are_read_only_after_their_copy_has_arrived_and_during_the_next_step(as_on_cuda, monkeypatch):
    queue, waits, module = [], [], Module()

    class SlowCopies(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ == "copy_" and kwargs == {"non_blocking": True}:
                queue.append((args[0].fill_(math.nan), args[1].clone()))
                return args[0]
            return function(*args, **kwargs or {})

    class Event:
        def record(self, stream):
            self.step, self.copy = module.global_step, queue.pop()

        def synchronize(self):
            self.copy[0].copy_(self.copy[1])
            waits.append(module.global_step - self.step)

    monkeypatch.setattr(torch.cpu, "Event", Event)
    with SlowCopies():
        run = fit(module, batches(12), monitor(every_n_steps=5))
    # In steps done since the copy. A quiet step is read when the next has ended, or before it is sampled.
    assert waits == [1, 2, 2, 2, 1, 1, 2, 2, 2, 1, 1, 1]
    assert_rows(run.frame, every(5, assert_steps(run, batches(12))["grad"]))


def test_a_late_nan_keeps_its_step_and_its_batch_and_is_told_in_the_next_step(on):
    told, data = [], with_targets_times({7: math.nan}, 12)
    counts = [At(n, lambda _: told.append(sum(w.category is GradlogWarning for w in caught))) for n in (8, 9)]
    with pytest.warns(GradlogWarning, match="nonfinite") as caught:
        run = fit(Module(), data, monitor(every_n_steps=10), *counts, **on)
    assert told == [0, 1]
    assert_only(
        list(run.findings.itertuples()), "nonfinite", "", "At step 7 (epoch 0, batch 7)", "in batch[1]."
    )
    assert run.steps["nonfinite"].tolist() == [False] * 7 + [True] * 5
    assert run.frame["global_step"].unique().tolist() == [0, 10]


@pytest.mark.parametrize("cause", ["forward", "weights"])
def test_a_late_nan_names_both_causes_that_can_no_longer_be_told_apart(on, cause):
    factor, data = [1.0], [(*batch, torch.tensor([-math.inf])) for batch in examples(6)]  # With a mask.
    spoil = {
        "forward": lambda _: factor.append(math.nan),
        "weights": lambda trainer: trainer.lightning_module.net.c.weight.data.fill_(math.nan),
    }
    found = alarms(learner(Net(with_change(lambda x: x * factor[-1]))), data, At(4, spoil[cause]), **on)
    assert_only(
        found, "nonfinite", "", "At step 4", "in the forward pass, or the optimizer's last step", '"raise"'
    )


def test_raise_still_stops_before_the_update(on):
    data, module, untouched = with_targets_times({7: math.nan}, 9), Module(), mlp()
    with pytest.raises(NonFiniteError, match="At step 7"):
        fit(module, data, monitor(every_n_steps=50, on_nonfinite="raise"), **on)
    plain_loop(untouched, singly(data[:7]))
    torch.testing.assert_close(module.net.cpu().state_dict(), untouched.state_dict())
    assert read("log").frame["global_step"].unique().tolist() == [0, 7]


@pytest.fixture(params=["late", "quiet"])
def waiting(request, monkeypatch):
    """Options for a Trainer whose steps wait, for one reason or the other."""
    monkeypatch.setattr(step_queue, "_LONGEST_WAIT_SECONDS", math.inf)
    return request.getfixturevalue("on") if request.param == "late" else {}


def test_checkpoints_flushes_and_the_live_run_take_in_the_waiting_steps(waiting):
    watcher, seen = monitor(every_n_steps=50), []
    saver = ModelCheckpoint("saved", "{step}", save_top_k=-1, every_n_train_steps=6)
    looks = [
        At(6, lambda _: seen.append(len(read("log").steps))),
        At(8, lambda _: seen.append(len(watcher.run.steps))),
        At(10, lambda _: (watcher.flush(), seen.append(len(read("log").steps)))),
    ]
    whole = fit(Module(), batches(1) * 15, watcher, saver, *looks, enable_checkpointing=True, **waiting)
    assert seen == [6, 8, 10]
    resumed = fit(
        Module(), batches(1) * 15, monitor(every_n_steps=50), ckpt_path="saved/step=6.ckpt", **waiting
    )
    assert_steps(resumed, batches(1) * 15)
    assert resumed._contents.metadata.tallies == whole._contents.metadata.tallies


def test_an_exception_takes_in_the_waiting_steps(waiting):
    with pytest.raises(ZeroDivisionError):
        fit(Module(), batches(9), monitor(every_n_steps=50), At(7, lambda _: 1 / 0), **waiting)
    assert_steps(read("log"), batches(7))


def test_a_nan_in_the_very_last_step_is_found(waiting):
    with warns_of("nonfinite"):
        run = fit(Module(), with_targets_times({5: math.nan}, 6), monitor(every_n_steps=50), **waiting)
    assert run.findings["first_step"].tolist() == [5]


def test_another_thread_reads_the_run_without_judging_anything(waiting):
    watcher, seen = monitor(every_n_steps=50), []

    def look(_):
        (thread := threading.Thread(target=lambda: seen.append(len(watcher.run.steps)))).start()
        thread.join()

    assert_steps(fit(Module(), batches(9), watcher, At(8, look), **waiting), batches(9))
    assert seen[0] < 8


@pytest.mark.parametrize("fault", ["hangs", "has failed"])
def test_after_an_exception_a_device_that_does_not_answer_costs_only_the_last_step(
    as_on_cuda, monkeypatch, fault
):
    def fail(trainer):
        monkeypatch.setattr(torch.cpu.Event, "query", lambda _: False if fault == "hangs" else 1 / 0)
        monkeypatch.setattr(torch.cpu.Event, "synchronize", lambda _: pytest.fail("This would never return."))
        raise KeyError("Another rank has left.")

    monkeypatch.setattr(step_queue, "_PATIENCE_SECONDS", 0.05)
    with pytest.raises(KeyError):
        fit(Module(), batches(9), monitor(every_n_steps=50), At(7, fail))
    assert_steps(read("log"), batches(6))
