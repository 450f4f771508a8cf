"""Rules for gradients and units that are exactly zero."""

from dataclasses import field
from typing import Any

from ...notices import listed
from ...schema import Mask
from ..evidence import Observation, Units, all_of, any_of, no_layers, so_far
from ..record import Streaks, extended
from ..rule import WITHDRAWN, Cause, Report, Reports, Rule
from ..words import Words

_DEAD_RELU_ADVICE = "Try a lower learning rate, a look at the biases before it, or LeakyReLU or GELU."
_ZERO = (
    "The gradient of {name!r} has been exactly zero from step {since} to step {step}, while the loss is "
    "{loss:.3g}."
)
_BACK = "By step {step} there was a gradient again."
_RELUS = ("Relu", "Hardtanh")
_FLAT = ("Round", "Sign", "Floor", "Ceil", "Trunc", "Clamp", "ClampMin", "ClampMax", *_RELUS)
_SUSPECTS_PAST_A_JOIN = 8  # Operations, after a branch has met one that has a gradient.


class ZeroGrad(Rule):
    """A matrix's gradient stays exactly zero.

    If gradient still reaches the front of the model, the zeros are on a side branch. That may be a routed
    expert with no examples of late, so it is given longer, and is only a note if it has had a gradient.
    """

    id = "zero_grad"
    reads = "loss"
    verdicts_needed = 20
    needs = "needs 20 steps with a loss and a weight matrix"
    # The cause depends on all the layers that are stuck, so its patience begins once they are.
    STUCK_AFTER = 20
    BLOCKED = Cause(_ZERO, ending=_BACK, recovery=STUCK_AFTER)
    DEAD_BRANCH = Cause(_ZERO, patience=81, at_end=1, ending=_BACK, recovery=STUCK_AFTER)
    IDLE = Cause(_ZERO, severity="note", patience=81)
    # A policy has such steps while all its rewards are equal, and a hinge loss once it has learned its task.
    NOTHING_TO_LEARN = Cause(
        "The loss and all gradients have been exactly zero from step {since} to step {step}, so nothing is "
        "being learned.",
        "Look for targets that are all masked, a loss that is multiplied by zero, or rewards that are all "
        "equal.",
        patience=50,
        at_end=STUCK_AFTER,
        ending=_BACK,
    )
    ALL_LEARNED = Cause(
        NOTHING_TO_LEARN.words,
        "The task may be solved. Otherwise look for targets that are all masked, or rewards that are all "
        "equal.",
        severity="note",
        patience=100,
        ending=WITHDRAWN,
    )
    SHARE_OF_THE_MODEL = 1 / 3

    streaks: Streaks = field(default_factory=dict)
    had_signal: Mask = field(default_factory=no_layers)
    _last: tuple[list[str], list[Report]] | None = None

    def judge(self, seen: Observation, loss: float) -> Reports:
        matrices = seen.applied & seen.layers.is_matrix
        if not any_of(matrices):
            return None
        is_live = seen.rms > 0
        self.had_signal = so_far(self.had_signal, seen.has_grad & is_live)
        if all_of(is_live) and not self.streaks:
            return []
        if loss == 0 and not any_of(seen.has_grad & is_live):
            self.streaks = {}
            return [Report(self.ALL_LEARNED if any_of(self.had_signal) else self.NOTHING_TO_LEARN)]
        zero = seen.layers.named(matrices & ~is_live)
        # A step that leaves a layer out, as LayerDrop does, says nothing about it.
        left_out = seen.layers.named(~matrices)
        paused = {name: self.streaks[name] for name in left_out if name in self.streaks}
        self.streaks = paused | extended(self.streaks, zero, seen.step)
        stuck = sorted(name for name, (_, length) in self.streaks.items() if length >= self.STUCK_AFTER)
        if not self._last or self._last[0] != stuck:
            self._last = stuck, self._causes(stuck, seen) if stuck else []
        return self._last[1]

    def explain(self, report: Report, seen: Observation) -> Report:
        """The last of the layers is the one to look at."""
        if not report.facts:
            return report
        uses = seen.structure.uses
        modules = sorted(report.subjects, key=lambda name: uses.get(name, [-1])[0])[::-1]
        since = report.facts["starts"][modules[0]]
        advice, facts = _advice(modules[0], since, seen)
        if report.cause is self.IDLE and not _has_zero_input(modules[0], seen):
            advice = "That is normal for an expert that gets no examples; otherwise look for dead ReLUs."
        others = "The same holds for {others} before it." if modules[1:] else ""
        remarks = [others, self.runaway.advice, advice]
        facts |= {"since": since, "loss": seen.loss, "others": listed(modules[1:], 2)}
        return report._replace(facts=facts, remarks=remarks, modules=modules)

    def _causes(self, stuck: list[str], seen: Observation) -> list[Report]:
        structure, layers = seen.structure, seen.layers
        matrices = layers.named(seen.applied & layers.is_matrix)
        users = [user for place in structure.nodes_of(matrices) for user in structure.users[place]]
        fed = structure.downstream(users)
        front = {name for name in matrices if not fed.issuperset(structure.uses.get(name, ()))}
        # An input that is all zeros, beside others that are not, may be a feature that this run lacks.
        unfed = {name for name in front.intersection(stuck) if _has_zero_input(name, seen)}
        # So may an expert that gets no examples.
        unfed.update(name for node in structure.nodes if 0 in (node.shape or ()) for name in node.parameters)
        is_widespread = len(stuck) >= self.SHARE_OF_THE_MODEL * len(matrices)
        if front.issubset(stuck) or (is_widespread and front.intersection(stuck) - unfed):
            return [self._report(self.BLOCKED, stuck)]
        dead = [name for name in stuck if not self.had_signal[layers.index[name]] and name not in unfed]
        idle = [name for name in stuck if name not in dead]
        return [self._report(self.DEAD_BRANCH, dead), self._report(self.IDLE, idle)]

    def _report(self, cause: Cause, names: list[str]) -> Report:
        starts = {name: self.streaks[name][0] for name in names}
        return Report(cause, names, {"starts": starts}, since=max(starts.values(), default=0))


