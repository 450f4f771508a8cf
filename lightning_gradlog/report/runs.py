"""The table of `gradlog runs`, as text or as JSON."""

import json
import os
from typing import Any

from ..notices import counted
from .text import columns, with_nan_spelled

_TITLES = {"last_loss": "last loss", "typical_norm": "typical norm", "clipped_share": "clipped"}
_FORMATS = {"clipped_share": ".0%", "typical_norm": ".2g"}
_LONGEST_VALUE, _MOST_DIFFERENCES = 24, 6


def as_text(runs: list[dict[str, Any]], folder: str) -> str:
    keys = list(runs[0])
    differences = keys[keys.index("started") + 1 :]
    shown = ["state", "steps", "last_loss", "typical_norm", "clipped_share", *differences[:_MOST_DIFFERENCES]]
    rows = [["run", *(_TITLES.get(name, name) for name in shown), "verdict"]]
    labels = _labels([run["path"] for run in runs], folder)
    for label, run in zip(labels, map(with_nan_spelled, runs), strict=True):
        rows.append([label, *(_cell(name, run[name]) for name in shown), run["verdict"]])
    troubled = sum(bool(run["errors"] or run["warnings"]) for run in runs)
    footer = f"{counted(len(runs), 'run')}, {troubled:,} with a warning or an error."
    if len(differences) > _MOST_DIFFERENCES:
        footer += f" For all {len(differences):,} settings that differ, add --json or -o runs.xlsx."
    return columns(rows, "<<" + ">" * (len(shown) - 1) + "<") + "\n\n" + footer


def as_json(runs: list[dict[str, Any]]) -> str:
    return json.dumps(list(map(with_nan_spelled, runs)), indent=2, allow_nan=False)


def _labels(paths: list[str], folder: str) -> list[str]:
    """Each run's folder is enough, where that tells it apart and `gradlog show` finds it there."""
    relative = [path.removeprefix(folder).lstrip("/\\") or path for path in paths]
    folders = []
    for path in relative:
        parent, name = os.path.split(os.path.dirname(path))
        folders.append(parent if parent and name == "gradlog" else os.path.dirname(path))
    return folders if all(folders) and len(set(folders)) == len(folders) else relative


def _cell(name: str, value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return format(value, _FORMATS.get(name, ".4g"))
    text = f"{value:,}" if name == "steps" else str(value)
    return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"
