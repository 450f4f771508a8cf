"""`watch_losses`, against separate backward passes in float64."""

from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from lightning_gradlog import GradientRecorder, GradlogWarning, watch_losses
from tests.reference import assert_rows, in_windows, plain_loop, rivalries, statistics
from tests.training import At, Gan, Module, batches, exactly_scaled, fit, monitor, needs_saved_tensors, sgd

DATA = batches(8)
DOUBLES = [[tensor.double() for tensor in batch] for batch in DATA]
FIGURES = ["norm_a", "norm_b", "cosine"]


class TwoHeads(nn.Module):
    def __init__(self, wrap=lambda trunk, x: trunk(x), trunk=()):
        super().__init__()
        torch.manual_seed(0)
        self.trunk, self.wrap = nn.Sequential(nn.Linear(4, 6), *trunk, nn.Tanh()), wrap
        self.seg, self.depth = nn.Linear(6, 3), nn.Linear(6, 3)

    def forward(self, x):
        hidden = self.wrap(self.trunk, x)
        return self.seg(hidden), self.depth(hidden)


def terms(net, batch):
    seg, depth = net(batch[0])
    return {"seg": (seg - batch[1]).square().mean(), "depth": 0.3 * (depth + batch[1]).abs().mean()}


def total(net, batch):
    return sum(terms(net, batch).values())


def watched(net, batch):
    watch_losses(**(parts := terms(net, batch)))
    return sum(parts.values())


class Validated(Module):
    def validation_step(self, batch):
        self.loss(self.net, batch)


@pytest.mark.parametrize("wrap", [lambda trunk, x: trunk(x), partial(checkpoint, use_reentrant=False)])
@pytest.mark.parametrize("is_scaled", [False, True])
def test_each_terms_gradient_is_that_of_the_whole_step_over_what_both_reach(wrap, is_scaled):
    watcher = monitor(every_n_steps=2, stats="noise_scale", track=("grad", "output_grad"))
    options = {"accumulate_grad_batches": 2, "validation": DATA[:1], "val_check_interval": 1}
    data = [(x, y + 3) for x, y in DATA]
    run = fit(
        Validated(TwoHeads(wrap), watched),
        data,
        watcher,
        plugins=exactly_scaled() if is_scaled else None,
        **options,
    )
    windows = in_windows([(x, y + 3) for x, y in DOUBLES], 2)
    assert run.losses[["global_step", "a", "b"]].to_numpy().tolist() == [
        [0, "seg", "depth"],
        [2, "seg", "depth"],
    ]
    np.testing.assert_allclose(
        run.losses[FIGURES], rivalries(TwoHeads().double(), windows, terms)[::2], rtol=1e-4
    )
    watcher = monitor(every_n_steps=2, stats="noise_scale", track=("grad", "output_grad"), name="unwatched")
    alone = fit(Module(TwoHeads(wrap), total), data, watcher, accumulate_grad_batches=2)
    np.testing.assert_allclose(run.frame["rms"], alone.frame["rms"], rtol=1e-6)
    np.testing.assert_allclose(run.scalars["noise_scale"], alone.scalars["noise_scale"], rtol=1e-5)


def test_a_plain_loop_and_a_pattern():
    net = TwoHeads()
    optimizer = sgd(net)
    with GradientRecorder(net, "bias", optimizer=optimizer, every_n_steps=3, excel=False) as recorder:
        for batch in DATA:
            optimizer.zero_grad()
            watched(net, batch).backward()
            recorder.step()
            optimizer.step()
    expected = rivalries(TwoHeads().double(), in_windows(DOUBLES, 1), terms, "bias")
    np.testing.assert_allclose(recorder.run.losses[FIGURES], expected[::3], rtol=1e-4)


def test_clipping_and_a_resume():
    def train(*callbacks, **options):
        return fit(
            Module(TwoHeads(), watched),
            DATA[:2],
            monitor(),
            *callbacks,
            max_epochs=3,
            gradient_clip_val=0.1,
            **options,
        )

    with pytest.raises(ZeroDivisionError):
        train(
            ModelCheckpoint(".", "{step}", save_top_k=-1), At(3, lambda _: 1 / 0), enable_checkpointing=True
        )
    expected = rivalries(TwoHeads().double(), in_windows(DOUBLES[:2] * 3, 1), terms, clip=0.1)
    np.testing.assert_allclose(train(ckpt_path="step=2.ckpt").losses[FIGURES], expected, rtol=1e-4)


