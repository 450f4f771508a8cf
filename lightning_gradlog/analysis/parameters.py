"""The parameter table, and its totals by sub-model."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ..schema import PARAMETER_COLUMNS


def parameter_frame(records: Sequence[dict[str, Any]]) -> pd.DataFrame:
    """The parameter table, from records as the JSON file holds them."""
    extra = ["update_ratio"] if any("update_ratio" in record for record in records) else []
    frame = pd.DataFrame(list(records), columns=[*PARAMETER_COLUMNS, *extra])
    for column in ("shape", "aliases"):
        frame[column] = pd.Series([tuple(value) for value in frame[column]], dtype=object)
    integers = {"numel": "int64", "requires_grad": "bool", "optimizer": "Int64", "group": "Int64"}
    return frame.astype(integers | dict.fromkeys(["grad_rms", *extra], "float64"))


def parameter_totals(parameters: pd.DataFrame) -> pd.DataFrame:
    """A row per sub-model and a last one for the whole model."""
    # Plain records: a Sequential has a sub-model per layer, and pandas takes a millisecond for each group.
    records = parameters.to_dict("records")
    parts = defaultdict(list)
    for record in records:
        parts[record["submodel"]].append(record)
    return pd.DataFrame([{"name": n} | _totals(part) for n, part in [*parts.items(), ("(total)", records)]])


def _totals(part: list[dict[Any, Any]]) -> dict[str, Any]:
    measured = [p for p in part if p["status"] in ("ok", "zero", "nonfinite") and p["numel"]]
    elements = sum(p["numel"] for p in measured)
    norm = math.hypot(*(p["grad_rms"] * math.sqrt(p["numel"]) for p in measured))
    counts = Counter(p["status"] for p in part)
    return {
        "tensors": len(part),
        "numel": sum(p["numel"] for p in part),
        "trainable": sum(p["numel"] for p in part if p["requires_grad"]),
        "status": ", ".join(f"{n} {s}" if len(counts) > 1 else s for s, n in counts.items()),
        "grad_rms": norm / math.sqrt(elements) if elements else math.nan,
    }
