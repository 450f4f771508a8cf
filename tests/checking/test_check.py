"""What `check` takes, what it returns, and that it leaves no trace."""

import importlib
import random
from collections import deque
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_gradlog import GradientRecorder, Run, check
from tests.checking.models import Net, entropy, found, mlp, reasons, squares, table, warned
from tests.training import Module, batches, fit, monitor, needs_saved_tensors


def test_a_healthy_model_gets_a_short_checklist_and_tables_like_those_of_a_run(capsys):
    checklist = check(mlp(), table(), entropy)
    assert capsys.readouterr().out == f"{checklist}\n"
    assert str(checklist).startswith("Checked one batch: 0 failed, ")
    assert list(checklist.findings) == list(Run().findings)
    assert list(checklist.checks) == list(Run().checks)
    ran = set(checklist.checks.query("ran")["rule"])
    assert ran >= {"nonfinite", "no_grad", "broadcast", "mixed_examples", "eval_gap", "cannot_fit"}
    assert reasons(checklist)["spike"] == "needs a training run"


def test_a_training_does_not_list_the_rules_that_only_check_can_run():
    in_training = set(fit(Module(), batches(2), monitor()).checks["rule"])
    assert set(check(mlp(), table(), entropy).checks["rule"]) - in_training == {
        *("mixed_examples", "future_leak", "ignored_input", "random_eval"),
        *("eval_gap", "first_loss", "cannot_fit"),
    }


def test_the_rules_of_a_training_run_too():
    assert found(mlp().append(nn.Softmax(1)), table()) == {"double_softmax": "warning"}
    (message,) = check(mlp(Net(lambda _, h: h.detach())), table(), entropy).findings["message"]
    assert "'0' ran, but is cut off from the loss" in message
    checklist = check(mlp(Net(lambda _, h: h.log())), table(), entropy)
    assert "in log(), within '1'" in checklist.findings["message"].item()
    assert reasons(checklist)["cannot_fit"] == "needs a finite loss and finite gradients"


@needs_saved_tensors
def test_the_rules_on_what_the_loss_compares_run_too():
    x = table()[0]
    assert found(mlp(outputs=1).append(nn.Sigmoid()), (x, 9 + x[:, :1]), squares)["loss_input"] == "warning"
    assert warned(mlp(), (x, torch.full((16,), -100))) == ["targets"]


def test_a_loss_that_is_nan_though_its_gradients_are_finite_fails():
    assert found(mlp(), table(), lambda *given: entropy(*given) + torch.ones(0).mean()) == {
        "no_loss": "warning"
    }


def test_a_teacher_that_is_not_frozen_is_a_note():
    def distil(model, batch):
        with torch.no_grad():
            target = model["teacher"](batch[0])
        return squares(model["student"], (batch[0], target))

    assert found(nn.ModuleDict({"student": mlp(), "teacher": mlp()}), table(), distil) == {"no_grad": "note"}


def test_a_compiled_model_is_checked_without_compiling():
    def refuse(graph, inputs):
        raise AssertionError

    checklist = check(torch.compile(mlp(nn.Softmax(0)), backend=refuse), table(), entropy)
    assert checklist.findings[["rule", "name"]].to_numpy().tolist() == [["mixed_examples", "3"]]


def test_in_the_midst_of_a_step_it_changes_neither_the_training_nor_its_log():
    class OwnParameter(nn.Parameter):
        pass

    def train(look):
        torch.manual_seed(0)
        model, batch, other = mlp(nn.BatchNorm1d(32), nn.Dropout()), table(), table()
        model[0].bias = OwnParameter(torch.zeros(32))
        optimizer = torch.optim.Adam(model.parameters())
        with GradientRecorder(model, track=("grad", "output"), every_n_steps=1, excel=False) as recorder:
            for _ in range(2):
                optimizer.zero_grad()
                loss = entropy(model, batch)
                look(model, other, entropy)
                loss.backward()
                look(model, other, entropy)
                optimizer.step()
        return model.state_dict(), recorder.run

    (weights, run), (usual_weights, usual_run) = train(check), train(lambda *_: None)
    torch.testing.assert_close(weights, usual_weights, rtol=0, atol=0)
    assert run.frame.equals(usual_run.frame)
    assert run.scalars["loss"].equals(usual_run.scalars["loss"])


