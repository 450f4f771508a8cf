"""Where NaN or inf began."""

import math
import re
import traceback
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from ...diagnosis.evidence import Origin
from ...diagnosis.words import as_modules
from ...graph.forward_nan import find_forward_nan
from ...graph.replay import replay
from ...model.inventory import Inventory
from ...notices import NonFiniteError, listed
from ...step.signal import Signal
from ...step.step import Step
from ...tensors import devices, sharding
from ...tensors.hooks import tensors_in
from ...tensors.measure import measure, measure_norms
from ...tensors.measurement import Measurement
from ...tensors.moments import NONFINITE
from ...tensors.sandbox import RandomState, sandbox

T = TypeVar("T")

_SMALLEST_FLOAT16 = 6e-8


def is_about_nan(error: BaseException) -> bool:
    """Whether the model, and not this library, has raised an error that speaks of NaN."""
    is_the_models = isinstance(error, Exception) and not isinstance(error, NonFiniteError | Warning)
    return is_the_models and re.search(r"\b(nan|NaNs?|invalid values)\b", str(error)) is not None


class NanOrigin(Signal):
    """A search for the cause of a step's NaN: in the weights, the batch, the forward and the backward.

    Backward frees what a forward NaN is traced by, so each loss is looked at before its backward. On an
    accelerator that means waiting, which only some options do.
    """

    every_step = True
    _forward: Origin | None = None
    _random_state: RandomState | None = None
    _is_window_spoiled = False
    _masks: frozenset[str] = frozenset()  # Parts of the batch that have held NaN or inf and done no harm.

    def start_window(self) -> None:
        self._is_window_spoiled = False

    def before_forward(self, may_be_due: bool) -> None:
        if self._may_replay:
            self._random_state = RandomState.now(self.loop.device())

    def before_backward(self, loss: Tensor) -> None:
        may_look = devices.is_host(loss.device) or self.options.waits
        if self._is_window_spoiled or not (may_look and self.options.guard and loss.numel() == 1):
            return
        if math.isfinite(sharding.own_part(loss).item()):
            self._forward = None
            return
        self._is_window_spoiled = True
        # Of a run of such losses, the first tells most, unless that step is skipped and leaves nothing.
        if self._forward is None or self.options.on_nonfinite == "skip":
            self._forward = self._in_forward(loss)

    def before_update(self, step: Step) -> None:
        """When a late step is judged, its batch and its weights are gone. So the batch is measured now."""
        if not step.is_late:
            return
        measured = _if_possible(self._measure_batch, measure_norms)
        paths, norms = measured or ([], measure_norms([]))

        def finish() -> None:
            spoiled = list(compress(paths, ~np.isfinite(norms.squares())))
            if not (step.totals.has_nonfinite or step.totals.skipped):
                self._masks = self._masks.union(spoiled)
                return
            origin = _batch_origin([f"some in batch{path}" for path in spoiled if path not in self._masks])
            advice = _about_eps(step.inventory, step.trainable_indices)
            step.evidence.origin = origin or Origin("late", advice=advice)

        step.when_ready(finish, norms)

    def examine(self, step: Step) -> None:
        step.evidence.origin = self._search(step.first_nan_output)

    def explain(self, error: BaseException) -> Origin | None:
        """For an exception within the forward, whose frames still hold the tensors and their graph."""
        for frame, _ in traceback.walk_tb(error.__traceback__):
            for value in frame.f_locals.values():
                if isinstance(value, Tensor) and value.grad_fn is not None and value.isnan().any():
                    self._forward = self._in_forward(value)
                    return self._search(None)
        return self._search(None)

    def _search(self, nan_output: str | None) -> Origin | None:
        """For a sharded model, this is a collective."""
        origin = self._in_weights() or self._forward or _if_possible(self._in_batch)
        if nan_output and not (origin and origin.detail):
            detail = f"where the output of {nan_output!r} is the first to hold it"
            origin = Origin("forward", nan_output, detail)
        if self._may_replay and (origin is None or origin.phase != "weights"):
            return _if_possible(self._replay) or origin
        return origin

    @property
    def _may_replay(self) -> bool:
        return self.options.on_nonfinite != "warn" and self.loop.replay is not None

    def _in_forward(self, result: Tensor) -> Origin:
        traced = _if_possible(find_forward_nan, result, self.selection.inventory)
        origin, is_sure = traced or (Origin("forward"), False)
        return origin if is_sure else _if_possible(self._in_batch) or origin

    def _measure_batch(self, how: Callable[[list[Tensor]], Measurement]) -> tuple[list[str], Measurement]:
        floats = {path: each for path, each in tensors_in(self.loop.batch()) if each.is_floating_point()}
        return list(floats), how([sharding.own_part(each) for each in floats.values()])

    def _in_batch(self) -> Origin | None:
        paths, measurement = self._measure_batch(measure)
        counts = zip(paths, measurement.table[:, NONFINITE].tolist(), strict=True)
        return _batch_origin([f"{count:,.0f} in batch{path}" for path, count in counts if count])

    def _in_weights(self) -> Origin | None:
        inventory = self.selection.inventory
        # A frozen parameter may be a mask, which holds -inf by design.
        indices = [index for index, tensor in enumerate(inventory.tensors) if tensor.requires_grad]
        table = inventory.measure(indices, inventory.weights(indices), self.loop.ranks).table
        bad = list(compress(indices, table[:, NONFINITE]))
        if not bad:
            return None
        names, advice = [inventory.names[index] for index in bad], _about_eps(inventory, bad[:1])
        return Origin("weights", names[0], f"in {listed(as_modules(names, inventory.names))}", advice)

    def _replay(self) -> Origin | None:
        if not (self._random_state and self.loop.replay):
            return None
        with sandbox(self.loop.model, self.loop.device(), self._random_state, weights=True):
            return replay(self.loop.replay, self.selection.inventory)


def _if_possible(search: Callable[..., T | None], *arguments: Any) -> T | None:
    """This signal has a collective, and so cannot be given up. A search that fails just finds nothing."""
    try:
        return search(*arguments)
    except Exception:  # A batch or a graph may hold tensors of any kind.
        return None


def _batch_origin(places: list[str]) -> Origin | None:
    return Origin("batch", detail=", ".join(places[:3])) if places else None


def _about_eps(inventory: Inventory, indices: Sequence[int]) -> str:
    """Advice, if the optimizer of one of these weights can divide by zero."""
    for index, weight in zip(indices, inventory.weights(indices), strict=True):
        for number, place in inventory.homes[index].items():
            eps = inventory.optimizers[number].param_groups[place].get("eps")
            is_too_small = isinstance(eps, float) and eps < _SMALLEST_FLOAT16
            if is_too_small and weight is not None and weight.dtype is torch.float16:
                return f"Its eps of {eps:g} is zero in float16: use 1e-4, mixed precision or bfloat16."
    return ""
