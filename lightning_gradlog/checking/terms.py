"""The terms of the loss, and what a model that knows nothing would get from them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..graph import operands
from ..graph.walk import operation_name, setting

# By the name of their operation in the graph.
_LOSSES: dict[str, Callable[..., Tensor]] = {
    "NllLoss": F.nll_loss,
    "NllLoss2D": F.nll_loss,
    "BinaryCrossEntropy": F.binary_cross_entropy,
    "BinaryCrossEntropyWithLogits": F.binary_cross_entropy_with_logits,
    "MseLoss": F.mse_loss,
    "SmoothL1Loss": F.smooth_l1_loss,
    "HuberLoss": F.huber_loss,
}
_ON_BITS = (F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_MOST_CANDIDATES = 4  # For each row of a contrastive loss, such as other views and hard negatives.


class FirstLoss(NamedTuple):
    """The mean value of one of torch's losses, and what a guess would get.

    Attributes:
        may_be_meant: It compares the batch's examples with each other, or is high only by a margin.
    """

    function: str
    value: float
    chance: float
    may_be_meant: bool = False
    is_regression: bool = False


@dataclass
class Term:
    """One of torch's losses. `prediction` has a row for each element of the flat `target`.

    Attributes:
        counts: Which elements of the target are not ignored.
        is_plain: Otherwise the caller may yet mask or weigh the result.
    """

    function: Callable[..., Tensor]
    prediction: Tensor
    target: Tensor
    counts: Tensor
    is_plain: bool

    @torch.no_grad()
    def value(self) -> float:
        """The mean, without weights or smoothing."""
        prediction, target = self.prediction[self.counts].float(), self.target[self.counts]
        if self.function is F.nll_loss:
            return float(self.function(prediction, target))
        return float(self.function(prediction[:, 0], target.float()))

    def constant(self) -> float:
        """The loss of the best prediction that is the same for all targets."""
        target = self.target[self.counts]
        if self.function is F.nll_loss:
            shares = target.unique(return_counts=True)[1] / len(target)
            return float(torch.special.entr(shares).sum())
        target = target.float()
        if self.function in _ON_BITS:
            return float(torch.special.entr(target.mean()) + torch.special.entr(1 - target.mean()))
        guesses = target.mean(), target.median()
        return min(float(self.function(guess.expand_as(target), target)) for guess in guesses)

    @torch.no_grad()
    def against_chance(self) -> FirstLoss:
        value = self.value()
        if self.function in _ON_BITS:
            return FirstLoss("binary cross-entropy", value, math.log(2))
        if self.function is not F.nll_loss:
            name = self.function.__name__
            return FirstLoss(name, value, self.constant(), may_be_meant=True, is_regression=True)
        scores, target = self.prediction[self.counts].float(), self.target[self.counts]
        rows, classes = scores.shape
        is_contrastive = len(target.unique()) == rows and classes <= _MOST_CANDIDATES * rows
        of_any_class = -float(scores.median(1).values.mean())
        has_margin = of_any_class < value / 2
        return FirstLoss("cross-entropy", value, math.log(classes), is_contrastive or has_margin)


def terms_of(loss: Tensor) -> list[Term]:
    """Those in which some target counts, nearest to the loss first."""
    terms = []
    for comparison in operands.comparisons(operands.loss_functions(loss.grad_fn)):
        function = _LOSSES.get(operation_name(comparison.function))
        prediction, target = comparison.predictions, comparison.targets
        if function is None or prediction is None or target is None or not prediction.ndim:
            continue
        target = target.detach().flatten()
        counts = torch.ones_like(target, dtype=torch.bool)
        if function is F.nll_loss:
            prediction = prediction.movedim(min(1, prediction.ndim - 1), -1)
            counts = target != setting(comparison.function, "ignore_index")
        if counts.any():
            rows = prediction.reshape(len(target), -1)
            terms.append(Term(function, rows, target, counts, comparison.is_plain))
    return terms
