"""`with GradientRecorder(model):` around loops that call nothing of ours."""

import copy
import io
import math
import pickle
import signal

import pytest
import torch
from accelerate import Accelerator
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from torch import nn
from torch.nn.utils import clip_grad, clip_grad_norm_, clip_grad_value_
from torch.optim import optimizer as optimizers

from lightning_gradlog import GradientRecorder, GradlogWarning, NonFiniteError, read, watch_losses
from lightning_gradlog.schema import KINDS
from tests.callbacks.test_manual import gan_loop
from tests.reference import assert_rows, every, gradients, in_windows, mse, plain_loop, singly, statistics
from tests.training import Gan, batches, loader, mlp, sgd


def recorder(net, include="*", **options):
    return GradientRecorder(net, include, **{"every_n_steps": 2, "excel": False, "dirpath": "log"} | options)


def train(net, optimizer, windows, *, scaler=None, clip=None, log=None):
    """With `log`, the loop calls its `step`, and does so too late: after unscaling and clipping."""
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for window in windows:
        optimizer.zero_grad()
        for batch in window:
            (scaler.scale(mse(net, batch)) / len(window)).backward()
        if clip and scaler.is_enabled():
            scaler.unscale_(optimizer)
        if clip:
            clip(list(net.parameters()))
        if log:
            log.step()
        scaler.step(optimizer)
        scaler.update()


def unclipped(windows, clip):
    """The float64 gradients and losses of a training with this clipping."""
    net, expected = mlp().double(), {"grad": {}, "loss": {}}
    for step, window in enumerate(windows):
        net.zero_grad()
        loss = sum(mse(net, [tensor.double() for tensor in batch]) for batch in window) / len(window)
        loss.backward()
        expected["grad"][step], expected["loss"][step] = gradients(net, ""), loss.item()
        if clip:
            clip(list(net.parameters()))
        sgd(net).step()
    return expected


def norms(steps):
    return [statistics(list(step.values()))["norm"] for step in steps.values()]


def assert_log(run, expected, every_n_steps=2):
    assert_rows(run.frame, every(every_n_steps, expected["grad"]), rel=1e-4)
    assert run.steps["total_norm"].tolist() == pytest.approx(norms(expected["grad"]), rel=1e-4)
    assert run.steps["loss"].to_dict() == pytest.approx(expected["loss"], rel=1e-4)


CLIPS = {
    "none": None,
    "norm": lambda parameters: clip_grad_norm_(parameters, 0.05),
    "value": lambda parameters: clip_grad_value_(parameters, 0.01),
    "by hand": lambda parameters: [each.grad.data.clamp_(-0.01, 0.01) for each in parameters],
}


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("clip", CLIPS)
def test_the_numbers_are_unscaled_and_unclipped_and_the_training_is_the_same(clip, is_scaled, kernel):
    windows, nets = in_windows(batches(11), 3), [mlp(), mlp()]

    def run(net):
        scaler = torch.amp.GradScaler("cpu", enabled=is_scaled, growth_interval=2)
        train(net, sgd(net), windows, scaler=scaler, clip=CLIPS[clip])

    run(nets[0])
    with recorder(nets[1]) as log:
        run(nets[1])
    torch.testing.assert_close(nets[0].state_dict(), nets[1].state_dict(), rtol=0, atol=0)
    assert_log(log.run, unclipped(windows, CLIPS[clip]))
    assert log.run.steps["lr"].tolist() == [0.1] * 4
    assert log.run.findings.empty
    if clip == "norm":
        assert log.run.steps["applied_norm"][::2].tolist() == pytest.approx([0.05, 0.05], rel=1e-3)


def test_every_kind_is_right():
    net, windows = mlp(), in_windows(batches(6), 2)
    with recorder(net, track=KINDS) as log:
        train(net, sgd(net), windows, scaler=torch.amp.GradScaler("cpu"))
    expected = plain_loop(mlp(), windows, prefix="")
    for kind in ("grad", "weight", "update"):
        assert_rows(log.frame, every(2, expected[kind]), kind)
    assert set(log.frame["kind"]) == set(KINDS)


