"""Rules for the course of the loss."""

import math
from dataclasses import field
from functools import lru_cache
from statistics import fmean, median, stdev

from ..evidence import EmptyStep, Event, Observation
from ..history import WINDOW, LossHistory
from ..rule import WITHDRAWN, Cause, Report, Reports, Rule
from ..structure import Structure
from ..words import Words

_CLASSIFYING = ("NllLoss", "NllLoss2D", "BinaryCrossEntropy", "BinaryCrossEntropyWithLogits", "CtcLoss")


class NoLoss(Rule):
    """Step after step has no loss, or one that is not finite, though no gradient shows it."""

    id = "no_loss"
    reads = "loss"
    needs = "needs a step with a loss"
    settles_one_batch = True
    MISSING = Cause(
        Words("{what} from step {since} to step {step}, {why}", check="{what}, {why}"),
        patience=50,
        ending="By step {step} there was a finite loss again.",
    )

    has_begun: bool = False  # Before the first loss, a replay buffer may be filling.

    def judge(self, seen: Observation, loss: float) -> Reports:
        self.has_begun = True
        if math.isfinite(loss):
            return []
        why = "though the gradients were finite. Look for a term that is a mean over nothing."
        return [Report(self.MISSING, facts={"what": Words("The loss was {loss}"), "loss": loss, "why": why})]

    def judge_event(self, event: Event) -> Reports:
        if not (isinstance(event, EmptyStep) and self.has_begun):
            return None
        what = Words("There was no loss", lightning="training_step returned None")
        why = "so nothing is learned. If it skips a NaN loss, the weights may be spoiled for good."
        return [Report(self.MISSING, facts={"what": what, "why": why})]


