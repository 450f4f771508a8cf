"""`Run.steps`, against a plain loop in float64."""

import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_gradlog import GradientNoise, GradientRecorder, NonFiniteError, read
from tests.reference import in_windows, mse, plain_loop, singly, statistics
from tests.training import ROOT, At, Gan, Module, batches, exactly_scaled, fit, mlp, monitor, sgd

DATA = batches(11)
CLIP = 0.7


def norm(gradients, part=""):
    return statistics([g for name, g in gradients.items() if part in name])["norm"]


def reference(windows, clip=None, **options):
    """By step: the loss, the total norm, the norm of `fc1`, and the total norm after `clip`."""
    applied = []

    def before_update(net):
        if clip:
            clip(net.parameters())
        applied.append(statistics([p.grad for p in net.parameters()])["norm"])

    doubles = [[[tensor.double() for tensor in batch] for batch in window] for window in windows]
    log = plain_loop(mlp().double(), doubles, before_update=before_update, **options)
    gradients = log["grad"].values()
    figures = {"loss": log["loss"].values(), "total_norm": map(norm, gradients), "applied_norm": applied}
    figures["grad_norm"] = (norm(each, "fc1") for each in gradients)
    return pd.DataFrame({name: list(values) for name, values in figures.items()})


def by_norm(parameters):
    nn.utils.clip_grad_norm_(parameters, CLIP)


def by_value(parameters):
    nn.utils.clip_grad_value_(parameters, 0.05)


def assert_close(steps, expected):
    np.testing.assert_allclose(steps[list(expected)], expected, rtol=1e-5)


def on_samples(expected, every, *columns):
    return expected.assign(**{name: expected[name].where(expected.index % every == 0) for name in columns})


@pytest.mark.parametrize("is_scaled", [False, True])
def test_every_step_has_its_batches_and_the_norm_that_clipping_sees_whatever_the_pattern(is_scaled, kernel):
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": CLIP, "max_epochs": 2}
    watcher = monitor("fc1", every_n_steps=5)
    run = fit(Module(), DATA, watcher, **options, plugins=exactly_scaled() if is_scaled else None)
    expected = reference(in_windows(DATA, 2) * 2, by_norm, divisor=2)
    assert 0 < (expected["total_norm"] > CLIP).mean() < 1
    assert_close(run.steps, expected)
    assert run.steps.index.tolist() == list(range(12))
    assert run.steps[["epoch", "batch_idx", "batches"]].to_numpy().tolist() == [
        [epoch, first, 1 if first == 10 else 2] for epoch in (0, 1) for first in range(0, 11, 2)
    ]
    assert (set(run.steps["lr"]), set(run.steps["optimizer"]), set(run.steps["skipped"])) == (
        {0.1},
        {0},
        {False},
    )
    assert run.scalars.index.tolist() == [0, 5, 10]
    [tally] = run._contents.metadata.tallies
    assert (tally.compared, tally.factors.count) == (12, (expected["total_norm"] > CLIP).sum())


def test_other_clipping_and_the_norm_of_unselected_layers_are_measured_on_samples():
    options = {"gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"}
    run = fit(Module(), DATA, monitor("fc1", every_n_steps=3), **options)
    assert_close(run.steps, on_samples(reference(singly(DATA), by_value), 3, "total_norm", "applied_norm"))


class OwnClipping(Module):
    def configure_gradient_clipping(self, optimizer, *_, **__):
        if self.global_step:
            by_value(self.parameters())


def test_a_module_that_clips_its_own_way_is_not_taken_at_the_trainers_word():
    run = fit(OwnClipping(), DATA, monitor("fc1", every_n_steps=3), gradient_clip_val=100.0)
    calls = iter(range(len(DATA)))
    expected = reference(singly(DATA), lambda parameters: next(calls) and by_value(parameters))
    assert_close(run.steps, on_samples(expected, 3, "applied_norm"))


def test_once_a_sample_contradicts_the_worked_out_norm_only_measured_ones_are_logged():
    class Halving(Module):
        def on_before_optimizer_step(self, optimizer):
            halve(self.parameters())

    def halve(parameters):
        for parameter in parameters:
            parameter.grad /= 2

    run = fit(Halving(), DATA, monitor("fc1", every_n_steps=3), gradient_clip_val=100.0)
    assert_close(run.steps, on_samples(reference(singly(DATA), halve), 3, "applied_norm"))
    noisy = fit(
        Module(), DATA, monitor(every_n_steps=3, name="noisy"), GradientNoise(), gradient_clip_val=0.01
    )
    assert noisy.steps["applied_norm"].dropna().index.tolist() == [0, 3, 6, 9]


def nesterov(net):
    """It overwrites the gradients as it steps."""
    return torch.optim.SGD(net.parameters(), 0.1, 0.9, nesterov=True, foreach=True)


def fused(net):
    """It unscales the gradients by itself."""
    return torch.optim.SGD(net.parameters(), 0.1, fused=True)


@pytest.mark.parametrize("optimizer", [nesterov, fused])
def test_the_applied_norm_is_what_the_optimizer_gets_and_not_what_it_leaves(optimizer):
    run = fit(Module(optimizer=optimizer), DATA, monitor(), plugins=exactly_scaled())
    assert run.steps["applied_norm"].tolist() == pytest.approx(run.steps["total_norm"].tolist(), rel=1e-5)


