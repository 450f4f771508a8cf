"""Rules for gradients that fade: on their way back, or as training goes on."""

from dataclasses import field
from statistics import median
from typing import NamedTuple

import numpy as np

from ...schema import Floats, Mask
from ..evidence import Observation
from ..rule import WITHDRAWN, Cause, Report, Reports, Rule
from ..words import Words

_MOST_HEADS = 4
_OPERATIONS_BEFORE_ATTENTION = 20


class _Path(NamedTuple):
    """A matrix that feeds no other, and the layers that feed it, in the order of the forward pass.

    Attributes:
        matrices: Those before it that have a gradient.
        front: The layers with a gradient up to the first third of those, and at least two of them.
    """

    head: int
    matrices: list[int]
    front: list[int]


class Vanishing(Rule):
    """The front of a network gets far less gradient than its head.

    The front's best gradient counts. A healthy model has single layers that get next to nothing: queries and
    keys at the start, or those behind a gate.
    """

    id = "vanishing"
    needs = "needs 20 steps with gradients for two weight matrices, and 1,000 more if the last starts at zero"
    stops_at_warning = True
    SHRUNK = Cause(
        "The gradient vanishes on its way back: {name!r} gets {ratio:.1e} times the gradient RMS of {head!r} "
        "(median of steps {first} to {step}; healthy is above {healthy:.0e})."
    )
    # A critic of tanhs does this while its targets grow, and the agent learns all the same.
    SATURATED = Cause(
        SHRUNK.words,
        "It did not at first, so its sigmoids or tanhs may have saturated. Look for large targets or inputs.",
        severity="note",
    )
    RATIO = 1e-3
    ALL_BUT_LOST = 1e-6
    WINDOW = 20
    # Behind a gate or a layer that starts at zero, the gradient grows so much within the window.
    ON_ITS_WAY_UP = 3
    # A head that starts at zero passes gradient only as it grows, and a warm-up makes that slow.
    STEPS_FOR_A_ZERO_HEAD = 1000
    STEEP_FALL = 100

    # The step, and the ratios to the head of the first matrix and of the front.
    recent: list[tuple[int, float, float]] = field(default_factory=list)
    has_begun: bool = False
    was_healthy: bool = False
    not_before: int = 0
    _known_heads: tuple[object, dict[str, list[str]]] | None = None
    _known_paths: tuple[object, list[_Path]] | None = None

    def judge(self, seen: Observation) -> Reports:
        paths = self._paths(seen)
        if not paths or seen.step < self.not_before:
            return None
        rms = seen.applied_rms.tolist()
        ratios = [max(map(rms.__getitem__, path.front)) / rms[path.head] for path in paths]
        worst = paths[ratios.index(min(ratios))]
        entry = seen.step, rms[worst.matrices[0]] / rms[worst.head], min(ratios)
        self.recent = [*self.recent[1 - self.WINDOW :], entry]
        if len(self.recent) < self.WINDOW:
            return None
        if median([ratio for _, _, ratio in self.recent]) >= self.RATIO:
            self.was_healthy = True
            return []
        return self._judge_path(worst, seen)

    def _judge_path(self, path: _Path, seen: Observation) -> Reports:
        structure, names = seen.structure, seen.layers.names
        steps, of_first, of_front = zip(*self.recent, strict=True)
        first, head = names[path.matrices[0]], names[path.head]
        between = structure.downstream(structure.uses[first]) & structure.upstream(structure.uses[head])
        squashing = sum(structure.nodes[place].operation in ("Sigmoid", "Tanh") for place in between)
        quarter = self.WINDOW // 4
        if not squashing and median(of_front[-quarter:]) > self.ON_ITS_WAY_UP * median(of_front[:quarter]):
            return []
        # Where the best gradient so far, going forward, takes its largest leap.
        layers = [*path.matrices, path.head]
        best = np.maximum.accumulate(seen.applied_rms[layers])
        leaps = best[1:] / best[:-1]
        place = int(leaps.argmax())
        if not structure.is_exact:
            advice = (
                "That goes by the order of the layers, as the graph is hidden. Look for sigmoids or tanhs, "
                "and try normalization layers or residual connections."
            )
        elif 2 * squashing >= len(path.matrices):
            advice = (
                "Try ReLU or GELU in place of sigmoid or tanh, an initialization that suits them, "
                "normalization layers or residual connections."
            )
        elif leaps[place] >= self.STEEP_FALL:
            advice = (
                "Most of it is lost between {later!r} and {earlier!r}. Look there for a small factor, small "
                "weights or a saturated activation."
            )
        else:
            advice = (
                "It shrinks layer by layer. Try a larger initialization, normalization or residual "
                "connections."
            )
        facts = {"ratio": median(of_first), "head": head, "first": steps[0], "healthy": self.RATIO}
        facts |= {"earlier": names[layers[place]], "later": names[layers[place + 1]]}
        since = next(step for step, _, ratio in self.recent if ratio < self.RATIO)
        is_mild = median(of_front) > self.ALL_BUT_LOST and not self.runaway.advice
        if squashing and self.was_healthy and is_mild:
            self.recent = []  # Once a window is enough for this walk of the graph.
            return [Report(self.SATURATED, [first], facts, since=since)]
        return [Report(self.SHRUNK, [first], facts, [self.runaway.advice or advice], since)]

    def _paths(self, seen: Observation) -> list[_Path]:
        """Those with a gradient at both ends, which are mostly the same as in the step before.

        Exact zeros have a rule of their own. If they are an underflow, the layers after them show it.
        """
        layers, is_live = seen.layers, seen.applied_rms > 0
        pattern = seen.structure, layers, is_live.tobytes()
        if self._known_paths and self._known_paths[0] == pattern:
            return self._known_paths[1]
        is_dense = layers.is_matrix & ~layers.is_lookup
        if not self._known_heads or self._known_heads[0] != pattern[:2]:
            matrices = layers.named(is_dense & layers.in_optimizer & seen.trainable)
            self._known_heads = pattern[:2], seen.structure.heads(matrices, _MOST_HEADS)
        paths = []
        for name, feeding in self._known_heads[1].items():
            head, before = layers.index[name], layers.indices(feeding)
            live = before[is_live[before]]
            places = np.flatnonzero(is_dense[live])
            if is_live[head] and len(places):
                third = max(2, (len(places) + 1) // 3)
                front = live[: places[third]] if third < len(places) else live
                paths.append(_Path(head, live[places].tolist(), front.tolist()))
            elif is_live[head] and not (self.has_begun or len(live)) and seen.applied[before].any():
                self.not_before = seen.step + self.STEPS_FOR_A_ZERO_HEAD
        self.has_begun = True
        self._known_paths = pattern, paths
        return paths


class Fading(Rule):
    """Part of the model has all but lost its gradient, while the rest has not or the loss is still high.

    A part that has finished learning does so too, so it is only a note, unless it has never had more.
    """

    id = "fading"
    needs = "needs 60 steps"
    FADED = Cause(
        "The gradient of {modules} has faded: by step {step} it is {kept:.0e} times what it was {then}, "
        "while {rest}.",
        "That part may have finished learning, or the loss may no longer reach it, as with a collapsed "
        "encoder or a generator that has lost.",
        severity="note",
        ending=WITHDRAWN,
    )
    NEGLIGIBLE = Cause(
        "The gradient of {modules} has been next to nothing from the start: by step {step} it is {share:.0e} "
        "times that of the median layer, which is no more than rounding leaves.",
        "Look after it for something that cancels its effect, such as a value divided by itself or a softmax "
        "over one element, or for a tiny factor.",
        patience=3,
        ending="By step {step} it had grown.",
    )
    # Beside the median layer, and in all: Adam's eps. Behind a gate that opens, the gradient grows far more.
    ROUNDING = 1e-6
    TOO_SMALL = 1e-8
    GROWTH = 30
    FIRST_STEPS = 5
    WINDOW = 20
    FEWEST_STEPS = 60
    SHARE_KEPT = 1e-2
    BESIDE_THE_REST = 2e-2

    count: int = 0
    first_step: int = 0
    first: Floats = field(default_factory=lambda: np.zeros(0))
    peak: Floats = field(default_factory=lambda: np.zeros(0))
    sums: Floats = field(default_factory=lambda: np.zeros(0))

    def judge(self, seen: Observation) -> Reports:
        rms = seen.applied_rms
        if len(self.sums) != len(rms):
            self.count = 0
            self.first_step = seen.step
            self.first = self.sums = np.zeros(len(rms))
        self.sums = self.sums + rms
        self.count += 1
        if self.count == self.FIRST_STEPS:
            self.first = self.sums / self.FIRST_STEPS
        if self.count % self.WINDOW:
            return None
        latest, self.sums = self.sums / self.WINDOW, np.zeros(len(rms))
        self.peak = np.maximum(self.peak if len(self.peak) == len(rms) else self.first, latest)
        if self.count < self.FEWEST_STEPS:
            return None
        judged = seen.layers.is_matrix & (self.first > 0) & (latest > 0)
        if not judged.any():
            return []
        return [self._faded(latest, judged, seen), self._negligible(latest, judged, seen)]

    def _faded(self, latest: Floats, judged: Mask, seen: Observation) -> Report:
        layers = seen.layers
        # A generator's gradient first grows as it falls behind. So if nothing was learned, the peak counts.
        is_stalled = self.losses.has_fallen() is False
        kept = np.where(judged, latest, 0) / np.where(judged, self.peak if is_stalled else self.first, 1)
        faded = judged & (kept < self.SHARE_KEPT)
        rest = Words("the loss has not fallen")
        if kept.max() >= self.SHARE_KEPT or not is_stalled:
            faded &= kept < self.BESIDE_THE_REST * kept.max()
            rest = Words("{best!r} has {most:.2g} times its own")
        # Queries and keys lose their gradient as soon as a model has found where to look.
        names = [name for name in layers.named(faded) if not _feeds_attention(name, seen)]
        facts = {
            "kept": np.median(kept[layers.indices(names)]) if names else 0,
            "then": "at its largest" if is_stalled else f"in the first {self.FIRST_STEPS} steps",
            "rest": rest,
            "best": layers.names[int(kept.argmax())],
            "most": kept.max(),
        }
        return Report(self.FADED, names, facts, since=seen.step - self.WINDOW + 1, among=layers.named(judged))

    def _negligible(self, latest: Floats, judged: Mask, seen: Observation) -> Report:
        usual = np.median(latest[judged])
        is_noise = self.peak < min(self.ROUNDING * usual, self.TOO_SMALL)
        negligible = judged & is_noise & (latest < self.GROWTH * self.first)
        names = [name for name in seen.layers.named(negligible) if not _feeds_attention(name, seen)]
        facts = {"share": latest[negligible].max(initial=0) / usual}
        return Report(self.NEGLIGIBLE, names, facts, since=self.first_step, among=seen.layers.named(judged))


def _feeds_attention(name: str, seen: Observation) -> bool:
    """Whether its output meets a product of two activations soon, and before any other matrix."""
    structure, layers = seen.structure, seen.layers
    places = set(structure.uses.get(name, ()))
    for _ in range(_OPERATIONS_BEFORE_ATTENTION):
        users = {user for place in places for user in structure.users[place]}
        places = set()
        for user in users:
            node = structure.nodes[user]
            if any(word in node.operation for word in ("Attention", "Bmm", "Baddbmm")):
                return True
            if not layers.is_matrix[layers.indices(node.parameters)].any():
                places.add(user)
    return False