class LossRising(Rule):
    """The loss has run away, and stays there.

    A classifier that is far worse than at its start is broken. Any other error can also grow because its
    targets do, as a critic's do in reinforcement learning. But that takes a while, and a runaway does not.
    """

    id = "loss_rising"
    needs = "needs 20 steps with a loss that measures an error, unlike a policy's"
    RISEN = Cause(
        "The loss has risen to {level:.3g} (median of {window} steps up to step {step}). It started at "
        "{start:.3g}, and was {best:.3g} at its best.",
        patience=2,
        ending="By step {step} it had come down again.",
    )
    THROWN = Cause(
        "The loss leapt from {start:.3g} to {peak:.3g} in the first steps, and is still {level:.3g} at step "
        "{step}.",
        patience=6,  # Dead or saturated units, if there are any, say more.
        ending="By step {step} it had fallen all the same.",
    )
    LEAP = 100
    LEARNED = 0.5
    OVER_START = 3
    OVER_BEST = 5
    BACK_AT_START = 0.8
    PAST_START = 1.5
    SIGMAS = 5
    SUDDEN = 5  # Half windows.

    best: float | None = None
    levels: list[float] = field(default_factory=list)
    window_start: int | None = None
    has_run_away: bool = False

    def judge(self, seen: Observation) -> Reports:
        if self.window_start is None:
            self.window_start = seen.step
        if not self.losses.ends_window or _is_a_policys(self.losses, seen.structure):
            return None
        since, self.window_start = self.window_start, None
        window = sorted(self.losses.latest[-WINDOW:])
        return self._thrown(median(window)) or self._risen(window, since, seen)

    def _thrown(self, level: float) -> Reports:
        """A rate that is far too high does its harm before there is a start to compare with."""
        start, peak = self.losses.first[0], max(self.losses.first)
        if not (self.runaway.advice and peak > self.LEAP * start > 0 and level > self.LEARNED * start):
            return []
        facts = {"start": start, "peak": peak, "level": level}
        return [Report(self.THROWN, facts=facts, remarks=[self.runaway.advice], since=self.runaway.step)]

    def _risen(self, window: list[float], since: int, seen: Observation) -> Reports:
        level = median(window)
        # The lower quartile must be high too: a few hard batches are no runaway.
        low = window[WINDOW // 4]
        start = max(self.losses.first[:3])
        best = self.best = min(level, start if self.best is None else self.best)
        self.levels = [*(self.levels or [start])[-self.SUDDEN :], level]
        lately = min(self.levels)
        is_far = self._is_far(low, start, best)
        is_back = best > 0 and level > max(self.OVER_BEST * best, self.BACK_AT_START * start)
        if not (is_far or is_back):
            self.has_run_away = False
            return []
        is_sudden = self._is_far(low, lately, lately)
        self.has_run_away |= is_far and (is_sudden or _is_a_classifiers(seen.structure))
        severity, advice = "note", "That is normal if the targets grow, or the task has changed."
        if self.setup.has_rivals:
            advice = "With several optimizers, that may only mean that another one is winning."
        elif self.has_run_away:
            severity = "warning"
            advice = "If the task has not changed, try a lower learning rate, and check the sign of the loss."
        facts = {"level": level, "start": start, "best": best, "window": WINDOW}
        return [Report(self.RISEN, facts=facts, remarks=[advice], since=since, severity=severity)]

    def _is_far(self, level: float, start: float, best: float) -> bool:
        if best > 0:
            return level > min(self.OVER_START * start, max(self.OVER_BEST * best, self.PAST_START * start))
        # A loss that can be negative has no natural zero, so its own range is the measure.
        extent = max(abs(start), start - best, self.SIGMAS * stdev(self.losses.first))
        return level - start > (self.OVER_START - 1) * extent


class LossFlat(Rule):
    """The loss has never fallen. That is only a note: noise hides slow progress, as in diffusion models."""

    id = "loss_flat"
    needs = "needs 100 steps of a single optimizer with a loss that measures an error"
    FLAT = Cause(
        "The loss has not fallen by step {step}: its mean was {first:.3g} in the first {window} steps, and "
        "is {latest:.3g} in the last {windows}.",
        "Check the learning rate, and that inputs and targets belong together. A model that can learn will "
        "overfit a single batch.",
        severity="note",
        ending=WITHDRAWN,
    )
    FEWEST_STEPS = 100

    has_fallen: bool = False
    since: int | None = None

    def judge(self, seen: Observation) -> Reports:
        losses = self.losses
        if self.since is None:
            self.since = seen.step
        if not losses.ends_window or self.setup.has_rivals:
            return None
        self.has_fallen = self.has_fallen or bool(losses.has_fallen())
        if losses.count < self.FEWEST_STEPS:
            return None
        if self.has_fallen:
            return []
        if _is_a_policys(losses, seen.structure):
            return None
        facts = {"first": fmean(losses.first), "latest": fmean(losses.latest[-2 * WINDOW :])}
        return [Report(self.FLAT, facts=facts | {"window": WINDOW, "windows": 2 * WINDOW}, since=self.since)]


def _is_a_classifiers(graph: Structure) -> bool:
    """Without a reduction, these losses are also a way to get the log-probabilities of actions."""
    nodes = [graph.nodes[place] for place in graph.in_loss]
    return any(node.operation in _CLASSIFYING and node.shape == () for node in nodes)


def _is_a_policys(losses: LossHistory, graph: Structure) -> bool:
    """Such a loss says nothing by its direction."""
    return losses.hovers_at_zero or _picks_actions(graph)


@lru_cache(maxsize=4)  # Each window asks, and the graph is new only at checked steps.
def _picks_actions(graph: Structure) -> bool:
    """Or clips a ratio of odds. A classifier may pick out the examples that have a label."""
    errors = [n for n, node in enumerate(graph.nodes) if node.operation in _CLASSIFYING and not node.shape]
    for place in set(graph.in_loss) - graph.upstream(errors):
        node = graph.nodes[place]
        source = graph.nodes[graph.computed_by(node.sources[0])] if node.sources else node
        takes_one_per_row = len(source.shape or ()) == 2 and len(node.shape or ()) == 1
        picks_by_index = node.operation == "Index" and takes_one_per_row
        clips_a_ratio = node.operation == "Clamp" and source.operation == "Exp"
        if node.operation == "Gather" or picks_by_index or clips_a_ratio:
            return True
    return False
