"""A log's findings and layer table, as text or as JSON."""

import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..analysis import verdict
from ..analysis.depth import log_range
from ..analysis.groups import GroupSummary, group_labels
from ..analysis.heat import role_heat
from ..analysis.labels import shared_prefix
from ..analysis.layers import Layer, LayerTable
from ..analysis.overview import Overview
from ..analysis.roles import RoleTable
from ..notices import counted
from ..schema import FINDING_COLUMNS, Finding
from ..storage.contents import LogContents
from .text import columns, figure, paragraph, printable, spelled

_BAR, _SHORT_BAR, _STRIP = 16, 10, 32


def as_text(log: LogContents, *, in_full: bool = False) -> str:
    """A large model gets its roles in place of its layers, unless it is wanted `in_full`."""
    overview = Overview(log)
    is_short = overview.is_large and not in_full
    head = [printable(log.path or "(not saved)"), paragraph(verdict.extent(log, overview.grids), rest="")]
    lines = [f"{verdict.tally(log)}."]
    for finding in log.metadata.findings:
        lines.append(paragraph(finding.message, f"{finding.severity.upper()} {finding.rule}: "))
    checks = [
        line
        for line in verdict.checks(log)
        if not is_short or line[0] == "Ignored" or not log.metadata.exists
    ]
    lines += [
        paragraph(text, f"{label}: ") for label, text in (*verdict.caveats(log, overview.grids), *checks)
    ]
    answers = "\n".join(paragraph(text, f"{label}: ") for label, text in overview.answers)
    tables = [_roles(overview.roles(table)) if is_short else _layers(table) for table in overview.tables]
    parts = ["\n".join(head), "\n".join(lines), answers, *tables, _groups(overview.telling_groups)]
    ran = [check.ran for check in log.metadata.checks]
    more = (
        f"{sum(ran)} of {len(ran)} checks ran. " * bool(ran) + "For the checks and every layer, add --all."
    ) * is_short
    return "\n\n".join(filter(None, [*parts, more]))


def as_json(log: LogContents) -> str:
    overview = Overview(log)
    steps = verdict.sampled_steps(overview.grids)
    content = {
        "path": log.path,
        "state": log.metadata.state,
        "steps": len(steps),
        "last_step": steps[-1] if steps else None,
        "dropped_rows": log.metadata.dropped_rows,
        "findings": _findings(log.metadata.findings),
        "ignored": _findings(log.metadata.ignored),
        "checks": [check._asdict() for check in log.metadata.checks],
        "layers": [
            {"kind": table.grid.kind} | _record(layer) for table in overview.tables for layer in table.layers
        ],
        "groups": [group._asdict() for group in overview.groups],
    }
    return json.dumps(content, indent=2, allow_nan=False)


def _findings(findings: Sequence[Finding]) -> list[dict[str, Any]]:
    return [dict(zip(FINDING_COLUMNS, finding, strict=False)) for finding in findings]


def _record(layer: Layer) -> dict[str, Any]:
    """JSON has no NaN or inf, and null already means that nothing was measured."""
    record = layer._asdict() | {"findings": list(layer.findings)}
    return {
        key: spelled(value) if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in record.items()
    }


def _layers(table: LayerTable) -> str:
    decades, prefix = log_range(table.medians_by_depth, fewest_decades=4), shared_prefix(table.grid.names)
    titles = ["first", "median", "last", "largest", *["update", "update/weight"] * table.has_updates]
    rows = [[f"{table.subject} RMS", "status", *titles, "median (log)", ""]]
    for layer in table.layers:
        figures, bar = map(figure, layer.figures(True)[: len(titles)]), _bar(layer, *decades, _BAR)
        rows.append([layer.name.removeprefix(prefix), layer.verdict, *figures, bar, _pointer(layer.findings)])
    return f"Within {printable(prefix[:-1])}:\n" * bool(prefix) + columns(
        rows, "<<" + ">" * len(titles) + "<<"
    )


def _roles(table: RoleTable) -> str:
    """Each role's median over the blocks, and a strip with a character for each block."""
    roles = table.leading
    heat, levels = role_heat(table, roles, _STRIP), _levels()
    marks = np.array([*levels, "0", "-", "!", " "])
    strips = marks[
        np.select([heat.nonfinite, heat.no_grad, heat.zero], [-2, -3, -4], heat.shades(len(levels)))
    ]
    with_updates = any(role.summary.update_rms is not None for role in roles)
    titles = ["median", *["update"] * with_updates]
    rows = [[f"{table.subject} RMS by role", "status", *titles, "(log)", "first to last block", ""]]
    for role, strip in zip(roles, strips.tolist(), strict=True):
        layer = role.summary
        figures = map(figure, [layer.median, layer.update_rms][: len(titles)])
        pointer = _pointer([*layer.findings, *["weakest"] * (layer.name in table.weakest)])
        rows.append(
            [
                layer.name,
                layer.verdict,
                *figures,
                _bar(layer, heat.low, heat.high, _SHORT_BAR),
                "".join(strip),
                pointer,
            ]
        )
    rest = f"\n... and {counted(len(table.roles) - len(roles), 'more role')}" * (
        len(roles) < len(table.roles)
    )
    return columns(rows, "<<" + ">" * len(titles) + "<<<") + rest


def _groups(groups: Sequence[GroupSummary]) -> str:
    titles = ["largest lr", "last lr", "grad RMS"]
    titles += ["update RMS", "update/weight"] * any(group.update_rms is not None for group in groups)
    rows = [
        [label, f"{group.tensors:,}", *map(figure, group.figures[: len(titles)])]
        for label, group in zip(group_labels(groups), groups, strict=True)
    ]
    return (
        columns([["Optimizer group", "tensors", *titles], *rows], "<>" + ">" * len(titles)) if groups else ""
    )


def _bar(layer: Layer, low: int, high: int, length: int) -> str:
    if not layer.median:
        return ""
    return "#" * min(max(math.ceil((math.log10(layer.median) - low) / (high - low) * length), 1), length)


def _pointer(remarks: Iterable[str]) -> str:
    return f"<- {text}" if (text := ", ".join(remarks)) else ""


def _levels() -> str:
    """From low to high, in characters that the terminal has."""
    is_unicode = (getattr(sys.stdout, "encoding", None) or "utf").lower().startswith("utf")
    return "▁▂▃▄▅▆▇█" if is_unicode else "_.:=+*#@"
