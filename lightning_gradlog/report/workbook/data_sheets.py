"""Sheets of numbers with a label for each row and column, split where Excel's limits demand it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ...analysis.grid import Wide
from ...analysis.heat import EMPTY
from ...analysis.histograms import FORMATS, Magnitudes
from ...analysis.labels import shared_prefix
from ...analysis.overview import Overview
from ...analysis.parts import PartMap
from ...schema import Floats, Integers
from ..text import text_width
from ..theme import PALETTE, SIGNS, SWATCHES
from . import styles
from .xlsx.sheet import BLANK, MAX_CELLS, MAX_COLUMNS, MAX_ROWS, Cell, NumberRows, Sheet, Style

_LABEL = Style(number="0", bold=True, fill="F2F2F2", align="right")
_HEADER = styles.NUMBER_HEADER._replace(wrap=True)
_SKIPPED = Style(color="8C8C8C", fill="F2F2F2", align="right")
_NARROWEST, _WIDEST = 12, 42
# A wider map of parts shows only its colours. The numbers are still in the cells.
_MOST_NUMBERS, _HIDDEN = 16, ";;;"
# Two looks for `_coloured_sheets`: the mark for NaN or inf, and a number without a colour.
_NOT_COUNTED, _UNCOLOURED = len(SWATCHES) - 1, len(SWATCHES)


def wide_sheets(
    name: str, wide: Wide, digits: str, number: str | None = None, title: str = "global_step"
) -> Iterator[Sheet]:
    """Gaps are empty, NaN and inf are red text, and whatever the loss scaler skipped is grey.

    Args:
        digits: The %-format in which the numbers are stored.
        number: The format in which they are shown. By default, floats are in scientific notation.
        title: Of the first column.
    """
    values, words = wide.values, ("NaN", "inf", "-inf")
    number = number or ("0.000E+00" if values.dtype.kind == "f" else "0")
    looks: list[Style | Cell] = [Style(number), *((word, styles.NOT_FINITE) for word in words)]
    looks += [_SKIPPED._replace(number=number), *((word, _SKIPPED) for word in words), BLANK]
    choice = np.zeros(values.shape, dtype=np.int8)
    for look, where in enumerate([np.isnan(values), values == np.inf, values == -np.inf], 1):
        choice[where] = look
    choice[wide.overflow] += 1 + len(words)
    choice[wide.missing] = len(looks) - 1
    numbers = NumberRows(wide.steps.tolist(), _LABEL, values, looks, choice, digits)
    return _split(name, [title, *wide.names], numbers)


def step_sheets(steps: pd.DataFrame) -> Iterator[Sheet]:
    """A gap in a norm or the loss is NaN if the step's gradients were not finite."""
    table = steps.drop(columns="global_step")
    values, names = table.to_numpy(dtype=np.float64), list(table.columns)
    is_measured = np.isin(names, ["loss", "grad_norm", "total_norm"]) & ~np.isnan(values).all(axis=0)
    missing = np.isnan(values) & ~np.outer(steps["nonfinite"] > 0, is_measured)
    wide = Wide(steps["global_step"].to_numpy(), names, values, missing, np.zeros(values.shape, dtype=bool))
    return wide_sheets("Steps", wide, "%.9g", "General")


def frame_sheets(name: str, frame: pd.DataFrame) -> Iterator[Sheet]:
    """For a short table that has texts."""
    header: list[Cell] = [(str(title), styles.HEADER) for title in frame.columns]
    body = [list(map(_plain_cell, row)) for row in frame.astype(object).to_numpy().tolist()]
    widths: list[float] = []
    for column in zip(header, *body, strict=True):
        longest = max(text_width(str(value)) for value, _ in column)
        widths.append(min(longest + 2, 70))
    return (Sheet(name, [header, *body[span]], widths=widths) for span in _spans(len(body), MAX_ROWS - 1))


def _plain_cell(value: Any) -> Cell:
    if not isinstance(value, float):
        return None if value is pd.NA else value, styles.TEXT
    return BLANK if math.isnan(value) else styles.number_cell(float(f"{value:.9g}"), styles.TEXT)


def block_sheets(overview: Overview) -> Iterator[Sheet]:
    frame, heat = overview.block_map(overview.tables[0])
    prefix = shared_prefix(list(frame.index))
    header = [f"block within {prefix[:-1]}" if prefix else "block", *frame.columns]
    blocks = [block.removeprefix(prefix) for block in frame.index]
    return _coloured_sheets("Blocks", header, blocks, heat.values, heat.looks(len(PALETTE)), "0.0E+00")


