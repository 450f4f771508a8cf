"""What tells a run from the others of a sweep, as flat JSON values."""

import math
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from numbers import Integral, Real
from typing import Any

from torch.optim import Optimizer

_MOST, _LONGEST, _DEEPEST = 500, 200, 5


def flattened(values: object) -> dict[str, Any]:
    """Nested keys are joined with dots. Modules, tensors and other objects are left out."""
    return dict(islice(_entries(values, "", 0), _MOST))


def of_optimizers(optimizers: Sequence[Optimizer]) -> dict[str, Any]:
    """Also for a module that saves no hyper-parameters. A scheduler keeps the full rate in `initial_lr`."""
    found: dict[str, Any] = {}
    for number, optimizer in enumerate(optimizers):
        key = f"optimizer{number or ''}"
        found[key] = type(optimizer).__name__
        for index, group in enumerate(optimizer.param_groups):
            own = {"lr": group.get("initial_lr", group.get("lr")), "weight_decay": group.get("weight_decay")}
            found[f"{key}.{group.get('name', index)}" if len(optimizer.param_groups) > 1 else f"{key}."] = own
    return flattened(found)


def _entries(value: Any, key: str, depth: int) -> Iterator[tuple[str, Any]]:
    value = vars(value) if isinstance(value, Namespace) else value
    if isinstance(value, Mapping):
        for name in value if depth < _DEEPEST else ():
            try:
                inner = value[name]
            except Exception:  # A configuration may have a value that is missing or cannot be resolved.
                continue
            yield from _entries(inner, f"{key.rstrip('.')}.{name}" if key else str(name), depth + 1)
    elif value is None or isinstance(value, bool):
        yield key, value
    elif isinstance(value, Real):
        yield (
            key,
            int(value)
            if isinstance(value, Integral)
            else float(value)
            if math.isfinite(value)
            else str(value),
        )
    elif isinstance(value, str) or (
        isinstance(value, Sequence) and all(isinstance(v, str | Real) for v in value)
    ):
        yield key, str(value)[:_LONGEST]