@pytest.mark.parametrize("clip", ["norm", "value"])
def test_a_loop_that_calls_step_after_unscaling_and_clipping_gets_true_numbers_under_a_filter(clip):
    net, windows = mlp(), singly(batches(5))
    with recorder(net, "fc1", every_n_steps=1) as log:
        train(net, sgd(net), windows, scaler=torch.amp.GradScaler("cpu"), clip=CLIPS[clip], log=log)
    expected = unclipped(windows, CLIPS[clip])["grad"]
    assert log.run.steps["total_norm"].tolist() == pytest.approx(norms(expected), rel=1e-4)


def test_a_loop_that_calls_step_after_clipping_by_hand_is_told():
    net = mlp()
    with (
        pytest.warns(GradlogWarning, match=r"At step 0, .* call step\(\) before it") as caught,
        recorder(net, "fc1") as log,
    ):
        train(net, sgd(net), singly(batches(5)), clip=CLIPS["by hand"], log=log)
    assert len(caught) == 1


def test_a_loop_that_calls_step_is_read_there_also_after_it_has_divided_its_gradients():
    net, windows = mlp(), in_windows(batches(6), 2)
    optimizer = sgd(net)
    with recorder(net) as log:
        for window in windows:
            optimizer.zero_grad()
            losses = [mse(net, batch) for batch in window]
            for loss in losses:
                loss.backward()
            for parameter in net.parameters():
                parameter.grad /= 2
            log.step(loss=sum(losses) / 2)
            optimizer.step()
    assert_log(log.run, unclipped(windows, None))


def test_a_loop_that_calls_step_after_its_optimizer_counts_each_step_once():
    net = mlp()
    optimizer = sgd(net)
    with recorder(net) as log:
        for index, batch in enumerate(batches(5)):
            train(net, optimizer, [[batch]])
            log.step(size=index)
    assert_log(log.run, unclipped(singly(batches(5)), None))
    assert log.run.scalars["size"].to_dict() == {0: 0, 2: 2, 4: 4}


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_has_its_number(fused):
    net, data = mlp(), batches(4)
    data[1] = data[1][0], data[1][1] * 1e38
    with recorder(net, every_n_steps=1) as log:
        optimizer = torch.optim.SGD(net.parameters(), 0.1, fused=fused)
        train(net, optimizer, singly(data), scaler=torch.amp.GradScaler("cpu"))
    assert log.run.steps["skipped"].tolist() == [False, True, False, False]
    expected = unclipped(singly([data[0], *data[2:]]), None)["grad"]
    assert log.run.steps["total_norm"].drop(1).tolist() == pytest.approx(norms(expected), rel=1e-4)


def test_a_scaler_that_is_no_longer_used_is_no_longer_divided_by():
    net, windows = mlp(), singly(batches(4))
    optimizer = sgd(net)
    with recorder(net) as log:
        train(net, optimizer, windows[:2], scaler=torch.amp.GradScaler("cpu"))
        train(net, optimizer, windows[2:])
    assert_log(log.run, unclipped(windows, None))


def scaled_before_the_mean(net, batch, scaler):
    scaler.scale((net(batch[0]) - batch[1]).square()).mean().backward()


def in_two_stages(net, batch, scaler):
    hidden = net[:2](batch[0])
    detached = hidden.detach().requires_grad_()
    scaler.scale(nn.functional.mse_loss(net[2](detached), batch[1])).backward()
    hidden.backward(detached.grad)


def scaled_out_of_sight(net, batch, scaler):
    (mse(net, batch) * scaler.scale(torch.ones(()))).backward()


def in_parts_with_factors(net, batch, scaler):
    loss = scaler.scale(mse(net, batch))
    torch.autograd.backward([-loss, loss / 2], [torch.tensor(-0.5), None])


def after_a_discarded_backward(net, batch, scaler):
    scaler.scale(3 * mse(net, batch)).backward()
    for parameter in net.parameters():
        parameter.grad.data.zero_()
    scaler.scale(mse(net, batch)).backward()


def assigned_after_the_backward(net, batch, scaler):
    scaler.scale(mse(net, batch)).backward()
    for parameter in net.parameters():
        parameter.grad = parameter.grad.clone()


