"""What a loss compares and what the first layers get, from the tensors that the graph holds for backward."""

import math
from collections.abc import Container, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from torch import Tensor

from ..diagnosis.structure import REARRANGING, reachable
from ..tensors.excerpts import is_readable
from .walk import held_tensors, operation_name, result_shape, setting, sources_of, walk_back

_PRODUCTS = frozenset(["Addmm", "Mm"])
_LAYERS = _PRODUCTS | {"Bmm", "CompiledFunction", "Convolution", "Embedding", "NativeLayerNorm"}
_MOST_LOSS_FUNCTIONS = 300

_STOCK_LOSSES = {
    **dict.fromkeys(["NllLoss", "NllLoss2D"], "nll_loss"),
    **dict.fromkeys(["BinaryCrossEntropy", "BinaryCrossEntropyWithLogits"], "binary_cross_entropy"),
    **dict.fromkeys(["MseLoss", "SmoothL1Loss", "HuberLoss"], "regression"),
}
_REDUCTIONS = ("Mean", "Sum")
_KEEPING_ORDER = frozenset(["Alias", "Squeeze", "ToCopy", "UnsafeView", "Unsqueeze", "View"])
_RANGES: dict[str, tuple[float, float]] = {"Sigmoid": (0, 1), "Softmax": (0, 1), "Tanh": (-1, 1)}
_RANGES |= dict.fromkeys(["Abs", "Exp", "Relu", "Softplus"], (0, math.inf))

# Behind these, what stands at a position of a sequence has come from that position, among others.
_KEEPING_POSITIONS = (REARRANGING - {"Expand"}) | _PRODUCTS
_KEEPING_POSITIONS |= {"Add", "Div", "Gelu", "LogSoftmax", "Mul", "NativeDropout", "Relu", "Slice", "Tanh"}
_KEEPING_POSITIONS |= {"CudnnRnn", "FusedRmsNorm", "MkldnnRnnLayer", "NativeLayerNorm"}

# For a layer: the name and the place of its input among its arguments, and the place of its weight.
_ARGUMENTS = {"Addmm": ("mat1", 1, 2), "Mm": ("self", 0, 1), "Convolution": ("input", 0, 1)}
_ARGUMENTS["MkldnnRnnLayer"] = "input", 0, 1


class Comparison(NamedTuple):
    """A term of the loss. `loss` and `is_plain` are as in `Term`, and `maker` has made the predictions.

    If the graph holds only the predictions minus the targets, or the reverse, `sign` times that `difference`
    is the former.
    """

    loss: str
    function: Any
    maker: Any
    is_plain: bool
    predictions: Tensor | None = None
    targets: Tensor | None = None
    difference: Tensor | None = None
    sign: int = 1

    @property
    def has_target_gradient(self) -> bool:
        return self.loss == "regression" and all(sources_of(self.function))


def range_of(function: Any) -> tuple[float, float]:
    return _RANGES.get(operation_name(function), (-math.inf, math.inf))


def operands_of(function: Any) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in held_tensors(function) if is_readable(tensor)}


def loss_functions(root: Any) -> list[Any]:
    """The operations after the last layers, nearest to the loss first."""
    functions = walk_back([root], lambda each: each is root or operation_name(each) not in _LAYERS)
    return list(islice(functions, _MOST_LOSS_FUNCTIONS))


def factors(functions: Sequence[Any]) -> Iterator[tuple[int, ...]]:
    """The shapes of the constants that these functions multiply or divide by."""
    for function in functions:
        if operation_name(function) in ("Div", "Mul") and not all(sources_of(function)):
            constant = operands_of(function).get("other" if sources_of(function)[0] else "self")
            if constant is not None:
                yield tuple(constant.shape)


def comparisons(functions: Sequence[Any]) -> Iterator[Comparison]:
    """Those that can be told among `loss_functions`."""
    # With this, nll_loss only picks out the logits for a cross-entropy that is written by hand.
    is_normalized_apart = any(operation_name(function) == "Logsumexp" for function in functions)
    for function in functions:
        name = operation_name(function)
        comparison = None
        if name in _STOCK_LOSSES:
            comparison = _stock_loss(function, may_be_plain=not is_normalized_apart)
        elif name in _REDUCTIONS:
            comparison = _distance(sources_of(function)[0]) or _divergence(sources_of(function)[0])
        elif name == "Log":
            comparison = _clipped_log(sources_of(function)[0])
        if comparison:
            yield comparison


