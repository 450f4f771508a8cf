"""`histogram`, `cosine` and `noise_scale`, against plain loops in float64."""

import gc
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from lightning_gradlog import GradientRecorder, GradlogWarning, bins, read
from lightning_gradlog.schema import KINDS
from tests import reference
from tests.reference import assert_histogram, by_hand, in_windows, mse, plain_loop, singly
from tests.training import At, Gan, Module, batches, exactly_scaled, fit, mlp, monitor, sgd

DATA = [(x, y + 2) for x, y in batches(14)]
DOUBLES = [[tensor.double() for tensor in batch] for batch in DATA]
ALL = ("rms", "histogram", "cosine", "noise_scale")


def recorded(gradient, **options):
    net = nn.ParameterDict({"w": torch.zeros(gradient.shape, dtype=gradient.dtype)})
    net["w"].grad = gradient
    with GradientRecorder(net, stats="histogram", excel=False, **options) as recorder:
        recorder.step()
    return recorder.run


ROOT_TWO = np.nextafter(np.float32(2**0.5), [np.float32(0), np.float32(2**0.5), np.float32(9)]).tolist()
AWKWARD = torch.tensor(
    [0, -0.0, 1, -1, 0.5, *ROOT_TWO, 3e38, -2e-38, torch.inf, -torch.inf, torch.nan, -torch.nan]
)
WIDE = torch.randn(700, 801, generator=torch.Generator().manual_seed(0)) ** 5


@pytest.mark.filterwarnings("ignore:.nonfinite")
@pytest.mark.parametrize(
    "gradient",
    [
        AWKWARD,
        torch.tensor([1e-45, -1e-40, 0, 1]),
        torch.tensor([1e-300, -1e300, 2**0.5, 5e-324], dtype=torch.float64),
        WIDE,
        WIDE.t()[::2],
        WIDE[:9].half(),
        WIDE[:9].bfloat16(),
        WIDE[:9].relu().to_sparse(),
        torch.complex(WIDE[0], WIDE[1]),
    ],
)
def test_a_histogram_counts_every_finite_value_exactly(gradient, kernel):
    assert_histogram(recorded(gradient).histogram("w"), gradient)


def test_the_bins_are_even_in_the_logarithm_and_two_to_an_octave():
    table = recorded(WIDE).histogram("w")
    assert table["low"].is_monotonic_increasing
    assert len(table.query("low == high")) == 1
    ratios = table.query("low != high").eval("high / low")
    assert np.abs(np.log2(ratios)).tolist() == pytest.approx([0.5] * len(ratios))


def test_the_underflow_is_the_share_of_nonzero_values_below_each_formats_smallest():
    values = (WIDE * 1e-4).relu()
    formats = {"float16": torch.float16, "float8_e5m2": torch.float8_e5m2, "float8_e4m3": torch.float8_e4m3fn}
    smallest = {
        name: torch.ones(1, dtype=torch.int8 if "8" in name else torch.int16).view(kind).item()
        for name, kind in formats.items()
    }
    expected = {name: (values[values > 0] < least).double().mean().item() for name, least in smallest.items()}
    assert recorded(values).underflow().loc["w"].to_dict() == pytest.approx(expected)


@given(
    st.dictionaries(st.integers(0, bins.COUNT - 1), st.integers(1, 2**53)),
    st.text("zpn -0123456789", max_size=30),
)
def test_counts_come_back_from_their_text_and_other_text_never_raises(filled, other):
    counts = np.zeros((1, bins.COUNT), dtype=np.int64)
    counts[0, list(filled)] = list(filled.values())
    assert bins.from_text(next(bins.as_texts(counts))).tolist() == counts[0].tolist()
    bins.from_text(f"z 1 p {other}")


def test_asking_for_a_histogram_that_is_not_there():
    run = recorded(WIDE[0])
    for arguments, words in [
        (["v"], "Closest: 'w'"),
        (["w", 3], "nearest step with one is 0"),
        (["w", 0, "weight"], "add 'weight'"),
    ]:
        with pytest.raises(ValueError, match=words):
            run.histogram(*arguments)
    path = Path(run.path.replace(".csv", ".histograms.csv"))
    path.write_text(path.read_text().replace(" p ", " q "))
    with pytest.raises(ValueError, match="damaged counts for 'w' at step 0"):
        read("gradlog").histogram("w")


def forward(net, batch, call):
    return F.mse_loss(call("fc2", call("act", call("fc1", batch[0]))), batch[1])


