"""Experts, heads and other parts of a tensor that get no gradient."""

from collections.abc import Mapping
from dataclasses import field
from typing import NamedTuple

import numpy as np

from ...notices import counted
from ...schema import Integers
from ..evidence import Observation, Parts
from ..rule import WITHDRAWN, Cause, Report, Reports, Rule

# An expert may well rest for some batches. One that is silent for so many steps is out of use.
_STEPS = 200
# Without the guard only samples are seen, and a rare expert misses several in a row.
_SAMPLES_WITHOUT_GUARD = 10
# A shorter run gets a note on the parts that have had nothing from its start.
_FEWEST_STEPS = 20
# A router may leave some experts unused on narrow data. From this share on, it has collapsed.
_COLLAPSED = 0.5
_MOST_NUMBERS = 8
_ACTIVE = -1


class _Dead(NamedTuple):
    """Some of a tensor's `total` parts, and the step from which all of those are silent."""

    numbers: list[int]
    total: int
    since: int

    @property
    def share(self) -> float:
        return len(self.numbers) / self.total


def _cause(noun: str, advice: str) -> Cause:
    words = "{dead:,} of the {total:,} NOUN in {name!r} ({numbers}) {have} had no gradient {period}.{others}"
    return Cause(words.replace("NOUN", noun), advice, at_end=1, ending=WITHDRAWN)


class DeadParts(Rule):
    """Some parts of a tensor stay at exactly zero while others learn."""

    id = "dead_parts"
    reads = "idle_parts"
    needs = f"needs fused experts or `split`, and samples that span {_FEWEST_STEPS} steps"
    EXPERTS = _cause(
        "experts", "If the router has collapsed, try a load-balancing loss or a lower rate for it."
    )
    HEADS = _cause("heads", "Look for a mask on the heads, or for zeros in their values or their output.")
    PARTS = _cause("parts", "Look for a mask, or for indices that are never chosen.")

    first_step: int | None = None
    # For each tensor with any, the step since which each part is silent, and at how many samples.
    since: dict[str, list[int]] = field(default_factory=dict)
    samples: dict[str, list[int]] = field(default_factory=dict)

    def judge(self, seen: Observation, /, idle_parts: Mapping[str, Parts]) -> Reports:
        if self.first_step is None:
            self.first_step = seen.step
        streaks = {name: self._streaks(name, parts, seen.step) for name, parts in idle_parts.items()}
        self.since = {name: since.tolist() for name, (since, _) in streaks.items()}
        self.samples = {name: samples.tolist() for name, (_, samples) in streaks.items()}
        if seen.step - self.first_step < _FEWEST_STEPS:
            return None
        is_short = seen.step - self.first_step < _STEPS
        latest_start = self.first_step if is_short else seen.step - _STEPS
        by_noun: dict[str, dict[str, _Dead]] = {}
        for name, (since, samples) in streaks.items():
            is_dead = (since != _ACTIVE) & (since <= latest_start)
            if not self.setup.every_step:
                is_dead &= samples >= _SAMPLES_WITHOUT_GUARD
            if is_dead.any() and not idle_parts[name].is_zero.all():  # A whole tensor has its own rule.
                dead = _Dead(np.flatnonzero(is_dead).tolist(), len(since), int(since[is_dead].max()))
                by_noun.setdefault(idle_parts[name].noun, {})[name] = dead
        reports = []
        for noun, found in by_noun.items():
            start = min(dead.since for dead in found.values())
            report = Report(getattr(self, noun.upper()), list(found), {"found": found}, since=start)
            reports.append(report._replace(severity="note", waits=True) if is_short else report)
        return reports

    def grade(self, report: Report, seen: Observation) -> str | None:
        share = max(report.facts["found"][name].share for name in report.subjects)
        is_grave = report.cause is self.HEADS or share >= _COLLAPSED
        return report.severity or ("warning" if is_grave else "note")

    def explain(self, report: Report, seen: Observation) -> Report:
        """The words are about the tensor with the largest share of them."""
        worst = max(report.subjects, key=lambda name: report.facts["found"][name].share)
        numbers, total, since = report.facts["found"][worst]
        shown = ", ".join(map(str, numbers[:_MOST_NUMBERS]))
        period, others = f"from step {since} to step {seen.step}", len(report.subjects) - 1
        facts = {
            "dead": len(numbers),
            "total": total,
            "numbers": f"{shown}, ..." if len(numbers) > _MOST_NUMBERS else shown,
            "have": "has" if len(numbers) == 1 else "have",
            "period": period if self.setup.every_step else f"at any sample {period}",
            "others": f" Some are silent in {counted(others, 'more tensor')} too." if others else "",
        }
        return report._replace(facts=facts, modules=[worst])

    def _streaks(self, name: str, parts: Parts, step: int) -> tuple[Integers, Integers]:
        number = len(parts.is_zero)
        since, samples = np.full(number, step), np.ones(number, dtype=np.int64)
        if len(self.since.get(name, ())) == number:
            goes_on = (np.array(self.since[name]) != _ACTIVE) & ~parts.was_woken
            since = np.where(goes_on, self.since[name], since)
            samples += np.where(goes_on, self.samples[name], 0)
        return np.where(parts.is_zero, since, _ACTIVE), samples
