"""A log and a checkpoint in format 1, which every later version must open. They never change.

They come from `train` below, stopped after step 5, with the checkpoint from step 4.
"""

import shutil
from pathlib import Path

import pytest
import torch

from lightning_gradlog import read, watch
from lightning_gradlog.schema import KINDS
from tests.reference import assert_rows, every, mse, plain_loop, singly
from tests.training import ROOT, Module, batches, fit, mlp, monitor

FIXTURE = ROOT / "tests" / "fixtures" / "format-1"
DATA = batches(1) * 4


def with_spare_layer():
    net = mlp()
    net.spare = torch.nn.Parameter(torch.ones(2))
    return net


def train(*callbacks, **options):
    module = Module(with_spare_layer(), lambda net, batch: watch("=007", mse(net, batch)))
    watcher = monitor(
        exclude="act", track=KINDS, every_n_steps=2, save_tensors="fc2.bias", dirpath="gradlog", excel=True
    )
    return fit(module, DATA, watcher, *callbacks, max_epochs=2, **options)


def assert_history(run, steps):
    expected = plain_loop(with_spare_layer(), singly(DATA[:1] * steps))
    for kind in ("grad", "weight", "update"):
        assert_rows(run.frame, every(2, expected[kind]), kind, rel=1e-4)
    assert run.scalars["loss"].to_dict() == pytest.approx(every(2, expected["loss"]), rel=1e-4)
    assert run.wide("mean", "output")["=007"].to_dict() == pytest.approx(every(2, expected["loss"]), rel=1e-4)
    torch.testing.assert_close(run.tensor("net.fc2.bias", 2), expected["grad"][2]["net.fc2.bias"].float())
    assert set(run.frame["kind"]) == set(KINDS)
    assert run.parameters["status"].tolist() == ["no_grad"] + ["ok"] * 4
    [finding] = run.findings.to_dict("records")
    assert (finding["rule"], finding["name"], finding["first_step"]) == ("no_grad", "net.spare", 0)
    assert f"in {steps} steps" in finding["message"]


def test_the_log_opens_whole():
    assert_history(read(FIXTURE), 6)


def test_the_checkpoint_resumes_the_log_and_its_findings():
    shutil.copytree(FIXTURE, Path.cwd(), dirs_exist_ok=True)
    assert_history(train(ckpt_path="step4.ckpt"), 8)
