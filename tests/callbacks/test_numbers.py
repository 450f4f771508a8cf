"""The logged gradient is that of a plain PyTorch loop, under every Trainer setting."""

import random

import numpy as np
import pytest
import torch
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from torch import nn

from lightning_gradlog import GradlogWarning
from lightning_gradlog.schema import KINDS
from tests.reference import assert_rows, every, gradients, in_windows, mse, plain_loop, singly, statistics
from tests.training import Module, batches, fit, mlp, monitor, scaled, sgd, trainer


def test_sampled_steps_hold_the_gradients_of_a_plain_loop(kernel):
    data = batches(7)
    run = fit(Module(), data, monitor(every_n_steps=3), max_epochs=2)
    expected = plain_loop(mlp(), singly(data * 2))
    assert_rows(run.frame, every(3, expected["grad"]))
    assert run.frame.groupby("global_step")["epoch"].first().to_dict() == {0: 0, 3: 0, 6: 0, 9: 1, 12: 1}
    assert run.scalars["loss"].to_dict() == pytest.approx(every(3, expected["loss"]))
    norms = {step: statistics(list(named.values()))["norm"] for step, named in expected["grad"].items()}
    assert run.scalars["grad_norm"].to_dict() == pytest.approx(every(3, norms))


@pytest.mark.parametrize("guard", [True, False])
def test_accumulated_gradient_is_that_of_the_whole_window_also_in_a_short_last_one(guard):
    data = batches(8)
    run = fit(Module(), data, monitor(guard=guard, every_n_steps=2), accumulate_grad_batches=3, max_epochs=2)
    expected = plain_loop(mlp(), in_windows(data, 3) * 2, divisor=3)
    assert_rows(run.frame, every(2, expected["grad"]))
    assert run.scalars["loss"].to_dict() == pytest.approx(every(2, expected["loss"]))


def test_accumulation_follows_a_scheduler():
    data = batches(6)
    run = fit(Module(), data, monitor(), GradientAccumulationScheduler({0: 3, 1: 2, 2: 1}), max_epochs=3)
    assert_rows(run.frame, plain_loop(mlp(), [w for n in (3, 2, 1) for w in in_windows(data, n)])["grad"])


def test_the_last_window_of_data_without_a_length_is_found():
    data, watcher = batches(5), monitor()
    trainer(watcher, accumulate_grad_batches=2).fit(Module(), iter(data))
    assert_rows(watcher.frame, plain_loop(mlp(), in_windows(data, 2), divisor=2)["grad"])


@pytest.mark.parametrize(
    ("algorithm", "clip"), [("norm", nn.utils.clip_grad_norm_), ("value", nn.utils.clip_grad_value_)]
)
def test_gradients_are_logged_before_clipping(algorithm, clip):
    data = batches(4)
    run = fit(Module(), data, monitor(), gradient_clip_val=0.01, gradient_clip_algorithm=algorithm)
    assert_rows(
        run.frame, plain_loop(mlp(), singly(data), before_update=lambda n: clip(n.parameters(), 0.01))["grad"]
    )
    assert run.frame["abs_max"].min() > 0.01


def scaled_loop(windows, make_optimizer, loss=mse, **scaling):
    net, scaler, expected, scales = mlp(), torch.amp.GradScaler("cpu", **scaling), {}, {}
    optimizer = make_optimizer(net)
    for step, window in enumerate(windows):
        optimizer.zero_grad()
        for batch in window:
            with torch.autocast("cpu", torch.float16):
                value = loss(net, batch)
            if value is not None:
                scaler.scale(value / len(window)).backward()
        scales[step] = scaler.get_scale()
        expected[step] = gradients(net, divisor=scales[step])
        if value is not None:
            scaler.step(optimizer)
            scaler.update()
    return expected, scales


@pytest.mark.parametrize("fused", [False, True])
def test_the_loss_scale_is_divided_out_and_overflows_are_marked(fused, kernel):
    def adam(net):
        return torch.optim.Adam(net.parameters(), 0.01, fused=fused)

    data, scaling = batches(24), {"init_scale": 2.0**21, "growth_interval": 3}
    run = fit(Module(optimizer=adam), data, monitor(), plugins=scaled(**scaling), accumulate_grad_batches=2)
    expected, scales = scaled_loop(in_windows(data, 2), adam, **scaling)
    assert_rows(run.frame, expected)
    assert run.scalars["loss_scale"].to_dict() == scales
    skipped = {step for step, named in expected.items() if statistics(list(named.values()))["nonfinite"]}
    assert 0 < len(skipped) < len(expected)
    assert (run.frame["status"] == np.where(run.frame["global_step"].isin(skipped), "overflow", "ok")).all()
    assert run.scalars["loss"].between(0.3, 3).all()
    assert run.findings.empty


def test_an_overflow_outside_the_selection_marks_the_step_too():
    net = mlp()
    net.fc1.bias.register_hook(lambda gradient: gradient * torch.inf)
    frame = fit(Module(net), batches(1), monitor("fc2"), plugins=scaled(init_scale=8)).frame
    assert frame["status"].tolist() == ["overflow"] * 2
    assert (frame["nonfinite"] == 0).all()


