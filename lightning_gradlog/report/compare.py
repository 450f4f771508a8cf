"""Where two runs part."""

from typing import NamedTuple

import numpy as np

from ..notices import counted, listed
from ..storage.run import Run
from ..storage.schema import KINDS
from . import account
from .grid import Grid, Integers, Mask, grids_of
from .layers import SUBJECTS, medians
from .terminal import columns, figure, paragraph, printable


class Difference(NamedTuple):
    """A layer that differs, with its median RMS in each run over the steps at which both have it."""

    kind: str
    name: str
    step: int
    medians: tuple[float | None, float | None]


class Comparison(NamedTuple):
    """`steps` and `layers` are those that both runs have; `only` holds the names that each has alone."""

    steps: list[int]
    layers: int
    differences: list[Difference]
    only: tuple[list[str], list[str]]


def compare(a: Run, b: Run, tolerance: float) -> Comparison:
    """Rows differ if their status does, or their RMS or mean by more than `tolerance` times the RMS."""
    left, right = grids_of(a), grids_of(b)
    steps: set[int] = set()
    layers: set[str] = set()
    differences = []
    for kind in (kind for kind in KINDS if kind in left and kind in right):
        one, other = _shared(left[kind], right[kind])
        both = (one.places >= 0) & (other.places >= 0)
        steps.update(one.steps[both.any(axis=1)].tolist())
        layers.update(one.names[place] for place in np.flatnonzero(both.any(axis=0)))
        differences += _differences(one, other, both, tolerance)
    names = [dict.fromkeys(name for grid in grids.values() for name in grid.names) for grids in (left, right)]
    if not layers:
        raise ValueError(_why_nothing_is_shared(left, right))
    only = [name for name in names[0] if name not in names[1]], [n for n in names[1] if n not in names[0]]
    return Comparison(sorted(steps), len(layers), differences, only)


def _shared(one: Grid, other: Grid) -> tuple[Grid, Grid]:
    theirs = set(other.names)
    steps: Integers = np.intersect1d(one.steps, other.steps)
    names = [name for name in one.names if name in theirs]
    return one.part(steps, names), other.part(steps, names)


def _differences(one: Grid, other: Grid, both: Mask, tolerance: float) -> list[Difference]:
    rms = one.wide("rms"), other.wide("rms")
    differs = one.status != other.status
    with np.errstate(invalid="ignore"):  # inf - inf: where both are not finite, only the status counts.
        allowed = tolerance * np.maximum(rms[0].values, rms[1].values)
        differs |= np.abs(rms[0].values - rms[1].values) > allowed
        differs |= np.abs(one.wide("mean").values - other.wide("mean").values) > allowed
    differs &= both
    if not differs.any():
        return []
    first = one.steps[differs.argmax(axis=0)].tolist()
    middles = [medians(np.where(both, wide.finite, np.nan)).tolist() for wide in rms]
    a, b = ([None if np.isnan(value) else value for value in values] for values in middles)
    return [
        Difference(one.kind, one.names[place], first[place], (a[place], b[place]))
        for place in np.flatnonzero(differs.any(axis=0))
    ]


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


def as_text(a: Run, b: Run, comparison: Comparison) -> str:
    steps, layers, differences, only = comparison
    head = [f"{label}: {printable(run.path or '')}\n   {_found(run)}" for label, run in (("A", a), ("B", b))]
    scope = f"{counted(layers, 'tensor')} at {counted(len(steps), 'shared step')}"
    lines = [f"The runs agree on {scope}, up to step {steps[-1]:,}."]
    if differences:
        step = min(difference.step for difference in differences)
        early = list(dict.fromkeys(one.name for one in differences if one.step == step))
        differing = len({one.name for one in differences})
        before = steps.index(step)
        agreed = (
            f"They agree up to step {steps[before - 1]:,}." if before else "That is the first shared step."
        )
        lines = [
            f"The runs part at step {step:,}, in {listed(early)}. {agreed}",
            f"Of {scope}, {differing:,} {'differs' if differing == 1 else 'differ'}.",
        ]
    lines += [f"Only in {label}: {listed(names)}." for label, names in zip("AB", only, strict=True) if names]
    kinds = dict.fromkeys(difference.kind for difference in differences)
    tables = [_table([one for one in differences if one.kind == kind]) for kind in kinds]
    return "\n\n".join(["\n".join(head), "\n".join(map(paragraph, lines)), *tables])


def _found(run: Run) -> str:
    loss = run._scalar_rows.loc[run._scalar_rows["name"] == "loss", "value"]
    return f"{account.headline(run)}." + (f" Last loss {loss.iloc[-1]:.4g}." if len(loss) else "")


def _table(differences: list[Difference]) -> str:
    rows = [[f"{SUBJECTS[differences[0].kind]} RMS", "parts at", "median in A", "median in B", "B / A"]]
    for _, name, step, (a, b) in differences:
        rows.append([name, f"{step:,}", figure(a), figure(b), f"{b / a:.3g}" if a and b is not None else "-"])
    return columns(rows, "<>>>>")
