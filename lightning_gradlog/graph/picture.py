"""Drawing an autograd graph with Graphviz."""

import html
import math
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any

from ..diagnosis.structure import REARRANGING
from ..notices import counted, import_extra
from ..report.text import printable
from ..report.theme import blend
from ..storage import files
from .nodes import Folded, Graph, Node, Operation, Parameter, Saved, Shape, Terminal

_FORMATS = {".svg": "svg", ".png": "png", ".pdf": "pdf", ".dot": "dot", ".gv": "dot"}
_INSTALL_DOT = (
    "Install it with `apt install graphviz`, `brew install graphviz`, `conda install graphviz` or "
    "`winget install graphviz`. Or give a path that ends in .dot, which needs no program."
)

# From small gradients to large. All are light enough for black text.
_RAMP = ((255, 253, 214), (199, 233, 180), (127, 205, 187), (84, 168, 216))
_NONFINITE, _ZERO, _PLAIN, _GREY, _LINE = "#ff9d9d", "#e2d4f0", "#ffffff", "#f1f1f1", "#666666"
_STATES = {"nonfinite": ("NaN or inf", _NONFINITE), "zero": ("zero", _ZERO), "no_grad": ("none", _PLAIN)}
_MOST_LINES, _MOST_OPERATIONS = 12, 4
_LONGEST_CONTENTS, _LONGEST_LINE = 72, 200


def format_of(path: str) -> str:
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _FORMATS:
        raise ValueError(
            f"Cannot tell which format {path!r} should have. End it in .svg, .png, .pdf or .dot."
        )
    return _FORMATS[suffix]


def save_picture(graph: Graph, path: str, file_format: str) -> None:
    graphviz = import_extra("graphviz", "plot")
    picture = graphviz.Digraph(
        graph_attr={"fontname": "Helvetica", "ranksep": "0.22", "nodesep": "0.25", "pad": "0.15"},
        node_attr={
            "fontname": "Helvetica",
            "fontsize": "11",
            "shape": "box",
            "height": "0.3",
            "color": _LINE,
        },
        edge_attr={"color": _LINE, "arrowsize": "0.6"},
    )
    _draw(graph, picture)
    try:
        content = picture.source.encode() if file_format == "dot" else picture.pipe(file_format, quiet=True)
    except graphviz.ExecutableNotFound:
        raise RuntimeError(f"{file_format.upper()} needs Graphviz's `dot` program. {_INSTALL_DOT}") from None
    with files.replacing(path) as file:
        file.write(content)