@pytest.mark.parametrize("fails", [False, True])
def test_it_leaves_no_trace(fails):
    def restless(model, batch):
        batch[0].mul_(1.01)
        model.seen.append(random.random() + np.random.rand() + torch.rand((), generator=model.generator))
        model.outputs["train"].append(1)
        model[0].weight.data.clamp_(-0.3, 0.3)
        model[0].bias.requires_grad_(False)
        loss = entropy(model, batch) * outside
        return None if fails else loss

    model, batch = mlp(nn.BatchNorm1d(32), nn.Dropout()), table()
    model.seen, model.outputs, model.generator = deque(), {"train": []}, torch.Generator()
    outside = nn.Parameter(torch.ones(()))
    entropy(model, batch).backward()
    model[2].eval()

    def state():
        weights = [(w.grad, w.requires_grad, w.data_ptr()) for w in model.parameters()]
        generators = torch.get_rng_state(), model.generator.get_state(), np.random.get_state()[1:3]
        modes = [module.training for module in model.modules()]
        return model.state_dict(), weights, modes, batch, generators, random.getstate()[1], model[1].momentum

    before, backward = deepcopy(state()), torch.autograd.backward
    if fails:
        with pytest.raises(TypeError, match="no loss"):
            check(model, batch, restless)
    else:
        with torch.no_grad():
            check(model, batch, restless)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (list(model.seen), model.outputs, outside.grad) == ([], {"train": []}, None)
    assert torch.autograd.backward is backward
    assert list(Path().iterdir()) == []


def test_a_batch_of_a_class_of_its_own_stays_as_it_is():
    def in_place(model, batch):
        return entropy(model, (batch.inputs.mul_(2), batch.labels))

    inputs, labels = table()
    batch = SimpleNamespace(inputs=inputs.clone(), labels=labels)
    check(mlp(), batch, in_place)
    assert torch.equal(batch.inputs, inputs)


@pytest.fixture(params=["lightning.pytorch", "pytorch_lightning"])
def lightning(request):
    return importlib.import_module(request.param)


def test_a_lightning_module_may_log_and_ask_its_trainer(lightning):
    class Logging(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch["x"], batch["y"]

        def training_step(self, batch):
            loss = entropy(self.net, batch)
            self.log("lr", self.optimizers().param_groups[0]["lr"], prog_bar=True)
            self.log_dict({"progress": self.global_step / self.trainer.estimated_stepping_batches})
            self.logger.experiment.add_scalar("loss", loss, self.current_epoch)
            return {"loss": loss}

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.net[0].parameters(), 0.1)
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.max_steps)
            return {"optimizer": optimizer, "lr_scheduler": scheduler}

    module = Logging()
    before = set(vars(module))
    checklist = check(module, dict(zip("xy", table(), strict=True)))
    assert checklist.findings[["rule", "name"]].to_numpy().tolist() == [["not_in_optimizer", "net.2"]]
    assert reasons(checklist)["cannot_fit"] == ""
    assert set(vars(module)) == before
    with pytest.raises(RuntimeError, match="not attached"):
        _ = module.trainer


@pytest.mark.parametrize("turns", [slice(None), slice(1, None)], ids=["both", "only the critic"])
def test_a_gan_with_manual_optimization_is_quiet_and_unchanged(lightning, turns):
    class Gan(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False
            self.generator, self.critic = mlp(outputs=6), mlp(outputs=1)

        def training_step(self, batch, batch_idx):
            for optimizer, sign in list(zip(self.optimizers(), (-1, 1), strict=True))[turns]:
                fake = self.generator(torch.randn_like(batch))
                fake = fake.detach() if sign > 0 else fake
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(sign * (self.critic(fake).mean() - self.critic(batch).mean()))
                self.clip_gradients(optimizer, 1.0)
                optimizer.step()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.Adam(net.parameters()) for net in (self.generator, self.critic)]

    module = Gan()
    before = deepcopy(module.state_dict())
    checklist = check(module, table()[0])
    assert set(checklist.findings["severity"]) <= {"note"}
    assert [reasons(checklist)[rule] for rule in ("no_grad", "mixed_examples")] == ["", ""]
    assert "its own optimizers" in reasons(checklist)["cannot_fit"]
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)


def test_a_pass_that_the_model_refuses_costs_only_its_own_check():
    model = mlp(Net(lambda net, h: checkpoint(net.inner, h, use_reentrant=True), inner=nn.Linear(32, 32)))
    why = reasons(check(model, table(), entropy))
    assert "use_reentrant" in why["mixed_examples"]
    assert why["no_grad"] == why["random_eval"] == ""


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"loss": None}, TypeError, "needs `loss`.*lambda model, batch"),
        ({"loss": nn.CrossEntropyLoss()}, TypeError, "function of the model and the batch"),
        ({"loss": lambda *given: entropy(*given).detach()}, ValueError, "no autograd graph.*detach"),
        ({"loss": lambda model, batch: model(batch[0])}, ValueError, r"shape \(16, 3\).*mean"),
        (
            {"batch": (torch.ones(4, 5), None)},
            RuntimeError,
            "has raised.*cannot be multiplied.*Pass one batch",
        ),
        ({"batch": torch.utils.data.DataLoader([])}, TypeError, r"next\(iter\(loader\)\)"),
        ({"model": entropy}, TypeError, "must be the model"),
        ({"model": nn.LazyLinear(3)}, ValueError, "lazy layers"),
        ({"model": mlp().requires_grad_(False)}, ValueError, "no trainable weights"),
    ],
)
def test_bad_input_gets_its_cause_and_its_fix(arguments, error, message):
    with pytest.raises(error, match=message):
        check(**{"model": mlp(), "batch": table(), "loss": entropy} | arguments)
