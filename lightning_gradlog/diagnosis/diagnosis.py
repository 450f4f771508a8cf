"""Running the rules, and turning their answers into one finding per cause."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, cast

from ..schema import Check, Finding
from .blowups import NonFinite, Spike
from .evidence import Observation, Rule, Sight
from .fading import DeadUnits, Vanishing, ZeroGrad
from .wiring import NoGrad, NotInOptimizer, StaleGrad

RULES: list[type[Rule]] = [
    NonFinite,
    NoGrad,
    NotInOptimizer,
    StaleGrad,
    Vanishing,
    DeadUnits,
    ZeroGrad,
    Spike,
]
SEVERITIES = ("error", "warning", "note")


class Diagnosis:
    """The rules of a run, a set for each optimizer, and what they have found.

    Args:
        state: From `state()`, to go on where a checkpoint was made.
        step: The step that training goes on from.
    """

    def __init__(self, sight: Sight, state: Mapping[str, Any] | None = None, step: int = 0) -> None:
        state = deepcopy(state or {})
        self._sight = sight
        self._running = [kind for kind in RULES if kind is not NonFinite and not sight.lacks(kind.requires)]
        self._told: list[str] = state.get("told", [])
        self._rules: list[dict[type[Rule], Rule]] = [
            {rule: rule(saved.get(rule.id)) for rule in RULES} for saved in state.get("rules", [])
        ]
        # A checkpoint made by an exception can know of a step that the optimizer never took.
        self._spoiled_at: int | None = state.get("spoiled_at")
        if self._spoiled_at is not None and self._spoiled_at >= step:
            self._spoiled_at = None
            self._told = [key for key in self._told if not key.startswith(NonFinite.id)]
            for rules in self._rules:
                rules[NonFinite].state["found"] = []

    def wants_rows(self, optimizer: int, seen: Observation) -> bool:
        """Whether this step should be recorded in full, though it falls between samples."""
        if self._spoiled_at is not None:
            return False
        rules = self._rules_of(optimizer)
        return cast(NonFinite, rules[NonFinite]).fires(seen) or (
            not seen.skipped and any(rules[kind].wants_rows(seen) for kind in self._running)
        )

    def observe(self, optimizer: int, seen: Observation) -> str | None:
        """Show a step to the rules. Returns a description of it if its gradients are not finite."""
        rules = self._rules_of(optimizer)
        nonfinite = cast(NonFinite, rules[NonFinite])
        fires = nonfinite.fires(seen)
        if self._spoiled_at is None:
            nonfinite.observe(seen)
        if fires:
            self._spoiled_at = seen.step if self._spoiled_at is None else self._spoiled_at
            return nonfinite.describe(seen)[2]
        if not seen.skipped:
            for kind in self._running:
                rules[kind].observe(seen)
        return None

    def findings(self, *, finished: bool = False) -> list[Finding]:
        """Gravest first."""
        return sorted(self._by_cause(finished).values(), key=lambda found: SEVERITIES.index(found.severity))

    def news(self, *, finished: bool = False) -> list[Finding]:
        """The warnings and errors that have not been returned before."""
        causes = self._by_cause(finished).items()
        new = {key: found for key, found in causes if found.severity != "note" and key not in self._told}
        self._told += new
        return list(new.values())

    def checks(self) -> list[Check]:
        """For each rule, whether it has run, and if not, why."""
        reasons = {rule.id: self._why_not(rule) for rule in RULES}
        return [Check(rule, not reason, reason) for rule, reason in reasons.items()]

    def state(self) -> dict[str, Any]:
        rules = [{rule.id: rule.state for rule in rules.values()} for rules in self._rules]
        return deepcopy({"rules": rules, "told": self._told, "spoiled_at": self._spoiled_at})

    def _rules_of(self, optimizer: int) -> dict[type[Rule], Rule]:
        while len(self._rules) <= optimizer:
            self._rules.append({rule: rule() for rule in RULES})
        return self._rules[optimizer]

    def _by_cause(self, finished: bool) -> dict[str, Finding]:
        """Checkpoints hold these keys, for the findings that have been told."""
        causes: dict[str, Finding] = {}
        for optimizer, rules in enumerate(self._rules):
            found = {rule: some for rule in rules.values() if (some := rule.findings(finished=finished))}
            hidden = {symptom for rule in found for symptom in rule.hides}
            for rule in (rule for rule in found if rule.id not in hidden):
                key = f"{rule.id} {optimizer if rule.is_per_optimizer else ''}"
                causes |= {f"{key} {n}" if n else key: finding for n, finding in enumerate(found[rule])}
        return causes

    def _why_not(self, kind: type[Rule]) -> str:
        has_run = any(rules[kind].state["steps"] >= kind.steps_needed for rules in self._rules)
        return self._sight.lacks(kind.requires) or ("" if has_run else kind.needs)
