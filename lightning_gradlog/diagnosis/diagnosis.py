"""Running the rules, and listing one finding for each cause."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..notices import warn
from ..schema import SEVERITIES, Check, Finding
from .evidence import Crash, Event, Observation
from .history import LossHistory, RunawayRate
from .record import Case, Record
from .rule import Cause, Rule, Setup
from .rules import HIDES, HIDES_IN_ITS_LAYERS, RULES
from .rules.nonfinite import NonFinite
from .saving import as_builtins, restored
from .structure import Structure

NEEDS_TRAINING = "needs a training run"
_REMEDIES = {
    "every_step": "guard=True",
    "optimizers": "the recorder's `optimizer`",
    "several_ranks": "several ranks",
}


class _Optimizer:
    """What is kept for one optimizer's steps. `running` also has the rules that all optimizers share."""

    def __init__(self, saved: Mapping[str, Any]) -> None:
        self.losses = restored(LossHistory(), saved.get("losses", {}))
        self.runaway = restored(RunawayRate(), saved.get("pace", {}))
        self.records: dict[str, Record] = {}
        self.running: list[Record] = []
        self.graph: Structure | None = None


class Diagnosis:
    """The rules of a run, and what they have found.

    Args:
        state: From `state()`, to go on where a checkpoint was made.
        step: The step that training goes on from.
        ignore: The findings that the user has accepted.
    """

    def __init__(
        self, setup: Setup, state: Mapping[str, Any] | None = None, step: int = 0, ignore: Sequence[str] = ()
    ) -> None:
        state = state or {"optimizers": [], "spoiled_at": None}
        self._setup = setup
        self._ignore = ignore
        self._unable = {kind.id: _why_unable(kind, setup) for kind in RULES}
        self._added: list[Case] = []
        self._has_changed = True
        self._optimizers: list[_Optimizer] = []
        for saved in state["optimizers"]:
            self._add_optimizer(saved)
        # A checkpoint made by an exception can know of a step that the optimizer never took.
        self._spoiled_at: int | None = state["spoiled_at"]
        if self._spoiled_at is not None and self._spoiled_at >= step:
            self._spoiled_at = None
            for each in self._optimizers:
                each.records[NonFinite.id].cases = []
                each.records[NonFinite.id].told = 0

    def observe(self, optimizer: int, seen: Observation) -> str | None:
        """Show a step to the rules. Returns a description of it if its gradients are not finite."""
        own = self._optimizer(optimizer)
        alarm = seen.evidence.alarm
        if not (alarm.is_nonfinite or seen.skipped):
            own.losses.add(seen.loss)
            own.runaway.add(seen)
            self._judge(own.running, optimizer, seen)
        elif self._spoiled_at is None:
            self._judge([record for record in own.running if record.rule.sees_nonfinite], optimizer, seen)
        if not alarm.spoils_weights:
            return None
        if self._spoiled_at is None:
            self._spoiled_at = seen.step
        # The finding is about the first such step only, so this one gets a record of its own.
        record = Record(own.records[NonFinite.id].rule, (), {})
        record.take(record.rule.judge(seen) or [], seen, optimizer)
        return self._finding(record.cases[0]).message

    def observe_event(self, optimizer: int, event: Event) -> None:
        if isinstance(event, Crash):
            if self._spoiled_at is not None:
                return
            self._spoiled_at = event.step
        for record in self._optimizer(optimizer).running:
            verdict = record.rule.judge_event(event)
            if verdict is not None and record.take(verdict, event, optimizer):
                self._note_change()

    def add(self, rule: str, severity: str, name: str, message: str) -> None:
        """A finding that `check` has made itself. It hides and is hidden like any other."""
        self._added.append(Case(rule, Cause(""), severity, [name], name=name, words=message))

    def findings(self, *, finished: bool = False, ignored: bool = False) -> list[Finding]:
        """Those that count, or else the ignored ones. Gravest first."""
        cases = self._cases(finished)
        found = [self._finding(case) for case in _unexplained(cases, cases) if case.is_accepted == ignored]
        return sorted(found, key=lambda finding: SEVERITIES.index(finding.severity))

    def news(self, *, finished: bool = False) -> list[Finding]:
        """The warnings and errors that count and have not been returned before."""
        if not (self._has_changed or finished):
            return []
        self._has_changed = False
        news, cases = [], self._cases(finished)
        for record in self._records():
            shown = _unexplained(record.current(finished=finished), cases)
            alarms = [case for case in shown if case.is_alarm and not case.is_accepted]
            news += [self._finding(case) for case in alarms[record.told :]]
            record.told = max(record.told, len(alarms))
        return news

    def checks(self) -> list[Check]:
        """For each rule, whether it has run, and if not, why."""
        reasons = {kind.id: kind.needs for kind in RULES}
        for record in self._records():
            needed = 1 if self._setup.front_end == "check" else record.rule.verdicts_needed
            if record.verdicts >= needed:
                reasons[record.rule.id] = ""
        reasons |= {rule: reason for rule, reason in self._unable.items() if reason}
        return [Check(rule, not reason, reason) for rule, reason in reasons.items()]

    def alarmed(self) -> set[str]:
        """The rules that have more than a note if the run ends here, also if another explains it."""
        return {case.rule for case in self._cases(finished=True) if case.is_alarm}

    def state(self) -> dict[str, Any]:
        for record in self._records():
            for case in record.cases + record.waiting:
                self._word(case)
        optimizers = []
        for each in self._optimizers:
            rules = {rule: record.state() for rule, record in each.records.items()}
            optimizers.append(
                {"losses": as_builtins(each.losses), "pace": as_builtins(each.runaway), "rules": rules}
            )
        return {"optimizers": optimizers, "spoiled_at": self._spoiled_at}

    def _optimizer(self, number: int) -> _Optimizer:
        while len(self._optimizers) <= number:
            self._add_optimizer({})
        return self._optimizers[number]

    def _add_optimizer(self, saved: Mapping[str, Any]) -> None:
        """The first optimizer keeps the rules that all share."""
        own = _Optimizer(saved)
        for kind in RULES:
            if kind.is_per_optimizer or not self._optimizers:
                rule = kind(self._setup, own.losses, own.runaway)
                own.records[kind.id] = Record(rule, self._ignore, saved.get("rules", {}).get(kind.id, {}))
            own.running.append(own.records.get(kind.id) or self._optimizers[0].records[kind.id])
        self._optimizers.append(own)
        self._note_change()

    def _judge(self, records: Sequence[Record], optimizer: int, seen: Observation) -> None:
        own, graph = self._optimizers[optimizer], seen.evidence.graph
        given = vars(seen.evidence) | {"loss": seen.loss, "new_graph": None if graph is own.graph else graph}
        own.graph = graph
        for record in records:
            rule = record.rule
            try:
                if rule.reads is None:
                    verdict = rule.judge(seen)
                elif given[rule.reads] is not None:
                    verdict = rule.judge(seen, given[rule.reads])
                else:
                    continue
                if verdict is not None and record.take(verdict, seen, optimizer):
                    self._note_change()
            except Exception as error:  # A rule must cost no more than itself.
                self._fail(rule.id, f"has failed at step {seen.step}", error)

    def _note_change(self) -> None:
        """There may be news, and rules that have no more to do."""
        self._has_changed = True
        for each in self._optimizers:
            able = [record for record in each.running if not self._unable[record.rule.id]]
            each.running = [record for record in able if not record.is_done]

    def _fail(self, rule: str, reason: str, error: Exception) -> None:
        self._unable[rule] = reason
        self._note_change()
        warn(f"The rule {rule} has failed, and runs no more. The log goes on. The cause: {error!r}")

    def _records(self) -> list[Record]:
        return [record for each in self._optimizers for record in each.records.values()]

    def _cases(self, finished: bool) -> list[Case]:
        cases = [case for record in self._records() for case in record.current(finished=finished)]
        return cases + self._added

    def _finding(self, case: Case) -> Finding:
        self._word(case)
        return case.finding()

    def _word(self, case: Case) -> None:
        draft = case.draft  # A signal handler that saves a checkpoint may take it at any moment.
        if draft is None:
            return
        try:
            case.name, case.words = draft()
            case.draft = None
        except Exception as error:  # The finding is worth more than its words.
            case.name, case.words, case.draft = case.subjects[0], "It could not be described.", None
            self._fail(case.rule, "has failed to describe a finding", error)


def _why_unable(kind: type[Rule], setup: Setup) -> str:
    is_lacking = kind.requires is not None and not getattr(setup, kind.requires)
    if setup.front_end == "check" and (is_lacking or not kind.settles_one_batch):
        return NEEDS_TRAINING
    return f"needs {_REMEDIES[str(kind.requires)]}" if is_lacking else ""


def _unexplained(symptoms: Sequence[Case], causes: Sequence[Case]) -> list[Case]:
    """A cause that is accepted still explains its symptoms."""
    return [symptom for symptom in symptoms if not any(_explains(cause, symptom) for cause in causes)]


def _explains(case: Case, symptom: Case) -> bool:
    if not case.is_alarm or case.cause.repeats or case.optimizer != symptom.optimizer:
        return False
    is_in_its_layers = symptom.subjects == [""] or not set(symptom.subjects).isdisjoint(case.subjects)
    hidden: list[str] = []
    for key in (case.rule, f"{case.rule}.{case.cause.name}"):
        hidden += HIDES.get(key, ())
        if is_in_its_layers:
            hidden += HIDES_IN_ITS_LAYERS.get(key, ())
    return symptom.rule in hidden or f"{symptom.rule}.{symptom.cause.name}" in hidden
