"""The rule for weights that do not move."""

from dataclasses import field

import numpy as np

from ...schema import Floats, Mask
from ..evidence import Event, Gap, Movement, Observation, no_layers, so_far
from ..rule import WITHDRAWN, Cause, Report, Reports, Rule
from ..words import Words

_PATIENCE = 20
# A weight's change in a step, relative to its size: slow, and about float32's resolution.
_SLOW = 3e-6
_STILL = 1e-7
# The rates that may be, and that surely are, next to zero.
_SMALL_RATE = 1e-5
_TINY_RATE = 1e-8
_RATE_GAP = 999  # Between groups. No layer-wise decay has one so wide.
_WARM_UP = 1.01  # The least rise of a rate from one look to the next.
_NEXT_TO_ZERO = 1e-3
_FEWEST_ELEMENTS = 8
_MOSTLY_ROUNDED = 0.5
_ABOVE_ROUNDING = 30  # An update of so many spacings must show.


def _stuck(words: str, advice: str | Words) -> Cause:
    words = "The weights of {modules} ({tensors:#tensor}) " + words
    return Cause(words, advice, min_steps=_PATIENCE, ending="By step {step} they moved.")


class StuckWeights(Rule):
    """Weights get a gradient and stay as they are, or nearly so."""

    id = "stuck_weights"
    requires = "optimizers"
    needs = "needs 3 steps"
    UNCHANGED = _stuck(
        "have not changed {span}, though they get gradients and {rate} is {lr:.1e}.",
        "Check that the optimizer steps, and look for code that puts them back or drops their gradients.",
    )
    CLEARED = _stuck(
        "have learned nothing {span}: their gradients are cleared before the optimizer steps.",
        "Call zero_grad() before the backward or after the step, not between them.",
    )
    ZERO_RATE = _stuck(
        "have not moved {span}, since {rate} is 0.",
        Words(
            "If a scheduler sets it, check how often that steps.",
            lightning="If a scheduler sets it, check how often that steps: Lightning's default is once an "
            'epoch, unless you give "interval": "step".',
        ),
    )
    SPENT_RATE = _stuck(
        "have stopped moving {span}, since {rate} has fallen to {lr:.1e}.",
        "If the schedule should not be at its end yet, check how often it steps.",
    )
    TINY_RATE = _stuck(
        "have hardly moved {span}, by {speed:.0e} of their size in a step, since {rate} is only {lr:.1e}.",
        "Raise it, or check the scheduler that sets it.",
    )
    ROUNDED = _stuck(
        "lose their updates to rounding: at a learning rate of {lr:.1e}, {unchanged:.0%} of the values "
        "looked at stayed as they were, {span}.",
        "{remedy} or raise the rate.",
    )
    NEVER_STEPPED = Cause(
        "The weights of {modules} have not changed, and are not in the log: their optimizer has taken no "
        "step in the first {batches} batches.",
        "Unless it should start later, call its step().",
        at_end=1,
        ending=WITHDRAWN,
    )

    has_learned: Mask = field(default_factory=no_layers)
    was_next_to_zero: Mask = field(default_factory=no_layers)  # Those move far, for their size, at any rate.
    is_idle: bool = False

    def judge(self, seen: Observation) -> Reports:
        was_idle, self.is_idle = self.is_idle, False
        movement = seen.evidence.movement
        if not movement:
            return [] if was_idle else None
        reports = []
        unexplained = np.ones_like(seen.has_grad)
        causes = self._causes(seen, movement)
        facts = {"movement": movement, "was_next_to_zero": self.was_next_to_zero}
        for cause, layers in causes:
            names = seen.layers.named(layers & unexplained)
            reports.append(Report(cause, names, facts, since=movement.since))
            unexplained &= ~layers
        return reports

    def judge_event(self, event: Event) -> Reports:
        """Until the run ends, an idle optimizer may be one that starts late."""
        if not (
            isinstance(event, Gap) and event.idle and event.batches >= _PATIENCE and self.setup.every_step
        ):
            return None
        self.is_idle = True
        report = Report(
            self.NEVER_STEPPED, event.idle, {"batches": event.batches}, since=0, among=event.names
        )
        return [report._replace(severity="note"), report._replace(waits=True)]

    def grade(self, report: Report, seen: Observation) -> str | None:
        facts = self.explain(report, seen).facts
        is_grave = True
        if report.cause is self.SPENT_RATE:  # Schedules end so, but not halfway and with nothing learned.
            is_grave = 2 * (report.since or 0) < seen.step and self.losses.has_fallen() is False
        elif report.cause is self.TINY_RATE:
            lr = facts["lr"]
            higher = min((group.lr for group in facts["movement"].groups if group.lr > lr), default=0)
            is_useless = lr <= _TINY_RATE or facts["speed"] < _STILL
            is_grave = is_useless or higher >= _RATE_GAP * lr or self.losses.has_fallen() is False
        elif report.cause is self.ROUNDED:
            has_matrix = seen.layers.is_matrix[seen.layers.indices(report.subjects)].any()
            vectors = seen.layers.named(seen.trainable & ~seen.layers.is_matrix)
            norm_weights = {name for name in vectors if name.endswith(".weight")}
            is_grave = bool(has_matrix or (norm_weights and norm_weights.issubset(report.subjects)))
        return "warning" if is_grave else "note"

    def explain(self, report: Report, seen: Observation) -> Report:
        movement: Movement = report.facts["movement"]
        rows = seen.layers.indices(report.subjects)
        groups = [movement.groups[index] for index in np.unique(movement.group[rows]).tolist()]
        is_narrow = movement.is_narrow[rows].any()
        sizeable = rows[~report.facts["was_next_to_zero"][rows]]
        facts = {
            "movement": movement,
            "span": Words("from step {since} to step {step}"),
            "rate": "the learning rate of " + ", ".join(group.label for group in groups[:3]),
            "lr": max(group.lr for group in groups),
            "speed": np.median(movement.speed[sizeable if len(sizeable) else rows]),
            "unchanged": 1 - movement.changed[rows].mean(),
            "remedy": "Keep them in float32, as mixed precision does," if is_narrow else "Scale up the loss,",
        }
        return report._replace(facts=facts)

    def _causes(self, seen: Observation, movement: Movement) -> list[tuple[Cause, Mask]]:
        """The layers that each cause fits. A layer gets the first."""
        probed = seen.trainable & (movement.group >= 0) & (movement.probed > 0)
        enough = probed & (movement.probed >= _FEWEST_ELEMENTS)
        is_still = ~movement.has_moved
        lr = movement.rates(movement.groups)
        earlier_lr = movement.rates(movement.earlier_groups)
        is_steady = ~(lr > _WARM_UP * earlier_lr)

        self.was_next_to_zero = so_far(self.was_next_to_zero, _next_to_zero(seen, movement))
        speed = np.where(self.was_next_to_zero, 0, movement.speed)
        slowest, fastest = _speeds_in_group(seen, movement, probed, speed)
        is_slow = np.where(lr <= _TINY_RATE, slowest, fastest) < _SLOW
        is_tiny = probed & (lr > 0) & (lr <= _SMALL_RATE) & is_slow
        is_too_narrow = movement.is_narrow & (movement.changed < _MOSTLY_ROUNDED)
        is_rounded = enough & (is_too_narrow | ((lr > 0) & is_still[probed].all()))
        should_move = _expected_update(seen, movement) > _ABOVE_ROUNDING * movement.spacing
        self.has_learned = so_far(self.has_learned, probed & ~is_still & ~is_tiny & ~is_rounded)
        return [
            (self.CLEARED, _cleared(seen, movement)),
            (self.ZERO_RATE, probed & is_still & (lr == 0) & (earlier_lr == 0)),
            (self.SPENT_RATE, self.has_learned & is_tiny & (lr <= _TINY_RATE) & is_steady),
            (self.TINY_RATE, ~self.has_learned & is_tiny & is_steady),
            (self.UNCHANGED, (enough | movement.was_dropped) & is_still & should_move),
            (self.ROUNDED, ~self.has_learned & is_rounded & is_steady),
        ]


