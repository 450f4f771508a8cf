"""A summary of each parameter group of the optimizers."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..schema import PARAMETER_KINDS, Group
from .layers import LayerTable
from .roles import middle
from .samples import Samples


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


def group_table(
    groups: Sequence[GroupSummary],
) -> tuple[list[str], list[tuple[str, int, list[float | None]]]]:
    """The titles of the columns, and each group's label, tensors and figures."""
    titles = ["Optimizer group", "tensors", "largest lr", "last lr", "grad RMS"]
    if any(group.update_rms is not None for group in groups):
        titles += ["update RMS", "update/weight"]
    is_several = len({group.optimizer for group in groups}) > 1
    rows = []
    for group in groups:
        label = f"optimizer {group.optimizer}, {group.name}" if is_several else group.name
        figures = [group.largest_lr, group.last_lr, group.grad_rms, group.update_rms, group.update_ratio]
        rows.append((label, group.tensors, figures[: len(titles) - 2]))
    return titles, rows


def group_summaries(samples: Samples, table: LayerTable | None) -> list[GroupSummary]:
    log, scalars = samples.log, samples.scalars
    members = defaultdict(list)
    for record in log.metadata.parameters:
        if record["optimizer"] is not None and record["requires_grad"]:
            members[record["optimizer"], record["group"]].append(record)
    groups = list(log.metadata.groups)
    if not groups:  # Earlier logs do not name them.
        for optimizer, group in sorted(members):
            groups.append(Group(optimizer, group, f"group {group}", f"lr_group{group}" if group else "lr"))
    kind = table.grid.kind if table else None
    layers = {layer.name: layer for layer in table.layers} if table and kind in PARAMETER_KINDS else {}
    summaries = []
    for optimizer, group, name, scalar in groups:
        records, rates = members[optimizer, group], []
        if scalar in scalars.names:
            column = scalars.finite[:, scalars.names.index(scalar)]
            if sum(other.scalar == scalar for other in groups) > 1:  # Optimizers share it, and take turns.
                column = column[np.isin(scalars.steps, samples.turns.get(optimizer, []))]
            rates = column[~np.isnan(column)].tolist()
        own = [layers[record["name"]] for record in records if record["name"] in layers]
        size = middle(layer.median for layer in own)
        summary = GroupSummary(
            name,
            optimizer,
            group,
            tensors=len(records),
            numel=sum(record["numel"] for record in records),
            largest_lr=max(rates, default=None),
            last_lr=rates[-1] if rates else None,
            grad_rms=size if kind == "grad" else None,
            update_rms=size if kind == "update" else middle(layer.update_rms for layer in own),
            update_ratio=middle(layer.update_ratio for layer in own),
        )
        summaries.append(summary)
    return summaries
