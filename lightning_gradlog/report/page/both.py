"""The data of a page with two runs on the same charts."""

import math
from collections import defaultdict

from ...analysis.compare import RUNS, Comparison, Pair
from ...analysis.curves import Curve
from ...analysis.depth import Depth, Series, depth_of
from ...analysis.layers import MARKS, NONFINITE, SILENT, layer_table
from ...analysis.roles import role_table
from ...schema import Integers
from .. import theme
from ..compare import PAIR_TITLES, pair_cells, ratio_cell
from ..text import printable
from .data import Data, curve_data, depth_data, fine_curves, page_data, table_data


def comparison_data(comparison: Comparison) -> Data:
    a, b = map(page_data, comparison.runs)
    data: Data = a | {"findings": [], "histories": [], "histograms": [], "partMaps": [], "partHistories": []}
    for letter, own in zip(RUNS, (a, b), strict=True):
        data["findings"] += [each | {"text": f"{letter}: {each['text']}"} for each in own["findings"]]
        data["histories"] += [each | {"run": letter} for each in own["histories"]]
        for key in ("histograms", "partHistories"):
            data[key] += [each | {"title": f"{each['title']} in {letter}"} for each in own[key]]
    return data | {
        "steps": [*a["steps"], *b["steps"]],
        "curves": _curves(comparison),
        "tables": [_table(comparison, kind) for kind in comparison.pairs],
        "thinned": list(dict.fromkeys(a["thinned"] + b["thinned"])),
    }


def _curves(comparison: Comparison) -> list[Data]:
    """A title's first clause says what is drawn. The rest may differ, as when only one run is clipped."""
    by_subject = defaultdict(list)
    for letter, run in zip(RUNS, comparison.runs, strict=True):
        for curve in fine_curves(run):
            by_subject[curve.title.partition(",")[0]].append((letter, curve))
    return [_merged(curves) for curves in by_subject.values()]


def _merged(curves: list[tuple[str, Curve]]) -> Data:
    lines = []
    marks: dict[str, Integers] = {}
    levels = defaultdict(list)
    for letter, curve in curves:
        for line in curve.lines:
            lines.append(line._replace(label=f"{letter}: {line.label}" if len(curve.lines) > 1 else letter))
        marks |= {f"{letter}: {mark}": steps for mark, steps in curve.marks.items()}
        for level in curve.levels:
            levels[level].append(letter)
    named = tuple(
        (f"{label} in {' and '.join(letters)}", level) for (label, level), letters in levels.items()
    )
    title = max((curve.title for _, curve in curves), key=len)
    return curve_data(Curve(title, lines, marks, named))


def _table(comparison: Comparison, kind: str) -> Data:
    """A's table, with the layers that B has too. Its map shows their ratio."""
    overview = comparison.runs[0]
    table = table_data(overview, layer_table(overview, kind))
    pairs = {printable(pair.name): pair for pair in comparison.pairs[kind]}
    layers = [layer | _figures(pairs[layer["name"]]) for layer in table["layers"] if layer["name"] in pairs]
    distances = [abs(math.log10(layer["size"])) for layer in layers if layer["size"]]
    decades = max(math.ceil(max(distances, default=0)), 1)
    title = f"{table['subject']} RMS by block and role: the median in B over that in A"
    return table | {
        "titles": ["Layer", *(each[0].upper() + each[1:] for each in PAIR_TITLES)],
        "layers": layers,
        "map": {"title": title, "decades": [-decades, decades], "palette": theme.RATIO_PALETTE},
        "depth": _depth(comparison, kind),
    }


def _figures(pair: Pair) -> Data:
    return {
        "isTroubled": any(pair.marks),
        "size": pair.ratio,
        "mark": next((mark for mark in MARKS if mark in pair.marks), None),
        "hint": ratio_cell(pair) if any(pair.marks) else f"B / A is {ratio_cell(pair)}",
        "cells": pair_cells(pair),
    }


def _depth(comparison: Comparison, kind: str) -> Data:
    """A role has the same colour in both runs, and B's lines are dashed."""
    depths = []
    for run in comparison.runs:
        table = layer_table(run, kind)
        depths.append(depth_of(table, role_table(table, run.layout)))
    names = list(dict.fromkeys(name for depth in depths for name in depth.names))
    low, high = min(depth.low for depth in depths), max(depth.high for depth in depths)
    edges = {SILENT: 10.0**low, NONFINITE: 10.0**high}
    series, looks = [], []
    colors: dict[str, str] = {}
    for number, (letter, depth) in enumerate(zip(RUNS, depths, strict=True)):
        for (label, role, values), look in zip(depth.series, theme.depth_looks(depth), strict=True):
            if role in ("first step", "last step"):
                continue
            color = theme.LINES[number] if role == "median" else colors.setdefault(label, look.color)
            by_name = {
                name: value and edges.get(role, value)
                for name, value in zip(depth.names, values, strict=True)
            }
            series.append(Series(f"{letter}: {label}", role, [by_name.get(name) for name in names]))
            looks.append(look._replace(color=color, dashed=letter == "B"))
    return depth_data(Depth(depths[0].title, names, series, low, high), looks)
