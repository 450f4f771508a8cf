"""Manual optimization, where no hook knows which backward is the last."""

import pytest
import torch

from lightning_gradlog import GradlogWarning
from tests.reference import assert_rows, gradients, in_windows, mse, plain_loop, singly
from tests.training import Gan, Module, batches, fit, mlp, monitor, scaled, sgd


class Manual(Module):
    def __init__(self, step, **options):
        super().__init__(**options)
        self.automatic_optimization, self.step = False, step

    def training_step(self, batch, batch_idx):
        self.step(self, batch, batch_idx)


def gan_loop(data, generator_every, every):
    gan, expected, losses, step, counts = Gan(), {}, {}, 0, {"d": 0, "g": 0}
    for index, batch in enumerate(data):
        for name in "d" if index % generator_every else "dg":
            net, loss = getattr(gan, name), getattr(gan, f"{name}_loss")(batch)
            net.zero_grad()
            loss.backward()
            if counts[name] % every == 0:
                expected[step], losses[step] = gradients(net, f"{name}."), loss.item()
            sgd(net).step()
            step, counts[name] = step + 1, counts[name] + 1
    return expected, losses


@pytest.mark.parametrize("guard", [True, False])
@pytest.mark.parametrize("generator_every", [1, 3])
def test_each_optimizer_is_sampled_by_its_own_steps_with_its_own_parameters(generator_every, guard):
    data = batches(9)
    run = fit(Gan(generator_every), data, monitor(every_n_steps=2, guard=guard))
    expected, losses = gan_loop(data, generator_every, 2)
    assert_rows(run.frame, expected)
    assert run.scalars["loss"].to_dict() == pytest.approx(losses)
    assert list(run.wide("rms")) == ["g.weight", "g.bias", "d.weight", "d.bias"]
    assert run.findings.empty


def test_toggled_optimizers_do_not_make_the_other_network_look_frozen():
    class Toggling(Gan):
        def training_step(self, batch, batch_idx):
            for optimizer, loss in zip(self.optimizers(), (self.d_loss, self.g_loss), strict=True):
                self.toggle_optimizer(optimizer)
                self.manual_backward(loss(batch))
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

    run = fit(Toggling(), batches(5), monitor())
    assert_rows(run.frame, gan_loop(batches(5), 1, 1)[0])
    assert "frozen" not in run.parameters["status"].tolist()


@pytest.mark.parametrize("raw", [False, True])
def test_hand_made_accumulation_is_logged_whole_and_before_the_users_clipping(raw):
    def clip(net):
        torch.nn.utils.clip_grad_norm_(net.parameters(), 0.01)

    def step(module, batch, index):
        module.manual_backward(mse(module.net, batch) / 2)
        if index % 2:
            clip(module.net)
            module.optimizers(use_pl_optimizer=not raw).step()
            module.optimizers().zero_grad()

    run = fit(Manual(step), batches(8), monitor(track=("grad", "update")))
    expected = plain_loop(mlp(), in_windows(batches(8), 2), before_update=clip)
    assert_rows(run.frame, expected["grad"])
    assert_rows(run.frame, expected["update"], "update")
    assert run.scalars["loss"].to_dict() == pytest.approx(expected["loss"])


def two_optimizers(net):
    return sgd(net.fc1), sgd(net.fc2)


def by_layer(by_step):
    return {
        2 * step + turn: {name: value for name, value in named.items() if layer in name}
        for step, named in by_step.items()
        for turn, layer in enumerate(("fc1", "fc2"))
    }


def test_two_optimizers_that_share_one_backward_are_both_logged_unclipped():
    def step(module, batch, index):
        module.net.zero_grad()
        module.manual_backward(mse(module.net, batch))
        for optimizer in module.optimizers():
            module.clip_gradients(optimizer, 0.01, "value")
            optimizer.step()

    run = fit(Manual(step, optimizer=two_optimizers), batches(3), monitor(track=("grad", "update")))
    clipped = plain_loop(
        mlp(),
        singly(batches(3)),
        before_update=lambda n: torch.nn.utils.clip_grad_value_(n.parameters(), 0.01),
    )
    assert_rows(run.frame, by_layer(clipped["grad"]))
    assert_rows(run.frame, by_layer(clipped["update"]), "update")


def test_a_scale_that_changes_within_a_batch_is_divided_out_for_each_optimizer():
    run = fit(Gan(), batches(3), monitor(), plugins=scaled(init_scale=4, growth_interval=1))
    assert run.scalars["loss_scale"].tolist() == [4, 8, 16, 32, 64, 128]
    exact = fit(Gan(), batches(3), monitor())
    assert run.frame["rms"].tolist() == pytest.approx(exact.frame["rms"].tolist(), rel=0.01, abs=1e-3)
    assert_rows(exact.frame, gan_loop(batches(3), 1, 1)[0])


def test_a_bare_backward_is_logged_at_the_step_with_one_warning():
    def step(module, batch, index):
        module.net.zero_grad()
        mse(module.net, batch).backward()
        module.optimizers().step()

    with pytest.warns(GradlogWarning, match="manual_backward") as caught:
        run = fit(Manual(step), batches(3), monitor())
    assert sum(warning.category is GradlogWarning for warning in caught) == 1
    assert_rows(run.frame, plain_loop(mlp(), singly(batches(3)))["grad"])
    assert "loss" not in run.scalars


def test_a_bare_backward_after_another_optimizers_step_is_not_mistaken_for_the_earlier_one():
    class Mixed(Gan):
        def manual_backward(self, loss):
            loss.backward() if self.global_step % 2 else super().manual_backward(loss)

    with pytest.warns(GradlogWarning, match="manual_backward"):
        run = fit(Mixed(), batches(3), monitor())
    assert_rows(run.frame, gan_loop(batches(3), 1, 1)[0])


def test_an_optimizer_that_lightning_does_not_know_is_reported():
    def step(module, batch, index):
        module.manual_backward(mse(module.net, batch))
        sgd(module.net).step()

    with pytest.warns(GradlogWarning, match="no optimizer step"):
        assert fit(Manual(step), batches(2), monitor()).frame.empty


def test_a_raw_step_with_a_closure_is_reported_and_not_logged_wrongly():
    def step(module, batch, index):
        module.optimizers(use_pl_optimizer=False).step(lambda: module.manual_backward(mse(module.net, batch)))

    with pytest.warns(GradlogWarning, match="closure|no optimizer step"):
        assert fit(Manual(step), batches(2), monitor()).frame.empty


def test_a_compiled_manual_training_step():
    run = fit(torch.compile(Gan(), backend="aot_eager"), batches(5), monitor(every_n_steps=2))
    assert_rows(run.frame, gan_loop(batches(5), 1, 2)[0])
