"""Each rule on plain numbers, on both sides of its thresholds."""

from math import factorial, inf, nan

import pytest

from lightning_gradlog.diagnosis.evidence import Units
from tests.diagnosis.observations import everywhere, examined, found, message, step

OK = step()


def front(rms):
    return step(dict.fromkeys(["a.weight", "a.bias", "b.weight"], rms))


def relu(active, size=100, examples=8):
    return step(units={"relu": [Units(size, active, examples)]})


def overflow(scale, **more):
    return everywhere(inf, scale=scale, skipped=True, **more)


@pytest.mark.parametrize("bad", [nan, inf])
def test_nonfinite_names_the_first_step_and_where_the_backward_went_bad(bad):
    steps = [OK, OK, front(bad), everywhere(nan)]
    assert found(steps) == [("nonfinite", "error", "b.weight", 2)]
    assert "in 3 of 5 gradients" in message(steps)
    assert "the last finite one is 'c.weight'" in message(steps)


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([OK, everywhere(nan, loss=0.5)], "finite (0.5), so it arose in the backward pass"),
        ([OK, everywhere(nan, loss=nan)], "already nan, so it arose in the forward pass. Check this batch"),
        ([OK, everywhere(nan, loss=None)], "Check the batch and the learning rate"),
        ([OK, everywhere(9e3), everywhere(nan, loss=nan)], "Check this batch"),
        (
            [OK, everywhere(2e4), everywhere(nan, loss=nan)],
            "from 2.2e+00 to 4.5e+04, so the training diverged",
        ),
        ([overflow(1, loss=inf)] * 3, "try bfloat16"),
    ],
)
def test_nonfinite_advice_follows_the_evidence(steps, words):
    assert words in message(steps)


@pytest.mark.parametrize(("scale", "limit"), [(1024, 40), (1, 3)])
def test_overflows_are_an_error_only_when_they_persist(scale, limit):
    nearly = [OK, *[overflow(scale)] * (limit - 1)]
    assert found(nearly * 2) == []
    assert found([*nearly, overflow(scale)]) == [("nonfinite", "error", "d.weight", 1)]


def test_no_grad_waits_60_steps_and_names_whole_modules():
    cut = step({"a.weight": None, "a.bias": None, "b.weight": None})
    assert found([cut] * 59) == []
    assert found([cut] * 60) == [("no_grad", "warning", "a", 0)]
    assert "'a', 'b.weight' (3 trainable tensors) in 60 steps" in message([cut] * 60)


@pytest.mark.parametrize(("steps", "severity"), [(9, "note"), (10, "warning")])
def test_no_grad_does_not_wait_at_the_end_of_a_run(steps, severity):
    assert found([step({"b.weight": None})] * steps, finished=True) == [("no_grad", severity, "b.weight", 0)]


def test_a_gradient_withdraws_no_grad_and_a_layer_that_falls_idle_is_only_a_note():
    idle = [step({"b.weight": None})]
    assert found(idle * 70 + [OK] + idle * 99, finished=True) == []
    assert found([OK] + idle * 100) == [("no_grad", "note", "b.weight", 1)]


@pytest.mark.parametrize(
    ("before", "how", "severity"), [(5, "called", "warning"), (5, "never", "note"), (50, "called", "note")]
)
def test_a_layer_that_still_runs_and_has_lost_its_gradient_for_good_is_a_warning(before, how, severity):
    cut = step({"b.weight": None}, forwards={"b.weight": how})
    assert found([OK] * before + [cut] * 110) == [("no_grad", severity, "b.weight", before)]


def test_no_grad_counts_from_the_step_of_thawing():
    frozen, thawed = step({"b.weight": None}, frozen=["b.weight"]), step({"b.weight": None})
    assert found([frozen] * 100, finished=True) == []
    assert found([frozen] * 100 + [thawed] * 60) == [("no_grad", "warning", "b.weight", 100)]


