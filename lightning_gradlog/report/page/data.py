"""What the page's scripts draw. Large arrays are little-endian bytes in base 64."""

import math
from base64 import b64encode
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...analysis.curves import Curve, curves_of
from ...analysis.depth import Depth, depth_of
from ...analysis.grid import Grid, Wide
from ...analysis.histograms import FORMATS
from ...analysis.labels import role_labels, shared_prefix, short_labels
from ...analysis.layers import MARKS, SUBJECTS, LayerTable
from ...analysis.overview import Overview
from ...analysis.parts import PartMap, rms_histories
from ...analysis.roles import role_table
from ...schema import COSINES, PARTS, STEPS, Integers, Mask
from ...storage.thinning import near
from .. import theme
from ..text import figure, printable

Data = dict[str, Any]

# With these, the data stay near 10 MB for some hundred tensors.
_MOST_VALUES, _CURVE_SPANS = 1_000_000, 10_000
_MOST_PART_VALUES, _MOST_PART_STEPS = 400_000, 200
# A sample of a layer has a bit for each of these.
_FLAGS = (*MARKS, "gap")


def page_data(overview: Overview) -> Data:
    thinned = []
    if len(overview.log.table(STEPS)) > 2 * _CURVE_SPANS:
        thinned.append(
            f"The curves by step keep the lowest and highest point in each of {_CURVE_SPANS:,} ranges, "
            "and every step near a finding."
        )
    return {
        "palette": theme.PALETTE,
        "colors": theme.LINES,
        "markColors": theme.MARKS,
        "flags": _FLAGS,
        "formats": FORMATS,
        "steps": overview.step_range,
        "findings": list(_findings(overview)),
        "curves": list(map(curve_data, fine_curves(overview))),
        "tables": [table_data(overview, table) for table in overview.tables],
        "histories": list(_histories(overview, thinned)),
        "histograms": list(_histograms(overview, thinned)),
        "partMaps": list(map(_part_map, overview.part_maps)),
        "partHistories": list(_part_histories(overview, thinned)),
        "thinned": list(dict.fromkeys(thinned)),
    }


def _findings(overview: Overview) -> Iterator[Data]:
    """Those that have a place on the axis of steps."""
    first, last = overview.step_range
    for finding in overview.log.metadata.findings:
        if not overview.log.is_excerpt or first <= finding.first_step <= last:
            text = printable(f"{finding.rule}: {finding.message}")
            yield {"step": finding.first_step, "severity": finding.severity, "text": text}


def fine_curves(overview: Overview) -> list[Curve]:
    """With enough points to zoom in."""
    return curves_of(overview, _CURVE_SPANS)


def curve_data(curve: Curve) -> Data:
    lines = [
        {"label": label, "steps": _packed(steps, "<f8"), "values": _packed(values, "<f8")}
        for label, steps, values in curve.lines
    ]
    return {
        "title": curve.title,
        "lines": lines,
        "marks": _listed(curve.marks),
        "levels": curve.levels,
        "scale": curve.scale,
    }


def depth_data(depth: Depth, looks: list[theme.Look]) -> Data:
    return depth._asdict() | {"labels": depth.labels, "looks": looks}


def table_data(overview: Overview, table: LayerTable) -> Data:
    depth = depth_of(table, role_table(table, overview.layout))
    frame, heat = overview.block_map(table)
    blocks, roles = frame.axes
    aliases = {record["name"]: record["aliases"] for record in overview.log.metadata.parameters}
    layers = []
    for layer in table.layers:
        block, role, _ = overview.layout.place(layer.name)
        updates = [layer.update_rms, layer.update_ratio] if table.has_updates else []
        figures = map(figure, [layer.median, layer.largest, *updates])
        record = {
            "name": printable(layer.name),
            "aliases": aliases.get(layer.name, []),
            "block": blocks.get_loc(block),
            "role": roles.get_loc(role),
            "isTroubled": layer.verdict != "ok",
            "size": layer.median,
            "mark": layer.mark,
            "hint": layer.mark or f"{figure(layer.median)}, {layer.verdict}",
            "cells": [layer.verdict, *figures, ", ".join(layer.findings)],
        }
        layers.append(record)
    update_titles = ["Update", "Update / weight"] if table.has_updates else []
    return {
        "kind": table.grid.kind,
        "subject": table.subject,
        "prefix": printable(shared_prefix(table.grid.names)),
        "titles": ["Layer", "Status", "Median", "Largest", *update_titles, "Finding"],
        "layers": layers,
        "blocks": list(map(printable, short_labels(list(blocks), 16))),
        "roles": list(map(printable, role_labels(list(roles)))),
        "map": {
            "title": f"{table.subject} RMS by block and role, the median over the steps",
            "decades": [heat.low, heat.high],
            "palette": theme.PALETTE,
        },
        "depth": depth_data(depth, theme.depth_looks(depth)),
    }


