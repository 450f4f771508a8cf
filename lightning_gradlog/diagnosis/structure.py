"""What feeds what in a model, as plain data from its autograd graph."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# Operations that move values about, or convert them, and compute nothing.
REARRANGING = frozenset(
    "Alias Clone Expand Permute ReshapeAlias Squeeze T ToCopy Transpose UnsafeView Unsqueeze View".split()  # noqa: SIM905
)
# Operations that make NaN or inf out of finite values, going forward or backward.
RISKY = frozenset(
    "Acos Acosh Asin Atan2 Atanh Cdist Div Exp LinalgCholeskyEx LinalgEigh LinalgInvEx LinalgSvd "  # noqa: SIM905
    "LinalgVectorNorm Log Log10 Log1P Log2 Logit Logsumexp Norm Pow Reciprocal Rsqrt Sqrt Std Xlogy".split()
)


class Node(NamedTuple):
    """One operation of the forward pass.

    Attributes:
        sources: The operations whose results it takes, by their place in the structure.
        parameters: Those that it uses, also through a transpose or a cast, in model order.
        shape: Of its result, if torch tells.
    """

    operation: str
    sources: tuple[int, ...] = ()
    parameters: tuple[str, ...] = ()
    shape: tuple[int, ...] | None = None


class Stray(NamedTuple):
    """A parameter in the graph that the model has not registered. It has no `name` if nothing holds it."""

    name: str
    in_optimizer: bool


@dataclass(frozen=True, eq=False)
class Structure:
    """The operations that lead to a loss, in the order of the forward pass.

    Attributes:
        is_exact: False if some of the graph is hidden, as by compiling, and stands here as a plain chain.
        reached: If that chain has parameters that the loss may not depend on, those that it surely does.
    """

    nodes: Sequence[Node]
    is_exact: bool = True
    strays: Sequence[Stray] = ()
    reached: Sequence[str] | None = None

    @classmethod
    def chain(cls, names: Sequence[str]) -> "Structure":
        """The guess that each parameter feeds the next."""
        return cls([Node("", (n - 1,) if n else (), (name,)) for n, name in enumerate(names)], is_exact=False)

    @cached_property
    def uses(self) -> dict[str, list[int]]:
        """The nodes of each parameter. The keys are in the order of first use."""
        uses: dict[str, list[int]] = {}
        for place, node in enumerate(self.nodes):
            for name in node.parameters:
                uses.setdefault(name, []).append(place)
        return uses

    @property
    def in_graph(self) -> Iterable[str]:
        """The parameters that backward is known to reach."""
        return self.uses if self.reached is None else self.reached

    @cached_property
    def users(self) -> list[list[int]]:
        users: list[list[int]] = [[] for _ in self.nodes]
        for place, node in enumerate(self.nodes):
            for source in node.sources:
                users[source].append(place)
        return users

    @cached_property
    def in_loss(self) -> list[int]:
        """The operations after the last layers."""
        network = self.upstream(self.nodes_of(self.uses))
        return [place for place in range(len(self.nodes)) if place not in network]

    def only_scales_loss(self, place: int) -> bool:
        """Whether this divides the finished loss by a constant, as Lightning does for accumulation."""
        node = self.nodes[place]
        later = [self.nodes[after].operation for after in self.downstream([place]) - {place}]
        is_by_constant = node.operation == "Div" and len(node.sources) == 1 and not node.parameters
        return is_by_constant and not node.shape and later in ([], ["Mul"])  # A loss scaler multiplies.

    def upstream(self, places: Iterable[int]) -> set[int]:
        """These nodes and all that feed them."""
        return set(reachable(places, lambda place: self.nodes[place].sources))

    def downstream(self, places: Iterable[int]) -> set[int]:
        """These nodes and all that they feed."""
        return set(reachable(places, self.users.__getitem__))

    def nodes_of(self, names: Iterable[str]) -> list[int]:
        return [place for name in names for place in self.uses.get(name, ())]

    def parameters_of(self, places: Iterable[int]) -> list[str]:
        """In the order of the forward pass."""
        return list(dict.fromkeys(name for place in sorted(places) for name in self.nodes[place].parameters))

    def operations_among(self, places: Iterable[int], wanted: Container[str]) -> list[str]:
        operations = dict.fromkeys(self.nodes[place].operation for place in places)
        return [operation for operation in operations if operation in wanted]

    def heads(self, names: Sequence[str], most: int) -> dict[str, list[str]]:
        """The last of these parameters that feed none of the others, each with all that feed it."""
        feeding = self.upstream(
            source for place in self.nodes_of(names) for source in self.nodes[place].sources
        )
        ends = {name: place for name in names for place in self.uses.get(name, ()) if place not in feeding}
        heads = {}
        for name in sorted(ends, key=lambda name: -ends[name])[:most]:
            before = self.parameters_of(self.upstream(self.nodes[ends[name]].sources))
            heads[name] = [other for other in before if other != name]
        return heads

    def layer_at(self, place: int) -> str:
        """The last parameter to have had a part in this node's result, or nothing."""
        having = [source for source in self.upstream([place]) if self.nodes[source].parameters]
        return self.nodes[max(having)].parameters[0] if having else ""

    def computed_by(self, place: int, also: Sequence[str] = ()) -> int:
        """The node whose values this one holds: itself, unless it only rearranges them or is among `also`."""
        passing = REARRANGING.union(also)
        while self.nodes[place].sources and self.nodes[place].operation in passing:
            place = self.nodes[place].sources[0]
        return place


def reachable(start: Iterable[T], neighbours: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """`start` and all that can be reached from there in a graph of any kind, nearest first."""
    queue = list(dict.fromkeys(start))
    known = set(queue)
    for item in queue:
        yield item
        for neighbour in neighbours(item):
            if neighbour not in known:
                known.add(neighbour)
                queue.append(neighbour)
