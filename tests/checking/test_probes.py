"""Eval mode, the first loss, and fitting the batch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_gradlog import check
from tests.checking.models import Net, entropy, found, mlp, reasons, squares, table
from tests.training import needs_saved_tensors


def test_dropout_that_stays_on_is_named_and_sampling_is_a_note():
    assert found(mlp(nn.Dropout(0.5)), table()) == {}
    findings = check(mlp(Net(lambda _, h: F.dropout(h))), table(), entropy).findings
    assert findings[["rule", "severity", "name"]].to_numpy().tolist() == [["random_eval", "warning", "1"]]
    assert found(mlp(Net(lambda _, h: h + torch.randn_like(h))), table()) == {"random_eval": "note"}


def test_dropout_that_the_step_asks_for_is_no_warning():
    def denoising(model, batch):
        return entropy(model, (F.dropout(batch[0]), batch[1]))

    def monte_carlo(model, batch):
        model[1].train()
        return entropy(model, batch)

    assert found(mlp(), table(), denoising) == {"random_eval": "note"}
    assert found(mlp(nn.Dropout()), table(), monte_carlo) == {}


@pytest.mark.parametrize(("momentum", "expected"), [(0.01, {}), (None, {}), (0.0, {"eval_gap": "warning"})])
def test_running_statistics_that_are_new_are_told_from_those_that_never_move(momentum, expected):
    x, y = table(32)
    assert found(mlp(nn.BatchNorm1d(32, momentum=momentum)), (5 * x + 3, y)) == expected


def test_another_path_in_eval_mode_is_a_note():
    model = mlp(Net(lambda net, h: h if net.training else 5 * h))
    assert found(model, table()) == {"eval_gap": "note"}


@needs_saved_tensors
def test_a_first_loss_far_above_chance_is_quoted():
    model, (x, y) = mlp(outputs=5), table(64)
    batch = 500 * x, y
    (message,) = check(model, batch, entropy).findings.query("severity == 'warning'")["message"]
    assert f"is {entropy(model, batch):.3g} on average, where a guess would get {math.log(5):.3g}" in message


@needs_saved_tensors
def test_a_margin_on_the_right_class_is_no_warning():
    def arc_face(model, batch):
        return F.cross_entropy(model(batch[0]) - 30 * F.one_hot(batch[1]), batch[1])

    assert found(mlp(), table(), arc_face) == {"first_loss": "note"}


@needs_saved_tensors
def test_a_model_whose_weights_all_start_at_zero_cannot_fit():
    x = table()[0]
    model, batch = mlp(outputs=1), (x, 0.1 + x[:, :1])
    healthy = check(model, batch, squares)
    assert (len(healthy.findings), reasons(healthy)["cannot_fit"]) == (0, "")
    for weight in model.parameters():
        nn.init.zeros_(weight)
    (message,) = check(model, batch, squares).findings["message"]
    assert f"one constant prediction for all examples would get {batch[1].var(correction=0):.3g}" in message


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_weights_in_half_precision_are_fitted(dtype):
    x, y = table()
    checklist = check(mlp().to(dtype), (x.to(dtype), y), entropy)
    assert (len(checklist.findings), reasons(checklist)["cannot_fit"]) == (0, "")


def test_a_loss_whose_floor_is_unknown_never_fails_to_fit():
    checklist = check(mlp(), table(), lambda model, batch: entropy(model, batch) + 100)
    assert checklist.findings.empty
    assert "cannot tell after" in reasons(checklist)["cannot_fit"]


def test_a_small_model_need_not_fit_noise():
    assert found(nn.Linear(6, 1), (torch.randn(512, 6), torch.randn(512, 1)), squares) == {}


@pytest.mark.parametrize(("limit", "reason"), [("MOST_SECONDS", "seconds"), ("MOST_BYTES", "memory")])
def test_past_its_budget_the_fit_is_not_checked(limit, reason, monkeypatch):
    monkeypatch.setattr(f"lightning_gradlog.checking.fitting.{limit}", 0)
    assert reason in reasons(check(mlp(), table(), entropy))["cannot_fit"]


@needs_saved_tensors
def test_a_binary_loss_is_compared_with_a_coin_and_with_the_share_of_ones():
    def bits(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])

    x, y = table()[0], (torch.arange(16) < 4).float()[:, None]
    model = mlp(outputs=1)
    messages = check(model, (500 * x, y), bits).findings.set_index("rule")["message"]
    assert f"where a guess would get {math.log(2):.3g}" in messages["first_loss"]
    for weight in model.parameters():
        nn.init.zeros_(weight)
    (message,) = check(model, (x, y), bits).findings["message"]
    assert f"would get {-0.25 * math.log(0.25) - 0.75 * math.log(0.75):.3g}" in message


def test_a_model_in_eval_mode_is_probed_in_train_mode_and_left_as_it_was():
    model = mlp(Net(lambda net, h: h if net.training else 5 * h)).eval()
    assert found(model, table()) == {"eval_gap": "note"}
    assert not any(module.training for module in model.modules())


@needs_saved_tensors
def test_a_cause_hides_that_the_batch_cannot_be_fitted():
    model, x = nn.Sequential(mlp(outputs=1), nn.Sigmoid()), table()[0]
    checklist = check(model, (x, 5 + x[:, :1]), squares)
    assert checklist.findings.query("severity != 'note'")["rule"].tolist() == ["loss_input"]
    assert "explained by another" in reasons(checklist)["cannot_fit"]
