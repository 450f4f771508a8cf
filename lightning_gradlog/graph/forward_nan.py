"""Finding where a forward pass made NaN or inf, from the tensors that its graph has saved for backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..diagnosis.evidence import Origin
from ..diagnosis.structure import REARRANGING, RISKY, Structure, reachable
from ..model.inventory import Inventory
from ..notices import listed
from ..tensors import sharding
from ..tensors.excerpts import is_readable
from ..tensors.hooks import hidden_from_autograd
from .structure import nodes_of
from .walk import functions_behind, held_tensors

# Operations that do not save their result, with the input that shows whether that was finite.
_DOMAINS: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    **dict.fromkeys(["Log", "Log2", "Log10"], ("self", lambda x: x <= 0)),
    **dict.fromkeys(["Acos", "Asin", "Atanh"], ("self", lambda x: x.abs() > 1)),
    "Log1P": ("self", lambda x: x <= -1),
    "Div": ("other", lambda x: x == 0),
}
# With only one operand in the graph, the other is a constant that they do not save, and may be NaN.
_BINARY = ("Add", "Sub", "Rsub", "MaskedFill", "Where", "IndexPut", "CopySlices")
_RESULTS = ("result", "result0", "output")
_SOFTMAXES = ("Softmax", "LogSoftmax", "SafeSoftmax")
_MAKING_NAN = RISKY.union(_SOFTMAXES)


@hidden_from_autograd()
def find_forward_nan(loss: Tensor, inventory: Inventory) -> tuple[Origin, bool]:
    """Before the backward of a loss that is not finite. Also says whether finite values surely made it."""
    functions = functions_behind([loss.grad_fn])
    structure = Structure(nodes_of(functions, inventory)[0])
    finite, infinite, broken, entering = _states(functions, structure)
    place = min(broken | entering.keys(), default=len(functions) - 1)
    known = finite | infinite
    while True:
        node = structure.nodes[place]
        region = set(reachable([place], lambda each: set(structure.nodes[each].sources) - known))
        bad_inputs = infinite & {source for each in region for source in structure.nodes[each].sources}
        # A mask puts -inf into a softmax on purpose. Elsewhere, follow it to where it was made.
        if not bad_inputs or node.operation in _SOFTMAXES:
            if place not in broken and len(region) > 1 and structure.only_scales_loss(place):
                region.remove(place)
            return _origin(structure, max(region), region, entering.get(place))
        place = min(bad_inputs)


def _states(
    functions: list[Any], structure: Structure
) -> tuple[set[int], set[int], set[int], dict[int, str]]:
    """The nodes whose results are known to be finite, to hold -inf, and to hold NaN or inf.

    Last come those that take NaN or inf from outside the graph, with the name of that argument.
    """
    places = {function: place for place, function in enumerate(functions)}
    finite, infinite, broken, entering = set[int](), set[int](), set[int](), {}
    for place, function in enumerate(functions):
        domain = _DOMAINS.get(structure.nodes[place].operation)
        for name, saved in held_tensors(function):
            values = sharding.own_part(saved.detach())
            is_empty = not values.numel()  # As an idle expert's are. That shows them to be finite.
            if not (values.is_floating_point() and (is_empty or is_readable(values))):
                continue
            maker = place if name in _RESULTS else places.get(saved.grad_fn)
            if domain and name == domain[0] and domain[1](values).any():
                broken.add(place)
            if not (values < torch.inf).all():
                if maker is not None:
                    broken.add(maker)
                elif not name.startswith("result") and name not in ("logsumexp", "log_sumexp"):
                    entering[place] = name
            elif maker is not None:
                (finite if values.isfinite().all() else infinite).add(maker)
    return finite - broken - infinite, infinite - broken, broken, entering


def _origin(structure: Structure, place: int, region: set[int], argument: str | None) -> tuple[Origin, bool]:
    """`region` is the node that is known to be bad, and those before it of which nothing is known."""
    operations = [structure.nodes[each].operation for each in sorted(region)]
    operation, layer = structure.nodes[place].operation, structure.layer_at(place)
    if {"CompiledFunction", "CheckpointFunction"}.intersection(operations):
        return Origin("forward"), False
    if argument:
        detail = (
            f"where {operation}, at or after {layer!r}, was given NaN or inf in a tensor that needs no "
            f"gradient (its argument {argument!r})"
        )
        advice = "Look at the data, buffers and frozen layers that feed it."
        return Origin("forward", layer, detail, advice), False
    computing = [name for name in operations if name not in REARRANGING]
    suspects = structure.operations_among(sorted(region), _MAKING_NAN)
    layers = {structure.nodes[each].parameters[0] for each in region if structure.nodes[each].parameters}
    is_sure = (operation in _DOMAINS and len(suspects) == 1 and len(layers) <= 1) or len(computing) == 1
    if is_sure:
        detail = f"in {computing[-1]}, {'of' if structure.nodes[place].parameters else 'after'} {layer!r}"
    else:
        layer, *others = _suspect_layers(structure, region) or [layer]
        detail = f"at or just after {layer!r}"
        detail += f" or else {listed(others)}" if others else ""
        detail += f", where {listed(suspects)} can make it" if suspects else ""
    advice = "A softmax gives NaN for a row that is masked whole." if set(suspects) & set(_SOFTMAXES) else ""
    return Origin("forward", layer, detail if layer else f"in {operation}", advice), is_sure


def _suspect_layers(structure: Structure, region: set[int]) -> list[str]:
    """The region can span several branches. These are the layers before its likeliest operations."""
    nodes = {place: structure.nodes[place] for place in sorted(region, reverse=True)}
    risky = [place for place, node in nodes.items() if node.operation in _MAKING_NAN]
    taking_constants = [
        place
        for place, node in nodes.items()
        if node.operation in _BINARY and len(node.sources) == 1 and not node.parameters
    ]
    with_weights = [place for place, node in nodes.items() if node.parameters]
    layers = map(structure.layer_at, risky + taking_constants or with_weights)
    return list(filter(None, dict.fromkeys(layers)))
