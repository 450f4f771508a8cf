"""The rule for gradients that are not numbers."""

import math
from dataclasses import field
from itertools import filterfalse
from typing import Any

from ..culprits import Culprits, with_blame
from ..evidence import Crash, Event, Observation, Origin, step_in_words
from ..rule import Cause, Report, Reports, Rule
from ..structure import RISKY
from ..words import Words

_APPEARED = Words("At {when}, NaN or inf appeared in {bad} of {total:#gradient}.")
_UNSELECTED = Words("At {when}, NaN or inf appeared in a gradient that is not logged with this step.")
_SKIPPED = Words(
    "The loss scaler has skipped {overflows} steps in a row since step {since}, down to a scale of "
    "{scale:g}, so nothing is being learned."
)
_NEVER_FINITE = "The steps just before were skipped for the same reason, so skipping does not help."
_NO_OVERFLOW = "At {when}, NaN or inf appeared in the gradients, and the loss scale is not the cause."
_RAISED = Words("At {when}, the model raised an error about NaN.")
_RISKY_OPERATIONS = "Check this batch, and the model for a log or division at zero."


def _error(words: str, advice: str = "") -> Cause:
    return Cause("{what} " + words, advice, severity="error")


class NonFinite(Rule):
    """A gradient has NaN or inf, and no loss scaler is about to get rid of it."""

    id = "nonfinite"
    settles_one_batch = True
    sees_nonfinite = True
    FORWARD = _error("{loss_was}, {so} it arose in the forward pass{place}.")
    RAISED_IN_FORWARD = _error("It arose in the forward pass{place}.")
    BATCH = _error("The batch holds NaN or inf: {origin.detail}.", "Clean it, unless that is a mask.")
    MASKED_BATCH = _error(
        "The batch holds NaN or inf: {origin.detail}. But the loss was finite, so that may be by design. "
        "Such values can reach the gradient through a mask: replace them before they are used.",
        "{next_step}",
    )
    DIVERGED = _error(
        "The total norm had grown from {first:.1e} to {last:.1e}, so the training diverged: try a lower "
        "learning rate{remedies}."
    )
    WEIGHTS = _error("Before that, the weights were not finite {origin.detail}.")
    FORWARD_OR_WEIGHTS = _error(
        "{loss_was}, so it arose in the forward pass, or the optimizer's last step spoiled the weights.",
        "{next_step}",
    )
    DERIVATIVE = _error(
        "{loss_was}. It arose in the backward pass, {origin.detail}: that operation has no finite derivative "
        "at its input.",
        "Keep the input away from there, with a small epsilon or a clamp.",
    )
    BACKWARD = Cause(
        "{what}",
        "{loss_was}, so it arose in the backward pass{elsewhere} or in a forward value that the loss does "
        "not use, such as a fully masked row of attention. {next_step}",
        severity="error",
    )
    UNKNOWN = Cause("{what}", "Check the batch and the learning rate. {next_step}", severity="error")
    SKIPPED = Cause("", "The step was skipped.", repeats=True)
    # Growth since the first step that no healthy run comes near. LoRA reaches some hundreds.
    DIVERGENCE = 1e4
    # A model that starts at an optimum has a first norm of next to nothing, so a smaller one counts as this.
    SMALLEST_START = 1e-2

    first_norm: float = 0.0
    last_norm: float = 0.0
    is_clipped: bool = False
    culprits: Culprits = field(default_factory=dict)

    def judge(self, seen: Observation) -> Reports:
        alarm, update = seen.evidence.alarm, seen.evidence.applied
        self.is_clipped |= update is not None and update.was_clipped
        blame = seen.evidence.blame
        if blame and blame.reason == self.id and not alarm.is_nonfinite:
            return [with_blame(Report(self.SKIPPED, remarks=[_NO_OVERFLOW]), seen, self.culprits)]
        if alarm.is_nonfinite:
            origin = seen.evidence.origin or Origin("")
            report = self._cause(seen, origin)
            facts = self._facts(origin) | self._facts_of_step(seen) | dict(report.facts)
            report = report._replace(facts=facts, since=alarm.overflows_since if alarm.overflows else None)
            if alarm.is_skipped:
                words = [report.cause.words, *report.remarks, report.cause.advice]
                report = report._replace(cause=self.SKIPPED, remarks=words)
            elif self.setup.skips_nonfinite and not alarm.overflows:
                report = report._replace(remarks=[*report.remarks, _NEVER_FINITE])
            if self.setup.could_capture and origin.phase == "batch":
                report = report._replace(sequel="capture=True names the example.")
            return [with_blame(report, seen, self.culprits)]
        if not seen.skipped:
            self.first_norm = self.first_norm or seen.total_norm
            self.last_norm = seen.total_norm
        return []

    def judge_event(self, event: Event) -> Reports:
        if not isinstance(event, Crash):
            return None
        origin = event.origin
        advice = [] if origin.detail else ["{next_step}"]
        report = self._earlier_cause(origin) or Report(self.RAISED_IN_FORWARD, [origin.name], remarks=advice)
        facts = self._facts(origin) | {"what": _RAISED, "when": step_in_words(event.step, event.batches)}
        return [report._replace(facts=facts)]

    def _cause(self, seen: Observation, origin: Origin) -> Report:
        is_finite = seen.loss is not None and math.isfinite(seen.loss)
        is_spoiled = seen.loss is not None and not is_finite
        if origin.phase == "batch" and is_finite:
            return _at_backward_front(self.MASKED_BATCH, seen)
        earlier = self._earlier_cause(origin)
        if earlier:
            return earlier
        if origin.phase == "backward":
            return Report(self.DERIVATIVE, [origin.name])
        own_advice = "{origin.advice}" if origin.advice else ""
        if origin.phase == "late" and is_spoiled and not seen.evidence.alarm.overflows:
            return Report(self.FORWARD_OR_WEIGHTS, remarks=[own_advice or _RISKY_OPERATIONS])
        if origin.phase != "forward" and not is_spoiled:
            return _at_backward_front(self.BACKWARD if is_finite else self.UNKNOWN, seen)
        advice = own_advice or "Look there for a log, root or division at or below zero, or an overflow."
        if seen.evidence.alarm.overflows:
            advice = "No scale helps with that: look for values past float16's 65,504, or try bfloat16."
        elif not origin.detail:
            advice = _RISKY_OPERATIONS + " {next_step}"
        return Report(self.FORWARD, [origin.name], {"so": "but" if is_finite else "so"}, [advice])

    def _earlier_cause(self, origin: Origin) -> Report | None:
        """If it lies before this step's forward."""
        if origin.phase == "batch":
            return Report(self.BATCH, [origin.name])
        if self.last_norm > self.DIVERGENCE * max(self.first_norm, self.SMALLEST_START):
            return Report(self.DIVERGED, [origin.name])
        if origin.phase != "weights":
            return None
        if not self.last_norm:
            remarks = ["No step had come before, so look at their initialization or the checkpoint."]
        elif not self.setup.every_step:
            remarks = ["That began since the last sample; guard=True finds the step."]
        else:
            advice = "Look at the optimizer's settings and state, and at code that edits weights."
            remarks = ["The gradients before were finite, so the optimizer's last step spoiled them."]
            remarks.append("{origin.advice}" if origin.advice else advice)
        return Report(self.WEIGHTS, [origin.name], remarks=remarks)

    def _facts(self, origin: Origin) -> dict[str, Any]:
        is_clipped = self.setup.is_clipped or self.is_clipped
        next_step = "torch.autograd.detect_anomaly() names the operation."
        if self.setup.could_replay:
            next_step = 'With on_nonfinite="raise", the monitor looks for the operation.'
        return {
            "origin": origin,
            "place": Words(", {origin.detail}" if origin.detail else ""),
            "first": self.first_norm,
            "last": self.last_norm,
            "remedies": " or a warm-up" if is_clipped else ", a warm-up or gradient clipping",
            "elsewhere": ", on another rank," if self.setup.several_ranks else ",",
            "next_step": next_step,
        }

    def _facts_of_step(self, seen: Observation) -> dict[str, Any]:
        is_finite = seen.loss is not None and math.isfinite(seen.loss)
        loss_was = "The loss was finite ({loss:.3g})" if is_finite else "The loss was already {loss}"
        what = _APPEARED if seen.has_nonfinite else _UNSELECTED
        return {
            "what": _SKIPPED if seen.evidence.alarm.overflows else what,
            "overflows": seen.evidence.alarm.overflows,
            "scale": seen.scale,
            "bad": int(seen.nonfinite.sum()),
            "total": int(seen.has_grad.sum()),
            "loss": seen.loss,
            "loss_was": Words(loss_was),
        }


