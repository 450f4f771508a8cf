"""A log's findings and layer table, as text or as JSON."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..analysis.depth import log_range
from ..analysis.groups import GroupSummary, group_table
from ..analysis.heat import Heat, role_heat
from ..analysis.labels import shared_prefix
from ..analysis.layers import Layer, LayerTable
from ..analysis.overview import Overview
from ..analysis.parts import PartMap, leading_maps
from ..analysis.roles import RoleTable
from ..notices import counted
from ..schema import FINDING_COLUMNS, Finding
from ..storage.contents import LogContents
from .text import columns, figure, paragraph, printable, with_nan_spelled
from .theme import SIGNS

_BAR, _SHORT_BAR, _STRIP = 16, 10, 32
_MOST_BLOCKS, _PARTS_STRIP = 8, 64


def as_text(log: LogContents, *, in_full: bool = False) -> str:
    """A large model gets its roles in place of its layers, unless it is wanted `in_full`."""
    overview = Overview(log)
    is_short = overview.is_large and not in_full
    head = [printable(log.path or "(not saved)"), paragraph(overview.extent, rest="")]
    lines = verdict_lines(overview)
    answers = [paragraph(text, f"{label}: ") for label, text, tone in overview.remarks if tone == "answer"]
    checks = overview.verdict.check_lists
    if in_full and checks:
        lines += [paragraph(text, f"{label}: ") for label, text in checks.items()]
    elif is_short:
        lines.append(f"{overview.verdict.check_count} For the checks and every layer, add --all.")
    else:
        lines.append(overview.verdict.check_count + (" To list them, add --all." if checks else ""))
    tables = map(_roles, overview.roles) if is_short else map(_layers, overview.tables)
    shown = overview.part_maps if in_full else leading_maps(overview.part_maps).values()
    maps = [_part_map(each, in_full=in_full) for each in shown]
    parts = [
        "\n".join(head),
        "\n".join(lines),
        "\n".join(answers),
        *tables,
        *maps,
        _groups(overview.telling_groups),
    ]
    return "\n\n".join(filter(None, parts))


def verdict_lines(overview: Overview) -> list[str]:
    """The verdict, and a paragraph for each finding."""
    lines = [f"{overview.verdict.title}."]
    for label, text, tone in overview.remarks:
        severity, colon, rule = label.partition(": ")
        if tone != "answer":
            lines.append(paragraph(text, f"{severity.upper()} {rule}: " if colon else f"{label}: "))
    return lines


def as_json(log: LogContents) -> str:
    overview = Overview(log)
    steps = overview.steps
    content = {
        "path": log.path,
        "state": log.metadata.state,
        "steps": len(steps),
        "last_step": steps[-1] if steps else None,
        "dropped_rows": log.metadata.dropped_rows,
        "findings": _findings(log.metadata.findings),
        "ignored": _findings(log.metadata.ignored),
        "checks": [check._asdict() for check in log.metadata.checks],
        "layers": [_record(table, layer) for table in overview.tables for layer in table.layers],
        "groups": [group._asdict() for group in overview.groups],
    }
    return json.dumps(content, indent=2, allow_nan=False)


def _findings(findings: Sequence[Finding]) -> list[dict[str, Any]]:
    return [dict(zip(FINDING_COLUMNS, finding, strict=False)) for finding in findings]


def _record(table: LayerTable, layer: Layer) -> dict[str, Any]:
    return with_nan_spelled({"kind": table.grid.kind} | layer._asdict() | {"findings": list(layer.findings)})


def _layers(table: LayerTable) -> str:
    low, high = log_range(table.medians_by_depth, fewest_decades=4)
    prefix = shared_prefix(table.grid.names)
    titles = ["first", "median", "last", "largest"]
    if table.has_updates:
        titles += ["update", "update/weight"]
    rows = [[f"{table.subject} RMS", "status", *titles, "median (log)", ""]]
    for layer in table.layers:
        figures = map(figure, layer.figures[: len(titles)])
        bar = _bar(layer, low, high, _BAR)
        rows.append([layer.name.removeprefix(prefix), layer.verdict, *figures, bar, _pointer(layer.findings)])
    heading = f"Within {printable(prefix[:-1])}:\n" if prefix else ""
    return heading + columns(rows, "<<" + ">" * len(titles) + "<<")


def _roles(table: RoleTable) -> str:
    """Each role's median over the blocks, and a strip with a character for each block."""
    roles = table.leading
    heat = role_heat(table, roles, _STRIP)
    has_updates = any(role.summary.update_rms is not None for role in roles)
    titles = ["median", "update"] if has_updates else ["median"]
    rows = [[f"{table.subject} RMS by role", "status", *titles, "(log)", "first to last block", ""]]
    for role, strip in zip(roles, _strips(heat), strict=True):
        layer = role.summary
        figures = map(figure, [layer.median, layer.update_rms][: len(titles)])
        bar = _bar(layer, heat.low, heat.high, _SHORT_BAR)
        pointer = _pointer([*layer.findings, "weakest"] if layer.name in table.weakest else layer.findings)
        rows.append([layer.name, layer.verdict, *figures, bar, strip, pointer])
    text = columns(rows, "<<" + ">" * len(titles) + "<<<")
    left_out = len(table.roles) - len(roles)
    return f"{text}\n... and {counted(left_out, 'more role')}" if left_out else text


