"""What is to be recorded of a model, worked out once, and again when the optimizers change."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from .. import globs
from ..diagnosis.evidence import Layers
from ..schema import Mask
from ..tensors.measure import measure
from ..tensors.measurement import Measurement
from ..tensors.ranks import Ranks
from ..tensors.splitting import SplitMeasurement, measure_slabs
from .inventory import Inventory
from .patterns import Pattern, select
from .splits import How, find_splits


class OptimizerPart(NamedTuple):
    """The parameters that go with one optimizer's steps.

    Attributes:
        indices: The selected ones, in the inventory.
        rows: The same, in `Selection.indices`.
        others: Those of the optimizer that are not selected, in the inventory.
    """

    indices: list[int]
    rows: NDArray[np.intp]
    layers: Layers
    others: list[int]


class Trainable(NamedTuple):
    """Which of an optimizer's selected parameters require a gradient, and which of those it also holds."""

    flags: list[bool]
    mask: Mask
    is_applied: list[bool]


class Selection:
    """The parameters and modules that the patterns select. With `as_one`, all optimizers step together.

    Attributes:
        indices: The selected parameters, in the inventory.
        others: The optimizers' parameters that are not selected.
        modules: The modules to hook.
        splits: How some of the selected parameters are cut into parts.
        idle: A sentence for each pattern that selects nothing.
        require_any: Raises an error that says why, if nothing at all is selected.
    """

    def __init__(
        self,
        inventory: Inventory,
        include: Sequence[Pattern],
        exclude: Sequence[Pattern],
        saved: Sequence[Pattern],
        split: Mapping[str, How],
        *,
        with_modules: bool,
        as_one: bool,
    ) -> None:
        self.inventory, self._saved = inventory, saved
        everything = inventory.parameters, inventory.modules
        matches = select(*everything, include, exclude, with_modules=with_modules)
        self.require_any = matches.require_any
        self.indices = inventory.indices_of(matches.parameters)
        self.splits, uncut = find_splits(inventory, self.indices, split)
        self.idle, self.modules = matches.idle + uncut, matches.modules

        to_save = select(*everything, saved, with_modules=with_modules)
        self.saved_indices = set(self.indices).intersection(inventory.indices_of(to_save.parameters))
        self._saved_modules = {entry.name for entry in to_save.modules}
        self._hooked = {entry.name for entry in self.modules}

        optimizers = inventory.optimizers
        homes = [{0} if as_one and (home or not optimizers) else set(home) for home in inventory.homes]
        selected = set(self.indices)
        self.others = [index for index, home in enumerate(homes) if home and index not in selected]
        self.by_optimizer = [self._part(number, homes) for number in range(1 if as_one else len(optimizers))]
        self._trainable: dict[int, Trainable] = {}

    def count(self) -> int:
        """The selected parameters, without frozen ones unless the whole model is."""
        trainable = [tensor.requires_grad for tensor in self.inventory.tensors]
        return sum(trainable[index] for index in self.indices) if any(trainable) else len(self.indices)

    def trainable(self, optimizer: int) -> Trainable:
        """As of now. It is one object until that changes."""
        tensors, part = self.inventory.tensors, self.by_optimizer[optimizer]
        flags = [tensors[index].requires_grad for index in part.indices]
        if optimizer not in self._trainable or self._trainable[optimizer].flags != flags:
            mask = np.array(flags, dtype=bool)
            self._trainable[optimizer] = Trainable(flags, mask, (mask & part.layers.in_optimizer).tolist())
        return self._trainable[optimizer]

    def measure(
        self,
        indices: Sequence[int],
        tensors: Sequence[Tensor | None],
        ranks: Ranks,
        bin_unit: Tensor | float | None,
    ) -> Measurement:
        """As `Inventory.measure`, and those that are split by their parts, still in one pass over each."""
        inventory, how = self.inventory, partial(measure, bin_unit=bin_unit)
        splits = {row: self.splits[index] for row, index in enumerate(indices) if index in self.splits}
        if not splits:
            return inventory.measure(indices, tensors, ranks, how)
        rows = [row for row in range(len(indices)) if row not in splits or bin_unit is not None]
        uncut = [indices[row] for row in rows], [tensors[row] for row in rows]
        wholes = inventory.measure(*uncut, ranks, how) if rows else how([])

        indices, tensors = [indices[row] for row in splits], [tensors[row] for row in splits]
        slabs = [
            None if tensor is None or own is None else inventory.slabs(index, tensor, own, self.splits[index])
            for index, tensor, own in zip(indices, tensors, inventory.own_parts(tensors), strict=True)
        ]
        parts = measure_slabs(slabs, list(splits.values()))
        if inventory.is_sharded and ranks.size > 1:
            numbers = [split.number for split in splits.values()]
            replicas = np.repeat(inventory.replicas(indices, tensors, ranks), numbers)
            parts = parts.merged(replicas, ranks.device)
        return SplitMeasurement(wholes, rows, parts, splits)

    def is_saved(self, module: str) -> bool:
        """Whether the whole tensors of a hooked module, or of a watched name, are to be saved."""
        if module in self._hooked:
            return module in self._saved_modules
        patterns = [pattern for pattern in self._saved if not isinstance(pattern, type)]
        return any(globs.select(pattern, [module]) for pattern in patterns)

    def _part(self, number: int, homes: list[set[int]]) -> OptimizerPart:
        inventory = self.inventory
        rows = [row for row, index in enumerate(self.indices) if number in (homes[index] or {0})]
        indices = [self.indices[row] for row in rows]
        layers = Layers(
            names=[inventory.names[index] for index in indices],
            is_matrix=np.array([inventory.is_matrix(index) for index in indices], dtype=bool),
            is_lookup=np.array([self._is_lookup(index) for index in indices], dtype=bool),
            in_optimizer=np.array([bool(homes[index]) for index in indices], dtype=bool),
        )
        others = [index for index in self.others if number in homes[index]]
        return OptimizerPart(indices, np.array(rows, dtype=np.intp), layers, others)

    def _is_lookup(self, index: int) -> bool:
        holders = self.inventory.parameters[index].holders
        return all(isinstance(holder.module, nn.Embedding | nn.EmbeddingBag) for holder in holders)
