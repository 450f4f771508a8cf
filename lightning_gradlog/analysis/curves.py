"""Numbers over steps, made ready for a chart."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..schema import LOSSES, STEPS, Floats, Integers
from ..storage.contents import LogContents
from .depth import log_range
from .grid import Grid, Wide

_MOST_SPANS = 200
_MOST_LINES = 6
# Values that differ by more than this factor get a log axis.
_WIDE_RANGE = 30
COSINE, NOISE_SCALE = "Cosine with the step before", "Noise scale, in batches"


class Line(NamedTuple):
    """A number's values at some steps."""

    label: str
    steps: Integers
    values: Floats


class Scale(NamedTuple):
    """An axis. `unit` is the distance between its ticks, or None for a log axis."""

    low: float
    high: float
    unit: float | None


class Curve(NamedTuple):
    """A chart's finite values, the steps with NaN or inf, and levels such as the clip value."""

    title: str
    lines: list[Line]
    nonfinite_steps: Integers = np.empty(0, dtype=np.int64)
    levels: tuple[tuple[str, float], ...] = ()

    @property
    def scale(self) -> Scale:
        values = np.concatenate(
            [
                [level * margin for _, level in self.levels for margin in (0.95, 1.05)],
                *(line.values for line in self.lines),
            ]
        )
        least, most = (float(values.min()), float(values.max())) if values.size else (0, 1)
        if least > 0 and most > _WIDE_RANGE * least:
            low, high = log_range(values, fewest_decades=1)
            return Scale(10.0**low, 10.0**high, None)
        least, most = np.clip([least, most], -1e300, 1e300).tolist()
        return linear_scale(
            least, most, max(most - least, abs(most) / 100, 1e-300) / 5 if least or most else 1
        )


def linear_scale(least: float, most: float, rough_unit: float) -> Scale:
    """With ticks on round numbers."""
    power = 10.0 ** math.floor(math.log10(rough_unit))
    unit = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough_unit)
    low = math.floor(least / unit)
    return Scale(low * unit, max(math.ceil(most / unit), low + 1) * unit, unit)


