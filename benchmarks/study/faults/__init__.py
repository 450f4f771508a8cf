"""Faults that can be planted into any LightningModule."""

from . import flow, loss, nonfinite, updates
from .base import Fault

__all__ = ["FAULTS", "Fault"]

FAULTS = {
    kind.name: kind
    for kind in (
        nonfinite.InForward,
        nonfinite.InBackward,
        nonfinite.InBatch,
        nonfinite.InOptimizer,
        flow.Detached,
        flow.Rounded,
        updates.LeftOut,
        updates.Unregistered,
        updates.ZeroRate,
        updates.TinyRate,
        updates.PutBack,
        updates.ClearedEarly,
        updates.NeverCleared,
        flow.Vanishing,
        loss.Runaway,
        loss.Spike,
    )
}
