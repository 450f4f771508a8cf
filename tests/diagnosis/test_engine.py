"""What the engine does for any rule: patience, recovery, repeats, ignoring, words and checkpoints."""

import json
import sys
from dataclasses import field

import numpy as np
import pytest

from lightning_gradlog import GradlogWarning
from lightning_gradlog.checking.check import PROBES
from lightning_gradlog.diagnosis.evidence import EmptyStep
from lightning_gradlog.diagnosis.rule import WITHDRAWN, Cause, Report, Rule
from lightning_gradlog.diagnosis.rules import HIDES, HIDES_IN_ITS_LAYERS, RULES
from lightning_gradlog.diagnosis.words import Words
from tests.diagnosis.observations import examined, step

OK, A, B = step(), step({"a.weight": 2}), step({"b.weight": 3})
BOTH = step({"a.weight": 2, "b.weight": 3})


@pytest.fixture
def add_rule():
    """Adds a rule about gradients above 1, with a cause that has these options."""
    known = list(RULES)

    def add(words="{modules} from {since} to {step}.", **options):
        class Large(Rule):
            id = "large"
            reads = "loss"
            settles_one_batch = True
            LARGE = Cause(words, **options)

            names: set = field(default_factory=set)
            peaks: np.ndarray = field(default_factory=lambda: np.zeros(5))

            def judge(self, seen, loss):
                large = seen.layers.named(seen.rms > 1)
                self.names |= set(large)
                self.peaks = np.maximum(self.peaks, seen.rms)
                facts = {"peak": self.peaks.max(), "ever": len(self.names), "text": "{as it is}"}
                return [Report(self.LARGE, large, facts, size=seen.rms.max())]

        RULES.append(Large)

    yield add
    RULES[:] = known


def large(diagnosis, **how):
    return [(f.severity, f.message) for f in diagnosis.findings(**how) if f.rule == "large"]


def test_each_subject_has_its_own_patience_and_a_step_without_the_evidence_does_not_count(add_rule):
    add_rule(patience=3)
    assert large(examined([A, A, B, B, A])) == []
    assert large(examined([OK, A, step(loss=None), BOTH, BOTH])) == [("warning", "'a.weight' from 1 to 4.")]


@pytest.mark.parametrize(
    ("ending", "during", "after"),
    [
        (None, "0 to 0.", [("warning", "'a.weight' from 0 to 0.")]),
        (WITHDRAWN, "0 to 1.", []),
        ("Over at {step}.", "0 to 1.", [("note", "'a.weight' from 0 to 1. Over at 3.")]),
    ],
)
def test_a_finding_stands_or_is_withdrawn_or_becomes_a_note(add_rule, ending, during, after):
    add_rule(ending=ending, recovery=2)
    assert large(examined([A, A, OK])) == [("warning", f"'a.weight' from {during}")]
    assert large(examined([A, A, OK, OK, OK])) == after


def test_a_fault_that_comes_back_is_a_warning_again_but_no_news(add_rule):
    add_rule(ending="Over.")
    diagnosis, news = examined([]), []
    for number, make in enumerate([A, A, OK, A]):
        diagnosis.observe(0, make(number))
        news.append(len(diagnosis.news()))
    assert (news, large(diagnosis)) == ([1, 0, 0, 0], [("warning", "'a.weight' from 3 to 3.")])


@pytest.mark.parametrize(("steps", "severity"), [(2, "note"), (3, "warning")])
def test_the_end_of_a_run_ends_the_waiting(add_rule, steps, severity):
    add_rule(patience=50, at_end=3)
    diagnosis = examined([A] * steps)
    assert large(diagnosis) == []
    assert [found for found, _ in large(diagnosis, finished=True)] == [severity]


def test_repeats_are_counted_across_a_resume_and_the_worst_is_described(add_rule):
    add_rule(repeats=True)
    state = json.loads(json.dumps(examined([OK, A, B, A]).state()))
    [(_, message)] = large(examined([A] * 4, start=4, state=state))
    assert message == "'b.weight' from 2 to 2. This is the worst of 7 such steps: 1, 2, 3, 4, 5 and later."


