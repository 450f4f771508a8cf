"""Runs the rules and turns their answers into one finding per cause."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, TypeVar, cast

from .blowups import NonFinite, Spike
from .evidence import Finding, Observation, Rule
from .fading import DeadUnits, Vanishing, ZeroGrad
from .wiring import NoGrad, NotInOptimizer, StaleGrad

R = TypeVar("R", bound=Rule)

RULES = (NonFinite, NoGrad, NotInOptimizer, StaleGrad, Vanishing, DeadUnits, ZeroGrad, Spike)
SEVERITIES = ("error", "warning", "note")

_SYMPTOMS = {"dead_units": ("zero_grad", "vanishing"), "vanishing": ("zero_grad",), "stale_grad": ("spike",)}
_NEED_EVERY_STEP = (StaleGrad, Spike)
_NEEDS = {
    "stale_grad": "needs 4 steps of an optimizer whose gradients can be watched",
    "vanishing": "needs 20 steps with gradients for two weight matrices",
    "dead_units": "needs a selected nn.ReLU module, sampled over 20 steps or more",
    "zero_grad": "needs 20 steps with a loss and a weight matrix",
    "spike": "needs 20 steps",
}


class Doctor:
    """Each optimizer has a set of rules of its own.

    Args:
        sees_every_step: Whether steps between samples are observed.
        sees_outputs: Whether outputs are tracked.
        sees_optimizers: Whether it is known which parameters the optimizers hold.
        state: From `state()`, to go on where a checkpoint was made.
        step: The step that training goes on from.
    """

    def __init__(
        self,
        *,
        sees_every_step: bool,
        sees_outputs: bool,
        sees_optimizers: bool = True,
        state: Mapping[str, Any] | None = None,
        step: int = 0,
    ) -> None:
        state = deepcopy(state or {})
        self._sees_every_step, self._sees_outputs = sees_every_step, sees_outputs
        self._sees_optimizers = sees_optimizers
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
        return self._rule(optimizer, NonFinite).fires(seen) or (
            not seen.skipped and self._rule(optimizer, Spike).wants_rows(seen)
        )

    def observe(self, optimizer: int, seen: Observation) -> str | None:
        """Show a step to the rules. Returns a description of it if its gradients are not finite."""
        nonfinite = self._rule(optimizer, NonFinite)
        fires = nonfinite.fires(seen)
        if self._spoiled_at is None:
            nonfinite.observe(seen)
        if fires:
            self._spoiled_at = seen.step if self._spoiled_at is None else self._spoiled_at
            return nonfinite.describe(seen)[2]
        if not seen.skipped:
            for kind, rule in self._rules[optimizer].items():
                if kind is not NonFinite and (self._sees_every_step or kind not in _NEED_EVERY_STEP):
                    rule.observe(seen)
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

    def checks(self) -> list[dict[str, Any]]:
        """For each rule, whether it has run, and if not, why."""
        reasons = {rule.id: self._why_not(rule) for rule in RULES}
        return [{"rule": rule, "ran": not reason, "reason": reason} for rule, reason in reasons.items()]

    def state(self) -> dict[str, Any]:
        rules = [{rule.id: rule.state for rule in rules.values()} for rules in self._rules]
        return deepcopy({"rules": rules, "told": self._told, "spoiled_at": self._spoiled_at})

    def _rule(self, optimizer: int, kind: type[R]) -> R:
        while len(self._rules) <= optimizer:
            self._rules.append({rule: rule() for rule in RULES})
        return cast(R, self._rules[optimizer][kind])

    def _by_cause(self, finished: bool) -> dict[str, Finding]:
        causes = {}
        for optimizer, rules in enumerate(self._rules):
            found = [finding for rule in rules.values() for finding in rule.findings(finished=finished)]
            hidden = {symptom for finding in found for symptom in _SYMPTOMS.get(finding.rule, ())}
            for place, finding in enumerate(found):
                # A ReLU is dead whichever optimizer steps; spikes are the only findings that come in numbers.
                scope = {"dead_units": "", "spike": f"{optimizer} {place}"}.get(finding.rule, optimizer)
                if finding.rule not in hidden:
                    causes[f"{finding.rule} {scope}"] = finding
        return causes

    def _why_not(self, kind: type[Rule]) -> str:
        if kind is DeadUnits and not self._sees_outputs:
            return 'needs track="output"'
        if kind is NotInOptimizer and not self._sees_optimizers:
            return "needs the recorder's `optimizer`"
        if kind in _NEED_EVERY_STEP and not self._sees_every_step:
            return "needs guard=True"
        if any(rules[kind].state["steps"] >= kind.steps_needed for rules in self._rules):
            return ""
        return _NEEDS.get(kind.id, "needs a step with finite gradients")