def part_sheets(maps: Sequence[PartMap]) -> Iterator[Sheet]:
    """A sheet each for experts, heads and other parts, with a row per tensor. Each role has its own scale."""
    for noun in dict.fromkeys(each.noun for each in maps):
        own = [each for each in maps if each.noun == noun]
        names = [name for each in own for name in each.names]
        width = max(each.heat.values.shape[1] for each in own)
        values = _stacked([each.heat.values for each in own], width, np.nan)
        looks = _stacked([each.heat.looks(len(PALETTE)) for each in own], width, EMPTY)
        prefix = shared_prefix(names)
        header = [f"mean {own[0].subject.lower()} RMS of {own[0].period}", *map(str, range(width))]
        labels = [name.removeprefix(prefix) for name in names]
        number = _HIDDEN if width > _MOST_NUMBERS else "0.0E+00"
        yield from _coloured_sheets(noun.capitalize(), header, labels, values, looks, number)


def _stacked(arrays: Sequence[NDArray[Any]], width: int, fill: float) -> NDArray[Any]:
    return np.vstack(
        [np.pad(each, [(0, 0), (0, width - each.shape[1])], constant_values=fill) for each in arrays]
    )


def histogram_sheets(magnitudes: Magnitudes) -> Iterator[Sheet]:
    """The largest magnitudes are at the top, and the steps run from left to right."""
    steps, shares, lowest, zeros, nonfinite = magnitudes.distribution()
    marks = {power: f", smallest {name}" for name, power in FORMATS.items()}
    powers = range(lowest + shares.shape[1] - 1, lowest, -1)
    labels = [f"from {2.0**power:.1e}{marks.get(power, '')}" for power in powers]
    labels += ["smaller", "exactly zero, of all values"]
    values = np.vstack([shares.T[::-1], zeros])
    looks = _shades(values / np.nanmax(shares))
    looks[-1] = np.where(np.isnan(zeros), EMPTY, _UNCOLOURED)
    if nonfinite.any():
        labels.append("not counted")
        values = np.vstack([values, np.full(len(steps), np.nan)])
        looks = np.vstack([looks, np.where(nonfinite, _NOT_COUNTED, EMPTY)])
    header = ["share of nonzero values, by step", *(f"{step:,}" for step in steps)]
    yield from _coloured_sheets(f"{magnitudes.kind} histogram", header, labels, values, looks, "0.0%;;")
    lost = magnitudes.underflow()[list(FORMATS)]
    header = ["share of nonzero values too small for", *FORMATS]
    name, values = f"{magnitudes.kind} underflow", lost.to_numpy()
    yield from _coloured_sheets(name, header, list(lost.index), values, _shades(values), "0.0%")


def _shades(shares: Floats) -> Integers:
    shades = np.select([shares > 0, shares == 0], [shares * (len(PALETTE) - 1), _UNCOLOURED], EMPTY)
    return shades.astype(np.int64)


def _coloured_sheets(
    name: str, header: Sequence[str], labels: Sequence[str], values: Floats, choice: Integers, number: str
) -> Iterator[Sheet]:
    """Numbers on the colours of a heat map, as `Heat.looks` chooses them. Hidden numbers need no room."""
    looks: list[Style | Cell] = []
    for fill, ink, mark in SWATCHES:
        if mark:
            text = SIGNS[mark] if number == _HIDDEN else mark
            looks.append((text, Style(color=ink, fill=fill, align="right")))
        else:
            looks.append(Style(number, color=ink, fill=fill))
    looks += [Style(number), BLANK]
    numbers = NumberRows(labels, _LABEL._replace(align="left"), values, looks, choice, "%.9g")
    for sheet in _split(name, header, numbers):
        sheet.widths[0] = min(max(map(text_width, [header[0], *labels])) + 3, 70)
        if number == _HIDDEN:
            sheet.widths[1:] = [len(str(len(header) - 1)) + 1] * (len(sheet.widths) - 1)
        yield replace(sheet, page=len(header) <= 45)


def _split(name: str, header: Sequence[str], numbers: NumberRows) -> Iterator[Sheet]:
    """Every part repeats the header and the labels. The book numbers the parts after the first."""
    height, width = numbers.values.shape
    most_rows = min(MAX_ROWS, MAX_CELLS // min(width + 1, MAX_COLUMNS))
    for down, across in product(_spans(height, most_rows - 1), _spans(width, MAX_COLUMNS - 1)):
        titles = [header[0], *header[1:][across]]
        widths = [text_width(title) + 2 for title in titles]
        yield Sheet(
            name,
            rows=[[(title, _HEADER) for title in titles]],
            numbers=numbers._replace(
                labels=numbers.labels[down],
                values=numbers.values[down, across],
                choice=numbers.choice[down, across],
            ),
            widths=[min(max(width, _NARROWEST), _WIDEST) for width in widths],
            heights={0: 3 + 15 * min(math.ceil(max(widths[1:], default=1) / _WIDEST), 6)},
            frozen=(1, 1),
        )


def _spans(length: int, most: int) -> list[slice]:
    return [slice(start, start + most) for start in range(0, max(length, 1), most)]
