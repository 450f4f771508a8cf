"""`draw_graph`: from an output to a picture of the graph behind it."""

import os

from torch import Tensor, nn

from ..model import names
from ..storage import files
from ..tensors import moments
from ..tensors.hooks import tensors_in
from ..tensors.measure import measure
from .fold import FEWEST_NODES, fold
from .nodes import Graph, Node, Operation, Parameter, Terminal
from .picture import format_of, save_picture
from .walk import functions_behind, operation_name, result_shape, saved_by, shape_of, sources_of


def draw_graph(
    output: object,
    model: nn.Module,
    path: "str | os.PathLike[str]",
    *,
    saved_tensors: bool = False,
    max_nodes: int | None = 50,
) -> None:
    """Draw the autograd graph that leads to an output. Nothing in the model or the graph changes.

    After a backward, parameters are coloured by the RMS of their `.grad`. Those that are frozen,
    and those that the graph never reaches, are listed beside it.

    Args:
        output: A tensor, or a tuple, list, dict or dataclass of them, such as a Hugging Face output.
        model: Gives the parameters their names. For several models, pass an `nn.ModuleDict` of them.
        path: Ends in `.svg`, `.png`, `.pdf` or `.dot`. All but the last need Graphviz's `dot` program.
        saved_tensors: Also show what each operation keeps for backward.
        max_nodes: A larger graph is folded into a node per module, to at most this many. None never folds.

    Example:
        >>> loss = model(batch).square().mean()
        >>> loss.backward()
        >>> draw_graph(loss, model, "graph.svg")
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`model` must be an nn.Module, not {type(model).__name__}. Call draw_graph(output, model, path)."
        )
    if max_nodes is not None and not (isinstance(max_nodes, int) and max_nodes >= FEWEST_NODES):
        raise ValueError(
            f"`max_nodes` must be an integer from {FEWEST_NODES} up, or None, not {max_nodes!r}."
        )
    path = files.normalize(path)
    file_format = format_of(path)
    graph = trace(output, model, saved_tensors=saved_tensors)
    if max_nodes is not None and len(graph.nodes) > max_nodes:
        graph = fold(graph, max_nodes)
    save_picture(graph, path, file_format)


def trace(output: object, model: nn.Module, *, saved_tensors: bool = False) -> Graph:
    """The whole graph behind an output, as plain data."""
    outputs = _outputs(output)
    parameters = _parameters(model)
    leaves: dict[int, Node] = {}

    def leaf(tensor: Tensor) -> Node:
        if id(tensor) not in leaves:
            name = "parameter of another model" if isinstance(tensor, nn.Parameter) else "input"
            leaves[id(tensor)] = parameters.get(id(tensor)) or Terminal("input", (name,), shape_of(tensor))
        return leaves[id(tensor)]

    operations: dict[object, Operation] = {}
    for function in functions_behind(tensor.grad_fn for tensor in outputs.values()):
        saved = tuple(saved_by(function)) if saved_tensors else ()
        operations[function] = Operation(operation_name(function), result_shape(function), saved)
    edges: list[tuple[Node, Node]] = []
    for function, operation in operations.items():
        for source in filter(None, sources_of(function)):
            edges.append((operations.get(source) or leaf(source.variable), operation))
    ends = []
    for name, tensor in outputs.items():
        ends.append(Terminal("output" if tensor.requires_grad else "detached", (name,), shape_of(tensor)))
        if tensor.requires_grad:
            edges.append((operations.get(tensor.grad_fn) or leaf(tensor), ends[-1]))
    nodes = [*leaves.values(), *operations.values(), *ends]
    return Graph(list(parameters.values()), nodes, list(dict.fromkeys(edges)))


def _outputs(output: object) -> dict[str, Tensor]:
    outputs = {f"output{path}": tensor for path, tensor in tensors_in(output)}
    if not outputs:
        raise TypeError(
            f"There is no tensor in `output`, which is of type {type(output).__name__}. "
            "Pass the loss, or what the model returned."
        )
    if not any(tensor.requires_grad for tensor in outputs.values()):
        raise ValueError(
            "`output` has no autograd graph: it was detached, it was computed under no_grad or "
            "inference_mode, or every parameter is frozen. Compute it again with gradients enabled."
        )
    return outputs


def _parameters(model: nn.Module) -> dict[int, Parameter]:
    """The model's parameters, by the id of their tensors."""
    named, _ = names.walk(model)
    table = measure([None if entry.tensor.is_meta else entry.tensor.grad for entry in named]).table
    return {
        id(entry.tensor): Parameter(
            tuple(entry.aliases),
            shape_of(entry.tensor),
            str(status) if entry.tensor.requires_grad else "frozen",
            float(rms),
        )
        for entry, status, rms in zip(named, moments.status(table), moments.rms(table), strict=True)
    }
