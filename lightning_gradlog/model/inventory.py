"""A model's parameters, and the only way in which a run reads their gradients."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer

from ..schema import Floats
from ..storage.parameters import Descriptions, ParameterRecords
from ..tensors import sharding, zero
from ..tensors.measure import measure, measure_norms
from ..tensors.measurement import Measurement
from ..tensors.ranks import Ranks
from ..tensors.splitting import Slab, Split, dense, slabs_of_box, slabs_of_flat
from .names import NamedParameter, walk
from .submodels import submodels

Measure = Callable[[Sequence[Tensor | None]], Measurement]


class Inventory:
    """All parameters and modules of a model at one moment. Parameters are addressed by their index.

    Attributes:
        homes: For each parameter, the optimizers that hold it, each with its group there.
        quantized: The parameters whose stored numbers are not their values.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        sharding.reshard(model)
        self.parameters, self.modules = walk(model)
        self.names = [entry.name for entry in self.parameters]
        self.tensors = [entry.tensor for entry in self.parameters]
        self._zero = zero.partitions_of(model)
        self._flat = self._zero.shards if self._zero else sharding.flat_shards(model)
        has_flat_shards = any(shard.spread.shards > 1 for shard in self._flat.values())
        self.is_sharded = has_flat_shards or any(map(sharding.is_dtensor, self.tensors))
        self.is_flattened = bool(self._flat)
        self.is_under_sharding = self.is_sharded or self.is_flattened
        self._indices = {id(tensor): index for index, tensor in enumerate(self.tensors)}
        self._per_rank = sharding.left_to_each_rank(model)
        self._lazy = [tensor for tensor in self.tensors if nn.parameter.is_lazy(tensor)]
        self.quantized = {index for index, tensor in enumerate(self.tensors) if _is_quantized(tensor)}
        self.optimizers = list(optimizers)
        self.group_counts = [len(optimizer.param_groups) for optimizer in optimizers]
        self._signature = _signature(optimizers)
        homes: dict[int, dict[int, int]] = {}
        for number, optimizer in enumerate(optimizers):
            groups = [group["params"] for group in optimizer.param_groups]
            for place, group in enumerate(self._zero.groups if self._zero else groups):
                for tensor in group:
                    homes.setdefault(id(tensor), {})[number] = place
        self.homes = [homes.get(id(tensor), {}) for tensor in self.tensors]
        self._described: tuple[object, Descriptions] | None = None

    def is_current(self, optimizers: Sequence[Optimizer]) -> bool:
        """Layers that are added or unfrozen in training show up in an optimizer; lazy ones get a shape."""
        is_same = _signature(optimizers) == self._signature
        return is_same and (not self._lazy or all(map(nn.parameter.is_lazy, self._lazy)))

    def index_of(self, tensor: Tensor) -> int | None:
        return self._indices.get(id(tensor))

    def indices_of(self, entries: Iterable[NamedParameter]) -> list[int]:
        """In model order."""
        wanted = set(entries)
        return [index for index, entry in enumerate(self.parameters) if entry in wanted]

    def shape(self, index: int) -> tuple[int, ...]:
        tensor = self.tensors[index]
        unpacked = _unpacked_shape(tensor) if index in self.quantized else None
        if unpacked:
            return unpacked
        if id(tensor) in self._flat:
            return tuple(self._flat[id(tensor)].shape)
        return (0,) if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)

    def is_matrix(self, index: int) -> bool:
        return sum(size > 1 for size in self.shape(index)) > 1 or len(self.shape(index)) == 2

    def numel(self, index: int) -> int:
        return sharding.numel(self.shape(index), self.tensors[index].dtype)

    def spread(self, index: int, tensor: Tensor | None) -> sharding.Spread:
        """How `tensor`, which is this parameter or its gradient, is spread."""
        flat = self._flat.get(id(self.tensors[index]))
        return flat.spread if flat else sharding.spread_of(tensor)

    def copies(self, index: int, ranks: Ranks) -> tuple[int, bool]:
        """How many ranks should hold the same part of this parameter, and whether this one is their first."""
        tensor = self.tensors[index]
        if sharding.is_dtensor(tensor):
            return sharding.copies_of(tensor)
        shards = ranks.size if id(tensor) in self._per_rank else self.spread(index, tensor).shards
        return ranks.size // shards, ranks.rank < shards

    def is_whole(self, index: int) -> bool:
        """Whether this rank holds all of the parameter, as a plain tensor."""
        tensor = self.tensors[index]
        return not sharding.is_dtensor(tensor) and self.spread(index, tensor).shards == 1

    def slabs(self, index: int, tensor: Tensor, own: Tensor, split: Split) -> list[Slab]:
        """`own` is this rank's piece of `tensor`, which is this parameter, its gradient or its update."""
        parameter, shape = self.tensors[index], self.shape(index)
        flat, own = self._flat.get(id(parameter)), dense(own)
        if flat and tuple(own.shape) != shape:
            return list(slabs_of_flat(own.reshape(-1), flat.start(parameter), shape, split))
        offset = sharding.offset_of(tensor, parameter, split.dim)
        return list(slabs_of_box(own, split.dim, offset, shape[split.dim] // split.number))

    def gradients(self, indices: Iterable[int]) -> list[Tensor | None]:
        if self._zero:
            return [self._zero.gradient(self.tensors[index]) for index in indices]
        return [self.tensors[index].grad for index in indices]

    def leaves(self, indices: Sequence[int]) -> dict[Tensor, dict[int, slice | None]]:
        """The tensors that a backward reaches, each with the parameters that it is or holds a span of."""
        found: dict[Tensor, dict[int, slice | None]] = {}
        for index in indices:
            tensor = self.tensors[index]
            if not tensor.requires_grad or nn.parameter.is_lazy(tensor):
                continue
            shard = self._flat.get(id(tensor))
            if shard and shard.flat is not None:
                found.setdefault(shard.flat, {})[index] = shard.span(tensor)
            else:
                found[tensor] = {index: None}
        return found

    def is_cleared(self) -> bool:
        """Whether all gradients are None or zero. This waits for the device. Flat shards do not tell."""
        gradients = [sharding.own_part(tensor.grad) for tensor in self.tensors if tensor.grad is not None]
        if self.is_flattened or measure_norms(gradients[-1:]).squares().any():  # One mostly settles it.
            return False
        return not measure_norms(gradients).squares().any()

    def weights(self, indices: Iterable[int]) -> list[Tensor | None]:
        """None for one that is quantized, or lazy and not yet made."""
        return [self._weight(index) for index in indices]

    def measure(
        self, indices: Sequence[int], tensors: Sequence[Tensor | None], ranks: Ranks, how: Measure = measure
    ) -> Measurement:
        """Start on one tensor for each of these parameters. For a sharded model, this is a collective."""
        own = how(self.own_parts(tensors))
        if not self.is_sharded or ranks.size == 1:
            return own
        return own.merged(self.replicas(indices, tensors, ranks), ranks.device)

    def own_parts(self, tensors: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        return sharding.local_parts(tensors) if self.is_sharded else tensors

    def replicas(self, indices: Sequence[int], tensors: Sequence[Tensor | None], ranks: Ranks) -> Floats:
        """How many ranks hold each part of these tensors."""
        pairs = zip(indices, tensors, strict=True)
        return np.array([ranks.size / self.spread(index, tensor).shards for index, tensor in pairs])

    def records(self, status: Sequence[str], rms: Floats, **more: Floats) -> ParameterRecords:
        """The parameter table as JSON values. `more` are further columns."""
        trainable = [tensor.requires_grad for tensor in self.tensors]
        forms = [tensor.dtype for tensor in self.tensors], trainable
        if self._described is None or self._described[0] != forms or self._lazy:
            self._described = forms, Descriptions(self._descriptions())
        states = np.where(trainable, np.array(status, dtype=str), "frozen")
        figures = {"grad_rms": np.where(np.isin(states, ("ok", "zero", "nonfinite")), rms, np.nan)} | more
        columns = {
            name: np.where(np.isfinite(values), values, np.array(None)).tolist()
            for name, values in figures.items()
        }
        return ParameterRecords(self._described[1], {"status": states.tolist()} | columns)

    def _weight(self, index: int) -> Tensor | None:
        tensor = self.tensors[index]
        if index in self.quantized or nn.parameter.is_lazy(tensor):
            return None
        return self._zero.weight(tensor) if self._zero else tensor

    def _descriptions(self) -> list[dict[str, Any]]:
        """Lists in these would busy the garbage collector."""
        parts, records = submodels(self.names, self.modules), []
        for index, entry in enumerate(self.parameters):
            optimizer, group = next(iter(self.homes[index].items()), (None, None))
            records.append(
                {
                    "name": entry.name,
                    "submodel": parts[index],
                    "shape": self.shape(index),
                    "dtype": str(entry.tensor.dtype).removeprefix("torch."),
                    "numel": self.numel(index),
                    "requires_grad": entry.tensor.requires_grad,
                    "optimizer": optimizer,
                    "group": group,
                    "aliases": tuple(entry.aliases[1:]),
                }
            )
        return records


def _signature(optimizers: Sequence[Optimizer]) -> list[tuple[int, int, int]]:
    return [
        (id(optimizer), len(group["params"]), id(group["params"][-1]) if group["params"] else 0)
        for optimizer in optimizers
        for group in optimizer.param_groups
    ]


def as_optimizers(given: Any) -> list[Optimizer]:
    if given is None:
        return []
    several = list(given) if isinstance(given, list | tuple) else [given]
    for optimizer in several:
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"`optimizer` must be a torch optimizer, not {type(optimizer).__name__}.")
    return several


def _is_quantized(parameter: Tensor) -> bool:
    """Whether its stored numbers are codes, and not its values."""
    stored = sharding.own_part(parameter)
    # bitsandbytes may pack its codes into any type, and keeps their scales in an attribute.
    if getattr(parameter, "quant_state", None) is not None:
        return True
    # torchao and quanto wrap the codes in a tensor that only poses as floats.
    if type(stored).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return True
    is_float = stored.is_floating_point() or stored.is_complex()
    return not (parameter.requires_grad or stored.is_quantized or (is_float and stored.element_size() > 1))


def _unpacked_shape(parameter: Tensor) -> tuple[int, ...] | None:
    """If the parameter's own shape is that of its packed codes."""
    shape = getattr(getattr(parameter, "quant_state", None), "shape", None)
    return None if shape is None else tuple(shape)
