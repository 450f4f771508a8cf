"""Parameters that are frozen, unused, late, tied or otherwise awkward."""

import warnings

import pytest
import torch
from lightning.pytorch.callbacks import BaseFinetuning
from torch import nn

from lightning_gradlog import GradlogWarning
from tests.reference import assert_rows, plain_loop, singly
from tests.training import At, Module, batches, fit, mlp, monitor, scaled, seeded


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.one = nn.Parameter(torch.tensor(0.5))
        self.rotation = nn.Parameter(torch.randn(3, dtype=torch.complex64))
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.lookup = nn.Embedding(50, 3, sparse=True)
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 3))
        self.first, self.tied = nn.Linear(3, 3), nn.Linear(3, 3)
        self.tied.weight = self.first.weight
        self.unused = nn.Linear(2, 2)
        self.frozen = nn.Linear(3, 3).requires_grad_(False)

    def forward(self, x):
        images = x.repeat(1, 2).view(-1, 2, 2, 2).contiguous(memory_format=torch.channels_last)
        y = self.conv(images).flatten(1) + self.lookup((x[:, 0] > 0).long()) + self.normed(x)
        return self.frozen(self.tied(self.first(y).tanh())) * self.one + (y * self.rotation).abs()


def test_tied_parametrized_sparse_complex_scalar_channels_last_unused_and_frozen_parameters(kernel):
    run = fit(Module(seeded(Awkward)), batches(3), monitor(track=("grad", "weight", "update")))
    expected = plain_loop(seeded(Awkward), singly(batches(3)))
    for kind in ("grad", "weight", "update"):
        assert_rows(run.frame, expected[kind], kind)
    status = run.parameters.set_index("name")["status"]
    assert status[["net.one", "net.unused.bias", "net.frozen.bias"]].tolist() == ["ok", "no_grad", "frozen"]
    assert run.wide("numel")["net.unused.weight"].tolist() == [4] * 3


def test_an_empty_parameter_has_a_row_without_statistics():
    net = mlp()
    net.nothing = nn.Parameter(torch.empty(0, 3))
    run = fit(
        Module(net, lambda n, batch: n(batch[0]).sum() + n.nothing.sum()), batches(1), monitor("nothing")
    )
    [row] = run.frame.to_dict("records")
    assert (row["status"], row["numel"], row["norm"], row["nonfinite"]) == ("ok", 0, 0, 0)
    assert run.frame[["mean", "rms", "min", "max"]].isna().all(axis=None)


def test_a_layer_has_rows_from_the_step_at_which_it_is_unfrozen():
    class Thaw(BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net.fc1)

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                self.unfreeze_and_add_param_group(module.net.fc1, optimizer, lr=0.1, initial_denom_lr=1)

    module = Module(optimizer=lambda net: torch.optim.SGD(net.fc2.parameters(), 0.1))
    run = fit(module, batches(2), monitor(), Thaw(), max_epochs=2)
    net = mlp()
    net.fc1.requires_grad_(False)
    frozen = plain_loop(net, singly(batches(2)))["grad"]
    thawed = plain_loop(net.requires_grad_(), singly(batches(2)))["grad"]
    assert_rows(run.frame, frozen | {step + 2: named for step, named in thawed.items()})
    assert list(run.wide("rms")) == list(thawed[0])
    assert run.parameters["group"].tolist() == [1, 1, 0, 0]
    assert run.findings.empty


def test_lazy_layers_are_logged_from_their_first_step():
    def lazy():
        return nn.Sequential(nn.LazyLinear(6), nn.Tanh(), nn.LazyLinear(3))

    class Seeded(Module):
        def training_step(self, batch, batch_idx):
            torch.manual_seed(0)
            return super().training_step(batch, batch_idx)

    run = fit(Seeded(lazy()), batches(2), monitor(track=("grad", "update", "output")))
    net = lazy()
    seeded(lambda: net(batches(1)[0][0]))
    expected = plain_loop(net, singly(batches(2)))
    assert_rows(run.frame, expected["grad"])
    assert_rows(run.frame, expected["update"], "update")
    assert run.parameters["shape"].tolist() == [(6, 4), (6,), (3, 6), (3,)]


def test_layers_built_in_configure_model_are_found():
    class Late(Module):
        def configure_model(self):
            self.net = mlp()

    assert_rows(
        fit(Late(nn.Identity()), batches(2), monitor()).frame, plain_loop(mlp(), singly(batches(2)))["grad"]
    )


def test_a_layer_added_during_training_is_logged_once_an_optimizer_has_it():
    class Growing(Module):
        def on_train_batch_start(self, batch, batch_idx):
            if batch_idx == 1:
                self.net.add_module("fc3", nn.Linear(3, 3))
                self.trainer.optimizers[0].add_param_group({"params": self.net.fc3.parameters()})

    assert fit(Growing(), batches(3), monitor()).wide("numel")["net.fc3.weight"].dropna().to_dict() == {
        1: 9,
        2: 9,
    }


@pytest.mark.parametrize("whole", [False, True])
def test_compiled_modules_keep_their_names_and_numbers(whole):
    module = (
        torch.compile(Module(), backend="aot_eager")
        if whole
        else Module(torch.compile(mlp(), backend="aot_eager"))
    )
    assert_rows(fit(module, batches(3), monitor("net")).frame, plain_loop(mlp(), singly(batches(3)))["grad"])


def test_the_parameter_table_of_a_log_covers_what_is_not_selected():
    run = fit(Module(seeded(Awkward)), batches(1), monitor("conv"))
    status = run.parameters.set_index("name")["status"]
    assert status[["net.conv.bias", "net.one", "net.unused.bias"]].tolist() == [
        "ok",
        "unmonitored",
        "no_grad",
    ]


def test_one_idle_pattern_among_several_is_a_warning():
    with pytest.warns(GradlogWarning, match="No parameter matches 'fc3'"):
        run = fit(Module(), batches(1), monitor(["fc1.bias", "fc3"]))
    assert run.frame["name"].tolist() == ["net.fc1.bias"]


def statuses(run):
    return dict(zip(run.parameters["name"], run.parameters["status"], strict=True))


def test_without_the_guard_a_new_group_does_not_make_the_others_look_unreached():
    def add_group(trainer):
        trainer.optimizers[0].add_param_group({"params": trainer.lightning_module.net.fc1.parameters()})

    module = Module(optimizer=lambda net: torch.optim.SGD(net.fc2.parameters(), 0.1))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        run = fit(module, batches(4), monitor(guard=False, every_n_steps=50), At(2, add_group))
    assert set(statuses(run).values()) == {"ok"}


def test_without_the_guard_a_sole_sample_that_overflowed_is_called_so():
    run = fit(
        Module(), batches(3), monitor(guard=False, every_n_steps=50), plugins=scaled(init_scale=2.0**30)
    )
    assert set(statuses(run).values()) == {"overflow"}