def _part_map(parts: PartMap, *, in_full: bool) -> str:
    """A character for each part, or for the smallest of a few. Unless `in_full`, the worst blocks only."""
    heat, number = parts.heat, parts.heat.values.shape[1]
    span = math.ceil(number / _PARTS_STRIP)
    starts = np.arange(0, number, span)
    nonfinite = np.logical_or.reduceat(heat.nonfinite, starts, axis=1)
    narrow = heat._replace(
        values=np.fmin.reduceat(heat.values, starts, axis=1),
        nonfinite=nonfinite,
        no_grad=heat.no_grad[:, starts],
    )
    strips = _strips(narrow)
    with np.errstate(all="ignore"):
        evenness = np.nan_to_num(heat.values.min(axis=1) / heat.values.max(axis=1))
    worst_first = np.lexsort([evenness, -parts.zeros])
    chosen = np.sort(worst_first if in_full else worst_first[:_MOST_BLOCKS])
    scale = f", the smallest of each {span}" if span > 1 else ""
    rows = [["block", "zero", f"{parts.noun} 0 to {number - 1:,}{scale}"]]
    rows += [[parts.blocks[row], f"{parts.zeros[row]:,}", strips[row]] for row in chosen]
    lines = [paragraph(f"{parts.title}, the mean of {parts.period}:"), columns(rows, "<><")]
    if len(chosen) < len(strips):
        lines.append(f"... and {counted(len(strips) - len(chosen), 'more block')}. For all, add --all.")
    return "\n".join(lines)


def _groups(groups: Sequence[GroupSummary]) -> str:
    titles, rows = group_table(groups)
    cells = [[label, f"{tensors:,}", *map(figure, figures)] for label, tensors, figures in rows]
    return columns([titles, *cells], "<" + ">" * len(titles)) if groups else ""


def _bar(layer: Layer, low: int, high: int, length: int) -> str:
    if not layer.median:
        return ""
    return "#" * min(max(math.ceil((math.log10(layer.median) - low) / (high - low) * length), 1), length)


def _pointer(remarks: Iterable[str]) -> str:
    text = ", ".join(remarks)
    return f"<- {text}" if text else ""


def _strips(heat: Heat) -> list[str]:
    """A character for each cell, of those that the terminal has."""
    is_unicode = (getattr(sys.stdout, "encoding", None) or "utf").lower().startswith("utf")
    levels = "▁▂▃▄▅▆▇█" if is_unicode else "_.:=+*#@"
    signs = np.array([*levels, *SIGNS.values(), " "])
    return ["".join(row) for row in signs[heat.looks(len(levels))]]
