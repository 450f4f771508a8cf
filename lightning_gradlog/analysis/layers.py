"""The layer table: each name's history, reduced to a status and a few figures."""

from collections.abc import Iterator, Mapping
from itertools import chain
from typing import NamedTuple

import numpy as np

from ..globs import heads
from ..schema import PARAMETER_KINDS
from .grid import Grid, median_by_name, medians, shared
from .samples import Samples

SUBJECTS = {
    "grad": "Gradient",
    "weight": "Weight",
    "update": "Update",
    "input": "Input",
    "output": "Output",
    "output_grad": "Output gradient",
}
# What a log scale has no place for, gravest first. Every view marks these apart from sizes.
NONFINITE, NO_GRADIENT, ZERO = MARKS = "NaN or inf", "no gradient", "zero"
SILENT = "zero or no gradient"


class Layer(NamedTuple):
    """One line of the layer table.

    The figures are RMS, without overflow steps, and None where nothing was measured.
    `first` and `last` may be NaN or inf; `median` and `largest` are over the finite values.
    `update_rms` and `update_ratio` are medians too.
    `findings` holds the rule and severity of each finding that names the layer, gravest first.
    """

    name: str
    status: str
    first: float | None
    median: float | None
    last: float | None
    largest: float | None
    update_ratio: float | None = None
    findings: Mapping[str, str] = {}
    update_rms: float | None = None

    @property
    def verdict(self) -> str:
        """The status, but a layer that a warning or an error names is not `ok`."""
        return next(iter(self.findings.values())) if self.flagged and self.status == "ok" else self.status

    @property
    def mark(self) -> str | None:
        """Which of `MARKS` a map shows in place of the median."""
        if self.status == "nonfinite":
            return NONFINITE
        if self.status == "no_grad":
            return NO_GRADIENT
        return ZERO if self.status == "zero" or self.median == 0 else None

    @property
    def flagged(self) -> bool:
        return any(severity != "note" for severity in self.findings.values())

    @property
    def figures(self) -> list[float | None]:
        """In the order of a table's columns. The last two are about updates."""
        return [self.first, self.median, self.last, self.largest, self.update_rms, self.update_ratio]


class LayerTable(NamedTuple):
    """The layers of one kind. `by_depth` indexes those that show how the figures change with depth."""

    grid: Grid
    layers: list[Layer]
    by_depth: list[int]

    @property
    def subject(self) -> str:
        return SUBJECTS[self.grid.kind]

    @property
    def medians_by_depth(self) -> list[float]:
        medians = (self.layers[place].median for place in self.by_depth)
        return [median for median in medians if median is not None]

    @property
    def has_updates(self) -> bool:
        return any(layer.update_ratio is not None or layer.update_rms is not None for layer in self.layers)


def layer_table(samples: Samples, kind: str) -> LayerTable:
    grid = samples.grid(kind)
    ratios = _update_ratios(samples) if kind in PARAMETER_KINDS else {}
    has_updates = kind in ("grad", "weight") and "update" in samples.grids
    updates = samples.medians("update", "rms") if has_updates else {}
    findings = [(finding, {finding.name, *finding.names}) for finding in samples.log.metadata.findings]
    layers = []
    for layer in chain.from_iterable(map(layers_of, grid.strips())):
        name, own = layer.name, dict[str, str]()
        for finding, subjects in findings:
            if not subjects.isdisjoint(heads(name)):  # Naming a module names everything below it.
                own.setdefault(finding.rule, finding.severity)
        layer = layer._replace(update_ratio=ratios.get(name), findings=own, update_rms=updates.get(name))
        layers.append(layer)
    return LayerTable(grid, layers, _by_depth(samples, grid))


def layers_of(grid: Grid) -> Iterator[Layer]:
    """As far as the grid alone tells: without updates and findings."""
    rms = grid.wide("rms")
    counted, finite, across = rms.counted, rms.finite, np.arange(len(grid.names))
    seen = counted.sum(axis=0) > 0
    start, end = counted.argmax(axis=0), len(counted) - 1 - counted[::-1].argmax(axis=0)
    status = np.select(
        [
            grid.has("nonfinite").any(axis=0),
            seen & grid.has("zero")[end, across],
            seen,
            grid.has("overflow").any(axis=0),
            grid.has("no_grad").any(axis=0),
        ],
        ["nonfinite", "zero", "ok", "overflow", "no_grad"],
        default="ok",
    )
    middles, peaks = medians(finite), np.fmax.reduce(finite, axis=0)
    figures = np.array([rms.values[start, across], middles, rms.values[end, across], peaks], dtype=object)
    figures[np.array([~seen, np.isnan(middles), ~seen, np.isnan(peaks)])] = None
    return map(Layer, grid.names, status.tolist(), *figures)


def _update_ratios(samples: Samples) -> dict[str, float]:
    """The median over steps of update RMS / weight RMS, or else the ratio in the parameter table."""
    log, grids = samples.log, samples.grids
    if "update" not in grids or "weight" not in grids:
        records = () if log.is_excerpt else log.metadata.parameters  # The table has the run's last ratio.
        return {p["name"]: p["update_ratio"] for p in records if p.get("update_ratio") is not None}
    update, weight = shared(grids["update"], grids["weight"])
    with np.errstate(all="ignore"):
        ratios = update.wide("rms").finite / weight.wide("rms").finite
    ratios[np.isinf(ratios)] = np.nan
    ratios[np.isin(update.steps, samples.gradient_steps("overflow"))] = np.nan
    return median_by_name(update.names, ratios)


def _by_depth(samples: Samples, grid: Grid) -> list[int]:
    """The weights with several axes, and any layer that a finding names.

    Biases and norm scales would make the line a zigzag, and a healthy bias before BatchNorm has almost no
    gradient, which looks just like a vanishing layer.
    """
    everything = list(range(len(grid.names)))
    if grid.kind not in PARAMETER_KINDS:
        return everything
    layout, findings = samples.layout, samples.log.metadata.findings
    named = {finding.name for finding in findings if finding.severity != "note"}
    chosen = [place for place, name in enumerate(grid.names) if layout.is_matrix(name) or name in named]
    return chosen if len(chosen) > 1 else everything