def curves_of(
    log: LogContents, grids: dict[str, Grid], scalars: Wide, spans: int = _MOST_SPANS
) -> list[Curve]:
    """The norm and the loss, and then whatever else the run has asked for. Each line keeps its extremes."""
    steps, curves = log.table(STEPS), list[Curve | None]()
    if len(steps):
        curves += [_norm_curve(log, steps), _step_curve("Loss by step", {"loss": "loss"}, steps)]
    else:
        curves += [_scalar_curve(_norm_title(log), log, grids, scalars, "grad_norm")]
        curves += [_scalar_curve("Loss by step", log, grids, scalars, "loss")]
    return [
        curve._replace(
            lines=[thinned(*line, spans) for line in curve.lines],
            nonfinite_steps=curve.nonfinite_steps[:: len(curve.nonfinite_steps) // spans + 1],
        )
        for curve in (*curves, *extra_curves(log, grids, scalars), *_loss_curves(log.table(LOSSES)))
        if curve and (curve.lines or curve.nonfinite_steps.size)
    ]


def extra_curves(log: LogContents, grids: dict[str, Grid], scalars: Wide) -> Iterator[Curve]:
    """With all their points. A module's own metric of such a name is none of them."""
    for name, title in {"cosine": COSINE, "noise_scale": NOISE_SCALE}.items():
        if name in log.metadata.settings.get("stats", ()) and (
            curve := _scalar_curve(title, log, grids, scalars, name)
        ):
            yield curve


def _norm_title(log: LogContents) -> str:
    is_partial = any(p["status"] == "unmonitored" for p in log.metadata.parameters)
    return "Gradient norm of the selected layers by step" if is_partial else "Total gradient norm by step"


def _norm_curve(log: LogContents, steps: pd.DataFrame) -> Curve:
    """Where the total is known only on samples, the selection's norm shows the steps between."""
    taken = steps[steps["skipped"] == 0]
    columns = {"total norm": "total_norm"}
    if (taken["total_norm"].isna() & taken["grad_norm"].notna()).any():
        columns = {"all layers": "total_norm", "selected layers only": "grad_norm"}
    limits = dict.fromkeys(filter(None, (tally.clip_value for tally in log.metadata.tallies)))
    title = "Total gradient norm by step" + ", before clipping" * bool(limits)
    return _step_curve(title, columns, taken)._replace(
        levels=tuple((f"clip value {v:.3g}", v) for v in limits)
    )


def _step_curve(title: str, columns: dict[str, str], steps: pd.DataFrame) -> Curve:
    lines, turns = [], steps.groupby("optimizer")
    for label, column in columns.items():
        for optimizer, own in turns:
            if len(known := own[np.isfinite(own[column])]):
                parts = [f"optimizer {optimizer}"] * (len(turns) > 1) + [label] * (
                    len(turns) == 1 or len(columns) > 1
                )
                lines.append(
                    Line(", ".join(parts), known["global_step"].to_numpy(), known[column].to_numpy())
                )
    values = steps[list(columns.values())[-1]]
    is_broken = np.isinf(values) | (
        values.isna() & (steps["nonfinite"] > 0) & (bool(lines) or "loss" not in columns)
    )
    return Curve(title, lines, steps.loc[is_broken, "global_step"].to_numpy())


def _scalar_curve(
    title: str, log: LogContents, grids: dict[str, Grid], scalars: Wide, name: str
) -> Curve | None:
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
    parts = {label: np.isin(steps, own) for label, own in turns_of(log, grids).items()}
    lines = [Line(label, steps[part], values[part]) for label, part in parts.items() if part.any()]
    return Curve(title, lines or [Line(name, steps, values)] * bool(steps.size), broken)


def _loss_curves(losses: pd.DataFrame) -> Iterator[Curve]:
    """A term's norm is over what it shares with the other term of its first pair."""
    norms: dict[str, Line] = {}
    cosines = []
    for (a, b), pair in losses[np.isfinite(losses["cosine"])].groupby(["a", "b"], sort=False):
        steps = pair["global_step"].to_numpy()
        cosines.append(Line(f"{a} and {b}", steps, pair["cosine"].to_numpy()))
        for term, column in ((str(a), "norm_a"), (str(b), "norm_b")):
            norms.setdefault(term, Line(term, steps, pair[column].to_numpy()))
    for title, lines in (
        ("Gradient norm of each loss", [*norms.values()]),
        ("Cosine between the losses", cosines),
    ):
        share = f" ({_MOST_LINES} of {len(lines)})" * (len(lines) > _MOST_LINES)
        yield Curve(title + share, lines[:_MOST_LINES])


def _scaled_between_rows(grids: dict[str, Grid], scalars: Wide) -> Integers:
    """Under a loss scaler, a norm that is not finite is an overflow unless that step's rows say otherwise."""
    scaled = scalars.steps[~scalars.missing[:, scalars.names.index("loss_scale")]]
    return np.setdiff1d(scaled, grids["grad"].steps) if "grad" in grids else scaled


def turns_of(log: LogContents, grids: dict[str, Grid]) -> dict[str, Integers]:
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


def thinned(label: str, steps: Integers, values: Floats, most_spans: int = _MOST_SPANS) -> Line:
    """Keep the ends, and the lowest and highest point of each span, so that no spike is lost."""
    if len(steps) <= 2 * most_spans:
        return Line(label, steps, values)
    length = -(-len(values) // most_spans)
    spans = np.pad(values, (0, -len(values) % length), mode="edge").reshape(-1, length)
    starts = np.arange(len(spans)) * length
    kept = np.unique([0, len(values) - 1, *(starts + spans.argmin(axis=1)), *(starts + spans.argmax(axis=1))])
    return Line(label, steps[kept], values[kept])