@pytest.mark.parametrize(("rms", "severity"), [(1, "warning"), (None, "note")])
def test_a_parameter_in_no_optimizer_is_a_warning_only_if_gradient_reaches_it(rms, severity):
    steps = [step({"b.weight": rms}, left_out=["b.weight"])] * 70
    assert found(steps, finished=True) == [("not_in_optimizer", severity, "b.weight", 0)]


def test_a_frozen_parameter_needs_no_optimizer():
    assert found([step(frozen=["b.weight"], left_out=["b.weight"])]) == []


def test_stale_grad_takes_three_steps_running():
    stale, cleared = step(leftover=True), step(leftover=False)
    assert found([stale, stale, cleared] * 5) == []
    assert found([stale, cleared, stale, stale, stale]) == [("stale_grad", "warning", "a.weight", 2)]


def test_vanishing_takes_20_steps_under_a_thousandth():
    assert found([front(1.1e-3)] * 40) == []
    assert found([front(0.9e-3)] * 19) == []
    assert found([front(0.9e-3)] * 20) == [("vanishing", "warning", "a.weight", 0)]
    assert "'a.weight' gets 9.0e-04 times the gradient RMS of 'd.weight'" in message([front(0.9e-3)] * 20)


def test_vanishing_goes_by_the_median():
    assert found([OK] * 20 + [front(1e-9)] * 9 + [OK] * 20) == []
    assert found([OK] * 20 + [front(1e-9)] * 11) == [("vanishing", "warning", "a.weight", 20)]


@pytest.mark.parametrize(
    "odd",
    [
        everywhere(1e-12),
        step({"a.bias": 1e-10}),
        step({"c.weight": 1e-6}),
        step({"a.weight": 1e-6, "a.bias": 1e-6}),
        step(only={"embedding.weight": 1e-6, "a.weight": 1}),
    ],
    ids=["converged", "bias before a norm", "one small layer", "gated first layer", "embedding"],
)
def test_small_gradients_are_not_always_vanishing(odd):
    assert found([odd] * 40) == []


def test_a_gradient_that_underflows_to_zero_is_vanishing_and_nothing_else():
    faded = step({"a.weight": 0, "a.bias": 0, "b.weight": 1e-40, "c.weight": 1e-20})
    assert found([faded] * 40) == [("vanishing", "warning", "b.weight", 0)]


def test_zero_grad_takes_20_steps_running_and_names_the_last_silent_matrix():
    assert found([*[front(0)] * 19, OK] * 2) == []
    assert found([OK] + [front(0)] * 20) == [("zero_grad", "warning", "b.weight", 1)]


def test_zero_grad_waits_100_steps_on_a_side_branch():
    idle = step({"c.weight": 0})
    assert found([idle] * 99) == []
    assert found([idle] * 100) == [("zero_grad", "warning", "c.weight", 0)]


def test_a_side_branch_that_falls_idle_is_a_note_which_gives_way_to_a_warning():
    steps = [OK] + [step({"c.weight": 0})] * 150
    assert found(steps) == [("zero_grad", "note", "c.weight", 1)]
    assert found(steps + [front(0)] * 20) == [("zero_grad", "warning", "b.weight", 151)]


def test_a_bias_without_a_gradient_is_no_fault():
    assert found([step({"a.bias": 0})] * 120) == []


def test_a_loss_of_zero_is_a_warning_from_the_start_and_a_note_after_some_learning():
    nothing = everywhere(0, loss=0.0)
    assert found([nothing] * 49) == []
    assert found([nothing] * 50) == [("zero_grad", "warning", "", 0)]
    assert found([nothing] * 30 + [OK] + [nothing] * 99, finished=True) == []
    assert found([OK] + [nothing] * 100) == [("zero_grad", "note", "", 1)]