def _histories(overview: Overview, thinned: list[str]) -> Iterator[Data]:
    """Each layer's values by step. If they are too many, each range of steps keeps its lowest and highest."""
    log, grids = overview.log, overview.grids
    wanted = [(kind, "rms", f"{SUBJECTS[kind]} RMS") for kind in grids]
    if "grad" in grids and len(log.table(COSINES)):
        wanted.append(("grad", "cosine", "Cosine with the step before"))
    wanted += [(kind, stat, f"{SUBJECTS[kind]} {stat}") for stat in overview.own_stats for kind in grids]
    total = sum(grids[kind].places.size for kind, *_ in wanted)
    span = 1 if total <= _MOST_VALUES else math.ceil(2 * total / _MOST_VALUES)
    if span > 1:
        thinned.append(
            f"A layer's curves show the lowest and highest value of every {span:,} samples, "
            "and every sample near a finding."
        )
    for kind, stat, title in wanted:
        grid = grids[kind]
        is_start = near(grid.steps, log.finding_steps)
        is_start[::span] = True
        flags = _flags(grid, overview.gaps(kind, stat))
        history = _history(overview.wide(kind, stat), flags, np.flatnonzero(is_start), is_log=stat == "rms")
        yield {"title": title} | history


def _flags(grid: Grid, gaps: Mask) -> NDArray[np.uint8]:
    """In the order of `_FLAGS`."""
    masks = [grid.has("nonfinite"), grid.has("no_grad"), grid.has("zero"), gaps]
    return np.asarray(np.packbits(masks, axis=0, bitorder="little")[0])


def _history(wide: Wide, flags: NDArray[np.uint8], starts: Integers, *, is_log: bool) -> Data:
    """A range of samples begins at each of `starts`."""
    values = wide.finite
    if is_log:
        values[values == 0] = np.nan
    edges = [values]
    if len(starts) < len(values):
        edges = [np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)]
    return {
        "isLog": is_log,
        "names": list(map(printable, wide.names)),
        "firstSteps": wide.steps[starts].tolist(),
        "lastSteps": wide.steps[np.append(starts[1:], len(values)) - 1].tolist(),
        "values": [_packed(edge.T, "<f4") for edge in edges],
        "flags": _packed(np.bitwise_or.reduceat(flags, starts).T, "u1") if flags.any() else "",
    }


def _histograms(overview: Overview, thinned: list[str]) -> Iterator[Data]:
    for kind, magnitudes in overview.magnitudes.items():
        if magnitudes.is_thinned:
            thinned.append("Histograms are shown at some evenly spaced samples.")
        for name, own in pd.Series(magnitudes.names).groupby(magnitudes.names).indices.items():
            distribution = magnitudes.distribution(np.asarray(own))
            yield {
                "title": f"{SUBJECTS[kind]} magnitudes",
                "name": printable(str(name)),
                "steps": distribution.steps.tolist(),
                "lowest": distribution.lowest,
                "shares": _packed(np.rint(np.nan_to_num(distribution.shares.T) * 65535), "<u2"),
                "marks": _listed(distribution.marks),
            }


def _part_map(parts: PartMap) -> Data:
    return {
        "label": printable(f"{parts.noun} in {parts.role}"),
        "title": printable(f"{parts.title}, the mean of {parts.period}"),
        "noun": parts.noun,
        "names": list(map(printable, parts.names)),
        "blocks": list(map(printable, parts.blocks)),
        "decades": [parts.heat.low, parts.heat.high],
        "values": _packed(parts.heat.values, "<f8"),
    }


def _part_histories(overview: Overview, thinned: list[str]) -> Iterator[Data]:
    grids = list(overview.grids.values()) if len(overview.log.table(PARTS)) else []
    latest = [history for grid in grids for history in rms_histories(overview, grid.kind, 1).values()]
    total = sum(history.values.size for history in latest)
    most_steps = min(max(_MOST_PART_VALUES // max(total, 1), 2), _MOST_PART_STEPS)
    for grid in grids:
        for name, (noun, steps, values) in rms_histories(overview, grid.kind, most_steps).items():
            if len(grid.steps) > most_steps:
                thinned.append("The parts of a tensor are shown at some evenly spaced samples.")
            yield {
                "title": f"{SUBJECTS[grid.kind]} RMS of the {noun}",
                "name": printable(name),
                "noun": noun,
                "steps": steps.tolist(),
                "values": _packed(values.T, "<f4"),
            }


def _listed(marks: dict[str, Integers]) -> dict[str, list[int]]:
    return {label: steps.tolist() for label, steps in marks.items()}


@np.errstate(over="ignore")
def _packed(values: NDArray[Any], dtype: str) -> str:
    return b64encode(np.ascontiguousarray(values, dtype).data).decode()
