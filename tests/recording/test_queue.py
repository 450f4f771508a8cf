"""How long steps wait in the queue must change nothing in the log."""

import math
import shutil
import warnings
from types import SimpleNamespace

import pytest
import torch
from lightning.pytorch.callbacks import GradientAccumulationScheduler

from lightning_gradlog import GradientNoise, GradientRecorder, GradlogWarning, read
from lightning_gradlog.recording import step_queue
from lightning_gradlog.recording.logbook import Logbook
from lightning_gradlog.recording.measurer import Measurer
from tests.diagnosis.test_guard import root_of_zero_if_marked, twice_sick, with_targets_times
from tests.reference import mse
from tests.training import At, Module, batches, fit, mlp, monitor, sgd


class Chatty(Module):
    """It logs in several hooks, and some metrics only now and then."""

    def training_step(self, batch, batch_idx):
        self.log("always", loss := super().training_step(batch, batch_idx))
        if batch_idx % 9 == 0:
            self.log("rarely", float(batch_idx))
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx % 4 == 0:
            self.log("afterwards", float(batch_idx))

    def validation_step(self, batch):
        self.log("validation", self.loss(self.net, batch))

    def configure_optimizers(self):
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer := sgd(self.net), 0.99)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Moody(Module):
    """It skips a batch, leaves a layer out of another, cuts an epoch short and stops clearing gradients."""

    def training_step(self, batch, batch_idx):
        if batch_idx == 27:
            return self.net.fc1(batch[0]).square().mean()
        return None if batch_idx == 17 else super().training_step(batch, batch_idx)

    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 37 else None

    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if self.global_step < 64:
            optimizer.zero_grad()


def thawing():
    def thaw(trainer):
        trainer.optimizers[0].add_param_group({"params": net.fc1.requires_grad_(True).parameters()})

    (net := mlp()).fc1.requires_grad_(False)
    freeze = At(15, lambda _: net.fc2.bias.requires_grad_(False))
    return Module(net, optimizer=lambda net: sgd(net.fc2)), batches(70), freeze, At(24, thaw)


def train(module, data, *callbacks, watch=None, **options):
    return fit(module, data, monitor(**{"every_n_steps": 32} | (watch or {})), *callbacks, **options)


def plain_loop():
    net = twice_sick().net
    with GradientRecorder(net, optimizer=(optimizer := sgd(net)), every_n_steps=32, excel=False) as recorder:
        for index, batch in enumerate(with_targets_times({41: 100, 75: math.nan}, 80)):
            optimizer.zero_grad()
            (loss := mse(net, batch)).backward()
            recorder.step(loss=loss if index != 15 else None, batch_idx=index, size=float(index))
            torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
            optimizer.step()
    return recorder.run


def crashing():
    def loss(net, batch):
        return (
            torch.distributions.Normal(net(batch[0]) + batch[1], 1, validate_args=True).mean.square().mean()
        )

    shutil.rmtree("log", ignore_errors=True)
    with pytest.raises(ValueError, match="invalid values"):
        train(Module(loss=loss), with_targets_times({47: math.nan}, 50))
    return read("log")


def spike_as_the_window_moves_on():
    """The norms fall a hundredfold at step 200. Step 249 is the first that need not exceed the old ones."""
    net = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(net.weight)
    with GradientRecorder(net, every_n_steps=1000, flush_every_n_steps=1000, excel=False) as recorder:
        for size in [100] * 200 + [1] * 48 + [10, 50] + [1] * 9:
            net.zero_grad()
            (size * net.weight.sum()).backward()
            recorder.step()
    assert recorder.frame["global_step"].tolist() == [0, 249]
    return recorder.run