def test_dead_units_takes_over_90_percent_for_20_batches():
    assert found([relu(2**10 - 1)] * 40) == []
    assert found([relu(2**9 - 1)] * 19) == []
    assert found([relu(2**9 - 1)] * 20) == [("dead_units", "warning", "relu", 0)]


def test_units_that_take_turns_are_alive():
    assert found([relu(1 << unit) for unit in range(40)]) == []


def test_sampled_outputs_are_judged_once_they_hold_64_examples():
    assert found([relu(0, examples=31), *[OK] * 49] * 2) == []
    assert found([relu(0, examples=32), *[OK] * 49] * 2) == [("dead_units", "warning", "relu", 0)]


def test_a_spike_is_over_four_times_the_steps_before_and_early_ones_must_be_larger():
    assert found([OK] * 20 + [everywhere(3.9)]) == []
    assert [f[3] for f in found([OK] * 20 + [everywhere(4.1)])] == [20]
    assert found([everywhere(2)] * 2 + [OK] * 40 + [everywhere(4.1)]) == []
    assert found([OK] * 5 + [everywhere(29)]) == []
    assert [f[3] for f in found([OK] * 5 + [everywhere(31)])] == [5]


@pytest.mark.parametrize(("place", "listed"), [(4, "6 such steps: 4, 14,"), (0, "5 such steps: 10, 20,")])
def test_a_spike_does_not_hide_the_next(place, listed):
    epoch = [everywhere(1500) if number == place else OK for number in range(10)]
    assert listed in message(epoch * 6)


def test_a_loss_spike_does_not_hide_the_next():
    assert "3 such steps: 24, 49, 74." in message(([OK] * 24 + [step(loss=90.0)]) * 3)


def test_a_lasting_leap_is_one_spike_and_none_if_layers_were_thawed():
    assert "such steps" not in message([OK] * 30 + [everywhere(50)] * 60)
    assert found([step(frozen=["a.weight"])] * 30 + [step({"a.weight": 50})] * 10) == []


@pytest.mark.parametrize("leap", [step({"c.weight": 50}, examples=2), step(loss=90.0, examples=2)])
def test_a_short_batch_is_said_to_be_short(leap):
    assert "short: 2 examples in place of 32" in message([step(examples=32)] * 30 + [leap])
    assert "short" not in message([step(examples=2)] * 30 + [leap])


def test_spikes_are_one_finding_about_the_largest_and_the_layers_that_carry_it():
    steps = [each for height in [20, 70, 30] for each in (*[OK] * 99, step({"c.weight": height}))]
    assert found(steps) == [("spike", "note", "c.weight", 99)]
    assert message(steps).startswith("At step 199 ")
    assert "mostly in 'c.weight' (100%)" in message(steps)
    assert message(steps).endswith("the worst of 3 such steps: 99, 199, 299.")


def test_ever_larger_spikes_ask_for_rows_50_times_at_most():
    diagnosis, wanted = examined([OK] * 20), []
    for number in range(20, 100):
        seen = everywhere(factorial(number) / factorial(19))(number)
        diagnosis.observe(0, seen)
        wanted.append(seen.evidence.alarm.wants_rows)
    assert wanted == [True] * 50 + [False] * 30


def losses(*levels):
    """So many steps at each level, with a ripple."""
    return [step(loss=level * (1 + 0.02 * (-1) ** n)) for count, level in levels for n in range(count)]


@pytest.mark.parametrize(
    ("levels", "severity"),
    [
        ([(40, 0.5), (30, 9)], "warning"),
        ([(5, 2.3), (35, 0.5), (30, 4)], "warning"),
        ([(3, 1), (27, 50)], "warning"),
        ([(40, -1), (30, 9)], "warning"),
        ([(5, 2.3), (35, 0.2), (30, 2.3)], "note"),
        ([(40, 0.5), (30, 9), (30, 0.4)], "note"),
        ([(40, 0.5), (9, 900), (60, 0.5)], None),
        ([(5, 2.3), (35, 1e-4), (60, 1e-2)], None),
        ([(40, -1), (60, -30)], None),
    ],
)
def test_loss_rising_takes_a_loss_that_stays_far_above_its_start(levels, severity):
    assert [f[1] for f in found(losses(*levels)) if f[0] == "loss_rising"] == ([severity] if severity else [])


