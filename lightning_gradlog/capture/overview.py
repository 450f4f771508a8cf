"""The state of the whole model at a glance, for the parameter table of a log."""

import math
from typing import Any

from ..storage.schema import Floats
from . import moments
from .targets import Targets


class Overview:
    """Keeps the last recorded gradient of each selected parameter, and whether the others have one at all."""

    def __init__(self, targets: Targets) -> None:
        self._targets = targets
        self._table = moments.empty(len(targets.inventory.tensors))
        self._unreached: set[int] = set()
        self._sampled: set[int] = set()
        self.update_ratios: dict[str, float] = {}

    def note(self, optimizer: int, table: Floats, *, is_sample: bool) -> None:
        inventory, group = self._targets.inventory, self._targets.groups[optimizer]
        # The guard's norms stand in only until there is a sample, so that the table agrees with the rows.
        if is_sample or optimizer not in self._sampled:
            self._table[group.indices] = table[group.rows]
        if is_sample:
            self._sampled.add(optimizer)
        if is_sample and not inventory.is_flattened:  # There, a rank without a part has no gradient.
            self._unreached.difference_update(group.others)
            self._unreached.update(index for index in group.others if inventory.tensors[index].grad is None)

    def records(self) -> list[dict[str, Any]]:
        known = self._unreached.union(self._targets.indices)
        status = [
            s if i in known else "unmonitored" for i, s in enumerate(moments.status(self._table).tolist())
        ]
        records = self._targets.inventory.records(status, moments.rms(self._table))
        for record in records if self.update_ratios else ():
            ratio = self.update_ratios.get(record["name"], math.nan)
            record["update_ratio"] = ratio if math.isfinite(ratio) else None
        return records