def test_terms_belong_to_the_step_of_the_optimizer_that_follows_them():
    class Watching(Gan):
        def g_loss(self, batch):
            watch_losses(fool=(loss := super().g_loss(batch)), opposite=-2 * loss, constant=0.0)
            return loss

    losses = fit(Watching(), DATA[:3], monitor("g", every_n_steps=2)).losses
    assert losses["global_step"].tolist() == [1, 5]
    assert (losses["cosine"].tolist(), (losses["norm_b"] / losses["norm_a"]).tolist()) == (
        pytest.approx([-1, -1]),
        pytest.approx([2, 2]),
    )


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_training_is_bit_for_bit_the_same_though_a_checkpoint_runs_again(precision):
    def train(*callbacks):
        wrap = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
        module = Module(TwoHeads(wrap, [nn.BatchNorm1d(6), nn.Dropout()]), watched)
        run = fit(module, DATA, *callbacks, precision=precision)
        return run, [*module.state_dict().values(), torch.get_rng_state()]

    (run, watched_state), (_, plain_state) = train(monitor(ignore="no_grad")), train()
    assert len(run.losses) == len(DATA)
    assert all(map(torch.equal, watched_state, plain_state))


class Overwriting(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(torch.ones_like(x))
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return context.saved_tensors[0].data.mul_(gradient)


def selectively(trunk, x):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    return checkpoint(trunk, x, use_reentrant=False, context_fn=contexts)


@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (
            lambda trunk, x: checkpoint(trunk, x.clone().requires_grad_(), use_reentrant=True),
            "reentrant checkpointing",
        ),
        (lambda trunk, x: Overwriting.apply(trunk(x)), "custom autograd function Overwriting"),
        (lambda trunk, x: torch.compile(trunk, backend="aot_eager")(x), "a compiled backward"),
        pytest.param(
            selectively,
            "selective checkpointing",
            marks=needs_saved_tensors,
        ),
    ],
)
def test_where_an_extra_backward_could_harm_one_warning_says_so_and_nothing_is_logged(wrap, words):
    with pytest.warns(GradlogWarning, match=words) as caught:
        run = fit(Module(TwoHeads(wrap), watched), DATA, monitor())
    assert (sum(warning.category is GradlogWarning for warning in caught), len(run.losses)) == (1, 0)
    assert_rows(
        run.frame, plain_loop(TwoHeads().double(), in_windows(DOUBLES, 1), loss=total)["grad"], rel=1e-4
    )


def test_terms_that_share_no_selected_parameter_are_reported():
    with pytest.warns(GradlogWarning, match="two terms that both reach a selected parameter"):
        assert fit(Module(TwoHeads(), watched), DATA, monitor("seg")).losses.empty


def test_a_term_that_is_no_single_number_is_refused_at_any_step():
    with pytest.raises(TypeError, match=r"'seg' has the shape \(3,\)"):
        watch_losses(seg=torch.ones(3))


def test_a_batch_that_is_skipped_after_the_call_does_not_count():
    def skipping(net, batch):
        loss = watched(net, batch)
        return None if loss.isnan() else loss

    data = [(x * (torch.nan if index % 2 else 1), y) for index, (x, y) in enumerate(DATA)]
    run = fit(Module(TwoHeads(), skipping), data, monitor(), accumulate_grad_batches=2)
    halved = rivalries(
        TwoHeads().double(),
        in_windows(DOUBLES[::2], 1),
        lambda *given: {k: v / 2 for k, v in terms(*given).items()},
    )
    np.testing.assert_allclose(run.losses[FIGURES], halved, rtol=1e-4)


def test_terms_wait_for_the_backward_of_their_own_loss_and_cover_the_network_that_steps():
    class Early(Gan):
        def training_step(self, batch, batch_idx):
            d, g = self.optimizers()
            fool, size = -self.g(batch[0]).mean(), self.g(batch[0]).square().mean()
            watch_losses(fool=2 * fool, size=2 * size, critic=self.g_loss(batch))
            for optimizer, loss in [(d, self.d_loss(batch)), (g, 2 * fool + 2 * size)]:
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()

    losses, gan = fit(Early(), DATA[:1], monitor()).losses, Gan().double()
    gan.g_loss(DOUBLES[0]).backward()
    assert set(losses["global_step"]) == {1}
    assert losses["norm_b"].iloc[-1] == pytest.approx(
        statistics([p.grad for p in gan.g.parameters()])["norm"]
    )


def test_a_retained_gradient_is_left_as_it_was():
    def train(*callbacks):
        hidden = []

        def retaining(trunk, x):
            hidden.append(trunk(x))
            hidden[-1].retain_grad()
            return hidden[-1]

        fit(Module(TwoHeads(retaining), watched), DATA[:3], *callbacks)
        return [tensor.grad for tensor in hidden]

    assert all(map(torch.equal, train(monitor()), train()))


def test_a_call_in_a_fully_compiled_function_gives_a_warning_and_no_error():
    with pytest.warns(GradlogWarning, match="called in compiled code"):
        run = fit(
            Module(TwoHeads(), torch.compile(watched, backend="eager", fullgraph=True)), DATA[:3], monitor()
        )
    assert (len(run.losses), len(run.steps)) == (0, 3)
