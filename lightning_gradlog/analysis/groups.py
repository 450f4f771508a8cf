"""A summary of each parameter group of the optimizers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..schema import PARAMETER_KINDS, Group
from ..storage.contents import LogContents
from .curves import turns_of
from .grid import Grid, Wide
from .layers import LayerTable
from .roles import middle


class GroupSummary(NamedTuple):
    """The rates are those at samples. The other figures are medians over the group's logged tensors."""

    name: str
    optimizer: int
    group: int
    tensors: int
    numel: int
    largest_lr: float | None
    last_lr: float | None
    grad_rms: float | None
    update_rms: float | None
    update_ratio: float | None

    @property
    def figures(self) -> tuple[float | None, ...]:
        return self[5:]


def group_labels(groups: Sequence[GroupSummary]) -> list[str]:
    is_several = len({group.optimizer for group in groups}) > 1
    return [f"optimizer {group.optimizer}, " * is_several + group.name for group in groups]


def group_summaries(
    log: LogContents, grids: dict[str, Grid], scalars: Wide, table: LayerTable | None
) -> list[GroupSummary]:
    members = defaultdict(list)
    for record in log.metadata.parameters:
        if record["optimizer"] is not None and record["requires_grad"]:
            members[record["optimizer"], record["group"]].append(record)
    # Earlier logs do not name their groups.
    groups = log.metadata.groups or [
        Group(o, g, f"group {g}", f"lr_group{g}" if g else "lr") for o, g in sorted(members)
    ]
    kind = table.grid.kind if table else None
    layers = {layer.name: layer for layer in table.layers} if table and kind in PARAMETER_KINDS else {}
    keys = "median" if kind == "grad" else "", "median" if kind == "update" else "update_rms", "update_ratio"
    turns, summaries = turns_of(log, grids), []
    for optimizer, group, name, scalar in groups:
        records, rates = members[optimizer, group], []
        if scalar in scalars.names:
            column = scalars.finite[:, scalars.names.index(scalar)]
            is_shared = sum(other.scalar == scalar for other in groups) > 1
            column = (
                column[np.isin(scalars.steps, turns.get(f"optimizer {optimizer}", []))]
                if is_shared
                else column
            )
            rates = column[~np.isnan(column)].tolist()
        own = [layers[record["name"]] for record in records if record["name"] in layers]
        figures = (middle(getattr(layer, key, None) for layer in own) for key in keys)
        numel, last = sum(record["numel"] for record in records), rates[-1] if rates else None
        summaries.append(
            GroupSummary(
                name, optimizer, group, len(records), numel, max(rates, default=None), last, *figures
            )
        )
    return summaries
