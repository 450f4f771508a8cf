"""Whole tensors, put together from calls and ranks for `save_tensors`."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..model.selection import Selection
from ..tensors import sharding
from ..tensors.ranks import Ranks


class TensorPart(NamedTuple):
    """A CPU copy of a tensor or of part of it. Flat shards come with the `shape` of the whole."""

    kind: str
    name: str
    tensor: Tensor
    shape: tuple[int, ...] | None = None

    def divided(self, divisor: float) -> "TensorPart":
        """In float32 at least: unscaled, a float16 gradient would underflow."""
        wide = torch.promote_types(self.tensor.dtype, torch.float32)
        return self if divisor == 1 else self._replace(tensor=self.tensor.to(wide) / divisor)


def parameter_parts(
    kind: str, selection: Selection, ranks: Ranks, indices: Sequence[int], tensors: Sequence[Any]
) -> dict[int, TensorPart]:
    """Copy the tensor of each parameter that is saved, on the ranks whose copy is needed. A collective."""
    inventory, parts = selection.inventory, {}
    for index, tensor in zip(indices, tensors, strict=True):
        if index not in selection.saved_indices or tensor is None:
            continue
        is_flat = inventory.is_flattened and not sharding.is_dtensor(tensor)
        shards = inventory.spread(index, tensor).shards if is_flat else 1
        whole = tensor.detach().full_tensor() if sharding.is_dtensor(tensor) else tensor.detach()
        if ranks.rank < shards:  # The first ranks hold one of each shard, in order.
            shape = inventory.shape(index) if is_flat else None
            parts[index] = TensorPart(kind, inventory.names[index], whole.to("cpu", copy=True), shape)
    return parts


def assemble(parts: Iterable[TensorPart]) -> dict[str, dict[str, Tensor]]:
    """Calls and ranks are joined along the first axis, or become `name#2` and so on if shapes differ."""
    groups = defaultdict(list)
    for part in parts:
        groups[part.kind, part.name, part.shape].append(part.tensor)
    saved: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for (kind, name, shape), tensors in groups.items():
        if shape is not None:
            tensors = [torch.cat([tensor.reshape(-1) for tensor in tensors]).view(shape)]
        elif len(tensors) > 1 and len({tensor.shape[1:] for tensor in tensors}) == 1:
            tensors = [torch.cat([torch.atleast_1d(tensor) for tensor in tensors])]
        saved[kind] |= {f"{name}#{n}" if n > 1 else name: tensor for n, tensor in enumerate(tensors, 1)}
    return dict(saved)