def test_accepted_subjects_get_a_finding_of_their_own(add_rule):
    add_rule()
    diagnosis = examined([A, BOTH], ignore=["large:a"])
    assert [finding.name for finding in diagnosis.news()] == ["b.weight"]
    assert [finding.name for finding in diagnosis.findings(ignored=True)] == ["a.weight"]


def test_a_rules_fields_come_back_from_a_checkpoint_with_their_types(add_rule):
    add_rule("{ever:#layer}, up to {peak:g}, {text}", ending=WITHDRAWN)
    state = json.loads(json.dumps(examined([B]).state()))
    assert large(examined([A], start=1, state=state)) == [("warning", "2 layers, up to 3, {as it is}")]


@pytest.mark.parametrize(("front_end", "message"), [("loop", "Yours."), ("huggingface", "Anyone's.")])
def test_words_fit_the_front_end(add_rule, front_end, message):
    add_rule(Words("Anyone's.", loop="Yours."))
    assert large(examined([A], front_end=front_end)) == [("warning", message)]


@pytest.mark.parametrize("front_end", ["lightning", "loop", "huggingface"])
def test_only_lightning_hears_of_training_step_and_only_a_plain_loop_of_the_recorder(front_end):
    clipped = [step(only={"a.weight": np.sin(n), "b.weight": np.cos(n)}) for n in np.linspace(0, 0.7, 6)]
    diagnosis = examined(clipped, front_end=front_end)
    for number in range(6, 56):
        diagnosis.observe_event(0, EmptyStep(number))
    messages = {finding.rule: finding.message for finding in diagnosis.findings()}
    assert ("training_step" in messages["no_loss"]) == (front_end == "lightning")
    assert ("recorder" in messages["already_clipped"]) == (front_end == "loop")


def test_one_batch_is_judged_without_waiting_by_the_rules_that_it_can_settle(add_rule):
    add_rule(patience=50)
    diagnosis = examined([A], front_end="check")
    checks = {check.rule: check for check in diagnosis.checks()}
    assert [finding[:3] for finding in diagnosis.findings()] == [("large", "warning", "a.weight")]
    assert (checks["large"].ran, checks["nonfinite"].ran) == (True, True)
    assert checks["spike"][1:] == (False, "needs a training run")
    assert "graph" in checks["broadcast"].reason


def test_a_finding_outlives_a_fault_in_its_words(add_rule):
    add_rule("{unknown}")
    with pytest.warns(GradlogWarning, match="The rule large has failed"):
        assert large(examined([A])) == [("warning", "It could not be described.")]


def test_a_state_that_is_taken_between_any_two_lines_can_be_resumed_from():
    sick = step({"a.weight": 0, "a.bias": 0, "b.weight": None}, leftover=True)
    diagnosis, states = examined([sick] * 59), set()

    def interrupt(frame, event, argument):
        if frame.f_globals["__name__"].startswith("lightning_gradlog"):
            states.add(json.dumps(diagnosis.state()))
            return interrupt
        return None

    tracer = sys.gettrace()
    sys.settrace(interrupt)
    try:
        diagnosis.observe(0, sick(59))
        diagnosis.news()
    finally:
        sys.settrace(tracer)
    assert len(states) > 10
    for state in states:
        resumed = examined([sick], start=60, state=json.loads(state))
        assert [finding.rule for finding in resumed.findings()] == ["no_grad", "stale_grad", "zero_grad"]


def test_the_table_of_symptoms_names_only_rules_and_causes_that_exist():
    known = {kind.id for kind in RULES}.union(PROBES)
    known |= {f"{kind.id}.{name}" for kind in RULES for name in dir(kind) if name.isupper()}
    for cause, symptoms in (HIDES | HIDES_IN_ITS_LAYERS).items():
        assert known.issuperset([cause, *symptoms])
