"""Rules for mistakes that the autograd graph shows."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from ..evidence import Observation
from ..rule import Cause, Report, Reports, Rule
from ..structure import REARRANGING, Node, Structure
from ..words import Words


class GraphRule(Rule):
    """A rule that looks at each new graph. If some of that is hidden, to find nothing is no verdict."""

    reads = "new_graph"
    needs = "needs the loss as a tensor with its graph, of which nothing is compiled or hidden"
    settles_one_batch = True
    is_per_optimizer = False


class Unregistered(GraphRule):
    """The loss depends on parameters that the model does not know of."""

    id = "unregistered"
    needs = "needs the loss as a tensor with its graph"
    UNTRAINED = Cause(
        "The loss depends on {tensors:#parameter} in {modules} that the model has not registered and no "
        "optimizer holds, so they are not trained, saved or logged.",
        "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList in place of a plain list or dict; or, if they "
        "should not learn, freeze them.",
    )
    UNSAVED = Cause(
        "The loss depends on {strays:#parameter}{place} that the model has not registered, so they are not "
        "in its checkpoints or this log.",
        "If they are the model's, make them attributes, and call .to() before nn.Parameter() and not after.",
        severity="note",
    )

    def judge(self, seen: Observation, graph: Structure) -> Reports:
        if not graph.strays:
            return []
        untrained = [stray.name for stray in graph.strays if stray.name and not stray.in_optimizer]
        names = untrained or [stray.name for stray in graph.strays if stray.name]
        facts = {"strays": len(graph.strays), "place": Words(" in {modules}" if names else "")}
        cause = self.UNTRAINED if untrained else self.UNSAVED
        return [Report(cause, names or [""], facts, among=[*names, *graph.uses])]


# For an operation and the loss that it should not feed, what that loss expects.
_EXPECTATIONS = {
    ("Softmax", "LogSoftmax"): "Softmax is applied twice: cross_entropy and log_softmax expect logits",
    ("Softmax", "NllLoss"): "nll_loss expects the result of log_softmax",
    ("Softmax", "BinaryCrossEntropyWithLogits"): "binary_cross_entropy_with_logits expects logits",
    ("Sigmoid", "BinaryCrossEntropyWithLogits"): (
        "Sigmoid is applied twice: binary_cross_entropy_with_logits expects logits"
    ),
}
_LOSSES = {loss for _, loss in _EXPECTATIONS}


class DoubleSoftmax(GraphRule):
    """Probabilities go into a loss that expects logits."""

    id = "double_softmax"
    stops_at_warning = True
    SQUASHED = Cause(
        "{expectation}, but the values{source} have been through a {squash} already. That flattens the "
        "gradient."
    )

    def judge(self, seen: Observation, graph: Structure) -> Reports:
        for node in graph.nodes:
            # Without a reduction, nll_loss is also a way to pick out probabilities.
            only_picks = node.operation == "NllLoss" and node.shape != ()
            if node.operation not in _LOSSES or not node.sources or only_picks:
                continue
            source = graph.computed_by(node.sources[0], ("Slice", "Select", "Index"))
            squash = graph.nodes[source].operation
            if (squash, node.operation) in _EXPECTATIONS:
                name = graph.layer_at(source)
                facts = {
                    "expectation": _EXPECTATIONS[squash, node.operation],
                    "source": Words(" from {name!r}" if name and graph.is_exact else ""),
                    "squash": squash.lower(),
                }
                remedy = "Remove the model's last {squash} for training."
                if node.operation == "NllLoss":
                    remedy = "Use log_softmax."
                return [Report(self.SQUASHED, [name], facts, [remedy])]
        return [] if graph.is_exact else None


_DIFFERENCES = frozenset(["Sub", "Rsub", "MseLoss", "SmoothL1Loss", "HuberLoss"])
_PRODUCTS = frozenset(["Div", "Mul"])
_ELEMENTWISE = {"Abs", "Add", "Clamp", "Exp", "Maximum", "Minimum", "Neg", "Pow", "Sqrt", "Where"}
_AVERAGING = {"Mean", "Sum"} | _ELEMENTWISE | _DIFFERENCES | _PRODUCTS | REARRANGING


class _Pairing(NamedTuple):
    """The values of `source`, of shape (n, 1, ...) or (n, ...), become (n, n, ...) at the node `place`."""

    place: int
    source: Node
    own: tuple[int, ...]
    whole: tuple[int, ...]


class Broadcast(GraphRule):
    """The loss pairs each prediction of a batch with every target or weight, and only averages the result."""

    id = "broadcast"
    stops_at_warning = True
    ALL_PAIRS = Cause(
        "The loss broadcasts predictions of shape {own} to {whole}, as it does against {partner}s of "
        "shape {other}. Each then meets every {partner} of the batch, and the model learns only their "
        "average.",
        "Give both one shape, with squeeze or unsqueeze.",
    )

    def judge(self, seen: Observation, graph: Structure) -> Reports:
        places = [place for place, node in enumerate(graph.nodes) if node.operation in _DIFFERENCES]
        pairings = list(filter(None, (_pairing(graph, place) for place in places)))
        pairings += _outer_products(graph, seen.evidence.factors)
        # A loss that also compares predictions with each other, such as an energy distance, means it.
        paired = [graph.nodes[pairing.place] for pairing in pairings]
        if any(node.operation in _DIFFERENCES and node.sources[1:] for node in paired):
            pairings = []
        for place, source, own, whole in pairings:
            node = graph.nodes[place]
            later = {graph.nodes[after].operation for after in graph.downstream([place])}
            is_meant = source.operation == "Unsqueeze" or not later <= _AVERAGING
            if not is_meant and _comes_from_a_batch(graph, node):
                other = whole[1:] if len(own) == len(whole) else (whole[0], 1, *whole[2:])
                partner = "weight" if node.operation in _PRODUCTS else "target"
                facts = {"own": own, "whole": whole, "other": other, "partner": partner}
                return [Report(self.ALL_PAIRS, [graph.layer_at(node.sources[0])], facts)]
        return [] if graph.is_exact else None


def _outer_products(graph: Structure, factors: Collection[tuple[int, ...]]) -> Iterator[_Pairing]:
    """A value for each example times a weight for each, as a policy's log-probabilities and advantages."""
    for place, node in enumerate(graph.nodes):
        pairing = _pairing(graph, place) if node.operation in _PRODUCTS else None
        if pairing is None or len(pairing.whole) > 2:
            continue
        sources = [graph.nodes[source] for source in node.sources]
        is_meant = any(each.shape == pairing.whole or each.operation == "Unsqueeze" for each in sources)
        # A column may be spread over a mask that is square by chance.
        meets_a_mask = len(pairing.own) == 2 and not sources[1:] and pairing.own[:1] not in factors
        if not (is_meant or meets_a_mask):
            yield pairing


def _pairing(graph: Structure, place: int) -> _Pairing | None:
    node = graph.nodes[place]
    if not node.sources:
        return None
    source, whole = graph.nodes[node.sources[0]], node.shape
    if source.operation == "Expand" and source.sources:  # The loss functions broadcast first.
        source, whole = graph.nodes[source.sources[0]], source.shape
    if whole is None or len(whole) < 2 or not whole[0] == whole[1] > 1:
        return None
    if source.shape is None or source.shape not in (whole[1:], (whole[0], 1, *whole[2:])):
        return None
    return _Pairing(place, source, source.shape, whole)


def _comes_from_a_batch(graph: Structure, node: Node) -> bool:
    """A learned vector may be as long as the batch by chance. Predictions have been a matrix on their way."""
    before = (graph.nodes[place] for place in graph.upstream(node.sources))
    return not graph.is_exact or any(len(n.shape or ()) > 1 and n.operation != "Expand" for n in before)