def _stock_loss(function: Any, *, may_be_plain: bool) -> Comparison | None:
    held = operands_of(function)
    source = sources_of(function)[0]
    if "self" not in held or "target" not in held:
        return None
    predictions, targets = held["self"], held["target"]
    if source is None:  # The arguments are swapped.
        source, predictions, targets = sources_of(function)[1], targets, predictions
    is_plain = may_be_plain and setting(function, "reduction") != 0 and "weight" not in held
    loss = _STOCK_LOSSES[operation_name(function)]
    return Comparison(loss, function, _maker(source, REARRANGING), is_plain, predictions, targets)


def _distance(function: Any) -> Comparison | None:
    """`l1_loss`, or a squared error by hand. Both sides show only if an activation saves its result."""
    subtraction = sources_of(function)[0] if operation_name(function) in ("Abs", "Pow") else None
    if subtraction is None or operation_name(subtraction) != "Sub":
        return None
    first, second = sources_of(subtraction)
    if first is not None and second is not None:
        return None
    maker = _maker(first or second, _KEEPING_ORDER)
    difference = operands_of(function).get("self")
    result = operands_of(maker).get("result")
    if difference is None or result is None or result.numel() != difference.numel():
        return None
    predictions = result.detach().reshape(difference.shape)
    sign = 1 if second is None else -1
    return Comparison("regression", subtraction, maker, True, predictions, difference=difference, sign=sign)


def _divergence(function: Any) -> Comparison | None:
    """`kl_div` is a constant minus the product of the targets and its input."""
    if operation_name(function) != "Sub":
        return None
    constant, product = sources_of(function)
    if constant is not None or operation_name(product) != "Mul" or sources_of(product)[0] is not None:
        return None
    maker = _maker(sources_of(product)[1], REARRANGING)
    return Comparison("kl_div", function, maker, True, targets=operands_of(product).get("self"))


def _clipped_log(function: Any) -> Comparison | None:
    """The logarithm of what is clamped to just within 0 and 1, and so is taken for probabilities."""
    if operation_name(function) != "Clamp":
        return None
    low, high = setting(function, "min"), setting(function, "max")
    has_both_bounds = isinstance(low, float) and isinstance(high, float | int)
    if not (has_both_bounds and 0 < low <= 1e-3 and 0.999 <= high <= 1):
        return None
    maker = _maker(sources_of(function)[0], REARRANGING)
    return Comparison("clipped_log", function, maker, False, operands_of(function).get("self"))


def _maker(function: Any, passing: Container[str]) -> Any:
    while operation_name(function) in passing:
        function = sources_of(function)[0]
    return function


def tokens_behind(function: Any, positions: int) -> list[Tensor]:
    """The indices of the embeddings from which each of a loss's predictions is made at its own position."""

    def sources_at_the_same_position(function: Any) -> list[Any]:
        name = operation_name(function)
        if name not in _KEEPING_POSITIONS or is_shift(function):
            return []
        if name in _PRODUCTS and not positions <= (result_shape(function) or (0,))[0] <= 2 * positions:
            return []
        return [source for source, result in function.next_functions if source and result == 0]

    found: list[Tensor] = []
    for source in reachable(filter(None, sources_of(function)[:1]), sources_at_the_same_position):
        if operation_name(source) == "Embedding":
            found += operands_of(source).values()
    return found


def is_shift(function: Any) -> bool:
    return operation_name(function) == "Slice" and bool(setting(function, "start"))


def first_layers(functions: Sequence[Any]) -> Iterator[tuple[Tensor, Tensor, Any]]:
    """Of each layer whose input needs no gradient: weight, input, and any tanh or sigmoid behind it."""
    for place, function in enumerate(functions):
        if operation_name(function) not in _ARGUMENTS:
            continue
        name, of_input, of_weight = _ARGUMENTS[operation_name(function)]
        sources = sources_of(function)
        if sources[of_input] is not None or sources[of_weight] is None:
            continue
        weight = getattr(_maker(sources[of_weight], REARRANGING), "variable", None)
        given = operands_of(function).get(name)
        if weight is not None and given is not None:
            yield weight, given, _squash_behind(function, functions[place + 1 : place + 4])


def _squash_behind(layer: Any, following: Sequence[Any]) -> Any:
    for function in following:
        is_squash = operation_name(function) in ("Sigmoid", "Tanh")
        if is_squash and _maker(sources_of(function)[0], REARRANGING) is layer:
            return function
    return None
