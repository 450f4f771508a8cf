"""Rules for single steps that stand out. Healthy runs have them too, so they are only notes."""

from dataclasses import field
from statistics import median

import numpy as np

from ...notices import counted
from ..culprits import Culprits, with_blame
from ..evidence import Observation
from ..history import KEPT
from ..rule import Cause, Report, Reports, Rule
from ..words import Words

_UNCLIPPED = Words(
    "Nothing clipped it: to do so, clip after the backward and before the step.",
    huggingface="Nothing clipped it: to do so, set max_grad_norm.",
)


class SpikeRule(Rule):
    """A rule that compares a step with those before it."""

    requires = "every_step"
    verdicts_needed = 20

    full: int = 0  # The examples in the batch of the step before.

    def remark_on_batch(self, seen: Observation) -> str:
        """Call this at every step."""
        examples, full = seen.evidence.examples or 0, self.full
        self.full = examples
        if not 0 < examples <= full / 2:
            return ""
        short = f"{counted(examples, 'example')} in place of {full}"
        return f"Its batch was short: {short}, which makes a step noisier."


class Spike(SpikeRule):
    """The total norm leaps above all recent steps."""

    id = "spike"
    needs = "needs 20 steps"
    sees_nonfinite = True
    LEAP = Cause(
        "At {when} the total gradient norm was {norm:.2e}, {factor:.3g} times the median of the {window} "
        "steps before, {carriers}.",
        severity="note",
        repeats=True,
    )
    OFTEN_SKIPPED = Cause(
        "By step {step}, {skipped:,} of {steps:#step} had been skipped as spikes.",
        'If a kind of batch always has larger gradients, it is never learned from: use on_spike="note".',
    )
    MOST_CARRIERS = 3
    SMALLEST_SHARE = 0.1
    MANY_SKIPS = 10
    LARGE_SHARE_SKIPPED = 0.05

    steps: int = 0
    skipped: int = 0
    culprits: Culprits = field(default_factory=dict)

    def judge(self, seen: Observation) -> Reports:
        alarm, update, blame = seen.evidence.alarm, seen.evidence.applied, seen.evidence.blame
        self.steps += 1
        remarks: list[str | Words] = [self.remark_on_batch(seen)]
        if alarm.spike:
            norm, (name, carriers) = seen.total_norm, self._carriers(seen)
        elif blame and blame.reason == self.id and blame.norm:
            norm, name, carriers = blame.norm, "", "and overflowed with the loss scale"
        else:
            return []
        if self.setup.could_capture:
            remarks.append("If the loss jumped too, look at that batch: capture=True names the example.")
        elif blame is None:
            remarks.append("If the loss jumped too, look at that batch.")
        if seen.skipped:
            remarks.append("The step was skipped.")
        elif update and update.was_clipped:
            remarks.append("Clipping acted: the optimizer got a norm of {update.applied:.3g}.")
        elif update and update.applied:
            remarks.append(_UNCLIPPED)
        factor = alarm.spike or norm / alarm.usual
        facts = {
            "norm": norm,
            "factor": factor,
            "window": alarm.window,
            "update": update,
            "carriers": carriers,
        }
        reports = [with_blame(Report(self.LEAP, [name], facts, remarks, size=factor), seen, self.culprits)]
        self.skipped += alarm.is_skipped
        if self.skipped >= max(self.MANY_SKIPS, self.LARGE_SHARE_SKIPPED * self.steps):
            reports.append(Report(self.OFTEN_SKIPPED, facts={"skipped": self.skipped, "steps": self.steps}))
        return reports

    def _carriers(self, seen: Observation) -> tuple[str, str]:
        """The layer with the largest share of the norm, and words on all with a large one."""
        names = seen.layers.names
        shares = np.where(seen.applied, seen.squares, 0) / seen.total_norm**2
        first, *others = np.argsort(-shares)[: self.MOST_CARRIERS].tolist()
        carriers = [first, *(index for index in others if shares[index] >= self.SMALLEST_SHARE)]
        return names[first], "mostly in " + ", ".join(f"{names[i]!r} ({shares[i]:.0%})" for i in carriers)


class LossSpike(SpikeRule):
    """One step's loss leaps, and its gradient is no spike, as with a wild target under an L1 loss."""

    id = "loss_spike"
    needs = "needs 20 steps with a loss"
    LEAP = Cause(
        "At {when} the loss was {loss:.3g}, {factor:.3g} times the median of the {window} steps before, "
        "and the total gradient norm was {growth:.2g} times its own.",
        "Look at that batch.",
        severity="note",
        repeats=True,
    )
    OVER_LARGEST = 4
    OVER_MEDIAN = 10

    spikes: list[float] = field(default_factory=list)

    def judge(self, seen: Observation) -> Reports:
        remarks = [self.remark_on_batch(seen)]
        if not self.losses.is_current:
            return None
        alarm = seen.evidence.alarm
        *before, loss = self.losses.latest
        if len(before) < self.verdicts_needed or alarm.spike or not alarm.usual:
            return []
        # One spike must not hide the next, unless it was just before and so began a new level.
        if self.spikes and loss > self.OVER_LARGEST * before[-1]:
            before = [earlier for earlier in before[:-1] if earlier not in self.spikes] + before[-1:]
        if loss <= self.OVER_LARGEST * max(before):
            return []
        usual = abs(median(before))
        if not usual or loss <= self.OVER_MEDIAN * usual:
            return []
        self.spikes = [*self.spikes[-KEPT:], loss]
        facts = {"loss": loss, "factor": loss / usual, "window": len(self.losses.latest) - 1}
        facts["growth"] = seen.total_norm / alarm.usual
        return [Report(self.LEAP, facts=facts, remarks=remarks, size=loss / usual)]
