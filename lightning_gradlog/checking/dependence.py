"""What a prediction depends on, read off its gradient for the inputs."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..graph.walk import operation_name
from ..incidents.batches import count_rows
from ..tensors.hooks import tensors_in
from .modes import updating_norms
from .terms import Term
from .trial import Fault, NotChecked, Pass, Source, Trial, copy_of

# Operations by which code combines rows on purpose, and those that do so if they run over the rows.
_PICKING = ("Index", "Gather", "Scatter", "Flip", "Roll", "Sort", "Topk", "Sparse", "Cdist")
_REDUCING = ("Mean", "Sum", "Std", "Var", "Max", "Min", "Amax", "Amin", "Median", "Logsumexp", "Linalg")

_PLACES = (0.3, 0.65, 1.0)  # Where in a tensor to probe.
_SMALL_WEIGHT = 0.01
_FARTHEST_TARGET = 4
_FEWEST_MATCHES, _SHARE_OF_MATCHES = 8, 0.9

_BY_ACCIDENT = (
    "{mixed}, and so does the output of {layer!r}. Look there and before it for a view or reshape in place "
    "of a transpose, a missing batch_first=True, or a softmax over the wrong dimension."
)
_ON_PURPOSE = (
    "{mixed}, by way of indexing, pairs of rows or statistics of the batch. That is right for mixup, graphs "
    "and the like. Otherwise look at {layer!r} and before it."
)
_TIME_FIRST = (
    "One prediction depends on {reached} rows of the batch's first dimension, and on only one of its second. "
    "That is right if time comes first. If the examples do, look at {layer!r} and before it for a missing "
    "batch_first=True."
)


class _Shift(NamedTuple):
    """The target at each position is the source `steps` later. `rows` has the prediction for each place."""

    source: Source
    term: Term
    steps: int
    rows: Tensor
    is_time_first: bool


@contextmanager
def dependence_in(trial: Trial) -> Iterator["Dependence"]:
    """A layer that starts at zero would hide all before it, so it has small random weights meanwhile."""
    zeros = [each for each in trial.model.parameters() if each.requires_grad and not each.any()]
    with trial.with_other_values(zeros):
        for weight in zeros:
            weight.data = _SMALL_WEIGHT * torch.randn_like(weight)
        yield Dependence(trial)


class Dependence:
    """What can be learned from one pass whose inputs have gradients."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._norms = updating_norms(trial.model)
        self._shapes = [tensor.shape for _, tensor in tensors_in(trial.batch) if tensor.ndim]
        self._examples = count_rows(trial.batch)

    def mixed_examples(self) -> Fault | None:
        """A prediction depends on other examples of its batch."""
        self._require_examples()
        layers = [(name, output) for name, output in self._pass.layers if output.numel() >= self._examples]
        masks = self._supports(layers[-1][1]) if layers else []
        if not masks or layers[-1][1].numel() % self._examples:
            raise NotChecked("needs a gradient from a prediction for each example to an input")
        head, widest = layers[-1][1], max(masks, key=_rows)
        if _rows(widest) == 1:
            return None
        length = widest.shape[1]
        has_column_each = length in head.shape[:2] or len(head) == widest.numel()
        may_be_time_first = length > 1 and has_column_each and all(_rows(mask.T) == 1 for mask in masks)
        if may_be_time_first and self._shift and self._shift.is_time_first:
            return None
        has_labels = (self._examples,) in self._shapes and length != self._examples
        may_be_time_first &= not (has_labels or self._shift)
        with _without_deliberate_mixing(self._pass, self._examples):
            unexplained = self._reached(head)
        if length != self._examples and (self._examples,) * 2 in self._shapes:  # A graph's adjacency matrix.
            unexplained = 1
        with ExitStack() as stack:
            if unexplained > 1:
                stack.enter_context(_without_deliberate_mixing(self._pass, self._examples))
            first = bisect_left(layers[:-1], True, key=lambda layer: self._reached(layer[1]) > 1)
        layer, reached = layers[first][0], _rows(widest)
        if may_be_time_first:
            return Fault(_TIME_FIRST.format(reached=reached, layer=layer), "note", layer)
        mixed = f"One prediction depends on at least {reached} of the batch's {self._examples} examples"
        if unexplained > 2 or unexplained == self._examples:  # Pairs are made on purpose.
            return Fault(_BY_ACCIDENT.format(mixed=mixed, layer=layer), "warning", layer)
        return Fault(_ON_PURPOSE.format(mixed=mixed, layer=layer), "note", layer)

    def future_leak(self, draws_noise: bool) -> Fault | None:
        """A model that predicts what comes next can read it."""
        shift = self._shift
        if shift is None:
            raise NotChecked("needs one of torch's losses, with the next inputs as its targets")
        places = (shift.rows >= 0).nonzero()
        last_inputs = []
        for row, position in places[[0, len(places) // 3, len(places) // 2]].tolist():
            scores = shift.term.prediction[shift.rows[row, position]]
            (mask,) = _gradient_masks(scores.max(), [shift.source])
            positions = (mask.T if shift.is_time_first else mask)[row].nonzero()
            if len(positions):
                last_inputs.append((position, int(positions.max())))
        if not last_inputs:
            raise NotChecked("needs a gradient from a prediction to an input")
        position, last = max(last_inputs, key=lambda pair: pair[1] - pair[0])
        answer = position + shift.steps
        if last < answer:
            return None
        remark = "The step draws noise, so this may be the encoder of a VAE, which is meant to see it all. "
        return Fault(
            f"The target at position {position} is the input at position {answer}, and its prediction "
            f"depends on the inputs up to position {last}. So the model can read the answer: its loss will "
            f"fall, and it will fail when it has only the past. {remark if draws_noise else ''}Look for a "
            "missing or shifted causal mask, a bidirectional layer, or padding on both sides of a "
            "convolution.",
            "note" if draws_noise else "warning",
        )

    def ignored_input(self) -> Fault | None:
        """A way without a gradient, such as through a frozen backbone, shows if the examples are swapped."""
        seen = self._pass
        for prediction in [each.prediction for each in seen.terms] or [seen.prediction]:
            blend = (prediction * torch.rand_like(prediction)).sum()
            if any(mask.any() for mask in _gradient_masks(blend, seen.sources)):
                return None
        self._require_examples()
        passes = []
        for batch in (self._trial.batch, copy_of(self._trial.batch, self._rolled)):
            with self._trial.sandbox():
                for module in self._norms:
                    module.train()
                passes.append(self._trial.watch(batch))
        if not torch.equal(passes[0].prediction, passes[1].prediction):
            return None
        pairs = list(zip(passes[0].terms, passes[1].terms, strict=True))
        if all(torch.equal(one.target, other.target) for one, other in pairs):
            raise NotChecked("needs a gradient to an input, or one of torch's losses and targets that differ")
        if not all(torch.equal(one.prediction, other.prediction) for one, other in pairs):
            return None
        return Fault(
            "The predictions do not depend on the batch: no gradient leads from them to an input, and they "
            "stay exactly the same when the examples change places. Look for an input that is overwritten or "
            "multiplied by zero, or a ReLU or clamp that lets nothing through."
        )

    @cached_property
    def _pass(self) -> Pass:
        """BatchNorm mixes by design, so it uses its running statistics here."""
        for module in self._norms:
            module.eval()
        return self._trial.watch(traces_inputs=True)

    @cached_property
    def _shift(self) -> _Shift | None:
        """The last source that holds the targets counts: that is a decoder's, and not its encoder's."""
        for source in reversed(self._pass.sources):
            for term in self._pass.terms:
                shift = _shift_between(source, term, False) or _shift_between(source, term, True)
                if shift and shift.steps:
                    return shift
                if shift and not source.values.is_floating_point():
                    return None
        return None

    def _require_examples(self) -> None:
        if self._examples < 2:
            raise NotChecked("needs a batch of 2 or more examples, along the first dimension of its tensors")

    def _rolled(self, tensor: Tensor) -> Tensor:
        return tensor.roll(1, 0) if tensor.shape[:1] == (self._examples,) else tensor.clone()

    def _reached(self, output: Tensor) -> int:
        return max(map(_rows, self._supports(output)), default=0)

    def _supports(self, output: Tensor) -> list[Tensor]:
        """For some single elements of `output`, where each source affects them, with a row per example."""
        supports = []
        for place in _PLACES:
            element = output.flatten()[round(place * (output.numel() - 1))]
            for mask in _gradient_masks(element, self._pass.sources):
                if len(mask) == self._examples:
                    supports.append(mask)
                elif mask.shape[1] == self._examples and _rows(mask.T) == 1:
                    supports.append(mask.T)
                elif _rows(mask) == 1:  # Several views or answers of each example, in one pass.
                    supports.append(mask)
        return [mask for mask in supports if mask.any()]


def _rows(mask: Tensor) -> int:
    return int(mask.any(1).sum())


def _gradient_masks(number: Tensor, sources: Sequence[Source]) -> list[Tensor]:
    """For each source, where along its first two dimensions it affects this number."""
    handles = [source.handle for source in sources]
    gradients = torch.autograd.grad(number, handles, retain_graph=True, allow_unused=True) if handles else ()
    masks = []
    for source, gradient in zip(sources, gradients, strict=True):
        size = torch.zeros_like(source.handle) if gradient is None else gradient.abs()
        has_positions = size.ndim > 2 or (size.ndim == 2 and source.values.is_floating_point())
        size = size.reshape(len(size), size.shape[1] if has_positions else 1, -1).amax(2)
        rounding = 1e-4 if size.element_size() >= 4 else 1e-2  # As an FFT leaves where the truth is 0.
        masks.append((size > rounding * size.max()).cpu())
    return masks


def _shift_between(source: Source, term: Term, is_time_first: bool) -> _Shift | None:
    values, target = source.values, term.target
    if values.ndim not in (2, 3) or values.is_floating_point() != target.is_floating_point():
        return None
    values = values.reshape(*values.shape[:2], -1).to(target.device)
    examples, features = values.shape[int(is_time_first)], values.shape[2]
    if len(target) % (examples * features):
        return None
    rows = torch.arange(len(target), device=target.device)
    if is_time_first:
        values, rows = values.transpose(0, 1), rows.view(-1, examples, features).transpose(0, 1)
    else:
        rows = rows.view(examples, -1, features)
    # Padding that is not ignored would match at any shift.
    tells = term.counts & (target != target[term.counts].cpu().mode().values.item())
    shifts = []
    for steps in range(_FARTHEST_TARGET + 1):
        length = values.shape[1] - steps
        if length < 2 or rows.shape[1] < length - (steps == 0):
            continue
        own = rows[:, :length]
        matches = tells[own] & (target[own] == values[:, steps : steps + own.shape[1]])
        if matches.sum() >= max(_FEWEST_MATCHES, _SHARE_OF_MATCHES * int(tells[own].sum())):
            shift = _Shift(source, term, steps, own.where(matches, -1).amax(2), is_time_first)
            shifts.append((float(matches.sum() / tells[own].sum()), shift))
    return max(shifts, key=lambda pair: pair[0])[1] if shifts else None


@contextmanager
def _without_deliberate_mixing(seen: Pass, examples: int) -> Iterator[None]:
    """No gradient passes from one row to another by an operation that is written for that."""
    with ExitStack() as stack:
        for node in seen.nodes:
            name = "Index" if node in seen.batch_norms else operation_name(node)
            stack.enter_context(node.register_hook(partial(_cut, name, examples)))
        yield


def _cut(
    operation: str, examples: int, inputs: tuple[Any, ...], outputs: tuple[Any, ...]
) -> tuple[Any, ...] | None:
    """Takes the gradients of an operation's inputs and outputs, and returns the former as they should be."""
    first, result = inputs[0], outputs[0]
    if operation.startswith(_PICKING) or (operation == "Unbind" and len(outputs) == examples):
        return tuple(map(_zeros, inputs))
    if result is None:
        return None
    # A layer has its weight on the right. With the examples there, the product sums over them.
    if operation in ("Mm", "Addmm") or (operation == "Bmm" and len(result) == 1):
        return (*inputs[:-1], _zeros(inputs[-1]))
    is_reduction = operation.startswith(_REDUCING) and first is not None and result.numel() < first.numel()
    if is_reduction and (result.shape[:1] != first.shape[:1] or result.shape == first.shape[1:]):
        return tuple(map(_zeros, inputs))
    return None


def _zeros(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else torch.zeros_like(gradient)
