"""The quick part of `benchmarks.findings`: real trainings on the digits, at default settings."""

import pytest

from benchmarks.trainings.healthy import HEALTHY
from benchmarks.trainings.sick import SICK

QUICK_SICK = [
    "NaN in a batch",
    "diverging learning rate",
    "NaN in backward only",
    "persistent float16 overflow",
    "detach",
    "layer left out of the optimizer",
    "no zero_grad, automatic",
    "no zero_grad, manual",
    "6 sigmoids",
    "60 sigmoids, underflow",
    "dead ReLUs by bias",
    "dead ReLUs by learning rate, outputs",
    "all-zero initialization",
    "rounding",
]
QUICK_HEALTHY = [
    "ReLU MLP, outputs",
    "hinge loss at 0",
    "accumulation, manual",
    "bias before BatchNorm",
    "LayerScale first, warm-up",
    "routed experts, all called",
    "LoRA",
    "backbone thawed",
    "GAN",
    "float16",
]


@pytest.mark.parametrize("name", QUICK_SICK)
def test_a_sick_training_gets_its_cause_and_no_other_alarm(name):
    training = SICK[name]
    outcome = training.run(seed=0)
    assert training.passes(outcome), outcome
    assert [found.rule for found in outcome.findings if found.severity != "note"] == [training.cause[0]]


@pytest.mark.parametrize("name", QUICK_HEALTHY)
def test_a_healthy_training_gets_no_alarm(name):
    outcome = HEALTHY[name].run(seed=0)
    assert HEALTHY[name].passes(outcome), outcome
