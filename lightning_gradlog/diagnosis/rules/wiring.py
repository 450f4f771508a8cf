"""Rules for mistakes in how the model, the loss, the optimizer and the ranks are connected."""

from dataclasses import field

from ...globs import heads
from ...schema import Mask
from ..evidence import Observation, all_of, any_of
from ..rule import WITHDRAWN, Cause, Report, Reports, Rule
from ..words import Words, as_modules

_CUTS = {
    "reentrant": (
        "{cut!r} ran inside a reentrant checkpoint, which passes no gradient if none of its inputs needs "
        "one. Pass use_reentrant=False."
    ),
    "no_grad": "{cut!r} ran under torch.no_grad().",
    "called": "{cut!r} ran, but is cut off from the loss: look after it for a .detach() or an unused result.",
}
_NOT_IN_USE = "{unused} did not run, which is normal for an expert or a task that is not in use."
_UNKNOWN_CUT = "Look for a .detach(), a torch.no_grad() or an unused layer on the way to the loss."


class NoGrad(Rule):
    """A trainable parameter gets no gradient."""

    id = "no_grad"
    settles_one_batch = True
    NEVER_REACHED = Cause(
        Words(
            "No gradient has reached {modules} ({tensors:#trainable tensor}) in {streak:#step}.",
            check="No gradient reaches {modules} ({tensors:#trainable tensor}) from this batch.",
        ),
        "If it should not learn, freeze it.",
        patience=60,  # A healthy routed expert can go unused for 30 steps.
        at_end=10,
        ending=WITHDRAWN,
    )

    CUT_OFF = Cause(
        "No gradient has reached {modules} ({tensors:#trainable tensor}) since step {since}, though some did "
        "before.",
        "If it should no longer learn, freeze it.",
        patience=100,
        ending=WITHDRAWN,
    )
    # Tasks that take turns leave a layer out for long, but not for so many times as long as the run before.
    FOR_GOOD = 10

    reached: set[str] = field(default_factory=set)
    forwards: dict[str, str] = field(default_factory=dict)
    _last: tuple[object, Reports] = None, None  # Most steps are like the one before.

    def judge(self, seen: Observation) -> Reports:
        if seen.evidence.forwards:
            self.forwards = dict(seen.evidence.forwards)
            self._last = None, None
        pattern = seen.layers, seen.has_grad.tobytes(), seen.trainable.tobytes()
        if pattern != self._last[0]:
            having = seen.layers.named(seen.has_grad)
            self.reached.update(having)
            for name in self.forwards.keys() & having:
                del self.forwards[name]
            lacking = seen.layers.named(seen.trainable & seen.layers.in_optimizer & ~seen.has_grad)
            never = Report(self.NEVER_REACHED, [name for name in lacking if name not in self.reached])
            no_more = Report(self.CUT_OFF, [name for name in lacking if name in self.reached])
            self._last = pattern, [never, no_more] if lacking else []
        return self._last[1]

    def grade(self, report: Report, seen: Observation) -> str | None:
        """A layer that does not run may be an expert that is not needed, of late or in this one batch."""
        is_one_batch = self.setup.front_end == "check"
        if report.cause is self.NEVER_REACHED and not is_one_batch:
            return report.severity
        ways = {self.forwards.get(name, "never") for name in report.subjects} - {"never"}
        if is_one_batch and self.setup.has_rivals:  # Its turn may come with another batch.
            return "note"
        if is_one_batch and not self.setup.optimizers:  # It may be a teacher, which none would hold.
            ways.discard("no_grad")
        is_for_good = seen.step >= self.FOR_GOOD * (report.since or 0)
        return "warning" if ways and is_for_good else "note"

    def explain(self, report: Report, seen: Observation) -> Report:
        """The module at the cut comes first, and those that did not run come last."""
        subjects = set(report.subjects)
        forwards = {name: how for name, how in self.forwards.items() if name in subjects}
        ran = [name for name, how in forwards.items() if how != "never"]
        above = {head for name in ran for head in heads(name)}
        modules = as_modules(report.subjects, seen.layers.names)
        modules.sort(key=lambda module: module not in above)
        never = as_modules([name for name, how in forwards.items() if how == "never"], seen.layers.names)
        unused = [module for module in never if module in modules and module not in above]
        remarks, cut = [], ""
        if ran:
            # What ran earlier has lost its gradient to the last one, unless it shows a cause of its own.
            last = next((name for name in reversed(ran) if forwards[name] != "called"), ran[-1])
            modules.sort(key=lambda module: module not in heads(last))
            cut = last.rpartition(".")[0] or last
            remarks.append(_CUTS[forwards[last]])
        if unused and report.cause is self.CUT_OFF:
            remarks.append(_NOT_IN_USE)
        elif unused:
            remarks.append("{unused} {were} never called.")
        facts = {"cut": cut, "unused": unused, "were": "was" if len(unused) == 1 else "were"}
        return report._replace(facts=facts, remarks=remarks or [_UNKNOWN_CUT], modules=modules)