@pytest.mark.parametrize("scale", [1024.0, 1000.0])
def test_every_kind_has_unscaled_histograms_of_the_whole_step(scale, kernel):
    watcher = monitor(stats="histogram", track=KINDS, every_n_steps=2)
    run = fit(Module(), DATA, watcher, accumulate_grad_batches=2, plugins=exactly_scaled(scale))
    windows = in_windows(DOUBLES, 2)
    expected = plain_loop(mlp().double(), windows) | by_hand(mlp().double(), windows, forward)
    for kind in KINDS:
        for name, tensors in expected[kind][4].items():
            assert_histogram(run.histogram(name, 4, kind), tensors)


def clip(net):
    nn.utils.clip_grad_norm_(net.parameters(), 0.3)


@pytest.mark.parametrize(("every", "guard"), [(1, True), (3, True), (3, False)])
def test_the_cosine_is_between_unclipped_gradients_of_steps_that_follow_each_other(every, guard, kernel):
    options = {
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.3,
        "plugins": exactly_scaled(growth_interval=1),
    }
    run = fit(Module(), DATA, monitor(stats="cosine", every_n_steps=every, guard=guard), **options)
    gradients = plain_loop(mlp().double(), in_windows(DOUBLES, 2), before_update=clip)["grad"]
    steps = list(range(every, 7, every))
    expected = [
        [reference.cosine(gradients[s - 1][name], g) for name, g in gradients[s].items()] for s in steps
    ]
    assert (run.wide("cosine").index.tolist(), list(run.wide("cosine"))) == (steps, list(gradients[0]))
    np.testing.assert_allclose(run.wide("cosine"), expected, atol=1e-5)
    wholes = {s: reference.cosine(*(list(gradients[t].values()) for t in (s - 1, s))) for s in steps}
    assert run.scalars["cosine"].dropna().to_dict() == pytest.approx(wholes, abs=1e-5)
    assert run.scalars.index.tolist() == [0, *steps]


@pytest.mark.parametrize("every", [1, 2])
def test_each_of_two_optimizers_is_compared_with_its_own_step_before(every):
    run = fit(Gan(), DATA[:5], monitor(stats="cosine", every_n_steps=every))
    gan, gradients = Gan().double(), []
    for batch in DOUBLES[:5]:
        for net, loss in [(gan.d, gan.d_loss), (gan.g, gan.g_loss)]:
            gan.zero_grad()
            loss(batch).backward()
            gradients.append([p.grad.clone() for p in net.parameters()])
            sgd(net).step()
    expected = {
        s: reference.cosine(gradients[s - 2], gradients[s]) for s in range(2, 10) if s // 2 % every == 0
    }
    assert run.scalars["cosine"].dropna().to_dict() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("layout", ["sparse", "complex"])
def test_the_cosine_of_unusual_gradients(layout):
    pair = [
        WIDE[n : n + 4].relu().to_sparse() if layout == "sparse" else torch.complex(WIDE[n], WIDE[n + 1])
        for n in (0, 1)
    ]
    net = nn.ParameterDict({"w": torch.zeros(pair[0].shape, dtype=pair[0].dtype)})
    with GradientRecorder(net, stats="cosine", every_n_steps=1, excel=False) as recorder:
        for net["w"].grad in pair:
            recorder.step(cosine=7)
    assert recorder.run.scalars.loc[1, ["cosine", "logged/cosine"]].tolist() == pytest.approx(
        [reference.cosine(*pair), 7]
    )


def test_the_cosine_holds_one_copy_for_one_step_in_each_interval():
    net, copies = nn.Linear(123, 45, bias=False), []
    net.weight.grad = torch.ones(45, 123)
    with GradientRecorder(net, stats="cosine", every_n_steps=3, excel=False) as recorder:
        for _ in range(6):
            recorder.step()
            copies.append(
                sum(type(each) is torch.Tensor and each.shape == (45, 123) for each in gc.get_objects()) - 1
            )
    assert copies == [0, 0, 1, 0, 0, 1]


def expected_noise(windows, every=1):
    return list(reference.noise_scales(reference.terms_of(mlp().double(), windows)[::every]))


@pytest.mark.parametrize("guard", [True, False])
def test_the_noise_scale_is_the_ratio_of_running_means_whatever_the_loss_scale(guard, kernel):
    watcher = monitor(stats="noise_scale", every_n_steps=2, guard=guard)
    run = fit(
        Module(), DATA[:12], watcher, accumulate_grad_batches=3, plugins=exactly_scaled(growth_interval=1)
    )
    assert run.scalars["noise_scale"].tolist() == pytest.approx(
        expected_noise(in_windows(DOUBLES[:12], 3), 2), rel=1e-4
    )


