"""How a tensor is spread over ranks: as a DTensor, as a flat shard, or not at all."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class Spread(NamedTuple):
    """Which part of a tensor this rank holds: shard `number` of `shards`. Others may hold the same one."""

    shards: int = 1
    number: int = 0


class FlatShard(NamedTuple):
    """What flat shards no longer tell about a parameter.

    Attributes:
        flat: FSDP's parameter that holds it.
        zero_start: Under ZeRO, how many of its elements come before this rank's.
    """

    shape: torch.Size
    spread: Spread
    flat: Any = None
    zero_start: int = 0

    def start(self, parameter: Tensor) -> int:
        """How many of the parameter's elements come before this rank's."""
        if self.flat is None:
            return self.zero_start
        before = self.spread.number * int(self.flat._sharded_size.numel())
        return max(before - int(self.span(parameter).start), 0)

    def span(self, parameter: Tensor) -> slice:
        """Where the parameter lies in the whole flat one."""
        sizes, is_padding = self.flat._numels_with_padding, self.flat._is_padding_mask
        starts = [start for start, pad in zip(accumulate([0, *sizes]), is_padding, strict=False) if not pad]
        start = next(start for start, own in zip(starts, self.flat._params, strict=True) if own is parameter)
        return slice(start, start + self.shape.numel())


def loaded(module: str, name: str) -> Any:
    """A class from a module that is slow to import. If nobody has imported it, it has no instances."""
    return getattr(sys.modules.get(module), name, ())


def is_dtensor(tensor: Tensor | None) -> bool:
    return type(tensor) is not Tensor and isinstance(tensor, loaded("torch.distributed.tensor", "DTensor"))


def spread_of(tensor: Any) -> Spread:
    shards, index = 1, 0
    if is_dtensor(tensor):
        mesh = tensor.device_mesh
        for dim, placement in enumerate(tensor.placements):
            if not (placement.is_replicate() or placement.is_partial()):
                shards, index = shards * mesh.size(dim), index * mesh.size(dim) + mesh.get_local_rank(dim)
    return Spread(shards, index)


def offset_of(tensor: Any, parameter: Any, dim: int) -> int:
    """Where this rank's box of a DTensor begins. Terms of a sum do not tell, but their parameter does."""
    if not is_dtensor(tensor) or own_part(tensor).shape[dim] == tensor.shape[dim]:
        return 0
    is_partial = any(placement.is_partial() for placement in tensor.placements)
    [chunk] = (parameter if is_partial else tensor).__create_chunk_list__()
    return int(chunk.offsets[dim])


def copies_of(tensor: Any) -> tuple[int, bool]:
    """How many ranks of a DTensor's mesh hold this rank's part of it, and whether this one is their first."""
    mesh = tensor.device_mesh
    dims = [dim for dim, placement in enumerate(tensor.placements) if placement.is_replicate()]
    return prod(mesh.size(dim) for dim in dims), not any(mesh.get_local_rank(dim) for dim in dims)


def keeps_replicas_equal(model: nn.Module) -> bool:
    """Not under local SGD, or a DDP that spans only some ranks."""
    wrappers = _modules_of(model, DistributedDataParallel)
    states = [state for ddp in wrappers for _, state in getattr(ddp, "_comm_hooks", ())]
    is_local = any(hasattr(state, "start_localSGD_iter") for state in states)
    spans_all = all(ddp.process_group.size() == torch.distributed.get_world_size() for ddp in wrappers)
    return spans_all and not is_local


def left_to_each_rank(model: nn.Module) -> set[int]:
    """The `id`s of the parameters that DDP has been told to ignore."""
    return {
        id(p)
        for ddp in _modules_of(model, DistributedDataParallel)
        for name, p in ddp.module.named_parameters()
        if name in ddp.parameters_to_ignore
    }


def weight_of_term(tensor: Any) -> float:
    """What each rank must add to its term of a Partial DTensor, so that 1 is added to the whole."""
    placements = tensor.placements if is_dtensor(tensor) else ()
    sums = [dim for dim, placement in enumerate(placements) if placement.is_partial("sum")]
    return 1 / prod(tensor.device_mesh.size(dim) for dim in sums)


