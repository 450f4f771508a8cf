"""From one rule's verdicts to its findings: patience, recovery, repeats and ignoring."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ..schema import SEVERITIES, Finding
from .evidence import Event, Observation
from .ignore import ignored_among
from .rule import WITHDRAWN, Cause, Report, Rule
from .saving import NOT_SAVED, as_builtins, restored
from .words import Renderer, as_modules

# For each subject, the first step and the number of verdicts in a row.
Streaks = dict[str, list[int]]

_MOST_LISTED_REPEATS = 5


def extended(streaks: Streaks, subjects: Iterable[str], step: int) -> Streaks:
    """The streaks of `subjects` start or go on, and the others end."""
    longer = {}
    for subject in subjects:
        since, length = streaks.get(subject, (step, 0))
        longer[subject] = [since, length + 1]
    return longer


@dataclass
class Case:
    """A finding in the making. Checkpoints hold its words and not its facts, so any release can show it.

    Attributes:
        is_accepted: The user ignores all of its subjects.
        steps: Of the first few events, if the cause repeats.
        calm: The verdicts in a row that have reported none of its subjects.
        draft: Makes `name` and `words`, if that is yet to be done.
    """

    rule: str = field(metadata=NOT_SAVED)
    cause: Cause = field(metadata=NOT_SAVED)
    severity: str
    subjects: list[str]
    first_step: int = 0
    optimizer: int = 0
    name: str = ""
    words: str = ""
    sequel: str = ""
    size: float = 0.0
    count: int = 1
    steps: list[int] = field(default_factory=list)
    calm: int = 0
    over_at: int | None = None
    is_accepted: bool = field(default=False, metadata=NOT_SAVED)
    draft: Callable[[], tuple[str, str]] | None = field(default=None, metadata=NOT_SAVED)

    @property
    def is_alarm(self) -> bool:
        return self.severity != "note"

    @property
    def key(self) -> tuple[str, bool]:
        """A rule has one case for each of these."""
        return self.cause.name, self.is_accepted

    def finding(self) -> Finding:
        """Of a case that has its words."""
        message = self.words
        if self.count > 1:
            steps = ", ".join(map(str, self.steps)) + (" and later" if self.count > len(self.steps) else "")
            message += f" This is the worst of {self.count:,} such steps: {steps}."
        if self.sequel:
            message += f" {self.sequel}"
        if self.over_at is not None:
            message += f" {self.cause.ending}".format(step=self.over_at)
        names = () if self.subjects == [self.name] else self.subjects
        return Finding(self.rule, self.severity, self.name, self.first_step, message, names)

    def state(self) -> dict[str, Any]:
        return {"cause": self.cause.name, **as_builtins(self)}


class Record:
    """A rule, and what has come of its verdicts.

    Attributes:
        waiting: The cases that would count if the run ended now.
        told: How many of its findings the user has been warned of.
    """

    def __init__(self, rule: Rule, ignore: Sequence[str], saved: Mapping[str, Any]) -> None:
        self.rule = restored(rule, saved.get("rule", {}))
        self._ignore = ignore
        self.verdicts: int = saved.get("verdicts", 0)
        self.told: int = saved.get("told", 0)
        self.cases = [self._restored(case) for case in saved.get("cases", [])]
        self.waiting = [self._restored(case) for case in saved.get("waiting", [])]
        self._streaks: dict[str, Streaks] = as_builtins(saved.get("streaks", {}))
        self._is_settled = False  # A step that passes would change nothing.

    @property
    def is_done(self) -> bool:
        return self.rule.stops_at_warning and any(case.is_alarm for case in self.cases)

    def take(self, reports: Sequence[Report], occasion: Observation | Event, optimizer: int) -> bool:
        """Follow a verdict. Returns whether the findings now differ in more than their words."""
        self.verdicts += 1
        if self._is_settled and not reports:
            return False
        streaks: dict[str, Streaks] = {}
        for report in reports:
            since = occasion.step if report.since is None else report.since
            before = self._streaks.get(report.cause.name, {})
            streaks.setdefault(report.cause.name, {}).update(extended(before, report.subjects, since))
        self._streaks = {cause: streak for cause, streak in streaks.items() if streak}

        due, waiting = [], []
        for report in reports:
            subjects = self._overdue(report, occasion.step)
            if subjects:
                due += self._open(report._replace(subjects=subjects), occasion, optimizer)
            elif report.cause.at_end:
                waiting += self._open(self._at_end(report), occasion, optimizer)
        outline = _outline(self.cases)
        self.cases = _merged(self._followed_up(due, occasion.step), due)
        self.waiting = waiting
        self._is_settled = not self._streaks and all(case.cause.ending is None for case in self.cases)
        return _outline(self.cases) != outline

    def current(self, *, finished: bool) -> list[Case]:
        return _merged(self.cases, self.waiting) if finished else self.cases

    def state(self) -> dict[str, Any]:
        return {
            "rule": as_builtins(self.rule),
            "verdicts": self.verdicts,
            "told": self.told,
            "streaks": as_builtins(self._streaks),
            "cases": [case.state() for case in self.cases],
            "waiting": [case.state() for case in self.waiting],
        }

    def _restored(self, saved: Mapping[str, Any]) -> Case:
        cause = getattr(self.rule, saved["cause"], Cause(""))  # A later release may have more of them.
        case = restored(Case(self.rule.id, cause, "note", []), saved)
        case.is_accepted = ignored_among(self._ignore, case.rule, case.subjects).issuperset(case.subjects)
        return case

    def _overdue(self, report: Report, step: int) -> list[str]:
        if self.rule.setup.front_end == "check":
            return list(report.subjects)
        if report.waits:
            return []
        cause = report.cause
        overdue = []
        for subject in report.subjects:
            since, length = self._streaks[cause.name][subject]
            if length >= cause.patience and step - since >= cause.min_steps:
                overdue.append(subject)
        return overdue

    def _at_end(self, report: Report) -> Report:
        streaks = self._streaks.get(report.cause.name, {})
        sure = [subject for subject in report.subjects if streaks[subject][1] >= report.cause.at_end]
        return report._replace(subjects=sure) if sure else report._replace(severity="note")

    def _open(self, report: Report, occasion: Observation | Event, optimizer: int) -> list[Case]:
        """A case for the subjects that the user has not accepted, and one for those that they have."""
        accepted = ignored_among(self._ignore, self.rule.id, report.subjects)
        cause, cases = report.cause, []
        for is_accepted in (False, True):
            subjects = [subject for subject in report.subjects if (subject in accepted) == is_accepted]
            if not subjects:
                continue
            since, streak = min(self._streaks[cause.name][subject] for subject in subjects)
            part = report._replace(subjects=subjects, since=since)
            severity = self.rule.grade(part, occasion) if isinstance(occasion, Observation) else part.severity
            case = Case(self.rule.id, cause, severity or cause.severity, subjects, since, optimizer)
            case.size, case.sequel, case.steps = part.size, part.sequel, [occasion.step]
            case.is_accepted = is_accepted
            case.draft = partial(self._name_and_words, part, occasion, streak)
            cases.append(case)
        return cases

    def _name_and_words(self, report: Report, occasion: Observation | Event, streak: int) -> tuple[str, str]:
        facts: dict[str, Any] = {"since": report.since, "step": occasion.step, "streak": streak}
        among = report.among
        if isinstance(occasion, Observation):
            report = self.rule.explain(report, occasion)
            among = among or occasion.layers.names
            facts["when"] = occasion.when
        modules = list(report.modules) or as_modules(report.subjects, among)
        facts |= {"name": modules[0], "modules": modules, "tensors": len(report.subjects), **report.facts}
        renderer = Renderer(self.rule.setup.front_end, facts)
        return modules[0], renderer.render(report.cause.words, *report.remarks, report.cause.advice)

    def _followed_up(self, due: Sequence[Case], step: int) -> list[Case]:
        """The cases so far, without those that are withdrawn or now have another cause."""
        renewed = {case.key for case in due}
        overdue = {subject for case in due for subject in case.subjects}
        reported = {subject for streaks in self._streaks.values() for subject in streaks}
        kept = []
        for case in self.cases:
            cause = case.cause
            if cause.ending is None or case.key in renewed:
                kept.append(case)
            elif overdue.isdisjoint(case.subjects):
                calm = case.calm + 1 if reported.isdisjoint(case.subjects) else 0
                if calm < cause.recovery:
                    kept.append(replace(case, calm=calm))
                elif cause.ending != WITHDRAWN:
                    kept.append(replace(case, severity="note", over_at=step) if case.is_alarm else case)
        return kept


def _merged(cases: Sequence[Case], newer: Sequence[Case]) -> list[Case]:
    """One case for each cause, in the order in which they came."""
    merged: dict[tuple[str, bool], Case] = {}
    for case in [*cases, *newer]:
        earlier = merged.get(case.key)
        if earlier and case.cause.repeats:
            merged[case.key] = _counted(earlier, case)
        elif not earlier or case.cause.ending is not None or _is_graver(case, earlier):
            merged[case.key] = case
    return list(merged.values())


def _counted(earlier: Case, later: Case) -> Case:
    worst = later if later.size > earlier.size else earlier
    steps = sorted(earlier.steps + later.steps)[:_MOST_LISTED_REPEATS]
    count, sequel = earlier.count + later.count, later.sequel or earlier.sequel
    return replace(worst, first_step=steps[0], steps=steps, count=count, sequel=sequel)


def _is_graver(case: Case, other: Case) -> bool:
    return SEVERITIES.index(case.severity) < SEVERITIES.index(other.severity)


def _outline(cases: Sequence[Case]) -> list[tuple[str, str, list[str]]]:
    return [(case.cause.name, case.severity, case.subjects) for case in cases]
