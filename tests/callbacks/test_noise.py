"""With a loss whose gradient is zero and a learning rate of 1, each update is the noise itself."""

import pickle

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_gradlog import GradientNoise, GradlogWarning
from tests.reference import assert_rows, plain_loop, singly
from tests.training import Module, batches, fit, mlp, monitor, scaled

SIZE = 40_000  # The standard error of a std over this many draws is 0.35%.


class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.noisy, self.quiet = nn.Parameter(torch.zeros(SIZE)), nn.Parameter(torch.zeros(SIZE))
        self.layer = nn.Identity()

    def forward(self):
        return 0 * (self.layer(self.noisy * 1).add_(1).sum() + self.quiet.sum())


def field(fused=False, loss=lambda net, _: net()):
    return Module(Field(), loss, lambda net: torch.optim.SGD(net.parameters(), 1, fused=fused))


def test_the_variance_decays_as_in_the_paper_and_only_selected_layers_get_noise():
    run = fit(field(), batches(4), monitor(track="update"), GradientNoise("noisy", 0.3, gamma=0.55))
    variances = [0.3**2 / (1 + t) ** 0.55 for t in range(4)]
    assert (run.wide("std", "update")["net.noisy"] ** 2).tolist() == pytest.approx(variances, rel=0.03)
    assert run.wide("mean", "update")["net.noisy"].abs().max() < 0.006
    assert run.wide("abs_max", "update")["net.quiet"].max() == 0


@pytest.mark.parametrize("fused", [False, True])
def test_the_size_is_right_under_loss_scaling_and_accumulation(fused):
    module = field(fused)
    fit(module, batches(8), GradientNoise(), plugins=scaled(), accumulate_grad_batches=2)
    assert module.net.noisy.std().item() == pytest.approx(0.01 * 4**0.5, rel=0.015)
    assert torch.corrcoef(torch.stack([module.net.noisy, module.net.quiet]))[0, 1].abs() < 0.02


def test_noise_on_an_output_gradient_reaches_the_layers_before_it():
    callbacks = monitor(track=("grad", "output_grad")), GradientNoise("layer", 0.2, target="output_grad")
    run = fit(module := field(), batches(3), *callbacks, plugins=scaled(), accumulate_grad_batches=3)
    assert run.wide("std").iloc[0].tolist() == pytest.approx([0.2 * 3**0.5, 0], rel=0.015)
    assert run.wide("abs_max", "output_grad")["net.layer"].tolist() == [0]
    assert not module.net.layer._forward_hooks


def test_a_block_gets_noise_on_its_own_output_only():
    net = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), nn.Linear(4, 3))
    hooked = []

    def loss(net, batch):
        hooked.extend(name for name, module in net.named_modules() if module._forward_hooks)
        pickle.dumps(net)
        return net(batch[0]).sum()

    fit(Module(net, loss), batches(1), GradientNoise("net.0", target="output_grad"))
    assert hooked == ["0"]


@pytest.mark.parametrize("noise_first", [True, False])
def test_the_monitor_sees_gradients_before_the_noise(noise_first):
    watcher = monitor()
    module = field(loss=lambda net, batch: net() if module.trainer.fit_loop.batch_idx != 1 else None)
    fit(
        module,
        batches(4),
        *(GradientNoise(), watcher)[:: 1 if noise_first else -1],
        accumulate_grad_batches=2,
    )
    assert watcher.frame["status"].tolist() == ["zero"] * 4
    assert module.net.noisy.std() > 0


def test_a_sparse_gradient_stays_sparse():
    net = nn.Embedding(4, SIZE, sparse=True, _weight=torch.zeros(4, SIZE))
    module = Module(
        net, lambda n, _: 0 * n(torch.tensor([1, 1])).sum(), lambda n: torch.optim.SGD(n.parameters(), 1)
    )
    fit(module, batches(1), GradientNoise())
    assert net.weight.std(dim=1).tolist() == pytest.approx([0, 0.01, 0, 0], rel=0.015)


@pytest.mark.parametrize("target", ["grad", "output_grad"])
def test_noise_is_seeded_resumes_exactly_and_leaves_the_global_generator_alone(target):
    def train(*callbacks, seed=0, **options):
        fit(
            module := Module(),
            batches(2),
            GradientNoise(target=target, seed=seed, gamma=0.5),
            *callbacks,
            max_epochs=3,
            **options,
        )
        return module.net.fc1.weight, torch.rand(1)

    whole, draw = train(ModelCheckpoint(".", "{epoch}", save_top_k=-1), enable_checkpointing=True)
    assert torch.equal(train(ckpt_path="epoch=0.ckpt")[0], whole)
    assert not torch.equal(train(seed=1)[0], whole)
    fit(Module(), batches(2), max_epochs=3)
    assert torch.rand(1) == draw


def test_noise_that_never_lands_is_reported():
    with pytest.warns(GradlogWarning, match="has added no noise"):
        fit(field(loss=lambda net, _: net.quiet.sum()), batches(1), GradientNoise("noisy"))


def test_a_std_of_zero_changes_nothing():
    run = fit(Module(), batches(3), monitor(), GradientNoise(std=0, target="output_grad"))
    assert_rows(run.frame, plain_loop(mlp(), singly(batches(3)))["grad"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"std": -1}, "`std` must be a number, 0 or more"),
        ({"gamma": "slow"}, "`gamma`"),
        ({"target": "weight"}, "Choose from"),
    ],
)
def test_a_wrong_option_fails_in_the_constructor(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GradientNoise(**options)


def test_two_callbacks_with_one_seed_add_independent_noise_and_the_first_adds_its_own():
    def noise_of(*callbacks):
        fit(module := field(), batches(1), *callbacks)
        return module.net.noisy.detach()

    alone = noise_of(GradientNoise("noisy", 1))
    second = noise_of(GradientNoise("noisy", 1), GradientNoise("noisy", 1)) - alone
    assert second.std().item() == pytest.approx(1, rel=0.02)
    assert abs((alone * second).mean()) < 0.02
