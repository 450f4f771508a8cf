"""Numbers over steps, made ready for a chart."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..schema import LOSSES, STATUSES, STEPS, Floats, Integers, Mask
from ..storage.contents import LogContents
from ..storage.thinning import extremes, near
from .depth import log_range
from .grid import medians
from .labels import short_labels
from .layers import NONFINITE, SILENT, SUBJECTS, LayerTable
from .roles import RoleTable
from .samples import Samples

_MOST_SPANS, _SPANS_PER_JUMP = 200, 10
_MOST_LINES = 6
# So many layers get a line each. Of more, some stand for the rest.
FEW_LAYERS, _SOME_LAYERS = 12, 8
# Values that differ by more than this factor get a log axis.
_WIDE_RANGE = 30
COSINE, NOISE_SCALE = "Cosine with the step before", "Noise scale, in batches"


class Line(NamedTuple):
    """A number's values at some steps. At a NaN, the line has a gap."""

    label: str
    steps: Integers
    values: Floats

    @classmethod
    def of(cls, label: str, steps: Integers, values: Floats, is_gap: Mask) -> "Line":
        """Any other value that is not finite was not measured, and the line passes over it."""
        kept = np.isfinite(values) | is_gap
        return cls(label, steps[kept], np.where(is_gap, np.nan, values)[kept])

    @property
    def drawn(self) -> "Line":
        """Without its gaps."""
        is_drawn = ~np.isnan(self.values)
        return Line(self.label, self.steps[is_drawn], self.values[is_drawn])

    @property
    def has_lone_points(self) -> bool:
        """Whether a value stands between two gaps, where only a dot can show it."""
        is_gap = np.pad(np.isnan(self.values), 1, constant_values=True)
        return bool((is_gap[:-2] & ~is_gap[1:-1] & is_gap[2:]).any())

    def thinned(self, spans: int, keep: Collection[int]) -> "Line":
        """It keeps its ends, each span's lowest and highest point and a gap, and the steps near `keep`.

        Its steepest jumps keep both their ends, so that a spike of one step does not become a ramp.
        """
        steps, values = self.steps, self.values
        if len(steps) <= 2 * spans:
            return self
        span = math.ceil(len(steps) / spans)
        is_kept, is_gap = near(steps, keep), np.isnan(values)
        is_kept[[0, -1]] = True
        is_kept[np.ravel(extremes(values, span))] = True
        gaps = np.flatnonzero(is_gap)
        is_kept[gaps[np.unique(gaps // span, return_index=True)[1]]] = True
        with np.errstate(all="ignore"):
            jumps = np.nan_to_num(np.abs(np.diff(values)) / (np.abs(values[:-1]) + np.abs(values[1:])))
        jumps[is_gap[:-1] != is_gap[1:]] = 1
        steepest = np.argsort(-jumps, kind="stable")[: spans // _SPANS_PER_JUMP]
        is_kept[steepest] = is_kept[steepest + 1] = True
        return Line(self.label, steps[is_kept], values[is_kept])


class Scale(NamedTuple):
    """An axis. `unit` is the distance between its ticks, or None for a log axis."""

    low: float
    high: float
    unit: float | None


class Curve(NamedTuple):
    """A chart's lines, levels such as the clip value, and the steps that are marked at its edges."""

    title: str
    lines: list[Line]
    marks: dict[str, Integers]
    levels: tuple[tuple[str, float], ...] = ()
    is_log: bool = False

    @property
    def scale(self) -> Scale:
        around_levels = [level * margin for _, level in self.levels for margin in (0.95, 1.05)]
        values = np.concatenate([around_levels, *(line.drawn.values for line in self.lines)])
        least, most = (float(values.min()), float(values.max())) if values.size else (0, 1)
        if self.is_log or (least > 0 and most > _WIDE_RANGE * least):
            low, high = log_range(values, fewest_decades=1)
            return Scale(10.0**low, 10.0**high, None)
        least, most = np.clip([least, most], -1e300, 1e300).tolist()
        rough_unit = max(most - least, abs(most) / 100, 1e-300) / 5 if least or most else 1
        return linear_scale(least, most, rough_unit)

    def thinned(self, spans: int, keep: Collection[int]) -> "Curve":
        marks = {label: _spread_out(steps, spans) for label, steps in self.marks.items()}
        return self._replace(lines=[line.thinned(spans, keep) for line in self.lines], marks=marks)


def edge_marks(nonfinite: Integers, silent: Integers | None = None) -> dict[str, Integers]:
    """NaN and inf belong at the top of a chart, and zeros and missing gradients at the bottom."""
    marks = {NONFINITE: nonfinite, SILENT: silent}
    return {label: steps for label, steps in marks.items() if steps is not None and steps.size}


def _spread_out(steps: Integers, spans: int) -> Integers:
    """One step of each span that has any, so that a lone one is not lost among many."""
    if len(steps) <= spans:
        return steps
    width = math.ceil((steps.max() + 1 - steps.min()) / spans)
    return steps[np.unique(steps // width, return_index=True)[1]]


def linear_scale(least: float, most: float, rough_unit: float) -> Scale:
    """With ticks on round numbers."""
    power = 10.0 ** math.floor(math.log10(rough_unit))
    unit = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough_unit)
    low = math.floor(least / unit)
    return Scale(low * unit, max(math.ceil(most / unit), low + 1) * unit, unit)


def curves_of(samples: Samples, spans: int = _MOST_SPANS) -> list[Curve]:
    """The norm and the loss, and then whatever else the run has asked for. Each line keeps its extremes."""
    log, steps = samples.log, samples.log.table(STEPS)
    if len(steps):
        curves = [_norm_curve(log, steps), _step_curve("Loss by step", {"loss": "loss"}, steps)]
    else:
        titles = {"grad_norm": _norm_title(log), "loss": "Loss by step"}
        curves = [_scalar_curve(title, samples, name) for name, title in titles.items()]
    curves += extra_curves(samples)
    curves += _own_curves(samples)
    curves += _loss_curves(log.table(LOSSES))
    return [curve.thinned(spans, log.finding_steps) for curve in curves if curve.lines or curve.marks]


def extra_curves(samples: Samples) -> Iterator[Curve]:
    """With all their points. A module's own metric of such a name is none of them."""
    for name, title in {"cosine": COSINE, "noise_scale": NOISE_SCALE}.items():
        if name in samples.log.metadata.settings.get("stats", ()):
            yield _scalar_curve(title, samples, name)


def _own_curves(samples: Samples) -> Iterator[Curve]:
    """Each of the user's statistics, for the first kind that has it, and for a few evenly spaced layers."""
    for stat in samples.own_stats:
        for kind in samples.grids:
            wide = samples.wide(kind, stat)
            known = np.flatnonzero(np.isfinite(wide.finite).any(axis=0)).tolist()
            if known:
                lines = _layer_lines(samples, kind, stat, _evenly_spaced(known, _MOST_LINES))
                title = f"{SUBJECTS[kind]} {stat} by step{_share(len(lines), len(known), ' layers')}"
                broken = wide.steps[(wide.counted & ~np.isfinite(wide.values)).any(axis=1)]
                yield Curve(title, lines, edge_marks(broken))
                break


def layer_curve(samples: Samples, table: LayerTable) -> Curve:
    """A line for each layer. Of many, some from evenly spaced depths, and those that findings name."""
    grid, layers = table.grid, table.layers
    chosen = [place for place, layer in enumerate(layers) if layer.largest]
    if len(layers) > FEW_LAYERS:
        drawable = sorted(set(chosen).intersection(table.by_depth))
        flagged = [place for place in drawable if layers[place].flagged]
        chosen = sorted({*flagged[:2], *_evenly_spaced(drawable, _SOME_LAYERS)})
    title = f"{table.subject} RMS by step{_share(len(chosen), len(layers), ' layers')}"
    silent = grid.steps[grid.has("zero", "no_grad")[:, chosen].any(axis=1)]
    marks = edge_marks(grid.steps_with("nonfinite"), silent)
    curve = Curve(title, _layer_lines(samples, grid.kind, "rms", chosen), marks, is_log=True)
    return curve.thinned(_MOST_SPANS // 2, samples.log.finding_steps)


def role_curve(samples: Samples, table: LayerTable, roles: RoleTable) -> Curve:
    """A line for each role that the blocks repeat: the median of its layers."""
    grid, rms = table.grid, table.grid.wide("rms").finite
    gaps, is_silent = samples.gaps(grid.kind), grid.has("zero", "no_grad")
    lines, silent = [], np.zeros(len(grid.steps), dtype=bool)
    for role in roles.leading:
        sizes = medians(rms[:, role.layers].T)
        if role.is_repeated and (sizes > 0).any():
            is_gap = ~(sizes > 0) & gaps[:, role.layers].any(axis=1)
            lines.append(Line.of(role.summary.name, grid.steps, sizes, is_gap))
            silent |= is_gap & is_silent[:, role.layers].any(axis=1)
    title = f"{table.subject} RMS by step, the median of each role"
    curve = Curve(title, lines, edge_marks(grid.steps_with("nonfinite"), grid.steps[silent]), is_log=True)
    return curve.thinned(_MOST_SPANS, samples.log.finding_steps)


def _layer_lines(samples: Samples, kind: str, stat: str, places: list[int]) -> list[Line]:
    wide, gaps = samples.wide(kind, stat), samples.gaps(kind, stat)
    labels, values = short_labels(wide.names, 28), wide.finite
    return [Line.of(labels[place], wide.steps, values[:, place], gaps[:, place]) for place in places]


def _evenly_spaced(places: Sequence[int], most: int) -> list[int]:
    return [places[round(at)] for at in np.linspace(0, len(places) - 1, min(len(places), most))]


def _share(shown: int, total: int, noun: str = "") -> str:
    return f" ({shown} of {total:,}{noun})" if shown < total else ""


def _norm_title(log: LogContents) -> str:
    is_partial = any(record["status"] == "unmonitored" for record in log.metadata.parameters)
    return "Gradient norm of the selected layers by step" if is_partial else "Total gradient norm by step"


def _norm_curve(log: LogContents, steps: pd.DataFrame) -> Curve:
    """Where the total is known only on samples, the selection's norm shows the steps between."""
    taken = steps[steps["skipped"] == 0]
    columns = {"total norm": "total_norm"}
    if (taken["total_norm"].isna() & taken["grad_norm"].notna()).any():
        columns = {"all layers": "total_norm", "selected layers only": "grad_norm"}
    limits = dict.fromkeys(tally.clip_value for tally in log.metadata.tallies)
    levels = tuple((f"clip value {limit:.3g}", limit) for limit in limits if limit)
    title = "Total gradient norm by step, before clipping" if levels else "Total gradient norm by step"
    return _step_curve(title, columns, taken)._replace(levels=levels)


def _step_curve(title: str, columns: dict[str, str], steps: pd.DataFrame) -> Curve:
    last = steps[list(columns.values())[-1]]
    is_broken = np.isinf(last)
    if "loss" not in columns or np.isfinite(last).any():  # A loop that reports no loss has only gaps there.
        is_broken |= last.isna() & (steps["nonfinite"] > 0)
    lines, turns = [], steps.assign(is_broken=is_broken).groupby("optimizer")
    for label, column in columns.items():
        for optimizer, own in turns:
            name = label
            if len(turns) > 1:
                name = f"optimizer {optimizer}, {label}" if len(columns) > 1 else f"optimizer {optimizer}"
            values = own[column].to_numpy()
            is_gap = own["is_broken"].to_numpy() | np.isinf(values)
            if np.isfinite(values).any():
                lines.append(Line.of(name, own["global_step"].to_numpy(), values, is_gap))
    return Curve(title, lines, edge_marks(steps.loc[is_broken, "global_step"].to_numpy()))


def _scalar_curve(title: str, samples: Samples, name: str) -> Curve:
    scalars = samples.scalars
    if name not in scalars.names:
        return Curve(title, [], {})
    column = scalars.names.index(name)
    steps, values = scalars.steps, scalars.finite[:, column]
    is_broken = scalars.counted[:, column] & np.isnan(values)
    has_rows = np.isin(steps, samples.gradient_steps(*STATUSES))
    if name == "grad_norm" and "loss_scale" in scalars.names:
        # Under a loss scaler, a norm that is not finite is an overflow unless that step's rows say otherwise.
        is_broken &= has_rows | scalars.missing[:, scalars.names.index("loss_scale")]
    # A cosine is not logged where the gradients were NaN, or all zero.
    is_undefined = has_rows & ~np.isin(steps, samples.gradient_steps("ok", "overflow"))
    is_undefined |= np.isin(steps, samples.gradient_steps("nonfinite"))
    is_gap = is_broken | (is_undefined & scalars.missing[:, column])
    lines = []
    for optimizer, turns in samples.turns.items():
        own = np.isin(steps, turns)
        lines.append(Line.of(f"optimizer {optimizer}", steps[own], values[own], is_gap[own]))
    lines = [line for line in lines if line.drawn.steps.size]
    if not lines and np.isfinite(values).any():
        lines = [Line.of(name, steps, values, is_gap)]
    return Curve(title, lines, edge_marks(steps[is_broken]))


def _loss_curves(losses: pd.DataFrame) -> Iterator[Curve]:
    """A term's norm is over what it shares with the other term of its first pair."""

    def line(label: str, pair: pd.DataFrame, column: str) -> Line:
        values = pair[column].to_numpy()
        return Line.of(label, pair["global_step"].to_numpy(), values, ~np.isfinite(values))

    norms: dict[str, Line] = {}
    cosines = []
    for (a, b), pair in losses.groupby(["a", "b"], sort=False):
        if np.isfinite(pair["cosine"]).any():
            cosines.append(line(f"{a} and {b}", pair, "cosine"))
            norms.setdefault(str(a), line(str(a), pair, "norm_a"))
            norms.setdefault(str(b), line(str(b), pair, "norm_b"))
    charts = {"Gradient norm of each loss": list(norms.values()), "Cosine between the losses": cosines}
    for title, lines in charts.items():
        yield Curve(title + _share(_MOST_LINES, len(lines)), lines[:_MOST_LINES], {})