def test_bfloat16_autocast():
    def loss(net, batch):
        with torch.autocast("cpu", torch.bfloat16):
            return mse(net, batch)

    data = batches(3)
    run = fit(Module(), data, monitor(), precision="bf16-mixed")
    assert_rows(run.frame, plain_loop(mlp(), singly(data), loss=loss)["grad"])


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("bf16-true", torch.bfloat16), ("16-true", torch.float16), ("64-true", torch.float64)],
)
def test_true_half_and_double_precision(precision, dtype):
    data = batches(3, dtype=dtype)
    run = fit(Module(), data, monitor(track=("grad", "weight", "update")), precision=precision)
    expected = plain_loop(mlp().to(dtype), singly(data))
    for kind in ("grad", "weight", "update"):
        assert_rows(run.frame, expected[kind], kind)


def skipping(data, skipped):
    return lambda net, batch: (
        None if any(torch.equal(batch[0], data[i][0]) for i in skipped) else mse(net, batch)
    )


def test_a_training_step_that_returns_none_leaves_the_gradients_of_the_rest_of_its_window():
    data = batches(8)
    loss = skipping(data, {1, 2, 4, 5})
    run = fit(Module(loss=loss), data, monitor(), accumulate_grad_batches=2)
    expected = plain_loop(mlp(), in_windows(data, 2), loss=loss)
    assert_rows(run.frame, expected["grad"])
    assert run.scalars["loss"].to_dict() == pytest.approx(expected["loss"], nan_ok=True)


def test_a_window_that_ends_in_none_is_still_unscaled():
    data = batches(4)
    loss = skipping(data, {1})
    run = fit(Module(loss=loss), data, monitor(), accumulate_grad_batches=2, plugins=scaled(init_scale=64))
    assert_rows(run.frame, scaled_loop(in_windows(data, 2), sgd, loss, init_scale=64)[0])


def test_a_window_that_the_module_cuts_short_leaves_nothing_behind():
    class Impatient(Module):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 3 else None

    data, module = batches(6), Impatient()
    run = fit(module, data, monitor("fc1", track=("grad", "input")), accumulate_grad_batches=2, max_epochs=2)
    expected = plain_loop(mlp(), [data[:2]] * 2)
    assert run.scalars["loss"].to_dict() == pytest.approx(expected["loss"])
    assert_rows(run.frame, {step: {"net.fc1": [x for x, _ in data[:2]]} for step in (0, 1)}, "input")
    assert not module.net.fc1._forward_pre_hooks


def test_lbfgs_is_logged_at_the_first_evaluation_of_each_step():
    def lbfgs(net):
        return torch.optim.LBFGS(net.parameters(), 0.1, max_iter=4)

    data, net, grads, updates = batches(3), mlp(), {}, {}
    optimizer = lbfgs(net)
    for step, batch in enumerate(data):

        def closure(step=step, batch=batch):
            optimizer.zero_grad()
            (loss := mse(net, batch)).backward()
            grads.setdefault(step, gradients(net))
            return loss

        before = {name: p.detach().double() for name, p in net.named_parameters(prefix="net")}
        optimizer.step(closure)
        updates[step] = {name: p.double() - before[name] for name, p in net.named_parameters(prefix="net")}
    frame = fit(Module(optimizer=lbfgs), data, monitor(track=("grad", "update", "input"))).frame
    assert_rows(frame, grads)
    assert_rows(frame, updates, "update")
    assert frame.query("kind == 'input' and name == 'net.fc1'")["numel"].tolist() == [20] * 3


@pytest.mark.parametrize(
    "settings", [{}, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.1}, {"scaled": True}]
)
def test_training_is_bit_identical_with_the_monitor_random_state_included(settings, kernel):
    def train(*callbacks):
        seed_everything(3, verbose=False)
        net = nn.Sequential(
            nn.utils.parametrizations.spectral_norm(nn.Linear(4, 8)),
            nn.BatchNorm1d(8),
            nn.ReLU(inplace=True),
            nn.Dropout(),
            nn.Linear(8, 3),
        )
        options = {"plugins": scaled()} if "scaled" in settings else settings
        fit(
            Module(net, optimizer=lambda n: torch.optim.Adam(n.parameters())),
            batches(9),
            *callbacks,
            **options,
        )
        return net.state_dict(), (torch.rand(1).item(), np.random.rand(), random.random())

    weights, draws = train()
    watched, watched_draws = train(
        monitor(track=KINDS, every_n_steps=2, excel=True, save_tensors="*", verbose=True)
    )
    assert watched_draws == draws
    assert all(torch.equal(weights[name], watched[name]) for name in weights)


def test_a_fault_in_the_monitor_stops_the_log_and_not_the_training():
    class Unreadable(torch.Tensor):
        def numel(self):
            raise RuntimeError("no size")

    class Odd(Module):
        def backward(self, loss):
            loss.backward()
            if self.global_step == 2:
                self.net.fc1.bias.grad = self.net.fc1.bias.grad.as_subclass(Unreadable)

    module = Odd()
    with pytest.warns(GradlogWarning, match="logging has stopped.*no size"):
        run = fit(module, batches(5), monitor())
    assert module.global_step == 5
    assert run.wide("rms").index.tolist() == [0, 1]