def assigned_without_a_backward(net, batch, scaler):
    found = torch.autograd.grad(scaler.scale(mse(net, batch)), list(net.parameters()))
    for parameter, gradient in zip(net.parameters(), found, strict=True):
        parameter.grad = gradient


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize(
    "backward",
    [
        scaled_before_the_mean,
        in_two_stages,
        scaled_out_of_sight,
        in_parts_with_factors,
        after_a_discarded_backward,
        assigned_after_the_backward,
        assigned_without_a_backward,
    ],
)
def test_other_ways_to_the_same_gradients_give_the_same_log(backward, is_scaled):
    net, scaler = mlp(), torch.amp.GradScaler("cpu", enabled=is_scaled)
    optimizer = sgd(net)
    with recorder(net) as log:
        for batch in batches(3):
            optimizer.zero_grad()
            backward(net, batch, scaler)
            scaler.unscale_(optimizer)
            CLIPS["norm"](list(net.parameters()))
            scaler.step(optimizer)
            scaler.update()
    expected = unclipped(singly(batches(3)), CLIPS["norm"])
    if backward is assigned_without_a_backward:
        assert log.run.steps["loss"].isna().all()
        assert_rows(log.frame, every(2, expected["grad"]), rel=1e-4)
    else:
        assert_log(log.run, expected)


def test_gradients_that_are_clipped_by_assigning_them_do_not_pass_for_unclipped_ones():
    def clip(parameters):
        for parameter in parameters:
            parameter.grad = parameter.grad.clamp(-0.01, 0.01)

    net = mlp()
    with pytest.warns(GradlogWarning, match="At step 0, .* assigned to .grad") as caught, recorder(net):
        train(net, sgd(net), singly(batches(5)), clip=clip)
    assert len(caught) == 1


def test_the_loss_of_a_step_with_very_many_micro_batches_is_their_sum():
    net, (batch,) = mlp(), batches(1)
    expected = mse(net, batch).item()
    with recorder(net) as log:
        train(net, sgd(net), [[batch] * 1030])
    assert log.run.steps["loss"].tolist() == pytest.approx([expected], rel=1e-5)


def test_a_loop_that_calls_step_only_now_and_then_is_told():
    net = mlp()
    optimizer = sgd(net)
    with pytest.warns(GradlogWarning, match="for every step") as caught, recorder(net) as log:  # noqa: PT031
        for step, batch in enumerate(batches(6)):
            train(net, optimizer, [[batch]], log=None if step % 3 else log)
    assert len(caught) == 1