class _Scale:
    """Colours for gradient RMS, on a log scale of whole decades. It has at least three."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        logs = [math.log10(p.rms) for p in parameters if p.status == "ok" and 0 < p.rms < math.inf]
        self.is_used = bool(logs)
        self.high = math.ceil(max(logs, default=0))
        self.low = min(math.floor(min(logs, default=0)), self.high - 3)

    def colour(self, rms: float) -> str:
        place = math.log10(rms) if rms else self.low
        return f"#{blend(_RAMP, place, self.low, self.high).lower()}"

    def swatches(self) -> list[tuple[str, str]]:
        powers = range(self.low, self.high + 1, math.ceil((self.high - self.low) / 6))
        return [(f"1e{power}", self.colour(10.0**power)) for power in powers] if self.is_used else []


def _draw(graph: Graph, picture: Any) -> None:
    reached = {parameter for node in graph.nodes for parameter in _parameters_of(node)}
    scale = _Scale(reached)
    ids = {node: f"n{number}" for number, node in enumerate(graph.nodes)}
    for node, identifier in ids.items():
        picture.node(identifier, **_appearance(node, scale))
    for source, target in graph.edges:
        # A heavier edge is kept straighter, which puts the operations in a column.
        picture.edge(ids[source], ids[target], weight="1" if isinstance(source, Parameter) else "4")
    for title, colour, members in _left_out(graph, reached):
        if members:
            label = _label(f"{title} ({len(members):,})", *_listing(members))
            picture.node(title, label, style="dashed,filled", fillcolor=_GREY, color=colour)
    legend = _legend(graph, reached, scale)
    if legend:
        picture.attr(label=legend, labelloc="t", fontsize="10")


def _parameters_of(node: Node) -> Sequence[Parameter]:
    if isinstance(node, Folded):
        return node.parameters
    return [node] if isinstance(node, Parameter) else []


def _left_out(graph: Graph, reached: set[Parameter]) -> list[tuple[str, str, list[Parameter]]]:
    """The parameters that are not in the graph, by the reason."""
    folded = [each for node in graph.nodes if isinstance(node, Folded) for each in node.operations]
    operations = {node.name for node in [*graph.nodes, *folded] if isinstance(node, Operation)}
    title = "Not reached"
    if "CheckpointFunction" in operations:
        title += ", or inside a reentrant checkpoint"
    others = [parameter for parameter in graph.parameters if parameter not in reached]
    trainable = [parameter for parameter in others if parameter.status != "frozen"]
    frozen = [parameter for parameter in others if parameter.status == "frozen"]
    return [(title, "#cc3311", trainable), ("Frozen", _LINE, frozen)]


def _appearance(node: Node, scale: _Scale) -> dict[str, str]:
    if isinstance(node, Operation):
        label = _label(f"{node.name}  {_shape(node.shape)}", *map(_saved, node.saved), bold=False)
        return {"label": label, "style": "rounded,filled", "fillcolor": _GREY, "color": "#aaaaaa"}
    if isinstance(node, Terminal):
        names = list(dict.fromkeys(node.names))[:2]
        more = f" and {len(node.names) - len(names):,} more" if len(node.names) > len(names) else ""
        is_detached = node.role == "detached"
        label = _label(", ".join(names) + more, _shape(node.shape), "has no gradient" if is_detached else "")
        return {"label": label, "style": "rounded,dashed" if is_detached else "rounded,bold"}
    gradient, colour = _gradient(_parameters_of(node), scale)
    if isinstance(node, Parameter):
        aliases = [f"= {alias}" for alias in node.aliases[1:3]]
        label = _label(node.name, *aliases, _shape(node.shape), gradient)
    else:
        label = _wide_label(node.name, gradient, _contents(node), _work(node), _kept(node))
    return {"label": label, "style": "filled", "fillcolor": colour}


def _gradient(parameters: Sequence[Parameter], scale: _Scale) -> tuple[str, str]:
    """Words and a colour for the gradients of some parameters, taken together."""
    counts = Counter(parameter.status for parameter in parameters)
    measured = [parameter for parameter in parameters if parameter.status in ("ok", "zero")]
    if not measured and not counts["nonfinite"]:
        return "frozen" if list(counts) == ["frozen"] else "", _PLAIN
    if len(counts) == 1 and not counts["ok"]:
        words, colour = _STATES[parameters[0].status]
        return f"grad {words}", colour
    sizes = [math.prod(parameter.shape or ()) for parameter in measured]
    norm = math.hypot(*(p.rms * math.sqrt(size) for p, size in zip(measured, sizes, strict=True)))
    rms = norm / math.sqrt(max(sum(sizes), 1))
    notes = [f"{counts[status]:,} {words}" for status, (words, _) in _STATES.items() if counts[status]]
    if counts["nonfinite"]:
        return f"grad: {', '.join(notes)}", _NONFINITE
    return ", ".join([f"grad rms {rms:.1e}", *notes]), scale.colour(rms)


def _contents(box: Folded) -> str:
    """The box's parameters by name and shape, or by number if that would be a long line."""
    if [parameter.name for parameter in box.parameters] == [box.name]:
        return _shape(box.parameters[0].shape)
    named = ", ".join(f"{p.name.removeprefix(f'{box.name}.')} {_shape(p.shape)}" for p in box.parameters)
    if len(named) <= _LONGEST_CONTENTS or len(box.parameters) == 1:
        return named
    values = sum(math.prod(parameter.shape or ()) for parameter in box.parameters)
    return f"{counted(len(box.parameters), 'parameter')}, {counted(values, 'value')}"


