"""Merging moments over processes.

Whether a collective runs never depends on what one rank has seen: only on the step, the options and
the results of earlier collectives. That is why no rank can be left waiting.
"""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any, Generic, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from ..schema import Floats
from . import devices, moments, sharding
from .measurement import ALL, Measurement
from .pending import Numbers

T = TypeVar("T")
Key = TypeVar("Key", bound=Hashable)


class Ranks:
    """The processes that train one model. `merge` and `reduce` are for when there are several.

    Args:
        together: Whether all ranks of the default process group take part.
        device: This rank's own. Shards are merged there, and other collectives run there unless the CPU can.
        same_batch: The process group of the tensor-parallel ranks that share this rank's batch.
    """

    def __init__(self, together: bool, device: torch.device, same_batch: Any = None) -> None:
        self.size = dist.get_world_size() if together else 1
        self.rank = dist.get_rank() if together else 0
        self.device = device
        self._device = torch.device("cpu") if self.size == 1 or _takes_cpu_tensors() else device
        self._same_batch = same_batch
        self.per_batch: int = same_batch.size() if same_batch else 1
        self.rank_in_batch: int = same_batch.rank() if same_batch else 0

    @classmethod
    def of_model(cls, model: nn.Module) -> "Ranks":
        """For a model that no Trainer runs."""
        together = dist.is_available() and dist.is_initialized() and sharding.is_parallel(model)
        device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
        if together and device.type == "cpu" and not _takes_cpu_tensors():  # The parameters are offloaded.
            device = torch.device("cuda")
        return cls(together, device, sharding.tensor_parallel_group(model) if together else None)

    @property
    def batches(self) -> int:
        """The degree of data parallelism."""
        return self.size // self.per_batch

    def merge(self, table: Floats, copies: Floats, *, extremes: bool = True) -> Floats:
        """Merge each row of a table that is on the host, as `Measurement.merged` does, and wait for that."""
        rows, with_bins = len(table), table.shape[1] > moments.WIDTH
        own = Measurement([0] * rows, range(rows), with_bins=with_bins, has_norms_only=not extremes)
        own.add_records(ALL, table)
        return own.merged(copies, self._device).table

    def reduce(self, values: Floats, operation: Any) -> Floats:
        tensor = torch.tensor(values, dtype=torch.float64, device=self._device)
        dist.all_reduce(tensor, operation)
        return tensor.cpu().numpy()

    def start_sum(
        self, terms: Sequence[Tensor | float], weight: float, others: Sequence[Tensor | float]
    ) -> Numbers:
        """Over all ranks: the sum of their weighted terms, how many have any, and the sum of the others.

        Nothing waits for it.
        """
        sums = [(terms, weight), ([bool(terms)], 1.0), (others, 1.0)]
        on_host = [factor * sum(t for t in each if not isinstance(t, Tensor)) for each, factor in sums]
        totals = devices.upload(on_host, torch.float64, self.device)
        for place, (each, factor) in enumerate(sums):
            for term in each:
                if isinstance(term, Tensor):
                    totals[place].add_(term.to(self.device).real.reshape(()), alpha=factor)
        dist.all_reduce(totals)
        return Numbers(totals.unbind())

    def summed(self, tensor: Tensor) -> Tensor:
        """The sum of a whole tensor over ranks. The given one may be overwritten."""
        total = tensor.to(self._device).contiguous()
        dist.all_reduce(total)
        return total

    def alike_in_batch(self, table: Floats) -> "np.ndarray[Any, np.dtype[np.bool_]]":
        """For each row, whether all ranks that share this batch have the same moments."""
        mine = torch.tensor(table, dtype=torch.float64, device=self._device)
        everyone = [torch.empty_like(mine) for _ in range(self.per_batch)]
        dist.all_gather(everyone, mine, group=self._same_batch)
        tables = torch.stack(everyone).cpu().numpy()
        return np.asarray(np.isclose(tables, tables[0], rtol=1e-9, atol=0, equal_nan=True).all(axis=(0, 2)))

    def from_all(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            with self._on_our_device():
                dist.all_gather_object(values, value)
        return values

    def to_first(self, value: T) -> list[T]:
        """Every rank's value on rank 0; nothing on the others."""
        values = [value] * self.size if self.rank == 0 else None
        if self.size > 1:
            with self._on_our_device():  # Each rank's room there is that of the largest value that is sent.
                dist.gather_object(value if self.rank else None, values, dst=0)
        return [value, *values[1:]] if values else []

    def from_first(self, value: T) -> T:
        values = [value]
        if self.size > 1:
            with self._on_our_device():
                dist.broadcast_object_list(values, src=0)
        return values[0]

    def _on_our_device(self) -> AbstractContextManager[Any]:
        """NCCL sends objects from the current device, which a plain loop may have left at the first GPU."""
        return torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext()


def _takes_cpu_tensors() -> bool:
    """`get_backend` says "undefined" if the process group was made without naming one."""
    return any(pair.startswith("cpu:") for pair in dist.get_backend_config().split(","))


class SharedKeys(Generic[Key]):
    """A common order for records that not every rank has, such as those of a module that one rank skips."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._rows: dict[Key, int] = {}

    def table(self, records: Mapping[Key, Floats], *, with_bins: bool) -> tuple[list[Key], Floats]:
        """The keys that any rank has had so far, in the same order on all, and this rank's records."""
        ranks = self._ranks
        # Nearly all keys are rank 0's too. Only the rest is gathered, at a cost that grows with the ranks.
        for exchange in (ranks.from_first, lambda new: list(chain(*ranks.from_all(new)))):
            new = [key for key in records if key not in self._rows]
            if not ranks.reduce(np.array([len(new)], dtype=np.float64), dist.ReduceOp.MAX)[0]:
                break
            for key in exchange(new):
                self._rows.setdefault(key, len(self._rows))
        nothing = moments.counting(0)
        return list(self._rows), moments.stacked(
            [records.get(key, nothing) for key in self._rows], with_bins=with_bins
        )