def test_watched_losses_are_unscaled_from_the_first_step_on():
    net, scaler = mlp(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(net.parameters(), 0)
    with recorder(net, every_n_steps=1) as log:
        for batch in batches(1) * 2:
            optimizer.zero_grad()
            watch_losses(a=(loss := mse(net, batch)), b=2 * loss)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    [norm] = norms(unclipped(singly(batches(1)), None)["grad"])
    assert log.run.losses["norm_a"].tolist() == pytest.approx([norm, norm], rel=1e-4)


def play(gan, data, *, set_to_none=True):
    turns = [(sgd(gan.d), gan.d_loss), (sgd(gan.g), gan.g_loss)]
    for index, batch in enumerate(data):
        for optimizer, loss in turns[: 1 if index % 3 else 2]:
            optimizer.zero_grad(set_to_none)
            loss(batch).backward()
            optimizer.step()


def test_optimizers_that_take_turns_are_each_sampled_with_their_own_parameters():
    with recorder(gan := Gan()) as log:
        play(gan, batches(9))
    expected, losses = gan_loop(batches(9), 3, 2)
    assert_rows(log.frame, expected)
    assert log.run.scalars["loss"].to_dict() == pytest.approx(losses)
    assert log.run.findings.empty


@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_recorder_of_one_network_takes_no_loss_and_no_step_of_the_other(set_to_none):
    with recorder((gan := Gan()).d, every_n_steps=1) as log:
        play(gan, batches(6), set_to_none=set_to_none)
    expected, losses = gan_loop(batches(6), 3, 1)
    own = [step for step in expected if "d.weight" in expected[step]]
    assert log.run.steps["loss"].tolist() == pytest.approx([losses[step] for step in own])
    assert log.run.steps["total_norm"].tolist() == pytest.approx(
        norms({s: expected[s] for s in own}), rel=1e-5
    )


@pytest.mark.parametrize("are_given", [False, True])
def test_optimizers_that_step_after_one_backward_get_unclipped_rows(are_given):
    net, windows = mlp(), singly(batches(3))
    pair = [sgd(net.fc1), sgd(net.fc2)]
    with recorder(net, every_n_steps=1, optimizer=pair if are_given else None, stats="cosine") as log:
        for [batch] in windows:
            net.zero_grad()
            mse(net, batch).backward()
            CLIPS["by hand"](list(net.parameters()))
            for optimizer in pair:
                optimizer.step()
    frame = log.frame if are_given else log.frame.assign(global_step=log.frame["global_step"] // 2)
    assert_rows(frame, unclipped(windows, CLIPS["by hand"])["grad"], rel=1e-4)
    assert len(log.run.steps) == (3 if are_given else 6)
    assert log.run.findings.empty


def test_an_optimizer_that_is_made_later_gets_no_rows_from_mere_norms():
    net = mlp()
    with recorder(net, every_n_steps=4, ignore="not_in_optimizer") as log:
        train(net, first := sgd(net.fc1), singly(batches(2)))
        second = sgd(net.fc2)
        for batch in batches(5):
            net.zero_grad()
            mse(net, batch).backward()
            first.step()
            second.step()
    assert (log.frame["abs_max"] >= log.frame["rms"]).all()
    assert log.run.steps["optimizer"].tolist() == [0, 0, *[0, 1] * 5]


class Lookahead(torch.optim.Optimizer):
    def __init__(self, net):
        super().__init__(net.parameters(), {"lr": 0.1})
        self.inner = sgd(net)

    def step(self, closure=None):
        return self.inner.step(closure)


class Subclass(torch.optim.SGD):
    def __init__(self, net):
        super().__init__(net.parameters(), 0.1)

    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [Lookahead, Subclass])
def test_an_optimizer_within_another_takes_no_step_of_its_own(kind):
    net, windows = mlp(), singly(batches(3))
    sgd(net)  # From now on, torch calls hooks for the base class's step too.
    with recorder(net, track=("grad", "update")) as log:
        train(net, kind(net), windows)
    assert_log(log.run, unclipped(windows, None))
    assert_rows(log.frame, every(2, plain_loop(mlp(), windows, prefix="")["update"]), "update")


def test_lbfgs_is_logged_at_its_first_evaluation():
    net, expected = mlp(), {"grad": {}, "loss": {}}
    optimizer = torch.optim.LBFGS(net.parameters(), 0.1, 4)
    with recorder(net) as log:
        for step, batch in enumerate(batches(4)):

            def closure(step=step, batch=batch):
                optimizer.zero_grad()
                (loss := mse(net, batch)).backward()
                expected["grad"].setdefault(step, gradients(net, ""))
                expected["loss"].setdefault(step, loss.item())
                return loss

            optimizer.step(closure)
    assert_log(log.run, expected)


def test_fabric_with_a_scaler_and_clipping():
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    fabric = Fabric(accelerator="cpu", plugins=MixedPrecision("16-mixed", "cpu", scaler))
    net, optimizer = fabric.setup(net := mlp(), sgd(net))
    with recorder(net) as log:
        for batch in batches(3):
            optimizer.zero_grad()
            fabric.backward(mse(net, batch))
            fabric.clip_gradients(net, optimizer, max_norm=0.05)
            optimizer.step()
    expected = unclipped(singly(batches(3)), CLIPS["norm"])
    assert_rows(log.frame, every(2, expected["grad"]), rel=0.05)  # The forward is in float16.
    assert log.run.steps["loss"].to_dict() == pytest.approx(expected["loss"], rel=0.01)


def test_accelerate_with_accumulation_and_clipping():
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    net, optimizer, data = accelerator.prepare(net := mlp(), sgd(net), loader(batches(12)))
    with recorder(net) as log:
        for batch in data:
            with accelerator.accumulate(net):
                accelerator.backward(mse(net, batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(net.parameters(), 0.05)
                optimizer.step()
                optimizer.zero_grad()
    assert_log(log.run, unclipped(in_windows(batches(12), 3), CLIPS["norm"]))
    assert log.run.findings.empty


def test_the_rules_get_the_graph_and_the_batch():
    net = nn.Sequential(nn.Linear(4, 3), nn.Softmax(1))
    optimizer = sgd(net)
    with pytest.warns(GradlogWarning), recorder(net) as log:  # noqa: PT031
        for step, (x, y) in enumerate(batches(4)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(x * (math.nan if step == 3 else 1)), y.argmax(1)).backward()
            optimizer.step()
    messages = dict(zip(log.run.findings["rule"], log.run.findings["message"], strict=True))
    assert "double_softmax" in messages
    assert "20 in batch[0]" in messages["nonfinite"]


def test_weights_that_are_updated_by_hand_are_said_to_be_unseen():
    net = mlp()
    with pytest.warns(GradlogWarning, match=r"\[unobserved\].*recorder\.step"), recorder(net):  # noqa: PT031
        for batch in batches(10):
            net.zero_grad()
            mse(net, batch).backward()
            for parameter in net.parameters():
                parameter.data -= 0.1 * parameter.grad


def test_a_block_without_a_step_says_so_and_writes_nothing(capsys, tmp_path):
    with recorder(mlp()):
        pass
    assert "nothing was logged" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def what_we_wrap(net):
    scaler = torch.amp.GradScaler
    return [
        torch.autograd.backward,
        *(vars(scaler)[name] for name in ("scale", "unscale_", "step")),
        clip_grad._group_tensors_by_device_and_dtype,
        torch.jit._recursive.create_script_module,
        len(optimizers._global_optimizer_pre_hooks),
        len(optimizers._global_optimizer_post_hooks),
        len(net._forward_pre_hooks),
        signal.getsignal(signal.SIGTERM),
    ]


def test_all_is_restored_after_an_exception_and_in_whichever_order_recorders_close():
    net, data = mlp(), [*batches(2), (torch.full((5, 4), math.nan), torch.ones(5, 3))]
    before = what_we_wrap(net)
    first = recorder(net, name="first", ignore="nonfinite")
    with pytest.raises(NonFiniteError, match="At step 2"), recorder(net, on_nonfinite="raise"):  # noqa: PT012
        first.close()
        train(net, sgd(net), singly(data))
    assert what_we_wrap(net) == before
    assert all(parameter.isfinite().all() for parameter in net.parameters())
    assert read("log").frame["global_step"].unique().tolist() == [0, 2]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_the_model_can_be_copied_scripted_and_compiled_within_the_block():
    net, windows = mlp(), singly(batches(4))
    optimizer, x = sgd(net), batches(1)[0][0]
    with recorder(net) as log:
        train(net, optimizer, windows[:2])
        for twin in (copy.deepcopy(net), pickle.loads(pickle.dumps(net)), torch.jit.script(net)):
            assert torch.equal(twin(x), net(x))
        train(torch.compile(net, backend="eager", fullgraph=True), optimizer, windows[2:])
    assert_log(log.run, unclipped(windows, None))


def test_a_resume_gives_one_history_without_the_steps_after_the_checkpoint():
    net, windows = mlp(), singly(batches(9))
    with recorder(net) as log:
        train(net, sgd(net), windows[:3])
        torch.save({"net": net.state_dict(), "log": log.state_dict()}, file := io.BytesIO())
        train(net, sgd(net), windows[5:])

    checkpoint = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    (net := mlp()).load_state_dict(checkpoint["net"])
    with recorder(net) as log:
        log.load_state_dict(checkpoint["log"])
        train(net, sgd(net), windows[3:])
        with pytest.raises(RuntimeError, match="before its first step"):
            log.load_state_dict(checkpoint["log"])
    assert_log(read("log"), unclipped(windows, None))
