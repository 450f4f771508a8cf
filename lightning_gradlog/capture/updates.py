"""What an optimizer step does to the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import sharding
from .parameters import Inventory


class Snapshot:
    """A copy of this rank's part of some weights, in float32 or wider so that differences are exact."""

    def __init__(self, inventory: Inventory, indices: Sequence[int]) -> None:
        self.inventory = inventory
        weights = inventory.weights(indices)
        self.indices = [index for index, weight in zip(indices, weights, strict=True) if weight is not None]
        with torch.no_grad():
            self._copies: list[Any] = [
                torch.empty_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
                for weight in weights
                if weight is not None
            ]
            if self._copies:
                torch._foreach_copy_(sharding.local_parts(self._copies), self._weights())

    def changes(self) -> list[Tensor]:
        """The weights as they are now, less the copy. This uses the copy up."""
        copies, self._copies = self._copies, []
        with torch.no_grad():
            if parts := sharding.local_parts(copies):
                torch._foreach_neg_(parts)
                torch._foreach_add_(parts, self._weights())
        return copies

    def _weights(self) -> list[Tensor]:
        return sharding.local_parts(self.inventory.weights(self.indices))
