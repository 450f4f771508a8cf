"""From the autograd graph of a loss to the `Structure` that the rules see."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from ..diagnosis.structure import REARRANGING, Node, Stray, Structure
from ..model.inventory import Inventory
from ..tensors.optimizer_hooks import held_by
from .walk import functions_behind, operation_name, result_shape, sources_of

# What a penalty on the weights starts with. That is no use of a weight in the network.
_PENALTIES = frozenset(["Abs", "LinalgVectorNorm", "Mul", "Norm", "Pow", "Sub", "Sum"])
_DEEPEST_CONTAINER = 3


def structure_of(roots: Sequence[Any], inventory: Inventory) -> Structure:
    """`roots` are the `grad_fn`s of losses. It makes no difference whether their backward has run."""
    functions = functions_behind(roots)
    nodes, unknown = nodes_of(functions, inventory)
    operations = {node.operation for node in nodes}
    # FSDP puts tensors of its own into the graph, in place of the parameters.
    if unknown and inventory.is_under_sharding:
        return Structure(_as_chain(nodes, inventory.names), False, reached=_used(nodes))
    strays = _strays(unknown, inventory)
    if "CheckpointFunction" in operations:  # A reentrant checkpoint hides the parameters inside it.
        return Structure(_as_chain(nodes, inventory.names), False, strays, reached=_used(nodes))
    if "CompiledFunction" in operations:
        return Structure(_as_chain(nodes, _used(nodes)), False, strays)
    return Structure(nodes, True, strays)


def nodes_of(functions: Sequence[Any], inventory: Inventory) -> tuple[list[Node], list[nn.Parameter]]:
    """A node for each function, and the parameters in the graph that the inventory lacks."""
    places = {function: place for place, function in enumerate(functions)}
    unknown: dict[int, nn.Parameter] = {}
    rearranged: dict[Any, list[int]] = {}  # As `weight.t()` is, these functions are parameters still.
    arguments = []
    in_network: set[int] = set()
    for function in functions:
        sources, indices = [], []
        for source in sources_of(function):
            leaf = getattr(source, "variable", None)
            if source in rearranged:
                indices += rearranged[source]
            elif source in places:
                sources.append(places[source])
            elif isinstance(leaf, nn.Parameter):
                index = inventory.index_of(leaf)
                if index is None:
                    unknown[id(leaf)] = leaf
                else:
                    indices.append(index)
        operation = operation_name(function)
        if indices and not sources and operation in REARRANGING:
            rearranged[function], indices = indices, []
        may_be_penalty = not sources and operation in _PENALTIES
        if not may_be_penalty:
            in_network.update(indices)
        arguments.append((function, operation, sources, indices, may_be_penalty))
    nodes = []
    for function, operation, sources, indices, may_be_penalty in arguments:
        if may_be_penalty:
            indices = [index for index in indices if index not in in_network]
        if operation != "CompiledFunction":  # That takes its parameters in the order of their first use.
            indices.sort()
        names = tuple(inventory.names[index] for index in dict.fromkeys(indices))
        nodes.append(Node(operation, tuple(sources), names, result_shape(function)))
    return nodes, list(unknown.values())


def _used(nodes: Sequence[Node]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in node.parameters))


def _as_chain(nodes: Sequence[Node], order: Sequence[str]) -> list[Node]:
    """A chain of the parameters in this order. The operations follow it, as the loss can still be judged."""
    shifted = [
        node._replace(sources=tuple(source + len(order) for source in node.sources), parameters=())
        for node in nodes
    ]
    return [*Structure.chain(order).nodes, *shifted]


def _strays(unknown: Sequence[nn.Parameter], inventory: Inventory) -> list[Stray]:
    if not unknown:
        return []
    names: dict[int, str] = {}
    for entry in inventory.modules:
        prefix = f"{entry.aliases[0]}." if entry.aliases[0] else ""
        # An RNN also lists its weights in a private attribute, which is the worse name.
        for key, value in sorted(vars(entry.module).items(), key=lambda item: item[0].startswith("_")):
            if key not in ("_modules", "_parameters"):
                for name, parameter in _parameters_in(value, prefix + key, _DEEPEST_CONTAINER):
                    names.setdefault(id(parameter), name)
    held = held_by(*inventory.optimizers)
    return [Stray(names.get(id(parameter), ""), id(parameter) in held) for parameter in unknown]


def _parameters_in(value: object, name: str, depth: int) -> Iterator[tuple[str, nn.Parameter]]:
    if isinstance(value, nn.Parameter):
        yield name, value
    elif isinstance(value, nn.Module):
        yield from value.named_parameters(name)
    elif depth and isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _parameters_in(item, f"{name}.{key}", depth - 1)
