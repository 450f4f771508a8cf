"""The simple gradient noise scale of McCandlish et al. (2018), in multiples of the step's batch.

A step's gradient is the sum of n terms, one for each micro-batch and rank. Let T be its squared norm, and Q
the sum of theirs. These two estimates are unbiased but noisy, so we take the ratio of their running means:

    the true gradient's squared norm:  n (T - Q) / (n - 1)
    the variance of the step's:        (n Q - T) / (n - 1)
"""

import math
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ..model.selection import OptimizerPart, Selection
from ..options import Options
from ..schema import Floats
from ..step.loop import Loop
from ..step.signal import Signal
from ..step.step import Step
from ..tensors import hooks
from ..tensors.measure import measure
from ..tensors.measurement import Measurement
from ..tensors.moments import SQUARES, SUM

_DECAY = 0.9
_ONE_TERM = (
    "it compares micro-batches or ranks, and each step has one of each. Accumulate over smaller batches"
)
_NOT_A_SUM = "the gradient is not the sum of its micro-batches'. Something clears or changes it between them"
_TOO_NOISY = (
    "the noise so far hides the true gradient, so the batch may be far too small. More samples may tell"
)
_NOT_APART = "micro-batches cannot be told apart: each must have one backward that reaches a parameter once"
_NO_ACCUMULATION = (
    "with FSDP2 or tensor parallelism, it needs a Trainer with accumulate_grad_batches of 2 or more"
)


class _Means(NamedTuple):
    """Decaying sums over the samples up to `step`. `size` is the last one's n Q."""

    step: int = -1
    signal: float = 0.0
    noise: float = 0.0
    size: float = 0.0

    def after(self, step: int, n: int, total: float, squares: float) -> "_Means":
        """A sample counts relative to the size of the one before, and a far larger one relative to its own.

        Otherwise the large gradients of the first steps, or one bad batch, would outweigh all that follows.
        """
        size = n * squares
        unit = (n - 1) * max(self.size or size, size / 4)
        signal, noise = n * (total - squares) / unit, max(size - total, 0) / unit
        return _Means(step, _DECAY * self.signal + signal, _DECAY * self.noise + noise, size)


class TermSums(NamedTuple):
    """For each parameter, sums over all terms and elements. The loss scale is still in them."""

    number: int
    sums: Floats
    squares: Floats


class Terms:
    """The terms of one step's gradient: what each micro-batch adds to it on each rank."""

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


class NoiseScale(Signal):
    """It measures each micro-batch's gradient in the steps that are sampled."""

    def __init__(self, options: Options, loop: Loop) -> None:
        super().__init__(options, loop)
        self._means: dict[int, _Means] = {}
        self._terms: Terms | None = None
        self._obstacle: str | None = "no sample has had finite gradients"

    @property
    def is_wanted(self) -> bool:
        return "noise_scale" in self.options.stats

    def start_window(self) -> None:
        self.end_batch()
        self._terms = None

    def before_forward(self, may_be_due: bool) -> None:
        selection = self.selection
        if may_be_due and not (self._terms and self._terms.selection is selection):
            self.end_batch()
            inventory = selection.inventory
            has_dtensors = inventory.is_sharded and not inventory.is_flattened
            self._terms = (ShardedTerms if has_dtensors else HookedTerms)(selection, self.loop)
        if self._terms:
            self._terms.start_batch()

    def after_backward(self) -> None:
        if self._terms:
            self._terms.after_backward()

    def before_update(self, step: Step) -> None:
        terms = self._terms
        # At a plain loop's first step, the selection has been made anew, now with the optimizer.
        if step.is_due and terms and terms.selection.indices == step.selection.indices:
            step.when_ready(lambda: self._finish(step, terms.sums(step.part)), *terms.measurements())

    def end_batch(self) -> None:
        if self._terms:
            self._terms.end_batch()

    def close(self) -> None:
        self.start_window()

    def state(self) -> Any:
        return [[optimizer, *means] for optimizer, means in self._means.items()]

    def restore(self, state: Any) -> None:
        self._means = {optimizer: _Means(*means) for optimizer, *means in state}

    def why_silent(self, samples: int) -> str | None:
        return self._obstacle and f"There is no `noise_scale`, because {self._obstacle}."

    def _finish(self, step: Step, terms: TermSums | str) -> None:
        seen = step.observation
        if seen.skipped or not 0 < seen.total_norm < math.inf:
            return None
        if isinstance(terms, str) or terms.number < 2:
            return self._note(terms if isinstance(terms, str) else _ONE_TERM)
        scale, n = seen.scale or 1.0, terms.number
        whole = step.reading.table[step.part.rows[seen.applied]]
        squares, sums = float(terms.squares[seen.applied].sum()) / scale**2, terms.sums[seen.applied] / scale
        # The sum of a tensor's elements is linear, and so tells whether these terms make up the gradient.
        if not np.linalg.norm(sums - whole[:, SUM]) <= 0.05 * squares**0.5 + 0.01 * np.linalg.norm(sums):
            return self._note(_NOT_A_SUM)
        means = self._means.get(step.optimizer, _Means())
        if step.number > means.step:  # A checkpoint from within a step has it already.
            self._means[step.optimizer] = means = means.after(
                step.number, n, float(whole[:, SQUARES].sum()), squares
            )
        if means.signal <= 0:
            return self._note(_TOO_NOISY)
        step.scalars["noise_scale"], self._obstacle = means.noise / means.signal, None
        return None

    def _note(self, obstacle: str) -> None:
        self._obstacle = self._obstacle and obstacle
