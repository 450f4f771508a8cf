"""Whole tensors, put together from calls and ranks for `save_tensors`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import sharding
from .activations import Activations, Key
from .ranks import Ranks
from .targets import Targets


class Piece(NamedTuple):
    """A CPU copy of a tensor or of part of it. Flat shards come with the `shape` of the whole."""

    kind: str
    name: str
    tensor: Tensor
    shape: tuple[int, ...] | None = None


def parameter_pieces(
    kind: str,
    targets: Targets,
    ranks: Ranks,
    indices: Sequence[int],
    tensors: Sequence[Any],
    divisor: float = 1,
) -> dict[int, Piece]:
    """Copy the tensor of each parameter that is saved, on the ranks whose copy is needed. A collective."""
    inventory, pieces = targets.inventory, {}
    for index, tensor in zip(indices, tensors, strict=True):
        if index not in targets.saved_indices or tensor is None:
            continue
        is_flat = inventory.is_flattened and not sharding.is_dtensor(tensor)
        shards = inventory.spread(index, tensor).shards if is_flat else 1
        whole = tensor.detach().full_tensor() if sharding.is_dtensor(tensor) else tensor.detach()
        if ranks.rank < shards:  # The first ranks hold one of each shard, in order.
            copy = _divided(whole.to("cpu", copy=True), divisor)
            pieces[index] = Piece(
                kind, inventory.names[index], copy, inventory.shape(index) if is_flat else None
            )
    return pieces


def activation_pieces(
    tensors: Mapping[Key, Sequence[Tensor]], activations: Activations, ranks: Ranks, divisor: float
) -> list[Piece]:
    """Nothing tells along which axis a tensor-parallel activation is split, so its parts stay apart."""
    return [
        Piece(
            key.kind,
            f"{key.name}@tp{ranks.rank_in_batch}" if activations.is_split(key) else key.name,
            _divided(tensor, divisor if key.kind == "output_grad" else 1),
        )
        for key, calls in tensors.items()
        if activations.is_split(key) or ranks.rank_in_batch == 0
        for tensor in calls
    ]


def assemble(pieces: Iterable[Piece]) -> dict[str, dict[str, Tensor]]:
    """Calls and ranks are joined along the first axis, or become `name#2` and so on if shapes differ."""
    groups = defaultdict(list)
    for piece in pieces:
        groups[piece.kind, piece.name, piece.shape].append(piece.tensor)
    saved: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for (kind, name, shape), tensors in groups.items():
        if shape is not None:
            tensors = [torch.cat([tensor.reshape(-1) for tensor in tensors]).view(shape)]
        elif len(tensors) > 1 and len({tensor.shape[1:] for tensor in tensors}) == 1:
            tensors = [torch.cat([torch.atleast_1d(tensor) for tensor in tensors])]
        saved[kind] |= {f"{name}#{n}" if n > 1 else name: tensor for n, tensor in enumerate(tensors, 1)}
    return dict(saved)


def _divided(tensor: Tensor, divisor: float) -> Tensor:
    """In float32 at least: unscaled, a float16 gradient would underflow."""
    return tensor if divisor == 1 else tensor.to(torch.promote_types(tensor.dtype, torch.float32)) / divisor