def _has_zero_input(name: str, seen: Observation) -> bool:
    """If its bias has a gradient, then the gradient arrives, and it is the input that is zero."""
    siblings = seen.structure.parameters_of(seen.structure.uses.get(name, ()))
    return bool((seen.rms[seen.layers.indices(siblings)] > 0).any())


def _advice(name: str, since: int, seen: Observation) -> tuple[str, dict[str, Any]]:
    structure, graph = seen.structure, seen.evidence.graph
    if graph and name not in graph.uses:  # As under DeepSpeed, which fills in zeros.
        return "It takes no part in the loss: look for an unused layer, a .detach() or a torch.no_grad().", {}
    places = structure.uses.get(name, []) if structure.is_exact else []
    if not places:
        return (
            "Look on either side of it for ReLUs that a high learning rate has killed, weights that all "
            "start at zero, or a round, sign or clamp."
        ), {}
    if _has_zero_input(name, seen):
        feeding = [structure.computed_by(source) for source in structure.nodes[places[0]].sources]
        relus = [place for place in feeding if structure.nodes[place].operation in _RELUS]
        if not relus:
            return "Its bias gets a gradient, so its input is all zeros. Look at what feeds it.", {}
        remedy = "Look at how the weights and biases start." if since == 0 else _DEAD_RELU_ADVICE
        facts = {"before": structure.layer_at(relus[0])}
        return "Its input is all zeros: the ReLU units after {before!r} are dead. " + remedy, facts
    live = structure.downstream(structure.nodes_of(seen.layers.named(seen.has_grad & (seen.rms > 0))))
    after = structure.downstream(places)
    nearby = sorted(after - live) + sorted(after & live)[:_SUSPECTS_PAST_A_JOIN]
    suspects = structure.operations_among(nearby, _FLAT)
    if not suspects:
        return "Look just after it for a product with zero, a mask, or weights that all start at zero.", {}
    hint = " A high learning rate can kill ReLUs." if "Relu" in suspects else ""
    return "After it, suspect {suspects}, which can have a derivative of zero." + hint, {"suspects": suspects}


class DeadUnits(Rule):
    """Nearly all units of a ReLU are silent.

    They are seen on some steps only. So a window closes after `BATCHES`, or sooner if its batches lie `STEPS`
    apart and hold enough `EXAMPLES`.
    """

    id = "dead_units"
    reads = "units"
    needs = "needs a ReLU after a selected layer, seen over 20 steps or more"
    is_per_optimizer = False
    DEAD = Cause(
        "{silent} of the {size} {what} for {examples:,} examples from step {since} to step {step}, so little "
        "or nothing is learned there.",
        _DEAD_RELU_ADVICE,
    )
    SHARE = 0.9
    BATCHES = 20
    STEPS = 20
    EXAMPLES = 64

    # For each axis of each module: the first step, the size, the active units in hex, examples and batches.
    windows: dict[str, tuple[int, int, str, int, int]] = field(default_factory=dict)

    def judge(self, seen: Observation, units: dict[str, list[Units]]) -> Reports:
        closed = []
        for name, axes in units.items():
            for axis, latest in enumerate(axes):
                window = self._add(f"{axis} {name}", latest, seen.step)
                if window:
                    closed.append(self._judge_window(name, *window))
        return list(filter(None, closed)) if closed else None

    def _add(self, key: str, units: Units, step: int) -> tuple[int, Units] | None:
        """If that closes the window, its first step and its units."""
        fresh = step, units.size, "0", 0, 0
        window = self.windows.pop(key, fresh)
        # Sequence lengths vary; channels do not.
        since, _, active, examples, batches = window if window[1] == units.size else fresh
        whole = units._replace(active=int(active, 16) | units.active, examples=examples + units.examples)
        if batches + 1 >= self.BATCHES or (step - since >= self.STEPS and whole.examples >= self.EXAMPLES):
            return since, whole
        self.windows[key] = since, whole.size, f"{whole.active:x}", whole.examples, batches + 1
        return None

    def _judge_window(self, name: str, since: int, units: Units) -> Report | None:
        silent = units.size - units.active.bit_count()
        # A gradient that is all zeros may have been stopped further on. `zero_grad` looks into that.
        if silent <= self.SHARE * units.size or (units.is_from_gradient and not units.active):
            return None
        what = Words("units of {name!r} gave nothing but zero")
        if units.is_from_gradient:
            what = Words("ReLU units after {name!r} passed no gradient")
        facts = {"silent": silent, "size": units.size, "examples": units.examples, "what": what}
        return Report(self.DEAD, [name], facts, [self.runaway.advice], since)
