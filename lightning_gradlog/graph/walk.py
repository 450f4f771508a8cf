"""Walking the autograd graph behind a tensor. The private names of its nodes are all here.

torch has no public way to ask a node for its place in the forward pass (`_sequence_nr`), for the shape of
its result (`_input_metadata`) or for what it saved without unpacking it (`_raw_saved_*`).
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import cache
from math import prod
from typing import Any

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from ..diagnosis.structure import reachable
from .nodes import Saved, Shape

_RAW_SAVED = "_raw_saved_"


def sources_of(function: Any) -> list[Any]:
    """For each argument, the function that has made it, or None if it needs no gradient."""
    return [source for source, _ in function.next_functions]


def walk_back(roots: Iterable[Any], passes: Callable[[Any], bool] = lambda _: True) -> Iterator[Any]:
    """The backward functions of operations, nearest to the roots first, as far as each `passes`."""

    def counts(function: Any) -> bool:
        return function is not None and operation_name(function) != "AccumulateGrad" and passes(function)

    return reachable(filter(counts, roots), lambda function: filter(counts, sources_of(function)))


def functions_behind(roots: Iterable[Any]) -> list[Any]:
    """All of them, in the order of the forward pass."""
    return sorted(walk_back(roots), key=lambda function: function._sequence_nr())


def scalar_functions(losses: Iterable[Tensor]) -> set[Any]:
    """The operations on single numbers that lead to these losses, back to where tensors were reduced."""
    roots = [loss.grad_fn for loss in losses]
    return set(walk_back(roots, lambda function: prod(result_shape(function) or ()) == 1))


def operation_name(function: Any) -> str:
    return _plain_name(function.name())


@cache
def _plain_name(name: str) -> str:
    return re.sub(r"^torch::autograd::|Backward\d*$", "", name)


def result_shape(function: Any) -> Shape:
    try:
        (result,) = function._input_metadata
        return tuple(result.shape)
    except (ValueError, RuntimeError, AttributeError):  # It has several results, or torch does not tell.
        return None


def saved_by(function: Any) -> Iterator[Saved]:
    """What a function keeps. Unpacking a tensor that a hook packed would rerun a checkpoint, so never do."""
    for name, index, slot in _slots(function):
        label = name if index is None else f"{name}[{index}]"
        if slot is None:
            yield Saved(label, "freed")
        elif not hasattr(slot, "unpack_hook"):  # Older torch does not tell whether there is a hook.
            yield Saved(label, "unknown")
        elif slot.unpack_hook is not None:
            yield Saved(label, "packed")
        elif slot.data is not None:
            yield Saved(label, "held", shape_of(slot.data))
        elif index is None and _was_freed(function, name):
            yield Saved(label, "freed")


def held_tensors(function: Any) -> Iterator[tuple[str, Tensor]]:
    """What a function keeps in plain memory, by name. This unpacks nothing."""
    for name, _, slot in _slots(function):
        if getattr(slot, "unpack_hook", True) is None and slot.data is not None:
            yield name, slot.data


def setting(function: Any, name: str) -> Any:
    """An argument that is no tensor, or None. torch gives negative whole numbers without their sign."""
    value = getattr(function, f"_saved_{name}", None)
    return value - 2**64 if isinstance(value, int) and value >= 2**63 else value


def _was_freed(function: Any, name: str) -> bool:
    """An empty slot gives None if it was never needed, and raises if backward has emptied it."""
    try:
        getattr(function, f"_saved_{name}")
    except RuntimeError:
        return True
    return False


def shape_of(tensor: Tensor) -> Shape:
    return None if nn.parameter.is_lazy(tensor) or tensor.is_nested else tuple(tensor.shape)


def why_backward_only_once(functions: list[Any]) -> str | None:
    """What in this graph an extra backward could harm, or get wrong."""
    for function in functions:
        name = operation_name(function)
        if name == "CheckpointFunction":
            return "the model has reentrant checkpointing. Use use_reentrant=False"
        if name == "CompiledFunction":
            return "a compiled backward may overwrite what it has saved"
        slots = [slot for _, _, slot in _slots(function) if slot is not None]
        if isinstance(function, BackwardCFunction) and slots:
            return f"the custom autograd function {name} may overwrite what it has saved"
        if not all(_unpacks_again(getattr(slot, "unpack_hook", None)) for slot in slots):
            return "selective checkpointing or a hook on saved tensors may give them out only once"
    return None


def _slots(function: Any) -> Iterator[tuple[str, int | None, Any]]:
    """Where a function keeps each tensor, with its name, and its index if it is one of a list."""
    for key in dir(function):
        if not key.startswith(_RAW_SAVED):
            continue
        try:
            raw = getattr(function, key)
        except RuntimeError:  # A backward has freed it.
            raw = None
        for index, slot in enumerate(raw) if isinstance(raw, tuple) else [(None, raw)]:
            yield key.removeprefix(_RAW_SAVED), index, slot


def _unpacks_again(hook: Any) -> bool:
    """True for no hook, and for those of `save_on_cpu` and of a checkpoint that recomputes everything."""
    if hook is None or getattr(hook, "__qualname__", "").startswith("save_on_cpu."):
        return True
    try:
        return isinstance(_enclosed(_enclosed(hook, "frame").recompute_fn, "recompute_context"), nullcontext)
    except (AttributeError, TypeError, ValueError):
        return False


def _enclosed(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
