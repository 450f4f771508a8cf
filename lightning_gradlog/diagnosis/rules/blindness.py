"""Rules for what keeps us from seeing a training as it is."""

from dataclasses import field

from ...schema import Mask
from ..evidence import Event, Gap, Observation, no_layers, so_far
from ..rule import Cause, Report, Reports, Rule
from ..words import Words

_UNSEEN = (
    "The weights of {modules} changed between steps {since} and {step}, but no optimizer was seen to apply a "
    "gradient to them, so they cannot be judged."
)
_WHY_UNSEEN = (
    "That is so for an optimizer inside backward, Pyro's optimizers, or a step through another method than "
    "optimizer.step(), as with SAM. Training may be fine. To log it, "
)
_ADVICE = Words(
    _WHY_UNSEEN + "use a GradientRecorder, and call its step() while the gradients are there.",
    loop=_WHY_UNSEEN + "call recorder.step() while the gradients are there.",
)


class Unobserved(Rule):
    """Weights change, but not by a step or a gradient that we can see."""

    id = "unobserved"
    needs = "needs 3 steps"
    stops_at_warning = True
    ALL_UNSEEN = Cause(_UNSEEN, _ADVICE)
    SOME_UNSEEN = Cause(_UNSEEN, _ADVICE)
    NO_STEP = Cause(
        "The weights of {modules} have changed in the last {batches:#batch}, but no optimizer step was seen, "
        "so nothing is logged for them.",
        _ADVICE,
    )

    # Momentum and weight decay move what has had a gradient once.
    applied: Mask = field(default_factory=no_layers)

    def judge(self, seen: Observation) -> Reports:
        self.applied = so_far(self.applied, seen.applied)
        movement, graph = seen.evidence.movement, seen.evidence.graph
        if not movement:
            return None
        # An averaged copy of the model changes too, but takes no part in the loss.
        takes_part = seen.has_grad | (graph is None and not self.applied.any())
        if graph:
            takes_part[seen.layers.indices(graph.in_graph)] = True
        unseen = seen.layers.named(movement.has_moved & seen.trainable & takes_part & ~self.applied)
        cause = self.SOME_UNSEEN if self.applied.any() else self.ALL_UNSEEN
        return [Report(cause, unseen, since=movement.since)]

    def judge_event(self, event: Event) -> Reports:
        if isinstance(event, Gap) and event.moved:
            return [Report(self.NO_STEP, event.moved, {"batches": event.batches}, among=event.names)]
        return None


class AlreadyClipped(Rule):
    """The total norm keeps meeting one round number and never passes it: we are shown clipped gradients."""

    id = "already_clipped"
    verdicts_needed = 5
    needs = "needs 5 steps"
    stops_at_warning = True
    CAPPED = Cause(
        "The total norm has been {cap:g} in {hits} steps since step {since}, and never more, so these "
        "gradients were clipped before they were measured, and the log does not show their true size.",
        Words(
            "Clip after the backward has ended, and not within it or in a hook.",
            loop="Call recorder.step() before the clipping.",
        ),
    )
    TOLERANCE = 3e-4
    KEPT_HITS = 20
    # A gradient that is simply constant keeps its norm too, but then each layer keeps its share.
    FEWEST_SHARES = 3

    cap: float = 0.0
    hits: list[tuple[int, float]] = field(default_factory=list)  # The step, and the largest layer's share.

    def judge(self, seen: Observation) -> Reports:
        norm = seen.total_norm
        if not norm or norm < self.cap * (1 - self.TOLERANCE):
            return []
        if norm > self.cap * (1 + self.TOLERANCE):
            self.hits = []
            self.cap = norm
        share = float(seen.squares[seen.applied].max()) / norm**2
        self.hits = [*self.hits[1 - self.KEPT_HITS :], (seen.step, share)]
        rounded = float(f"{self.cap:.2g}")
        if len(self.hits) < self.verdicts_needed or abs(rounded - self.cap) >= self.TOLERANCE * self.cap:
            return []
        if len({round(share, 2) for _, share in self.hits}) < self.FEWEST_SHARES:
            return []
        return [Report(self.CAPPED, facts={"cap": rounded, "hits": len(self.hits)}, since=self.hits[0][0])]