def local_parts(tensors: Sequence[Any]) -> list[Any]:
    """This rank's part of each tensor.

    A Partial DTensor holds only terms of a sum, which have no statistics of their own. Those are summed
    first, in one collective for all that have the same placements.
    """
    parts = list(tensors)
    partial = defaultdict(list)
    for row, tensor in enumerate(tensors):
        if is_dtensor(tensor):
            parts[row] = _awaited(own_part(tensor))
            if any(placement.is_partial() for placement in tensor.placements):
                sums = tuple(placement if placement.is_partial() else None for placement in tensor.placements)
                partial[tensor.device_mesh, sums, tensor.dtype].append(row)
        elif type(tensor) is not Tensor:
            parts[row] = _awaited(tensor)
    for (mesh, sums, _), rows in partial.items():
        from torch.distributed.tensor import DTensor, Replicate

        flat = torch.cat([parts[row].reshape(-1) for row in rows])
        terms = DTensor.from_local(
            flat, mesh, [placement or Replicate() for placement in sums], run_check=False
        )
        for row, total in zip(rows, terms.full_tensor().split([parts[r].numel() for r in rows]), strict=True):
            parts[row] = total.view(parts[row].shape)
    return parts


def _awaited(tensor: Any) -> Any:
    """The result of a collective that may still be under way."""
    pending = loaded("torch.distributed._functional_collectives", "AsyncCollectiveTensor")
    return tensor.wait() if isinstance(tensor, pending) else tensor


def is_parallel(model: nn.Module) -> bool:
    """Whether the model is one that all ranks train together."""
    wrappers = _modules_of(model, (DistributedDataParallel, _fsdp1_class(), deepspeed_class()))
    return bool(wrappers) or any(map(is_dtensor, model.parameters()))


def joins_uneven_inputs(model: nn.Module) -> bool:
    return bool(getattr(vars(model).get("_join_config"), "enable", False))


def reshard(model: nn.Module) -> None:
    """After a forward without a backward, FSDP2 leaves gathered stand-ins in place of its parameters."""
    for module in _modules_of(model, _fsdp2_class()):
        module.reshard()


def flat_shards(model: nn.Module) -> dict[int, FlatShard]:
    """By the `id` of each parameter that `FullyShardedDataParallel` has flattened."""
    found: dict[int, FlatShard] = {}
    for wrapper in _modules_of(model, _fsdp1_class()):
        # FSDP has no public way to ask for the original shapes without gathering the parameters.
        flat = wrapper._flat_param
        if flat is None:
            continue
        if flat._params is None:
            raise ValueError(
                "FSDP with use_orig_params=False fuses the layers into one flat parameter, so there are no "
                "layers to log. Pass use_orig_params=True."
            )
        group = wrapper.process_group
        spread = Spread(group.size(), group.rank())
        if wrapper.sharding_strategy.name == "NO_SHARD":
            spread = Spread()
        for parameter, shape in zip(flat._params, flat._shapes, strict=True):
            found[id(parameter)] = FlatShard(shape, spread, flat)
    return found


def tensor_parallel_group(model: nn.Module) -> Any:
    """The process group of the ranks that work on the same batch, or None if this rank has its own."""
    has_fsdp = bool(_modules_of(model, _fsdp2_class()))
    tensors: list[Any] = [parameter for parameter in model.parameters() if is_dtensor(parameter)]
    for mesh in dict.fromkeys(tensor.device_mesh for tensor in tensors):
        names = mesh.mesh_dim_names or ()
        named = [dim for dim, name in enumerate(names) if name in ("tensor_parallel", "tp")]
        dim = named[0] if named else mesh.ndim - 1
        if (named or not has_fsdp) and mesh.size(dim) > 1:
            return mesh.get_group(dim)
    return None


def own_part(tensor: Any) -> Any:
    """What this rank holds, with no collective."""
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor


def as_number(value: Tensor) -> Tensor:
    """A scalar without its graph, and complete on this rank."""
    number: Tensor = local_parts([value.detach()])[0]
    return number


def local_numel(tensor: Tensor) -> int:
    return numel([own_part(tensor).numel()], tensor.dtype)


def numel(shape: Sequence[int], dtype: torch.dtype) -> int:
    """The number of real values."""
    return prod(shape) * (2 if dtype.is_complex else 1)


def deepspeed_class() -> Any:
    return loaded("deepspeed.runtime.engine", "DeepSpeedEngine")


def _fsdp1_class() -> Any:
    return loaded("torch.distributed.fsdp", "FullyShardedDataParallel")


def _fsdp2_class() -> Any:
    return loaded("torch.distributed.fsdp", "FSDPModule")


def _modules_of(model: nn.Module, kind: Any) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, kind)]
