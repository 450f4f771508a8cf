"""`watch_losses`: the gradient of each term of a loss, and how the terms agree."""

from collections import defaultdict
from collections.abc import Mapping
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..graph.extra_backward import ExtraBackward, NoExtraBackward
from ..graph.walk import scalar_functions
from ..notices import warn
from ..options import Options
from ..schema import LOSSES, Records
from ..step.loop import Loop
from ..step.signal import Signal
from ..step.step import Step
from ..tensors.hooks import untraced
from ..tensors.measure import measure, measure_products
from ..tensors.moments import SUM
from ..tensors.pending import fetch
from ..tensors.scaling import loss_scale

# By the name of a term, and then by the index of a parameter.
Gradients = dict[str, dict[int, Tensor]]

_listening: list["RivalLosses"] = []
_compiled = {"call": False}


def watch_losses(**terms: Tensor | float) -> None:
    """Record how large the gradient of each term of a loss is, and whether the terms pull the same way.

    Call it before the backward, with each term weighted as it enters the loss. In a sampled step, each term
    costs a backward and a copy of the selected gradients. In other steps, this does nothing.

    Example:
        >>> watch_losses(seg=seg_loss, depth=0.5 * depth_loss)
    """
    for name, term in terms.items():
        if not (term.numel() == 1 if isinstance(term, Tensor) else isinstance(term, Real)):
            what = f"has the shape {tuple(term.shape)}" if isinstance(term, Tensor) else f"is {term!r:.80}"
            raise TypeError(
                f"`watch_losses` takes single numbers, and {name!r} {what}. Reduce it with .mean()."
            )
    if torch.compiler.is_compiling():  # Leaving the graph could change the training, or end it.
        _compiled["call"] = True
    elif _listening:
        _tell(terms)


@untraced
def _tell(terms: Mapping[str, Tensor | float]) -> None:
    for signal in list(_listening):
        signal.take(terms)


