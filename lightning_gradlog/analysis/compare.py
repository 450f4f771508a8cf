"""What differs between two runs: their settings, their findings, and where their layers part."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..notices import listed
from ..schema import Finding
from .grid import Grid, Wide, shared
from .layers import layers_of
from .overview import Overview
from .roles import middle
from .settings import differing_settings

RUNS = "A", "B"


class Pair(NamedTuple):
    """A layer or a role in both runs, over the steps at which both have it.

    Attributes:
        step: The first at which it differs, if it does.
        medians: Of its RMS in each run.
        marks: In each run, which of `MARKS` it has, if any.
    """

    name: str
    step: int | None
    medians: tuple[float | None, float | None]
    marks: tuple[str | None, str | None] = (None, None)

    @property
    def ratio(self) -> float | None:
        a, b = self.medians
        return b / a if a and b else None

    @property
    def distance(self) -> float:
        """In powers of ten. Trouble that only one run has counts for more than any size."""
        if self.marks[0] != self.marks[1]:
            return math.inf
        return abs(math.log10(self.ratio or 1))


class RolePair(NamedTuple):
    """A role in both runs, and its layer that differs most, with the block that this is in."""

    summary: Pair
    farthest: Pair
    block: str


class Comparison(NamedTuple):
    """How two runs differ.

    Attributes:
        settings: Each that differs, with its two values.
        rates: The first shared step with different learning rates, and those, if no setting explains it.
        steps: Those that both have rows for.
        pairs: By kind, the layers that both have.
        only: The names that each has alone.
    """

    runs: tuple[Overview, Overview]
    settings: dict[str, list[Any]]
    rates: tuple[int, float, float] | None
    steps: list[int]
    pairs: dict[str, list[Pair]]
    only: tuple[list[str], list[str]]

    @property
    def findings(self) -> list[tuple[str, Finding]]:
        """Those that only one run has, each after the letter of its run."""
        a, b = (run.log.metadata.findings for run in self.runs)
        found = []
        for letter, own, others in zip(RUNS, (a, b), (b, a), strict=True):
            theirs = {(finding.rule, finding.severity, finding.name) for finding in others}
            found += [(letter, each) for each in own if (each.rule, each.severity, each.name) not in theirs]
        return found

    def differing(self, kind: str) -> list[Pair]:
        """The layers that differ most come first."""
        pairs = [pair for pair in self.pairs[kind] if pair.step is not None]
        return sorted(pairs, key=lambda pair: (-pair.distance, pair.step))

    def roles(self, kind: str) -> list[RolePair]:
        """The roles in which a layer differs, by the layer that differs most."""
        layout, members = self.runs[0].layout, defaultdict(list)
        for pair in self.pairs[kind]:
            members[layout.role_of(pair.name)].append(pair)
        roles: dict[str, RolePair] = {}
        for farthest in self.differing(kind):
            role = layout.role_of(farthest.name)
            if role not in roles:
                step = min(pair.step for pair in members[role] if pair.step is not None)
                a, b = (middle(pair.medians[run] for pair in members[role]) for run in (0, 1))
                roles[role] = RolePair(Pair(role, step, (a, b)), farthest, layout.place(farthest.name).block)
        return list(roles.values())


def compare(a: Overview, b: Overview, tolerance: float) -> Comparison:
    """Rows differ if their status does, or their RMS or mean by more than `tolerance` times the RMS."""
    left, right = a.grids, b.grids
    steps: set[int] = set()
    pairs = {}
    for kind in [kind for kind in left if kind in right]:
        one, other = shared(left[kind], right[kind])
        is_shared = (one.places >= 0).any(axis=1)
        if is_shared.any():
            steps.update(one.steps[is_shared].tolist())
            pairs[kind] = list(_pairs(one, other, tolerance))
    if not pairs:
        raise ValueError(_why_nothing_is_shared(left, right))
    settings = differing_settings([a.log.metadata, b.log.metadata])
    rates = _rates(a.scalars, b.scalars)
    if rates and any(_scales_like(values, rates) for values in settings.values()):
        rates = None
    only = _only_in(left, right), _only_in(right, left)
    return Comparison((a, b), settings, rates, sorted(steps), pairs, only)


def _rates(a: Wide, b: Wide) -> tuple[int, float, float] | None:
    """A schedule is no setting that the log knows, but it shows in the logged rates."""
    if "lr" not in a.names or "lr" not in b.names:
        return None
    steps, *rows = np.intersect1d(a.steps, b.steps, return_indices=True)
    one, other = (run.finite[own, run.names.index("lr")] for run, own in zip((a, b), rows, strict=True))
    differs = ~np.isclose(one, other, atol=0) & ~np.isnan(one + other)
    if not differs.any():
        return None
    place = differs.argmax()
    return int(steps[place]), float(one[place]), float(other[place])


def _scales_like(setting: list[Any], rates: tuple[int, float, float]) -> bool:
    a, b = setting
    if not (isinstance(a, float) and isinstance(b, float)):
        return False
    return math.isclose(a * rates[2], b * rates[1], rel_tol=1e-5)


def _only_in(own: dict[str, Grid], others: dict[str, Grid]) -> list[str]:
    theirs = {name for grid in others.values() for name in grid.names}
    names = dict.fromkeys(name for grid in own.values() for name in grid.names)
    return [name for name in names if name not in theirs]


def _pairs(one: Grid, other: Grid, tolerance: float) -> Iterator[Pair]:
    """Of two grids that have the same rows."""
    differs = one.status != other.status
    with np.errstate(invalid="ignore"):  # inf - inf: where both are not finite, only the status counts.
        allowed = tolerance * np.maximum(one.wide("rms").values, other.wide("rms").values)
        for stat in ("rms", "mean"):
            differs |= np.abs(one.wide(stat).values - other.wide(stat).values) > allowed
    for place, (a, b) in enumerate(zip(layers_of(one), layers_of(other), strict=True)):
        steps = one.steps[differs[:, place]]
        if (one.places[:, place] >= 0).any():
            yield Pair(a.name, int(steps[0]) if steps.size else None, (a.median, b.median), (a.mark, b.mark))


def _why_nothing_is_shared(left: dict[str, Grid], right: dict[str, Grid]) -> str:
    if not (left and right):
        return f"Run {'B' if left else 'A'} has no rows yet. Compare them after its first flush."
    kind = next((kind for kind in left if kind in right), None)
    if kind is None:
        return (
            f"The runs share no kind: A has {listed(left)} and B has {listed(right)}. Give both one `track`."
        )
    a, b = left[kind], right[kind]
    if not set(a.names) & set(b.names):
        return (
            f"The runs share no name: A has {listed(a.names, 2)}, B has {listed(b.names, 2)}. "
            "Compare two runs of one model."
        )
    return (
        f"The runs share no step: A has {listed(map(str, a.steps))}, B has {listed(map(str, b.steps))}. "
        "Give both the same `every_n_steps`."
    )
