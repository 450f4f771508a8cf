"""An autograd graph as plain data, which the walk fills in and the picture shows."""

from dataclasses import dataclass

# None where torch does not tell.
Shape = tuple[int, ...] | None


@dataclass(frozen=True, eq=False)
class Parameter:
    """A parameter of the model. `status` is as in the log, or `frozen`; `rms` is that of the gradient."""

    aliases: tuple[str, ...]
    shape: Shape
    status: str
    rms: float

    @property
    def name(self) -> str:
        return self.aliases[0]


@dataclass(frozen=True)
class Saved:
    """A tensor kept for backward. `state` is `held`, `freed`, `packed` (by a hook) or `unknown`."""

    name: str
    state: str
    shape: Shape = None


@dataclass(frozen=True, eq=False)
class Operation:
    """One operation of the forward pass, with the shape of its result."""

    name: str
    shape: Shape
    saved: tuple[Saved, ...]


@dataclass(frozen=True, eq=False)
class Terminal:
    """Tensors where the graph starts or ends. `role` is `input`, `output`, or `detached` (an output)."""

    role: str
    names: tuple[str, ...]
    shape: Shape


@dataclass(frozen=True, eq=False)
class Folded:
    """A part of the model, folded into one node."""

    name: str
    parameters: tuple[Parameter, ...]
    operations: tuple[Operation, ...]


Node = Parameter | Operation | Terminal | Folded


@dataclass
class Graph:
    """Nodes in the order of the forward pass, and edges in its direction.

    Attributes:
        parameters: All those of the model, in model order, whether they are in the graph or not.
        folded_from: How many nodes there were before folding, or 0.
    """

    parameters: list[Parameter]
    nodes: list[Node]
    edges: list[tuple[Node, Node]]
    folded_from: int = 0