def test_an_error_that_grows_slowly_is_only_a_note_and_a_loss_that_starts_at_zero_is_not_judged():
    assert [f[:2] for f in found([step(loss=1.01**n) for n in range(400)])] == [("loss_rising", "note")]
    assert found([step(loss=n / 100) for n in range(400)], without=()) == []


def test_with_several_optimizers_a_rising_loss_is_only_a_note():
    findings = examined(losses((40, 0.5), (30, 9)), has_rivals=True).findings()
    assert {finding.severity for finding in findings} == {"note"}


def test_loss_flat_takes_100_steps_and_is_withdrawn_when_the_loss_falls():
    assert found(losses((99, 2.3)), without=()) == []
    assert found(losses((100, 2.3)), without=()) == [("loss_flat", "note", "", 0)]
    assert found(losses((100, 2.3), (40, 2.0)), without=()) == []
    assert found(losses((2, 9), (100, 2.3)), without=()) == []


def test_loss_spike_is_a_leap_of_the_loss_without_one_of_the_gradient():
    assert found([OK] * 30 + [step(loss=215.0)]) == [("loss_spike", "note", "", 30)]
    assert "215 times the median" in message([OK] * 30 + [step(loss=215.0)])
    assert "norm was 3.5 times its own" in message([OK] * 30 + [everywhere(3.5, loss=215.0)])
    assert found([OK] * 30 + [step(loss=9.0)]) == []
    assert [f[0] for f in found([OK] * 30 + [everywhere(50, loss=215.0)])] == ["spike"]


@pytest.mark.parametrize(("size", "rule"), [(3, "loss_spike"), (50, "spike")])
def test_a_leap_of_the_loss_gets_one_note_also_soon_after_a_spike(size, rule):
    steps = [OK] * 30 + [everywhere(50)] + [OK] * 10 + [everywhere(size, loss=215.0)]
    assert [f.rule for f in examined(steps).findings() if " 41" in f.message] == [rule]


def test_fading_takes_a_part_that_fades_while_the_rest_holds_or_the_loss_stays():
    faded = {"a.weight": 5e-3, "b.weight": 5e-3}
    assert found([OK] * 20 + [step(faded)] * 40) == [("fading", "note", "a.weight", 40)]
    assert found([OK] * 20 + [step(dict.fromkeys(faded, 2e-2))] * 40) == []
    assert found([OK] * 20 + [everywhere(1e-4, loss=1e-3)] * 40) == []
    assert [f[0] for f in found([OK] * 20 + [everywhere(1e-4)] * 40)] == ["fading"]


def test_a_generator_that_has_lost_is_judged_by_the_peak_of_its_gradient():
    steps = [OK] * 20 + [everywhere(3)] * 20 + [everywhere(2e-2)] * 40
    assert [f[:2] for f in found(steps)] == [("fading", "note")]


def test_a_gradient_that_is_only_rounding_is_a_warning_unless_it_grows():
    assert found([step({"c.weight": 1e-10})] * 100) == [("fading", "warning", "c.weight", 0)]
    assert found([step({"c.weight": 1e-7})] * 100) == []
    assert found([step({"c.weight": 1e-13 * (n + 1) ** 2}) for n in range(100)]) == []


def test_a_small_gradient_that_is_on_its_way_up_does_not_vanish():
    def front(rms):
        return step(dict.fromkeys(["a.weight", "a.bias", "b.weight"], rms))

    assert found([front(1e-7 * 1.2**number) for number in range(60)]) == []
    assert [finding[0] for finding in found([front(1e-7)] * 60)] == ["vanishing"]
