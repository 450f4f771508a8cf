"""The table of `gradlog runs`, as text or as JSON."""

import json
import math
import os
from typing import Any

import pandas as pd

from ..notices import counted
from .text import columns, spelled

_TITLES = {"last_loss": "last loss", "typical_norm": "typical norm", "clipped_share": "clipped"}
_LONGEST_VALUE, _MOST_DIFFERENCES = 24, 6


def as_text(runs: pd.DataFrame, folder: str) -> str:
    differences = list(runs.columns[runs.columns.get_loc("started") + 1 :])  # type: ignore[operator]
    shown = ["state", "steps", "last_loss", "typical_norm", "clipped_share", *differences[:_MOST_DIFFERENCES]]
    rows = [["run", *(_TITLES.get(name, name) for name in shown), "verdict"]]
    for label, run in zip(_labels(list(runs["path"]), folder), _records(runs), strict=True):
        rows.append([label, *(_cell(name, run[name]) for name in shown), run["verdict"]])
    troubled = int((runs["errors"] + runs["warnings"] > 0).sum())
    lines = [f"{counted(len(runs), 'run')}, {troubled:,} with a warning or an error."]
    if rest := differences[_MOST_DIFFERENCES:]:
        lines.append(
            f"{counted(len(rest), 'more hyper-parameter')} differ. For all, add --json or -o runs.xlsx."
        )
    return columns(rows, "<<" + ">" * (len(shown) - 1) + "<") + "\n\n" + " ".join(lines)


def as_json(runs: pd.DataFrame) -> str:
    return json.dumps(_records(runs), indent=2, allow_nan=False)


def _records(runs: pd.DataFrame) -> list[dict[Any, Any]]:
    """A gap is None. The loss of a run with NaN gradients is `NaN`, and no gap."""
    records = runs.astype(object).where(runs.notna(), None).to_dict("records")
    for record in records:
        if record["last_loss"] is None and "nonfinite" in record["verdict"].split(", "):
            record["last_loss"] = math.nan
        record |= {k: spelled(v) for k, v in record.items() if isinstance(v, float) and not math.isfinite(v)}
    return records


def _labels(paths: list[str], folder: str) -> list[str]:
    """Each run's folder is enough, where that tells it apart and `gradlog show` finds it there."""
    relative = [path.removeprefix(folder).lstrip("/\\") or path for path in paths]
    folders = [os.path.dirname(path) for path in relative]
    folders = [os.path.dirname(f) or f if os.path.basename(f) == "gradlog" else f for f in folders]
    return folders if all(folders) and len(set(folders)) == len(folders) else relative


def _cell(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return (
            f"{value:.0%}"
            if name == "clipped_share"
            else f"{value:.2g}"
            if name == "typical_norm"
            else f"{value:.4g}"
        )
    text = f"{value:,}" if name == "steps" else str(value)
    return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"