SPIKY = with_targets_times({41: 100, 44: 30, 99: 1000, 130: math.nan}, 135)
TRAININGS = {
    "findings": lambda: train(twice_sick(), SPIKY, gradient_clip_val=0.5),
    "backward NaN": lambda: train(Module(loss=root_of_zero_if_marked), with_targets_times({45: 0}, 50)),
    "metrics": lambda: train(
        Chatty(), SPIKY[:47], validation=batches(1), val_check_interval=13, max_epochs=2
    ),
    "odd batches": lambda: train(Moody(), batches(40), max_epochs=3),
    "a pattern": lambda: train(
        Module(), SPIKY[:60], watch={"include": "fc2", "track": ("grad", "update", "output")}
    ),
    "thawing": lambda: train(*thawing()),
    "accumulation": lambda: train(
        Module(), batches(17), GradientAccumulationScheduler({1: 2, 2: 1}), max_epochs=4
    ),
    "LBFGS": lambda: train(
        Module(optimizer=lambda net: torch.optim.LBFGS(net.parameters(), 0.1, 2)), batches(40)
    ),
    "a crash": crashing,
    "noise": lambda: train(Module(), batches(40), GradientNoise(std=0.01)),
    "plain loop": plain_loop,
    "a late spike": spike_as_the_window_moves_on,
}


def outcome(training):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run = training()
    tables = {
        name: getattr(run, name).to_csv()
        for name in ("frame", "scalars", "steps", "findings", "parameters", "checks")
    }
    told = [str(each.message) for each in caught if each.category is GradlogWarning]
    return tables | {"warnings": told, "tallies": repr(run._contents.metadata.tallies)}


@pytest.fixture
def lengths(monkeypatch):
    """Of the queue, each time that it is drained."""
    found, judge = [], Logbook.judge

    def counted(own, **how):
        found.append(len(own.queue.steps))
        judge(own, **how)

    monkeypatch.setattr(Logbook, "judge", counted)
    return found


@pytest.mark.parametrize("name", TRAININGS)
def test_the_log_and_the_warnings_are_those_of_steps_that_do_not_wait(name, lengths, monkeypatch):
    monkeypatch.setattr(step_queue, "_LONGEST_WAIT_SECONDS", math.inf)
    after_waiting = outcome(TRAININGS[name])
    assert max(lengths) >= 8
    lengths.clear()
    monkeypatch.setattr(step_queue, "_LONGEST_WAIT_SECONDS", 0)
    assert after_waiting == outcome(TRAININGS[name])
    assert max(lengths) <= 2


@pytest.mark.parametrize(("seconds", "most"), [(1.0, 2), (0.07, 5), (0.0, 50)])
def test_steps_wait_for_a_quarter_of_a_second_or_50_steps_at_most(lengths, monkeypatch, seconds, most):
    now = [1.0]
    monkeypatch.setattr(step_queue, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def slow(net, batch):
        now[0] += seconds
        return mse(net, batch)

    fit(Module(loss=slow), batches(1) * 301, monitor(every_n_steps=1000))
    assert max(lengths) == most


def test_a_flush_from_within_our_own_work_is_made_up_for_in_the_same_step(monkeypatch):
    watcher, measure, on_disk = monitor(), Measurer.measure, []

    def interrupted(own, *arguments):
        if own.schedule.step == 2:
            watcher.flush()
        return measure(own, *arguments)

    monkeypatch.setattr(Measurer, "measure", interrupted)
    fit(Module(), batches(5), watcher, At(4, lambda _: on_disk.extend(read("log").frame["global_step"])))
    assert on_disk == [0] * 4 + [1] * 4 + [2] * 4


def test_a_checkpoint_from_within_our_own_work_keeps_the_waiting_steps(monkeypatch):
    """As when SLURM's signal arrives while a gradient is measured."""
    module, data, measure = Module(), batches(1) * 9, Measurer.measure

    def interrupted(own, *arguments):
        if module.global_step == 8:
            module.trainer.save_checkpoint("requeue.ckpt")
        return measure(own, *arguments)

    monkeypatch.setattr(step_queue, "_LONGEST_WAIT_SECONDS", math.inf)
    with monkeypatch.context() as patch:
        patch.setattr(Measurer, "measure", interrupted)
        whole = train(module, data)
    resumed = train(Module(), data, ckpt_path="requeue.ckpt")
    assert resumed.steps["total_norm"].to_dict() == whole.steps["total_norm"].to_dict()
    assert resumed._contents.metadata.tallies[0].norms == whole._contents.metadata.tallies[0].norms
