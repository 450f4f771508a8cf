"""A log's findings and layer table, as text or as JSON."""

import json
import math
from collections.abc import Sequence
from typing import Any

from ..analysis import verdict
from ..analysis.depth import log_range
from ..analysis.grid import grids_of
from ..analysis.layers import Layer, LayerTable, layer_tables
from ..schema import FINDING_COLUMNS, Finding
from ..storage.contents import LogContents
from .text import columns, figure, paragraph, printable, spelled

_BAR = 16


def as_text(log: LogContents) -> str:
    grids = grids_of(log)
    head = [printable(log.path or "(not saved)"), paragraph(verdict.extent(log, grids), rest="")]
    lines = [f"{verdict.tally(log)}."]
    for finding in log.metadata.findings:
        lines.append(paragraph(finding.message, f"{finding.severity.upper()} {finding.rule}: "))
    remarks = [*verdict.caveats(log, grids), *verdict.checks(log)]
    lines += [paragraph(text, f"{label}: ") for label, text in remarks]
    return "\n\n".join(["\n".join(head), "\n".join(lines), *map(_table, layer_tables(log, grids))])


def as_json(log: LogContents) -> str:
    grids = grids_of(log)
    steps = verdict.sampled_steps(grids)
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
            {"kind": table.grid.kind} | _record(layer)
            for table in layer_tables(log, grids)
            for layer in table.layers
        ],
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


def _table(table: LayerTable) -> str:
    low, high = log_range(table.medians_by_depth, fewest_decades=4)
    with_ratio = table.has_ratios
    titles = ["first", "median", "last", "largest", *["update/weight"] * with_ratio]
    rows = [[f"{table.subject} RMS", "status", *titles, "median (log)", ""]]
    for layer in table.layers:
        share = (math.log10(layer.median) - low) / (high - low) if layer.median else None
        bar = "" if share is None else "#" * min(max(math.ceil(share * _BAR), 1), _BAR)
        rules = f"<- {', '.join(layer.findings)}" if layer.findings else ""
        rows.append([layer.name, layer.status, *map(figure, layer.figures(with_ratio)), bar, rules])
    return columns(rows, "<<" + ">" * len(titles) + "<<")