class RivalLosses(Signal):
    """It sums each term's gradient over micro-batches and ranks, as the step's own gradient is summed."""

    def __init__(self, options: Options, loop: Loop) -> None:
        super().__init__(options, loop)
        self._extra = ExtraBackward(loop.model)
        self._waiting: list[tuple[set[Any], Gradients]] = []  # Calls whose loss has had no backward yet.
        self._gradients: Gradients = defaultdict(dict)
        self._obstacle: str | None = None
        self._had_backward = self._was_called = self._has_logged = self._has_given_up = False

    def start_window(self) -> None:
        self._gradients, self._had_backward = defaultdict(dict), False

    def before_forward(self, may_be_due: bool) -> None:
        _compiled["call"] = False
        if self in _listening:
            _listening.remove(self)
        if may_be_due and not self._obstacle:
            _listening.append(self)

    def take(self, terms: Mapping[str, Tensor | float]) -> None:
        """This runs within the user's step, which it must not harm."""
        if not (torch.is_grad_enabled() and self.loop.is_in_step()):
            return
        self._was_called = True
        losses = {
            name: term for name, term in terms.items() if isinstance(term, Tensor) and term.requires_grad
        }
        try:
            functions = scalar_functions(losses.values()) if self.loop.is_manual else set()
            self._waiting.append((functions, self._gradients_of(losses)))
        except Exception as error:
            is_foreseen = isinstance(error, NoExtraBackward)
            self._obstacle = str(error) if is_foreseen else f"of an error: {error!r:.200}"
            self.end_batch()

    def with_loss(self, loss: Tensor) -> None:
        """A batch may be skipped, and under manual optimization, this may be another network's loss."""
        waiting, self._waiting, self._had_backward = self._waiting, [], True
        behind = scalar_functions([loss]) if waiting and self.loop.is_manual else set()
        for functions, gradients in waiting:
            if functions and functions.isdisjoint(behind):
                self._waiting.append((functions, gradients))
            else:
                self._add(gradients)

    def before_update(self, step: Step) -> None:
        if self.loop.is_manual and not self._had_backward:  # The user has assigned the gradients.
            while self._waiting:
                self._add(self._waiting.pop()[1])
        if _compiled["call"]:
            self._obstacle = "it is called in compiled code. Call it outside the compiled function"
        if step.is_due and not self._has_given_up:
            gradients = self._gradients
            if gradients or self._obstacle:
                step.rank_flags.add("losses")
            step.when_ready(lambda: self._finish(step, gradients) if "losses" in step.rank_flags else None)

    def end_batch(self) -> None:
        self._waiting = []
        if self in _listening:
            _listening.remove(self)

    def why_silent(self, samples: int) -> str | None:
        if self._has_logged or self._has_given_up or not self._was_called:
            return None
        return (
            "`watch_losses` has logged nothing. It needs two terms that both reach a selected parameter, "
            "and then a backward."
        )

    def _gradients_of(self, terms: Mapping[str, Tensor]) -> Gradients:
        inventory = self.selection.inventory
        if inventory.is_under_sharding:
            raise NoExtraBackward("the model is sharded")
        weights = zip(self.selection.indices, inventory.weights(self.selection.indices), strict=True)
        trainable = {
            index: weight for index, weight in weights if weight is not None and weight.requires_grad
        }
        # Small float16 gradients need the loss scale here as much as in the training's own backward.
        scale = loss_scale(self.loop.scaler, self.loop.device)
        factor = (1.0 if scale is None else scale) / (self.loop.accumulation() or 1)
        losses = [term * factor for term in terms.values()] if trainable else []
        gradients: Gradients = {}
        for name, found in zip(terms, self._extra.gradients(losses, list(trainable.values())), strict=False):
            reached = zip(trainable, found, strict=True)
            gradients[name] = {index: _unscaled_copy(own, scale) for index, own in reached if own is not None}
        return gradients

    def _add(self, more: Gradients) -> None:
        for name, gradients in more.items():
            sums = self._gradients[name]
            for index, own in gradients.items():
                sums[index] = sums[index].add_(own) if index in sums else own

    def _finish(self, step: Step, gradients: Gradients) -> None:
        ranks = self.loop.ranks
        everyone = ranks.from_all((self._obstacle, {name: list(own) for name, own in gradients.items()}))
        obstacle = next((obstacle for obstacle, _ in everyone if obstacle), None)
        if obstacle:
            self._obstacle, self._has_given_up = obstacle, True
            if ranks.rank == 0:
                warn(f"`watch_losses` logs nothing, because {obstacle}.")
            return
        if ranks.size > 1:
            gradients = self._over_ranks(step, gradients, [reached for _, reached in everyone])
        rows = []
        for a, b in combinations(gradients, 2):
            shared = sorted(gradients[a].keys() & gradients[b].keys() & set(step.part.indices))
            if not shared:
                continue
            norm_a, norm_b, cosine = _compare(
                [gradients[a][index] for index in shared], [gradients[b][index] for index in shared]
            )
            if step.totals.scale is None or np.isfinite(norm_a + norm_b):
                rows.append((a, b, norm_a / ranks.size, norm_b / ranks.size, cosine))
        gradients.clear()
        if rows:
            step.rows.append(Records(LOSSES, rows))
            self._has_logged = True

    def _over_ranks(self, step: Step, own: Gradients, reached: list[dict[str, list[int]]]) -> Gradients:
        """A rank that lacks a term, or does not reach a parameter with it, adds zeros."""
        sums: Gradients = defaultdict(dict)
        for name, index in dict.fromkeys((n, i) for each in reached for n in each for i in each[n]):
            weight = step.inventory.tensors[index]
            gradient = own[name].pop(index, None)
            if gradient is None:
                gradient = torch.zeros_like(weight, dtype=torch.promote_types(weight.dtype, torch.float32))
            sums[name][index] = self.loop.ranks.summed(gradient)
        return sums


@np.errstate(all="ignore")
def _compare(left: list[Tensor], right: list[Tensor]) -> tuple[float, float, float]:
    """The norm of each, and the cosine between them."""
    of_left, of_right, products = measure(left), measure(right), measure_products(left, right)
    fetch([of_left, of_right, products])
    left_norm, right_norm = np.sqrt([of_left.squares().sum(), of_right.squares().sum()])
    return left_norm, right_norm, np.clip(products.table[:, SUM].sum() / left_norm / right_norm, -1, 1)


def _unscaled_copy(gradient: Tensor, scale: Tensor | None) -> Tensor:
    copy = gradient.to_dense().to(torch.promote_types(gradient.dtype, torch.float32), copy=True)
    return copy if scale is None else copy.div_(scale.to(copy.device))
