"""Folding a large autograd graph into a node per module.

The graph does not say in which module an operation ran. But one that uses a parameter belongs to
that parameter's module, and any other goes with the operation that fed it last.
"""

from collections import defaultdict
from collections.abc import Mapping

from ..diagnosis.structure import REARRANGING
from .nodes import Folded, Graph, Node, Operation, Parameter, Terminal

# Inputs, one box, outputs and detached outputs.
FEWEST_NODES = 4

_ROOT, _NO_MODULE = "(model)", "(no parameters)"

_Scope = tuple[str, ...]


def fold(graph: Graph, max_nodes: int) -> Graph:
    """The graph by the smallest modules that fit, with neighbours joined where there are too many."""
    scopes = _scopes(graph)
    deepest = max(map(len, scopes.values()), default=1)
    levels = [
        {node: ".".join(scope[:depth]) for node, scope in scopes.items()} for depth in range(1, deepest + 1)
    ]
    coarser = None
    for level in levels:
        folded = _merged(graph, level)
        if _fits(folded, max_nodes):
            coarser = folded
        elif coarser and 5 * sum(isinstance(node, Folded) for node in coarser.nodes) >= max_nodes:
            break
        else:  # One node for a list of 80 layers would show nothing.
            return _joined(graph, level, max_nodes)
    assert coarser is not None
    return coarser


def _fits(graph: Graph, max_nodes: int) -> bool:
    """Where every box feeds every other, as in a DenseNet, it is the edges that stall the layout."""
    return len(graph.nodes) <= max_nodes and len(graph.edges) <= 3 * max_nodes


def _scopes(graph: Graph) -> dict[Operation, _Scope]:
    """The module of each operation, as the segments of its name."""
    sources: dict[Node, list[Node]] = defaultdict(list)
    users: dict[Node, list[Node]] = defaultdict(list)
    for source, target in graph.edges:
        sources[target].append(source)
        users[source].append(target)
    modules = {tuple(alias.split(".")[:-1]) for parameter in graph.parameters for alias in parameter.aliases}
    containers = {module[:depth] for module in modules for depth in range(len(module))}

    def scope_of(parameter: Parameter, user: Operation) -> _Scope:
        # A tied weight that is used once by each of its names is shown under each.
        is_tied = len(users[parameter]) == len(parameter.aliases)
        name = tuple(parameter.aliases[users[parameter].index(user) if is_tied else 0].split("."))
        return name if name[:-1] in containers else name[:-1] or (_ROOT,)

    scopes: dict[Operation, _Scope] = {}
    order: dict[Node, int] = {}
    weights: set[Node] = set()
    for operation in (node for node in graph.nodes if isinstance(node, Operation)):
        own = [source for source in sources[operation] if isinstance(source, Parameter)]
        earlier = [s for s in sources[operation] if isinstance(s, Operation) and s in scopes]
        if own:
            scopes[operation] = scope_of(own[0], operation)
        elif earlier:
            last = max(earlier, key=lambda s: (s in weights, scopes[s] != (_NO_MODULE,), order[s]))
            scopes[operation] = scopes[last]
        else:
            scopes[operation] = (_NO_MODULE,)
        # A rearranged weight is still that weight, as in `x @ weight.t()`.
        if operation.name in REARRANGING and (own or weights.intersection(earlier)):
            weights.add(operation)
        order[operation] = len(order)
    return scopes


def _joined(graph: Graph, level: Mapping[Operation, str], max_nodes: int) -> Graph:
    """Join each run of neighbouring boxes, in runs as short as will fit."""
    names = list(dict.fromkeys(level.values()))
    length = max(2, -(-len(names) // max_nodes))
    while True:
        runs = [names[start : start + length] for start in range(0, len(names), length)]
        titles = {name: f"{run[0]} … {run[-1]}" if len(run) > 1 else name for run in runs for name in run}
        folded = _merged(graph, {operation: titles[name] for operation, name in level.items()})
        if _fits(folded, max_nodes) or len(runs) <= 1:
            return folded
        length += max(1, length // 4)


def _merged(graph: Graph, level: Mapping[Operation, str]) -> Graph:
    """A box for each name in `level`, and one node for the inputs, or outputs, of the same box."""
    operations: dict[str, list[Operation]] = defaultdict(list)
    for operation, name in level.items():
        operations[name].append(operation)
    used: dict[str, dict[Parameter, None]] = defaultdict(dict)
    beside: dict[Node, str] = {}
    for source, target in graph.edges:
        if isinstance(target, Operation) and isinstance(source, Parameter):
            used[level[target]][source] = None
        elif isinstance(target, Operation) and isinstance(source, Terminal):
            beside.setdefault(source, level[target])
        elif isinstance(source, Operation) and isinstance(target, Terminal):
            beside[target] = level[source]

    places = {parameter: place for place, parameter in enumerate(graph.parameters)}
    homes: dict[Node, Node] = {}
    for name, members in operations.items():
        box = Folded(name, tuple(sorted(used[name], key=places.__getitem__)), tuple(members))
        homes |= dict.fromkeys(members, box)
        homes |= {parameter: box for parameter in box.parameters if parameter not in homes}
    terminals: dict[tuple[str, str | None], list[Terminal]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node, Terminal):
            terminals[node.role, beside.get(node)].append(node)
    for (role, _), alike in terminals.items():
        shape = alike[0].shape if len({terminal.shape for terminal in alike}) == 1 else None
        homes |= dict.fromkeys(alike, Terminal(role, tuple(t.names[0] for t in alike), shape))

    nodes = dict.fromkeys(homes.get(node, node) for node in graph.nodes)
    pairs = dict.fromkeys(
        (homes.get(source, source), homes[target])
        for source, target in graph.edges
        if not (isinstance(source, Parameter) and isinstance(target, Operation))
    )
    edges = [(source, target) for source, target in pairs if source is not target]
    return Graph(graph.parameters, list(nodes), edges, folded_from=len(graph.nodes))