def test_the_noise_scale_goes_on_after_a_resume():
    def train(*callbacks, **options):
        return fit(
            Module(),
            DATA[:6],
            monitor(stats="noise_scale"),
            *callbacks,
            accumulate_grad_batches=3,
            max_epochs=3,
            **options,
        )

    with pytest.raises(ZeroDivisionError):
        train(
            ModelCheckpoint(".", "{step}", save_top_k=-1), At(3, lambda _: 1 / 0), enable_checkpointing=True
        )
    expected = expected_noise(in_windows(DOUBLES[:6], 3) * 3)
    assert train(ckpt_path="step=2.ckpt").scalars["noise_scale"].tolist() == pytest.approx(
        expected, rel=1e-4, nan_ok=True
    )


@pytest.mark.parametrize("true_scale", [0.1, 1, 10])
def test_the_noise_scale_of_a_problem_whose_answer_is_known(true_scale):
    """Each example's gradient is 1 plus noise of variance v. For a batch of 8, the answer is v / 8."""
    net, source = nn.Linear(2000, 1, bias=False), torch.Generator().manual_seed(0)
    with GradientRecorder(net, stats="noise_scale", every_n_steps=1, excel=False) as recorder:
        for _ in range(30):
            net.zero_grad()
            for _ in range(4):
                (
                    net(1 + (8 * true_scale) ** 0.5 * torch.randn(2, 2000, generator=source)).mean() / 4
                ).backward()
            recorder.step()
    assert recorder.run.scalars["noise_scale"].iloc[-1] == pytest.approx(true_scale, rel=0.1)


@pytest.mark.parametrize("event", ["a large start", "a bad batch"])
def test_the_noise_scale_soon_forgets_gradients_that_were_far_larger(event):
    """The answer is 2, except in the first sample or in the tenth."""
    net, source = nn.Linear(2000, 1, bias=False), torch.Generator().manual_seed(0)
    with GradientRecorder(net, stats="noise_scale", every_n_steps=1, excel=False) as recorder:
        for step in range(30):
            net.zero_grad()
            mean, std = {("a large start", 0): (300, 1), ("a bad batch", 10): (1, 300)}.get(
                (event, step), (1, 8**0.5)
            )
            for _ in range(4):
                (net(mean + std * torch.randn(1, 2000, generator=source)).mean() / 4).backward()
            recorder.step()
    assert recorder.run.scalars["noise_scale"].iloc[-1] == pytest.approx(2, rel=0.15)


class TwoLosses(Module):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(mse(self.net, batch))
        self.manual_backward(self.net(batch[0]).mean())
        self.optimizers().step()


class Dropping(Module):
    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad(set_to_none=False)
        self.manual_backward(mse(self.net, batch))
        if batch_idx % 2:
            self.optimizers().step()


def twice_reentrant(net, batch):
    return sum(
        checkpoint(net, batch[0].clone().requires_grad_(), use_reentrant=True).square().mean()
        for _ in range(2)
    )


@pytest.mark.parametrize(
    ("module", "accumulation", "words"),
    [
        (Module, 1, "compares micro-batches or ranks"),
        (TwoLosses, None, "cannot be told apart"),
        (Dropping, None, "not the sum"),
        (lambda: Module(loss=twice_reentrant), 2, "cannot be told apart"),
    ],
)
def test_where_the_noise_scale_cannot_be_right_one_warning_says_so(module, accumulation, words):
    module = module()
    module.automatic_optimization = bool(accumulation)
    with pytest.warns(GradlogWarning, match=words) as caught:
        run = fit(module, DATA, monitor(stats="noise_scale"), accumulate_grad_batches=accumulation or 1)
    assert sum(warning.category is GradlogWarning for warning in caught) == 1
    assert "noise_scale" not in run.scalars


def test_training_is_bit_for_bit_the_same():
    modules = Module(), Module()
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}
    fit(modules[0], DATA, **options)
    fit(modules[1], DATA, monitor(stats=ALL, track=KINDS, every_n_steps=2), **options)
    assert all(map(torch.equal, *(module.parameters() for module in modules)))
    assert not any(parameter._backward_hooks for parameter in modules[1].parameters())


def test_what_is_not_asked_for_has_no_file():
    fit(Module(), singly(DATA)[0], monitor())
    assert sorted(path.name for path in Path("log").glob("*.csv")) == [
        "gradients.csv",
        "gradients.scalars.csv",
        "gradients.steps.csv",
    ]
