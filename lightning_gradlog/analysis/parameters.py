"""The parameter table, and its totals by sub-model."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..schema import PARAMETER_COLUMNS


def parameter_columns(records: Sequence[dict[str, Any]]) -> list[str]:
    has_ratio = any("update_ratio" in record for record in records)
    return [*PARAMETER_COLUMNS, "update_ratio"] if has_ratio else list(PARAMETER_COLUMNS)


def parameter_frame(records: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """The parameter table, from records as the JSON file holds them."""
    frame = pd.DataFrame(list(records), columns=parameter_columns(records))
    for column in ("shape", "aliases"):
        frame[column] = pd.Series([tuple(value) for value in frame[column]], dtype=object)
    integers = {"numel": "int64", "requires_grad": "bool", "optimizer": "Int64", "group": "Int64"}
    return frame.astype(integers | dict.fromkeys(frame.filter(["grad_rms", "update_ratio"]), "float64"))


def parameter_totals(records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A record per sub-model and a last one for the whole model."""
    # A Sequential has a sub-model per layer, and pandas would take a millisecond for each group.
    parts = defaultdict(list)
    for record in records:
        parts[record["submodel"]].append(record)
    return [{"name": name} | _totals(part) for name, part in [*parts.items(), ("(total)", records)]]


def _totals(part: Sequence[dict[str, Any]]) -> dict[str, Any]:
    measured = [p for p in part if p["status"] in ("ok", "zero", "nonfinite") and p["numel"]]
    elements = sum(p["numel"] for p in measured)
    sizes = np.array([p["grad_rms"] for p in measured], dtype=float)  # None becomes NaN.
    norm = math.hypot(*sizes * np.sqrt([p["numel"] for p in measured]))
    counts = Counter(p["status"] for p in part)
    return {
        "tensors": len(part),
        "numel": sum(p["numel"] for p in part),
        "trainable": sum(p["numel"] for p in part if p["requires_grad"]),
        "status": ", ".join(f"{n} {s}" if len(counts) > 1 else s for s, n in counts.items()),
        "grad_rms": norm / math.sqrt(elements) if elements else math.nan,
    }
