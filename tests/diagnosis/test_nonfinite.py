"""Where a NaN began."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_gradlog import NonFiniteError, read
from tests.diagnosis.trainings import Net, adam, alarms, assert_only, examples, learner, with_change
from tests.training import At, fit, monitor, needs_saved_tensors

# In the fourth batch, the first input is a mark.
DATA = examples(6)
DATA[3][0][0, 0] = 7


def if_marked(change):
    return Net(lambda net, x: with_change(change if x[0, 0] == 7 else lambda h: h)(net, x))


def root_of_zero(x):
    return x + (x * 0).sqrt()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (torch.log, "in Log, after 'net.b.weight'"),
        (torch.sqrt, "after 'net.b.weight'"),
        (lambda x: (x * 0) / (x * 0), "in Div, after 'net.b.weight'"),
        (lambda x: (x * 1e3).exp() * 0, "'Exp'"),
        (lambda x: x * torch.full([16], math.nan), "Mul, at or after 'net.b.weight', was given NaN"),
        (lambda x: (x - math.inf).softmax(1), "masked whole"),
    ],
)
@needs_saved_tensors
def test_a_forward_nan_is_traced_to_its_layer_and_operation(change, words):
    found = alarms(learner(if_marked(change)), DATA)
    assert_only(found, "nonfinite", "net.b.weight", "At step 3", "so it arose in the forward pass", words)


@needs_saved_tensors
def test_a_mask_of_minus_infinity_before_the_fault_is_not_blamed():
    def forward(net, x):
        h = net.b(net.a(x).masked_fill(torch.arange(16) > 7, -math.inf).log_softmax(1).exp())
        return net.head(net.c(h).log() if x[0, 0] == 7 else net.c(h))

    assert_only(alarms(learner(Net(forward)), DATA), "nonfinite", "net.c.weight", "in Log")


@pytest.mark.parametrize("branch", ["b", "c"])
@pytest.mark.parametrize("change", [lambda x: x + math.nan, lambda x: x * 0 / 0, lambda x: (-x.abs()) ** 0.5])
@needs_saved_tensors
def test_a_forward_nan_on_one_of_two_branches_is_laid_on_that_branch(branch, change):
    net = Net(lambda net, x: net.head((net.b(h := net.a(x).relu()) + net.c(h)).relu()))
    getattr(net, branch).register_forward_hook(lambda layer, inputs, output: change(output))
    assert_only(alarms(learner(net), 1), "nonfinite", f"net.{branch}.weight")


def test_the_division_for_accumulation_is_no_suspect():
    [finding] = alarms(learner(loss=lambda net, batch: (net(batch[0]) * 0).sum().sqrt()), 1)
    assert "suspect 'Sqrt' at zero" in finding.message


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_backward_nan_is_traced_by_the_order_of_the_forward(is_compiled, is_late):
    net = Net(with_change(root_of_zero))
    found = alarms(learner(torch.compile(net, backend="aot_eager") if is_compiled else net), 2)
    assert (found[0].name[:6], len(found)) == ("net.b.", 1)
    assert ("as far as the order" if is_compiled else "suspect 'Sqrt'") in found[0].message
    assert "or in a forward value that the loss does not use" in found[0].message


def test_a_weight_that_is_tied_to_the_head_is_not_blamed_for_a_backward_nan_in_between(is_late):
    def forward(net, x):
        return F.linear(net.c(root_of_zero(net.b(net.a(x)))), net.a.weight.T)

    net = Net(forward)
    del net.head
    assert_only(alarms(learner(net), 2), "nonfinite", "net.b.weight")


def test_nan_in_an_earlier_micro_batch_is_found_in_its_batch():
    data = examples(8)
    data[5][0][2, :2] = math.nan
    assert_only(
        alarms(learner(), data, accumulate_grad_batches=4), "nonfinite", "", "At step 1", "2 in batch[0]"
    )


@needs_saved_tensors
def test_a_batch_that_marks_missing_values_with_nan_is_not_blamed_for_the_models_own():
    data = [(*batch, torch.tensor([math.nan])) for batch in DATA]
    assert_only(alarms(learner(if_marked(torch.log)), data), "nonfinite", "net.b.weight", "in Log")


def test_weights_that_a_step_has_spoiled_are_blamed_and_not_the_forward():
    spoil = At(4, lambda trainer: trainer.lightning_module.net.c.weight.data.fill_(math.inf))
    assert_only(alarms(learner(), 6, spoil), "nonfinite", "net.c.weight", "the optimizer's last step")


def test_adams_eps_in_float16_is_named(is_late):
    net = Net(lambda net, x: net.head(net.c(net.b(net.a(x * 0)))))  # Adam divides its zeros by zero.
    [finding] = alarms(learner(net, optimizer=adam(1e-3)), 3, precision="16-true")
    assert "eps of 1e-08 is zero in float16" in finding.message


def test_a_run_that_diverges_though_it_is_clipped_is_not_told_to_clip(is_late):
    def growing(net, batch):
        return net(batch[0]).square().mean() * 1e5 ** batch[2]

    data = [(*batch, torch.tensor(float(n))) for n, batch in enumerate(examples(10))]
    for clip in (None, 1.0):
        [finding] = alarms(learner(loss=growing), data, gradient_clip_val=clip)
        assert "the training diverged" in finding.message
        assert ("clipping" in finding.message) == (clip is None)


def unused_forward_nan(x):
    return torch.where(x > 0, x.sqrt(), 0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            torch.log,
            r"forward pass, in log\(\), within 'net', after 'net.b' \(.*test_nonfinite.py, line \d+\)",
        ),
        (
            root_of_zero,
            r"backward pass, in the derivative of Sqrt, .*after 'net.b' \(.*test_nonfinite.py, line",
        ),
        (unused_forward_nan, r"finite .*, but it arose in the forward pass, in sqrt\(\), .*after 'net.b'"),
    ],
)
def test_raise_runs_the_step_again_for_the_operation_and_the_line_and_leaves_no_trace(change, words, is_late):
    def build():
        net = if_marked(lambda x: change(F.dropout(x)))
        net.a = nn.Sequential(net.a, nn.BatchNorm1d(16))
        return learner(net)

    with pytest.raises(NonFiniteError, match=words):
        fit(module := build(), DATA, monitor(on_nonfinite="raise"))
    assert read("log").findings["name"][0].startswith("net.b")
    state = torch.get_rng_state()
    fit(plain := build(), DATA[:4])
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(dict(module.named_buffers()), dict(plain.named_buffers()), rtol=0, atol=0)
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in module.modules())


@pytest.mark.filterwarnings("ignore:.nonfinite")
@needs_saved_tensors
def test_a_distribution_that_refuses_nan_before_any_backward_still_gets_a_finding(is_late):
    def loss(net, batch):
        return (
            -torch.distributions.Categorical(logits=net(batch[0]), validate_args=True)
            .log_prob(batch[1])
            .mean()
        )

    with pytest.raises(ValueError, match="invalid values"):
        fit(learner(if_marked(torch.log), loss), DATA, monitor())
    found = list(read("log").findings.itertuples())
    assert_only(
        found,
        "nonfinite",
        "net.b.weight",
        "At step 3 (epoch 0, batch 3), the model raised an error about NaN",
        "in Log",
    )


@needs_saved_tensors
def test_a_saved_tensor_whose_memory_was_freed_as_fsdp_does_is_not_read():
    def forward(net, x):
        h = net.b(net.a(x))
        scaled = h * (factor := torch.ones(32, 16))
        factor.untyped_storage().resize_(0)
        scaled.register_hook(lambda _: (factor.untyped_storage().resize_(32 * 16 * 4), None)[1])
        return net.head(net.c(scaled).log())

    assert_only(alarms(learner(Net(forward)), 1), "nonfinite", "net.c.weight", "in Log")


def test_a_tracked_output_shows_a_forward_nan_that_the_loss_does_not_use():
    class Root(nn.Module):
        def forward(self, x):
            return x.sqrt()

    net = Net(lambda net, x: with_change(lambda h: torch.where(h > 0, net.root(h), 0))(net, x))
    net.root = Root()
    found = alarms(learner(net), 1, watch={"track": ("grad", "output")})
    assert_only(
        found, "nonfinite", "net.root", "but it arose in the forward pass, where the output of 'net.root'"
    )


def test_a_tensor_of_the_batch_that_cannot_be_read_does_not_end_the_log_at_a_nan():
    data = [(*batch, torch.ones(3, device="meta")) for batch in DATA]
    module = learner(if_marked(root_of_zero))
    module.transfer_batch_to_device = lambda batch, *_: batch
    assert_only(alarms(module, data), "nonfinite", "net.b.weight", "At step 3")
    assert read("log").steps.index.max() == 5


@needs_saved_tensors
def test_minus_infinity_that_becomes_nan_later_is_followed_to_where_it_was_made():
    def forward(net, x):
        h = net.b(net.a(x)) - math.inf
        return net.head(net.c(h.sin()))

    assert_only(alarms(learner(Net(forward)), 1), "nonfinite", "net.b.weight", "forward pass")


def test_weights_that_start_as_nan_are_not_laid_on_the_optimizer():
    net = Net()
    nn.init.constant_(net.c.weight, math.nan)
    assert_only(
        alarms(learner(net), 1), "nonfinite", "net.c.weight", "their initialization or the checkpoint"
    )