def _at_backward_front(cause: Cause, seen: Observation) -> Report:
    """About the first parameter that NaN reaches going backward, and what lies just after it."""
    structure = seen.structure
    bad = seen.layers.named(seen.nonfinite)
    finite = seen.layers.named(seen.has_grad & ~seen.nonfinite)
    places = set(structure.nodes_of(bad))
    if not places:
        return Report(cause, bad[-1:] or [""])
    # NaN flows into everything upstream, so it did not pass a node that a finite gradient comes from.
    finite_places = structure.nodes_of(finite)
    passed = structure.downstream(finite_places) if structure.is_exact else set()
    reached = places - passed or places
    # A shared parameter may have got it in any of its uses, so those count only after a sure one.
    uses = [reached.intersection(structure.uses.get(name, ())) for name in bad]
    sure = [min(own) for own in uses if len(own) == 1]
    front = max(reached & structure.downstream([max(sure)]) if sure else reached)
    name = next(name for name in structure.nodes[front].parameters if name in bad)
    after = structure.downstream([front])
    later = structure.parameters_of(after.intersection(finite_places) - {front})
    last_finite = next((other for other in later if other in finite), None)
    risky = [place for place in sorted(after - passed) if structure.nodes[place].operation in RISKY]
    suspects = structure.operations_among(filterfalse(structure.only_scales_loss, risky), RISKY)

    where = "Going backward, the first is {name!r}"
    if last_finite:
        where += ", and the last finite one is {last_finite!r}"
    if not structure.is_exact:
        where += ", as far as the order of the layers is known"
    elif front not in sure:
        where += " (it runs more than once, so another layer that does may be the true first)"
    remarks = [where + ".", "Just after it, suspect {suspects} at zero." if suspects else ""]
    return Report(cause, [name], {"last_finite": last_finite, "suspects": suspects}, remarks)
