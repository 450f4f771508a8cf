"""A log's findings and layer table, as text or as JSON."""

import json
import math
from typing import Any

from ..storage.run import Run
from . import account
from .depth import log_range
from .grid import grids_of
from .layers import Layer, LayerTable, layer_tables
from .terminal import columns, figure, paragraph, printable
from .theme import spelled

_BAR = 16


def as_text(run: Run) -> str:
    grids = grids_of(run)
    head = [printable(run.path or "(not saved)"), paragraph(account.extent(run, grids), rest="")]
    verdict = [f"{account.verdict(run)}."]
    for finding in account.findings(run):
        verdict.append(paragraph(finding["message"], f"{finding['severity'].upper()} {finding['rule']}: "))
    remarks = [*account.caveats(run, grids), *account.checks(run)]
    verdict += [paragraph(text, f"{label}: ") for label, text in remarks]
    return "\n\n".join(["\n".join(head), "\n".join(verdict), *map(_table, layer_tables(run, grids))])


def as_json(run: Run) -> str:
    grids = grids_of(run)
    steps = account.sampled_steps(grids)
    content = {
        "path": run.path,
        "state": run._meta.get("state"),
        "steps": len(steps),
        "last_step": steps[-1] if steps else None,
        "dropped_rows": run._meta.get("dropped_rows", 0),
        "findings": account.findings(run),
        "checks": run._meta.get("checks", []),
        "layers": [
            {"kind": table.grid.kind} | _record(layer)
            for table in layer_tables(run, grids)
            for layer in table.layers
        ],
    }
    return json.dumps(content, indent=2, allow_nan=False)


def _record(layer: Layer) -> dict[str, Any]:
    """JSON has no NaN or inf, and null already means that nothing was measured."""
    record = layer._asdict() | {"findings": list(layer.findings)}
    return {
        key: spelled(value) if isinstance(value, float) and not math.isfinite(value) else value
        for key, value in record.items()
    }


def _table(table: LayerTable) -> str:
    low, high = log_range(table.backbone_medians, fewest_decades=4)
    with_ratio = table.has_ratios
    titles = ["first", "median", "last", "largest", *["update/weight"] * with_ratio]
    rows = [[f"{table.subject} RMS", "status", *titles, "median (log)", ""]]
    for layer in table.layers:
        share = (math.log10(layer.median) - low) / (high - low) if layer.median else None
        bar = "" if share is None else "#" * min(max(math.ceil(share * _BAR), 1), _BAR)
        rules = f"<- {', '.join(layer.findings)}" if layer.findings else ""
        rows.append([layer.name, layer.status, *map(figure, layer.figures(with_ratio)), bar, rules])
    return columns(rows, "<<" + ">" * len(titles) + "<<")
