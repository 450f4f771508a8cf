"""Rules for gradients that fade: on their way back, or as training goes on."""

from operator import itemgetter
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from ...notices import listed
from ...schema import Integers
from ..evidence import Layers, Observation
from ..rule import Rule, as_modules
from ..structure import Structure

_OPERATIONS_BEFORE_ATTENTION = 20


class _Path(NamedTuple):
    """A matrix that feeds no other, and the layers that feed it, in the order of the forward pass."""

    head: int
    before: Integers


class _Front(NamedTuple):
    """A head, the first of the layers that feed it, and all matrices that do."""

    head: int
    first: list[int]
    matrices: list[int]


class Vanishing(Rule):
    """The front of a network gets far less gradient than its head.

    The front is the first third of the matrices that feed the head, and its best gradient counts. A healthy
    model has single layers that get next to nothing: queries and keys at the start, or those behind a gate.
    """

    id = "vanishing"
    steps_needed = 20
    needs = "needs 20 steps with gradients for two weight matrices, and 1,000 more if the last starts at zero"
    hides = ("zero_grad", "loss_flat", "fading")
    RATIO = 1e-3
    MOST_HEADS = 4
    # A head that starts at zero passes gradient only as it grows, and a warm-up makes that slow.
    STEPS_FOR_A_ZERO_HEAD = 1000

    _known: tuple[Structure, Layers, list[_Path]] | None = None
    _last: tuple[list[_Path], bytes, list[_Front]] | None = None

    def initial_state(self) -> dict[str, Any]:
        return {"recent": [], "not_before": 0}

    def observe(self, seen: Observation) -> None:
        if self.state["found"]:
            return
        # Exact zeros have a rule of their own. If they are an underflow, the layers after them show it.
        rms, layers = seen.applied_rms, seen.layers
        for head, before in self._paths(seen) if seen.step == 0 else ():
            if rms[head] and seen.applied[before].any() and not rms[before].any():
                self.state["not_before"] = self.STEPS_FOR_A_ZERO_HEAD
        if not (fronts := self._fronts(seen)) or seen.step < self.state["not_before"]:
            return
        self.state["steps"] += 1
        sizes = rms.tolist()
        ratios = [max(map(sizes.__getitem__, front)) / sizes[head] for head, front, _ in fronts]
        head, _, matrices = fronts[ratios.index(ratio := min(ratios))]
        entry = [seen.step, sizes[matrices[0]] / sizes[head], ratio]
        self.state["recent"] = recent = [*self.state["recent"][1 - self.steps_needed :], entry]
        if len(recent) < self.steps_needed or median(map(itemgetter(2), recent)) >= self.RATIO:
            return
        steps, of_first, of_front = zip(*recent, strict=True)
        structure, name = seen.structure, layers.names[matrices[0]]
        between = structure.downstream(structure.uses[name]) & structure.upstream(
            structure.uses[layers.names[head]]
        )
        squashing = sum(structure.nodes[place].operation in ("Sigmoid", "Tanh") for place in between)
        # Behind a gate or a layer that starts at zero, the gradient is on its way up.
        if not squashing and median(of_front[-5:]) > 3 * median(of_front[:5]):
            return
        if not structure.is_exact:
            advice = (
                "That goes by the order of the layers, as the graph is hidden. Look for sigmoids or tanhs, "
                "and try normalization layers or residual connections."
            )
        elif 2 * squashing >= len(matrices):
            advice = (
                "Try ReLU or GELU in place of sigmoid or tanh, an initialization that suits them, "
                "normalization layers or residual connections."
            )
        else:
            advice = _steepest_fall(rms, [*matrices, head], layers)
        since = next(step for step, ratio in zip(steps, of_front, strict=True) if ratio < self.RATIO)
        message = (
            f"The gradient vanishes on its way back: {name!r} gets {median(of_first):.1e} times the "
            f"gradient RMS of {layers.names[head]!r} (median of steps {steps[0]} to {seen.step}; "
            f"healthy is above {self.RATIO:.0e}). {advice}"
        )
        self.report("warning", name, since, message)

    def _fronts(self, seen: Observation) -> list[_Front]:
        """Of the layers that have a gradient. Those are mostly the same as in the step before."""
        paths, layers, is_live = self._paths(seen), seen.layers, seen.applied_rms > 0
        if self._last and self._last[0] is paths and self._last[1] == is_live.tobytes():
            return self._last[2]
        fronts = []
        for head, before in paths:
            before = before[is_live[before]]
            matrices = np.flatnonzero(layers.is_matrix[before] & ~layers.is_lookup[before])
            if len(matrices) and is_live[head]:
                end = matrices[count] if (count := max(2, (len(matrices) + 1) // 3)) < len(matrices) else None
                fronts.append(_Front(head, before[:end].tolist(), before[matrices].tolist()))
        self._last = paths, is_live.tobytes(), fronts
        return fronts

    def _paths(self, seen: Observation) -> list[_Path]:
        structure, layers = seen.structure, seen.layers
        if self._known and self._known[0] is structure and self._known[1] is layers:
            return self._known[2]
        matrices = layers.named(layers.is_matrix & ~layers.is_lookup & layers.in_optimizer & seen.trainable)
        places = structure.nodes_of(matrices)
        feeding = structure.upstream(source for place in places for source in structure.nodes[place].sources)
        ends = {
            name: place for name in matrices for place in structure.uses.get(name, ()) if place not in feeding
        }
        paths = []
        for name in sorted(ends, key=lambda name: -ends[name])[: self.MOST_HEADS]:
            before = structure.parameters_of(structure.upstream(structure.nodes[ends[name]].sources))
            paths.append(_Path(layers.index[name], layers.indices(n for n in before if n != name)))
        self._known = structure, layers, paths
        return paths


def _steepest_fall(rms: Any, matrices: list[int], layers: Layers) -> str:
    """Where the best gradient so far, going forward, takes its largest leap."""
    best = np.maximum.accumulate(rms[matrices])
    place = int((best[1:] / best[:-1]).argmax())
    if best[place + 1] / best[place] < 100:
        return (
            "It shrinks layer by layer. Try a larger initialization, normalization or residual connections."
        )
    earlier, later = (layers.names[index] for index in matrices[place : place + 2])
    return (
        f"Most of it is lost between {later!r} and {earlier!r}. Look there for a small factor, small "
        "weights or a saturated activation."
    )


class Fading(Rule):
    """Part of the model has all but lost its gradient, while the rest has not or the loss is still high.

    A part that has finished learning does so too, so it is only a note.
    """

    id = "fading"
    steps_needed = 60
    needs = "needs 60 steps"
    FIRST_STEPS, WINDOW, FADED, BESIDE_THE_REST = 5, 20, 1e-2, 2e-2

    def initial_state(self) -> dict[str, Any]:
        return {"sums": [], "first": [], "count": 0, "first_step": 0}

    def observe(self, seen: Observation) -> None:
        rms = seen.applied_rms
        if len(self.state["sums"]) != len(rms):
            self.state |= {"sums": np.zeros(len(rms)), "first": [], "count": 0, "first_step": seen.step}
        self.state["steps"] += 1
        self.state["count"] += 1
        self.state["sums"] = sums = self.state["sums"] + rms
        if self.state["count"] == self.FIRST_STEPS:
            self.state["first"] = sums / self.FIRST_STEPS
        if self.state["count"] % self.WINDOW:
            return
        self.state["sums"] = np.zeros(len(rms))
        if self.state["count"] >= self.steps_needed:
            self._judge(np.asarray(self.state["first"]), sums / self.WINDOW, seen)

    def _judge(self, first: Any, latest: Any, seen: Observation) -> None:
        judged = seen.layers.is_matrix & (first > 0) & (latest > 0)
        if not judged.any():
            return
        kept = np.where(judged, latest, 0) / np.where(judged, first, 1)
        best, rest = int(kept.argmax()), "the loss has not fallen"
        faded = judged & (kept < self.FADED)
        if kept[best] >= self.FADED or self.losses.has_fallen() is not False:
            faded &= kept < self.BESIDE_THE_REST * kept[best]
            rest = f"{seen.layers.names[best]!r} has {kept[best]:.2g} times its own"
        # Queries and keys lose their gradient as soon as a model has found where to look.
        faded[faded] = [not _feeds_attention(name, seen) for name in seen.layers.named(faded)]
        if not faded.any():
            self.state["found"] = []
            return
        names = seen.layers.named(faded)
        modules = as_modules(names, seen.layers.named(judged))
        message = (
            f"The gradient of {listed(modules)} has faded: by step {seen.step} it is "
            f"{np.median(kept[faded]):.0e} times what it was in the first {self.FIRST_STEPS} steps, while "
            f"{rest}. That part may have finished learning, or the loss may no longer reach it, as with a "
            "collapsed encoder or a generator that has lost."
        )
        since = self.state["found"][0][2] if self.state["found"] else seen.step - self.WINDOW + 1
        self.report("note", modules[0], since, message, names)


def _feeds_attention(name: str, seen: Observation) -> bool:
    """Whether its output meets a product of two activations soon, and before any other matrix."""
    structure, places = seen.structure, set(seen.structure.uses.get(name, ()))
    for _ in range(_OPERATIONS_BEFORE_ATTENTION):
        nodes = {user: structure.nodes[user] for place in places for user in structure.users[place]}
        if any(word in node.operation for node in nodes.values() for word in ("Attention", "Bmm", "Baddbmm")):
            return True
        matrices = seen.layers.is_matrix
        places = {
            place for place, node in nodes.items() if not matrices[seen.layers.indices(node.parameters)].any()
        }
    return False