def test_a_step_that_the_scaler_skips_for_an_unselected_layer_is_marked():
    module = Module(
        loss=lambda net, batch: mse(net, batch) + net.fc2.bias.sum() * (math.inf if batch[2] else 0)
    )
    data = [(*batch, step == 2) for step, batch in enumerate(DATA[:4])]
    steps = fit(module, data, monitor("fc1", every_n_steps=50), plugins=exactly_scaled()).steps
    assert (steps["skipped"].tolist(), steps["total_norm"][2]) == ([False, False, True, False], math.inf)


def test_half_precision_norms_between_samples_have_more_digits_than_their_type():
    net = nn.Linear(300, 500, bias=False).bfloat16()
    net.weight.grad = torch.randn(500, 300).bfloat16()
    with GradientRecorder(net, excel=False) as recorder:
        recorder.step()
        recorder.step()
    assert recorder.run.steps["total_norm"].tolist() == pytest.approx(
        [statistics(net.weight.grad)["norm"]] * 2, rel=1e-4
    )


def test_two_optimizers_each_have_their_steps():
    steps = fit(Gan(generator_every=2), DATA[:4], monitor(every_n_steps=50)).steps
    turns = [[0, 0], [1, 0], [0, 1], [0, 2], [1, 2], [0, 3]]
    assert steps[["optimizer", "batch_idx"]].to_numpy().tolist() == turns
    gan, expected = Gan().double(), []
    for optimizer, batch in turns:
        net, loss = [(gan.d, gan.d_loss), (gan.g, gan.g_loss)][optimizer]
        gan.zero_grad()
        loss([tensor.double() for tensor in DATA[batch]]).backward()
        expected.append(statistics([p.grad for p in net.parameters()])["norm"])
        sgd(net).step()
    assert steps["total_norm"].tolist() == pytest.approx(expected, rel=1e-5)


def test_without_the_guard_only_samples_have_a_row():
    run = fit(Module(), DATA, monitor(every_n_steps=4, guard=False, stats="cosine"), gradient_clip_val=CLIP)
    assert_close(run.steps, reference(singly(DATA), by_norm)[["loss", "total_norm", "applied_norm"]][::4])


@pytest.mark.parametrize("is_resaved", [False, True])
def test_a_resume_gives_the_steps_and_the_tally_of_an_unbroken_run(is_resaved):
    def train(*callbacks, dirpath="log", **options):
        watcher = monitor(every_n_steps=2, dirpath=dirpath, stats=("histogram", "cosine"))
        return fit(Module(), DATA[:3], watcher, *callbacks, max_epochs=3, gradient_clip_val=CLIP, **options)

    whole = train(dirpath="whole")
    with pytest.raises(ZeroDivisionError):
        train(
            ModelCheckpoint(".", "{step}", save_top_k=-1), At(5, lambda _: 1 / 0), enable_checkpointing=True
        )
    assert len(read("log").steps) == 5
    for path in Path("log").glob("gradients.*.csv") if is_resaved else ():
        pd.read_csv(path, dtype=str).to_csv(path, sep=";", index=False, encoding="utf-16")
    resumed = train(ckpt_path="step=3.ckpt")
    pd.testing.assert_frame_equal(resumed.steps, whole.steps)
    pd.testing.assert_frame_equal(resumed.wide("cosine"), whole.wide("cosine"))
    pd.testing.assert_frame_equal(resumed.histogram("net.fc1.bias", 2), whole.histogram("net.fc1.bias", 2))
    assert resumed._contents.metadata.tallies == whole._contents.metadata.tallies


def test_a_plain_loop_that_clips_by_itself():
    net = mlp()
    optimizer = sgd(net)
    with GradientRecorder(net, "fc1", optimizer=optimizer, every_n_steps=1, excel=False) as recorder:
        for index, batch in enumerate(DATA):
            optimizer.zero_grad()
            (loss := mse(net, batch)).backward()
            recorder.step(loss=loss, **{"batch_idx": index} if index else {})
            by_norm(net.parameters())
            optimizer.step()
    assert_close(recorder.run.steps, reference(singly(DATA), by_norm))
    assert recorder.run.steps["batch_idx"].tolist() == [pd.NA, *range(1, 11)]
    assert recorder.run._contents.metadata.tallies[0].clip_value == pytest.approx(CLIP, rel=1e-4)


def test_a_finding_names_its_batches_and_its_step_has_a_row():
    data = [(x, y * (math.nan if index == 7 else 1)) for index, (x, y) in enumerate(DATA)]
    with pytest.raises(NonFiniteError, match=r"At step 2 \(epoch 0, batches 6 to 8\), NaN"):
        fit(Module(), data, monitor(every_n_steps=50, on_nonfinite="raise"), accumulate_grad_batches=3)
    assert read("log").steps["nonfinite"].tolist() == [False, False, True]


def test_an_older_log_has_no_steps_and_says_what_to_set_for_the_rest():
    run = read(ROOT / "tests" / "fixtures" / "format-1")
    assert (len(run.steps), len(run.losses)) == (0, 0)
    for ask, word in [(lambda: run.wide("cosine"), "cosine"), (lambda: run.histogram("a"), "histogram")]:
        with pytest.raises(ValueError, match=f"add '{word}' to `stats`"):
            ask()


def test_a_log_may_be_named_like_the_table_of_another():
    fit(Module(), DATA[:2], monitor(name="a.steps"))
    assert len(read("log").frame) == len(read("log/a.steps.csv").frame) == 8
