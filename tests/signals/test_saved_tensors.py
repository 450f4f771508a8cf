import os

import pytest
import torch

from lightning_gradlog import GradlogWarning, watch
from lightning_gradlog.schema import KINDS
from tests.reference import assert_rows, in_windows, mse, plain_loop, singly
from tests.training import Module, batches, fit, mlp, monitor, scaled


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda net: torch.optim.AdamW(net.parameters(), 0.01, weight_decay=0.1),
        lambda net: torch.optim.SGD(net.parameters(), 0.1, momentum=0.9, nesterov=True),
    ],
    ids=["adamw", "nesterov"],
)
def test_weights_are_from_before_the_step_and_updates_are_what_it_changed(optimizer):
    run = fit(Module(optimizer=optimizer), batches(4), monitor(track=("weight", "update")))
    expected = plain_loop(net := mlp(), singly(batches(4)), optimizer(net))
    assert_rows(run.frame, expected["weight"], "weight")
    assert_rows(run.frame, expected["update"], "update")
    assert set(run.frame["kind"]) == {"weight", "update"}


def test_updates_alone_give_the_update_to_weight_ratio():
    run = fit(Module(), batches(2), monitor(track="update"))
    expected = plain_loop(mlp(), singly(batches(2)))
    ratios = [
        (u.norm() / expected["weight"][1][name].norm()).item() for name, u in expected["update"][1].items()
    ]
    assert run.parameters["update_ratio"].tolist() == pytest.approx(ratios)


def test_a_skipped_step_has_an_update_of_zero():
    frame = fit(Module(), batches(1), monitor(track="update"), plugins=scaled(init_scale=2.0**40)).frame
    assert set(zip(frame["status"], frame["abs_max"], strict=True)) == {("overflow", 0)}


def test_whole_tensors_of_each_kind_open_with_plain_torch_load():
    data = batches(6)
    fit(
        Module(),
        data,
        monitor(track=KINDS, save_tensors="fc2.weight", every_n_steps=2),
        accumulate_grad_batches=2,
    )
    assert sorted(os.listdir("log/gradients.tensors")) == ["step_000000.pt", "step_000002.pt"]
    net, (x, target) = mlp(), (torch.cat(parts) for parts in zip(*data[:2], strict=True))
    expected = {
        kind: {"net.fc2.weight": by_step[0]["net.fc2.weight"]}
        for kind, by_step in plain_loop(mlp(), in_windows(data, 2)).items()
        if kind != "loss"
    }
    expected["input"], expected["output"] = {"net.fc2": net[:2](x)}, {"net.fc2": net(x)}
    expected["output_grad"] = {"net.fc2": 2 * (net(x) - target) / target.numel()}
    torch.testing.assert_close(
        torch.load("log/gradients.tensors/step_000000.pt"), expected, check_dtype=False, atol=1e-6, rtol=1e-5
    )


def test_saved_gradients_are_unscaled_and_unclipped():
    def loss(net, batch):
        return watch("y", net(batch[0])).float().sum() * 1e-8

    watcher = monitor(save_tensors=["fc2.bias", "y"])
    run = fit(
        Module(loss=loss), batches(1), watcher, plugins=scaled(init_scale=2.0**26), gradient_clip_val=1e-9
    )
    torch.testing.assert_close(run.tensor("net.fc2.bias"), torch.full((3,), 5e-8), rtol=2e-3, atol=0)
    torch.testing.assert_close(
        run.tensor("y", kind="output_grad"), torch.full((5, 3), 1e-8), rtol=2e-3, atol=0
    )


def test_calls_of_different_shapes_are_saved_apart():
    def loss(net, batch):
        return mse(net, batch) + net.act(torch.ones(2, 2)).sum()

    fit(Module(loss=loss), batches(1), monitor("act", track="output", save_tensors="*"))
    saved = torch.load("log/gradients.tensors/step_000000.pt")["output"]
    assert {name: tensor.shape for name, tensor in saved.items()} == {"net.act": (5, 7), "net.act#2": (2, 2)}


def test_save_tensors_outside_the_selection_is_reported():
    with pytest.warns(GradlogWarning, match="`save_tensors` .'fc2'. matches nothing"):
        fit(Module(), batches(1), monitor("fc1", save_tensors="fc2"))
