"""The terms of a step's gradient: what each micro-batch adds to it on each rank."""

from collections import Counter
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ..model.selection import OptimizerPart, Selection
from ..schema import Floats
from ..tensors import hooks
from ..tensors.measure import measure
from ..tensors.measurement import Measurement
from ..tensors.moments import SQUARES, SUM
from .loop import Loop

_NOT_APART = "micro-batches cannot be told apart: each must have one backward that reaches a parameter once"
_NO_ACCUMULATION = (
    "with FSDP2 or tensor parallelism, it needs a Trainer with accumulate_grad_batches of 2 or more"
)


class TermSums(NamedTuple):
    """For each parameter, sums over all terms and elements. The loss scale is still in them."""

    number: int
    sums: Floats
    squares: Floats


class Terms:
    """The terms of one window."""

    def __init__(self, selection: Selection, loop: Loop) -> None:
        self.selection, self._inventory, self._loop = selection, selection.inventory, loop

    def start_batch(self) -> None:
        pass

    def after_backward(self) -> None:
        pass

    def end_batch(self) -> None:
        pass

    def measurements(self) -> list[Measurement]:
        """What has to be fetched before `sums`."""
        raise NotImplementedError

    def sums(self, part: OptimizerPart) -> TermSums | str:
        """Or why there are none. With several ranks, this is a collective."""
        raise NotImplementedError


class HookedTerms(Terms):
    """A hook on each parameter sees a term before it is added up and averaged over ranks."""

    def __init__(self, selection: Selection, loop: Loop) -> None:
        super().__init__(selection, loop)
        self._terms: list[tuple[int, int, Measurement]] = []  # With their parameter and their batch.
        self._offered: dict[int, Measurement] = {}
        self._handles: list[RemovableHandle] = []
        self._batch, self._has_failed = 0, False

    def start_batch(self) -> None:
        self.end_batch()
        self._batch += 1
        try:
            for leaf, spans in self._inventory.leaves(self.selection.indices).items():
                offer = unserializable_hook(hooks.untraced(partial(self._offer, spans)))
                take = unserializable_hook(hooks.untraced(partial(self._take, spans)))
                self._handles += [leaf.register_hook(offer), leaf.register_post_accumulate_grad_hook(take)]
        except AttributeError:  # A private name of FSDP has moved.
            self._has_failed = True

    def end_batch(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def measurements(self) -> list[Measurement]:
        return [measurement for *_, measurement in self._terms]

    def sums(self, part: OptimizerPart) -> TermSums | str:
        rows = {index: row for row, index in enumerate(part.indices)}
        terms = [term for term in self._terms if term[0] in rows]
        table = np.zeros((len(rows) + 1, 2))
        for index, _, measurement in terms:
            table[rows[index]] += measurement.table[0, [SUM, SQUARES]]
        if not self._loop.reports_batches:  # Each backward counts as one.
            counts = set(Counter(index for index, *_ in terms).values())
            number, is_odd = max(counts, default=0), len(counts) > 1
        else:
            number = len({batch for _, batch, _ in terms})
            is_odd = len({(index, batch) for index, batch, _ in terms}) < len(terms)
        table[-1] = number, is_odd or self._has_failed
        ranks = self._loop.ranks
        if ranks.size > 1:
            table = ranks.reduce(table, dist.ReduceOp.SUM)
        if table[-1, 1]:
            return _NOT_APART
        return TermSums(round(table[-1, 0]), table[:-1, 0] / ranks.size, table[:-1, 1] / ranks.size**2)

    def _offer(self, spans: dict[int, slice | None], gradient: Tensor | None) -> None:
        """`torch.autograd.grad` gets here too, and only a true backward goes on to `_take`."""
        try:
            for index, span in spans.items():
                self._offered.pop(index, None)
                if gradient is not None and self._loop.is_in_step():
                    with hooks.hidden_from_autograd():
                        self._offered[index] = measure([gradient[span] if span else gradient])
        except Exception:  # This runs within the user's backward.
            self._has_failed = True

    def _take(self, spans: dict[int, slice | None], _: Tensor) -> None:
        for index in spans:
            if index in self._offered:
                self._terms.append((index, self._batch, self._offered.pop(index)))


class ShardedTerms(Terms):
    """DTensors are averaged over ranks in each backward. A term is how much that changes the shards."""

    def __init__(self, selection: Selection, loop: Loop) -> None:
        super().__init__(selection, loop)
        self._terms: list[Measurement] = []
        self._replicas: list[Floats] = []
        self._copies: dict[int, Tensor] = {}

    @torch.no_grad()
    def after_backward(self) -> None:
        if self._loop.is_manual or self._loop.accumulation() == 1:
            return
        indices, changes = self.selection.indices, list[Tensor | None]()
        gradients = self._inventory.gradients(indices)
        parts = self._inventory.own_parts(gradients)
        for index, part in zip(indices, parts, strict=True):
            if part is not None and index in self._copies:
                part = self._copies[index].sub_(part).neg_()
            changes.append(part)
        self._terms.append(measure(changes))
        self._replicas.append(self._inventory.replicas(indices, gradients, self._loop.ranks))
        self._copies, changes = {}, []
        self._copies = {
            index: part.to(torch.promote_types(part.dtype, torch.float32), copy=True)
            for index, part in zip(indices, parts, strict=True)
            if part is not None
        }

    def measurements(self) -> list[Measurement]:
        return self._terms

    def sums(self, part: OptimizerPart) -> TermSums | str:
        if len(self._terms) < 2:
            return _NO_ACCUMULATION
        table = np.concatenate([term.table[part.rows] for term in self._terms])
        if self._loop.ranks.size > 1:
            replicas = np.concatenate([each[part.rows] for each in self._replicas])
            table = self._loop.ranks.merge(table, replicas, extremes=False)
        table = table.reshape(len(self._terms), len(part.rows), table.shape[1])
        if not table[..., SQUARES].any(axis=1).all():
            return "the ranks' gradients are not averaged after each micro-batch"
        return TermSums(len(self._terms), table[..., SUM].sum(axis=0), table[..., SQUARES].sum(axis=0))