class NotInOptimizer(Rule):
    """A trainable parameter is in no optimizer."""

    id = "not_in_optimizer"
    requires = "optimizers"
    settles_one_batch = True
    LEFT_OUT = Cause(
        "No optimizer holds {modules}, so these weights never change, and since nothing clears their "
        "gradients, those pile up from step to step.",
        "Pass them to the optimizer, or freeze them with requires_grad_(False).",
        at_end=1,
        ending="By step {step} an optimizer held them.",
    )
    UNUSED = Cause(
        "No optimizer holds {modules}, and no gradient arrives there.",
        "That is right for a teacher or an averaged copy; freeze it with requires_grad_(False) to say so.",
        severity="note",
    )

    left_out: set[str] = field(default_factory=set)  # Those that have had a gradient.
    # Something that we cannot see may step them, which the next look at the weights will show.
    is_confirmed: bool = False

    def judge(self, seen: Observation) -> Reports:
        layers = seen.layers
        self.is_confirmed = bool(self.left_out) and (self.is_confirmed or seen.evidence.movement is not None)
        if all_of(layers.in_optimizer) and not self.left_out:
            return []
        self.left_out.update(layers.named(seen.has_grad & ~layers.in_optimizer))
        names = [name for name in layers.named(~layers.in_optimizer) if name in self.left_out]
        self.left_out = set(names)
        if names:
            return [Report(self.LEFT_OUT, names, waits=not self.is_confirmed)]
        return [Report(self.UNUSED, layers.named(seen.trainable & ~layers.in_optimizer))]


class StaleGrad(Rule):
    """An optimizer's gradients are not cleared between its steps."""

    id = "stale_grad"
    reads = "leftover"
    requires = "every_step"
    verdicts_needed = 3
    needs = "needs 4 steps of an optimizer whose gradients can be watched"
    stops_at_warning = True
    NEVER_CLEARED = Cause(
        "The gradients of the optimizer that holds {name!r} were still there at the backward after its step, "
        "{streak} times running from step {since}, so each step adds to all before it.",
        "Call optimizer.zero_grad() once per step.",
        patience=3,
    )

    def judge(self, seen: Observation, is_left_over: bool) -> Reports:
        if not any_of(seen.applied):
            return None
        if not is_left_over:
            return []
        return [Report(self.NEVER_CLEARED, seen.layers.named(seen.layers.in_optimizer & seen.trainable)[:1])]


class ReplicaDrift(Rule):
    """Weights that should be equal on all ranks are not. Those that never were may be meant so."""

    id = "replica_drift"
    reads = "diverged"
    requires = "several_ranks"
    needs = "needs a sample of weights that several ranks keep equal"
    DRIFTED = Cause(
        "The ranks' weights have drifted apart in {modules} ({tensors:#tensor}): they were equal at step "
        "{last_equal}, and differ at step {step}.",
        "Look for a forward that goes around the DDP wrapper, a layer that was frozen when it was wrapped, "
        "or code that changes gradients, weights or rates on some ranks only.",
        severity="error",
    )
    UNEQUAL_AT_START = Cause(
        "At the first sample, the ranks hold different weights in {modules}, and the log shows rank 0's.",
        "Unless each rank is meant to have its own, seed them alike or broadcast the weights.",
        severity="note",
    )

    unequal_at_start: set[str] = field(default_factory=set)
    last_equal: int | None = None

    def judge(self, seen: Observation, diverged: Mask) -> Reports:
        names = seen.layers.named(diverged)
        if self.last_equal is None:
            self.unequal_at_start = set(names)
            self.last_equal = seen.step
            return [Report(self.UNEQUAL_AT_START, names)]
        drifted = [name for name in names if name not in self.unequal_at_start]
        if not drifted:
            self.last_equal = seen.step
        return [Report(self.DRIFTED, drifted, {"last_equal": self.last_equal})]
