"""What is to be recorded of a model, worked out once, and again when the optimizers change."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import nn
from torch.optim import Optimizer

from .. import globs
from ..diagnosis.evidence import Layers
from ..options import Options
from ..storage.schema import MODULE_KINDS
from .parameters import Inventory
from .patterns import require_any, select


class Group(NamedTuple):
    """The parameters that go with one optimizer's steps.

    Attributes:
        indices: The selected ones, in the inventory.
        rows: The same, in `Targets.indices`.
        others: Those of the optimizer that are not selected, in the inventory.
    """

    indices: list[int]
    rows: NDArray[np.intp]
    layers: Layers
    others: list[int]


class Targets:
    """With `as_one`, all optimizers step together, and there may be none.

    Attributes:
        indices: The selected parameters, in the inventory.
        modules: The modules to tap.
        idle: A sentence for each pattern that selects nothing.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], options: Options, *, as_one: bool
    ) -> None:
        self.inventory = inventory = Inventory(model, optimizers)
        with_modules = options.tracks(*MODULE_KINDS)
        everything = inventory.parameters, inventory.modules
        selection = select(*everything, options.include, options.exclude, with_modules=with_modules)
        self._selection, self._options = selection, options
        self.idle, self.modules = selection.idle, selection.modules
        self.indices = inventory.indices_of(selection.parameters)

        saved = select(*everything, options.save_tensors, with_modules=with_modules)
        self.saved_indices = set(self.indices).intersection(inventory.indices_of(saved.parameters))
        self._saved_modules = {entry.name for entry in saved.modules}
        self._tapped = {entry.name for entry in self.modules}

        homes = [{0} if as_one and (home or not optimizers) else set(home) for home in inventory.homes]
        self.groups = [self._group(number, homes) for number in range(1 if as_one else len(optimizers))]

    def require_any(self) -> None:
        require_any(self._selection, self._options.include, self._options.exclude)

    def is_saved(self, module: str) -> bool:
        """Whether the whole tensors of a tapped module, or of a watched name, are to be saved."""
        if module in self._tapped:
            return module in self._saved_modules
        patterns = [pattern for pattern in self._options.save_tensors if not isinstance(pattern, type)]
        return any(globs.select(pattern, [module]) for pattern in patterns)

    def _group(self, number: int, homes: list[set[int]]) -> Group:
        inventory = self.inventory
        rows = [row for row, index in enumerate(self.indices) if number in (homes[index] or {0})]
        indices = [self.indices[row] for row in rows]
        layers = Layers(
            names=[inventory.names[index] for index in indices],
            is_matrix=np.array([inventory.is_matrix(index) for index in indices], dtype=bool),
            is_lookup=np.array([self._is_lookup(index) for index in indices], dtype=bool),
            in_optimizer=np.array([bool(homes[index]) for index in indices], dtype=bool),
        )
        selected = set(indices)
        others = [index for index, home in enumerate(homes) if number in home and index not in selected]
        return Group(indices, np.array(rows, dtype=np.intp), layers, others)

    def _is_lookup(self, index: int) -> bool:
        holders = self.inventory.parameters[index].holders
        return all(isinstance(holder.module, nn.Embedding | nn.EmbeddingBag) for holder in holders)
