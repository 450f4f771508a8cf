"""`parameter_table`: a model's parameters, their optimizers, and whether gradients reach them."""

from collections.abc import Sequence

import pandas as pd
from torch import nn
from torch.optim import Optimizer

from ..analysis.parameters import parameter_frame, parameter_totals
from ..tensors import moments
from ..tensors.ranks import Ranks
from .inventory import Inventory, as_optimizers


def parameter_table(
    model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None = None, *, totals: bool = False
) -> pd.DataFrame:
    """A row per parameter, to see how big a model is and, after a backward, what the gradient reaches.

    A tied parameter has one row, with its other names under `aliases`. `status` is `ok`, `zero`,
    `nonfinite`, `no_grad` or `frozen`. Gradients are taken as they are, with any loss scale still in
    them. For a sharded model, call this on all ranks.

    Args:
        model: Any module, wrapped or not.
        optimizer: One or several, to fill the columns `optimizer` and `group` with their indices.
        totals: Give a row per sub-model and a last one for the whole model instead.

    Example:
        >>> loss.backward()
        >>> print(parameter_table(model, optimizer, totals=True))
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`model` must be an nn.Module, not {type(model).__name__}.")
    inventory = Inventory(model, as_optimizers(optimizer))
    everything = range(len(inventory.parameters))
    table = inventory.measure(everything, inventory.gradients(everything), Ranks.of_model(model)).table
    records = inventory.records(moments.status(table).tolist(), moments.rms(table))
    return pd.DataFrame(parameter_totals(records)) if totals else parameter_frame(records)
