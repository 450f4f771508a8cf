"""Scalars over steps, made ready for a chart."""

from typing import NamedTuple

import numpy as np

from ..schema import Floats, Integers
from ..storage.contents import LogContents
from .grid import Grid, Wide

SCALAR_TITLES = {"grad_norm": "Total gradient norm by step", "loss": "Loss by step"}

_MOST_SPANS = 200


class Line(NamedTuple):
    """A scalar's values at some steps."""

    label: str
    steps: Integers
    values: Floats


class Curve(NamedTuple):
    """A scalar's finite values, a line for each optimizer, and the steps at which it was NaN or inf."""

    lines: list[Line]
    nonfinite_steps: Integers

    @property
    def values(self) -> Floats:
        return np.concatenate([[], *(line.values for line in self.lines)])

    @property
    def is_positive(self) -> bool:
        """Whether a log axis can show all of it."""
        return bool((self.values > 0).all())


def scalar_curve(log: LogContents, grids: dict[str, Grid], scalars: Wide, name: str) -> Curve | None:
    """None if the log has no value to draw."""
    if name not in scalars.names:
        return None
    column = scalars.names.index(name)
    counted = scalars.counted[:, column]
    steps, values = scalars.steps[counted], scalars.values[counted, column]
    finite = np.isfinite(values)
    broken = steps[~finite]
    if name == "grad_norm" and "loss_scale" in scalars.names:
        broken = np.setdiff1d(broken, _scaled_between_rows(grids, scalars))
    steps, values = steps[finite], values[finite]
    parts = {label: np.isin(steps, own) for label, own in _turns(log, grids).items()}
    lines = [thinned(label, steps[part], values[part]) for label, part in parts.items() if part.any()]
    if not lines and steps.size:
        lines = [thinned(name, steps, values)]
    return Curve(lines, broken[:: len(broken) // _MOST_SPANS + 1]) if lines or broken.size else None


def _scaled_between_rows(grids: dict[str, Grid], scalars: Wide) -> Integers:
    """Under a loss scaler, a norm that is not finite is an overflow unless that step's rows say otherwise."""
    scaled = scalars.steps[~scalars.missing[:, scalars.names.index("loss_scale")]]
    return np.setdiff1d(scaled, grids["grad"].steps) if "grad" in grids else scaled


def _turns(log: LogContents, grids: dict[str, Grid]) -> dict[str, Integers]:
    """The steps of each optimizer, known by whose parameters have rows. Empty unless several take turns."""
    owners = {record["name"]: record["optimizer"] for record in log.metadata.parameters}
    optimizers = sorted(set(owners.values()) - {None})
    if len(optimizers) < 2 or "grad" not in grids:
        return {}
    grid = grids["grad"]
    present = grid.places >= 0
    active = np.array(
        [present[:, [owners.get(name) == index for name in grid.names]].any(axis=1) for index in optimizers]
    )
    if (active.sum(axis=0) > 1).any():
        return {}
    return {f"optimizer {index}": grid.steps[own] for index, own in zip(optimizers, active, strict=True)}


def thinned(label: str, steps: Integers, values: Floats) -> Line:
    """Keep the ends, and the lowest and highest point of each span, so that no spike is lost."""
    if len(steps) <= 2 * _MOST_SPANS:
        return Line(label, steps, values)
    length = -(-len(values) // _MOST_SPANS)
    spans = np.pad(values, (0, -len(values) % length), mode="edge").reshape(-1, length)
    starts = np.arange(len(spans)) * length
    kept = np.unique([0, len(values) - 1, *(starts + spans.argmin(axis=1)), *(starts + spans.argmax(axis=1))])
    return Line(label, steps[kept], values[kept])
