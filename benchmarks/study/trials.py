"""A healthy run, a faulty run, and how each is judged."""

import random
from dataclasses import dataclass
from functools import cached_property, partial

from .faults import Fault
from .models import Model
from .survey import Survey
from .training import Outcome, train

QUIET, TRUE_FINDINGS, FALSE_ALARM = "quiet", "true findings", "FALSE WARNING"
CRASHED, NOT_LEARNING = "CRASHED", "NOT LEARNING"
RIGHT, MISSED, NOT_APPLICABLE = "right", "missed", "not applicable"


@dataclass
class Healthy:
    """A run with nothing planted. The faulty runs take their places and their yardsticks from it."""

    model: Model
    seed: int
    monitored: bool
    survey: Survey
    outcome: Outcome

    @property
    def status(self):
        first, last = self.outcome.probe.first_and_last_loss()
        if self.outcome.crash:
            return CRASHED
        if not last < first - 0.1 * abs(first):
            return NOT_LEARNING
        if self.false_alarms or self.outcome.other_warnings:
            return FALSE_ALARM
        return TRUE_FINDINGS if self.true_findings else QUIET

    @property
    def true_findings(self):
        return [finding for finding in self.outcome.alarms if self.is_true(finding)]

    @property
    def false_alarms(self):
        return [finding for finding in self.outcome.alarms if not self.is_true(finding)]

    @property
    def takes_faults(self):
        """A model that runs its backward out of Lightning's sight, as Pyro does, is only a healthy case."""
        return bool(self.outcome.probe.gradients) and not self.outcome.crash

    @cached_property
    def layers(self):
        return self.survey.learning_layers(self.outcome.probe)

    @cached_property
    def idle(self):
        """For each rule that can be right about a healthy run, the parameters of which it would be."""
        probe = self.outcome.probe
        return {
            "no_grad": probe.without_gradient(),
            "zero_grad": probe.without_signal(),
            "not_in_optimizer": probe.parameters.keys() - probe.optimized,
        }

    def is_true(self, finding):
        if not self.outcome.probe.gradients:
            return finding.rule == "unobserved"
        named = self.outcome.probe.under(finding.name)
        return bool(named) and named <= self.idle.get(finding.rule, set())


@dataclass
class Faulty:
    fault: Fault
    outcome: Outcome
    status: str


def run_healthy(model, seed=0, *, monitored=True):
    """Train a model as it is. With `monitored=False`, this run and its faulty ones only test the study."""
    survey = Survey()
    outcome = train(model, survey, steps=model.steps, seed=seed, monitored=monitored)
    return Healthy(model, seed, monitored, survey, outcome)


def run_fault(healthy, kind):
    """Train the same model again with a fault of this kind, and with its idle parameters frozen."""
    frozen = set().union(*healthy.idle.values())
    run = partial(train, healthy.model, steps=kind.steps, seed=healthy.seed, frozen=frozen)
    chance = random.Random(f"{healthy.seed} {healthy.model.name} {kind.name}")
    for place in kind.places(healthy, chance):
        fault = kind(place, healthy)
        outcome = run(fault, monitored=healthy.monitored)
        if outcome.crash and outcome.crash != run(kind(place, healthy), monitored=False).crash:
            return Faulty(fault, outcome, MISSED)  # The monitor broke the training.
        if (fault.may_crash or not outcome.crash) and fault.took_effect(outcome.probe):
            return Faulty(fault, outcome, RIGHT if fault.is_diagnosed(outcome) else MISSED)
    return Faulty(fault, outcome, NOT_APPLICABLE)