def _cleared(seen: Observation, movement: Movement) -> Mask:
    """Backward reaches these weights, and yet the optimizer has no gradient at all."""
    reached = np.zeros_like(seen.has_grad)
    update = seen.evidence.applied
    if update and update.measured > 0 and update.applied == 0:
        reached |= seen.has_grad
    elif seen.evidence.graph and not seen.has_grad.any():
        reached[seen.layers.indices(seen.evidence.graph.in_graph)] = True
    reached &= seen.trainable & (movement.group >= 0)
    # Some optimizers clear the gradients themselves, once they have used them.
    is_still = ~movement.has_moved | (movement.speed < _STILL)
    return reached if is_still[_telling(reached, seen)].all() else np.zeros_like(reached)


def _next_to_zero(seen: Observation, movement: Movement) -> Mask:
    """The matrices that are tiny beside the largest of their group, as one of LoRA's two is at the start."""
    sizes = np.where(seen.layers.is_matrix, movement.spacing, 0)
    largest = np.zeros(len(movement.groups) + 1)
    np.fmax.at(largest, movement.group, sizes)
    return seen.trainable & seen.layers.is_matrix & (sizes < _NEXT_TO_ZERO * largest[movement.group])


def _speeds_in_group(
    seen: Observation, movement: Movement, probed: Mask, speed: Floats
) -> tuple[Floats, Floats]:
    """For each layer, those of the slowest and the fastest in its group."""
    slowest, fastest = np.zeros((2, len(probed)))
    for group in np.unique(movement.group[probed]).tolist():
        members = probed & (movement.group == group)
        speeds = speed[_telling(members, seen)]
        slowest[members], fastest[members] = speeds.min(), speeds.max()
    return slowest, fastest


def _telling(layers: Mask, seen: Observation) -> Mask:
    """The matrices among these, if any. A vector that starts at zero moves far, for its size, at any rate."""
    matrices = layers & seen.layers.is_matrix
    return matrices if matrices.any() else layers


@np.errstate(all="ignore")
def _expected_update(seen: Observation, movement: Movement) -> Floats:
    """Roughly the rate for an optimizer with an `eps`, such as Adam, and else rate times gradient."""
    rms = np.where(seen.has_grad, seen.rms, 0)
    eps = np.array([*(group.eps for group in movement.groups), None], dtype=float)[movement.group]
    return np.asarray(movement.rates(movement.groups) * np.where(np.isnan(eps), rms, rms / (rms + eps)))