def _work(box: Folded) -> str:
    """The box's commonest operations, in their order. Those that only rearrange values come last."""
    counts = Counter(operation.name for operation in box.operations)
    shown = sorted(counts, key=lambda name: (name in REARRANGING, -counts[name]))[:_MOST_OPERATIONS]
    parts = [name if n == 1 else f"{n:,} {name}" for name, n in counts.items() if name in shown]
    others = len(box.operations) - sum(counts[name] for name in shown)
    return ", ".join(parts) + (f" and {others:,} more" if others else "")


def _kept(box: Folded) -> str:
    states = Counter(saved.state for operation in box.operations for saved in operation.saved)
    notes = "".join(f", {states[state]:,} {state}" for state in ("freed", "packed") if states[state])
    return f"saves {counted(states.total(), 'tensor')}{notes}" if states else ""


def _saved(saved: Saved) -> str:
    note = f"({saved.state})" if saved.state in ("freed", "packed") else _shape(saved.shape)
    return f"saves {saved.name} {note}"


def _listing(parameters: Sequence[Parameter]) -> list[str]:
    """A line for each parameter, or for each of the smallest modules that make the list short."""
    lines: list[str] = []
    for depth in range(max(parameter.name.count(".") for parameter in parameters) + 1, 0, -1):
        groups: dict[str, list[Parameter]] = {}
        for parameter in parameters:
            groups.setdefault(".".join(parameter.name.split(".")[:depth]), []).append(parameter)
        if lines and len(groups) == 1:
            break
        lines = [
            f"{group[0].name}  {_shape(group[0].shape)}" if len(group) == 1 else f"{len(group):,} in {name}"
            for name, group in groups.items()
        ]
        if len(lines) <= _MOST_LINES:
            return lines
    return [*lines[: _MOST_LINES - 2], "…", lines[-1]]


def _legend(graph: Graph, reached: set[Parameter], scale: _Scale) -> str:
    statuses = {parameter.status for parameter in reached}
    cells = [f"<td>Folded from {graph.folded_from:,} nodes.</td>"] if graph.folded_from else []
    if statuses - {"no_grad", "frozen"}:
        swatches = scale.swatches() + [look for status, look in _STATES.items() if status in statuses]
        cells.append("<td>Gradient RMS</td>")
        cells += [f'<td border="1" color="{_LINE}" bgcolor="{fill}">{text}</td>' for text, fill in swatches]
    return _table(["".join(cells), "<td></td>"], padding=4) if cells else ""


def _shape(shape: Shape) -> str:
    if shape is None:
        return ""
    return str(list(shape)) if shape else "scalar"


def _label(title: str, *details: str, bold: bool = True) -> str:
    lines = [f"<b>{_text(title)}</b>" if bold else _text(title), *(_small(line) for line in details if line)]
    return _table([f"<td>{line}</td>" for line in lines], padding=1)


def _wide_label(title: str, subtitle: str, *details: str) -> str:
    """Details beside the title and not below it, since a folded graph is mostly one long column."""
    left = [f"<b>{_text(title)}</b>", _small(subtitle)]
    right = [_small(line) for line in details if line]
    rows = zip_longest(left, right, fillvalue="")
    cells = '<td align="left">{}</td><td width="10"></td><td align="right">{}</td>'
    return _table([cells.format(*row) for row in rows], padding=1)


def _table(rows: Iterable[str], padding: int) -> str:
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    return f'<<table border="0" cellspacing="0" cellpadding="{padding}">{body}</table>>'


def _small(text: str) -> str:
    return f'<font point-size="9">{_text(text)}</font>' if text else ""


def _text(text: str) -> str:
    """Text that Graphviz shows as it is. Even in an HTML label, it would expand `\\N` and its like."""
    text = printable(text.strip())
    if len(text) > _LONGEST_LINE:
        text = f"{text[: _LONGEST_LINE // 2]}…{text[-_LONGEST_LINE // 2 :]}"
    return html.escape(text.replace("\\", "\\\\"))
