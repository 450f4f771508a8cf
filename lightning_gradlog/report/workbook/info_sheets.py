"""The sheets that describe the model and the run."""

import json
import math
from typing import Any

from ...analysis.overview import Overview
from ...analysis.parameters import parameter_columns, parameter_totals
from ...storage.contents import LogContents
from ..text import text_width, utc
from . import styles
from .xlsx.sheet import BLANK, Cell, Sheet, Style

_MEANINGS = {
    "ok": "The gradient is finite and not all zero.",
    "zero": "Every element of the gradient is exactly zero.",
    "nonfinite": "The gradient holds NaN or inf.",
    "overflow": "The step was skipped: by the loss scaler, which is routine, or as you asked.",
    "no_grad": "Trainable, but backward never reached it.",
    "frozen": "requires_grad is False.",
    "unmonitored": "Outside the patterns of this log, or not measured yet.",
}
_CELLS = {
    "empty": "Nothing was measured: no row at that step, no gradient, or no elements.",
    "red": "The statistic is NaN or inf.",
    "grey": "The step was skipped. Summary leaves it out.",
}
_FIGURES = ("numel", "optimizer", "group", "grad_rms", "update_ratio", "tensors", "trainable")


def parameters_sheet(log: LogContents) -> Sheet:
    """A row per parameter from A1, and the totals per sub-model beside them, so both are in view."""
    records = list(log.metadata.parameters)
    # The status comes right after the name, where it is seen first.
    columns = list(dict.fromkeys(["name", "status", *parameter_columns(records)]))
    rows = _table(columns, records)
    if records:
        totals = [each | {"submodel": each["name"]} for each in parameter_totals(records)]
        order = ["submodel", "status", "tensors", "numel", "trainable", "grad_rms"]
        side = _table(order, totals)
        side[-1] = [(value, style._replace(bold=True)) for value, style in side[-1]]
        rows += [[BLANK] * len(columns) for _ in range(len(side) - len(rows))]
        for cells, more in zip(rows, side, strict=False):
            cells += [BLANK, *more]
    return Sheet("Parameters", rows, widths=_widths(rows), frozen=(1, 1))


def _table(columns: list[str], records: list[dict[Any, Any]]) -> list[list[Cell]]:
    left, right = styles.HEADER._replace(indent=1), styles.NUMBER_HEADER
    rows: list[list[Cell]] = [[(name, right if name in _FIGURES else left) for name in columns]]
    for record in records:
        alarm = _alarm(record["status"])
        idle = record["status"] in ("frozen", "unmonitored")
        plain = (styles.MUTED if idle else styles.TEXT)._replace(indent=1)
        special = dict.fromkeys(columns[:2], alarm._replace(indent=1)) if alarm else {}
        rows.append([_cell(column, record.get(column), special.get(column, plain)) for column in columns])
    return rows


def _alarm(status: str) -> Style | None:
    """For one status, or for a sub-model's count of them, such as `2 ok, 4 no_grad`."""
    if "nonfinite" in status:
        return styles.ERROR
    if status in ("no_grad", "zero"):
        return styles.WARNING
    return styles.WARNING._replace(bold=False, fill="FFF3E0") if "no_grad" in status else None


def _cell(column: str, value: Any, text: Style) -> Cell:
    if column in ("grad_rms", "update_ratio"):
        return BLANK if value is None or math.isnan(value) else styles.number_cell(value)
    if column in _FIGURES:
        return value, styles.COUNT
    if column == "requires_grad":
        return value, text._replace(number=styles.TRUTH)
    if column == "shape":
        return str(tuple(value)), text
    if column == "aliases":
        return ", ".join(value) or None, text
    return value, text


def _widths(rows: list[list[Cell]]) -> list[float]:
    widths = [0.0] * max(map(len, rows))
    for cells in rows:
        for column, (value, _) in enumerate(cells):
            widths[column] = max(widths[column], min(_shown_width(value) + 3, 70))
    return widths


def _shown_width(value: object) -> int:
    if isinstance(value, float):
        return len("1.00E-00 ")
    if type(value) is int:
        return len(f"{value:,}")
    return 0 if value is None else text_width(str(value))


def run_sheet(overview: Overview) -> Sheet:
    rows: list[list[Cell]] = []
    for title, facts in _facts(overview).items():
        known = [[(key, styles.TEXT), _fact(value)] for key, value in facts.items() if value is not None]
        if known:
            rows += [[], [(title, styles.HEADER), (None, styles.HEADER)], *known]
    return Sheet("Run", rows[1:], widths=[26, 110], page=True)


def _facts(overview: Overview) -> dict[str, dict[str, Any]]:
    log, metadata = overview.log, overview.log.metadata
    run = {
        "log": log.path,
        "state": metadata.state,
        "started": utc(metadata.started),
        "updated": utc(metadata.updated),
        "steps logged": log.steps_logged,
        "steps in this workbook": len(overview.steps),
        "dropped rows": metadata.dropped_rows if metadata.exists else None,
        "format": metadata.gradlog_format,
    }
    checks = {each.rule: "ran" if each.ran else f"could not run: {each.reason}" for each in metadata.checks}
    settings = {key: "None" if value is None else value for key, value in metadata.settings.items()}
    return {
        "Run": run,
        "Settings": settings,
        "Checks": checks,
        "Versions": dict(metadata.versions),
        "Statuses": _MEANINGS,
        "Cells of a data sheet": _CELLS,
    }


def _fact(value: Any) -> Cell:
    if isinstance(value, bool):
        return value, styles.TEXT._replace(number=styles.TRUTH)
    return value if isinstance(value, str | int) else json.dumps(value, ensure_ascii=False), styles.TEXT
