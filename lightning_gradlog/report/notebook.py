"""A log as a piece of HTML without scripts: for notebooks, and for the top of the page."""

from collections.abc import Iterable, Sequence
from html import escape

from ..analysis.compare import Comparison
from ..analysis.groups import group_table
from ..analysis.heat import EMPTY
from ..analysis.labels import role_labels, shared_prefix
from ..analysis.overview import Overview
from . import compare, theme
from .text import figure, printable

_MOST_BLOCKS, _MOST_ROLES = 100, 40
_COLORS = {"error": theme.RED, "warning": "B45309", "note": theme.GREY, "good": theme.GREEN}
_CELL = "padding:2px 8px;text-align:left;vertical-align:top"


def as_html(overview: Overview) -> str:
    return f"<div>{summary(overview)}{_blocks(overview)}</div>"


def summary(overview: Overview) -> str:
    """The verdict, each finding whole, the answers and the groups."""
    verdict, rows = overview.verdict, []
    for label, text, tone in overview.remarks:
        color = f";color:#{_COLORS[tone]}" if tone in _COLORS else ""
        rows.append(_cell(label, "th", f"white-space:nowrap{color}") + _cell(text))
    checks = "".join(f"<p>{_text(label)}: {_text(text)}</p>" for label, text in verdict.check_lists.items())
    color = _COLORS.get(verdict.tone, theme.GREY)
    return (
        f'<h3 style="color:#{color};margin-bottom:4px">{_text(verdict.headline)}</h3>'
        f"<p>{_text(overview.extent)}</p>{_table(rows, 'remarks')}"
        f"<details><summary>{_text(verdict.check_count)}</summary>{checks}</details>{_groups(overview)}"
    )


def comparison_summary(comparison: Comparison) -> str:
    """What `gradlog compare` says above its table of layers."""
    runs = [
        _cell(letter, "th") + _cell(f"{path}: {found}") for letter, path, found in compare.heads(comparison)
    ]
    titles, *rows = compare.setting_rows(comparison)
    settings = _table([_header(titles), *("".join(map(_cell, row)) for row in rows)]) if rows else ""
    sentences = [*compare.about_settings(comparison), *compare.about_findings(comparison)]
    sentences += compare.about_layers(comparison)
    paragraphs = "".join(f"<p>{_text(sentence)}</p>" for sentence in sentences)
    return f"<h3>Two runs</h3>{_table(runs, 'remarks')}{settings}{paragraphs}"


def _groups(overview: Overview) -> str:
    titles, groups = group_table(overview.telling_groups)
    rows = [_header(titles)]
    for label, tensors, figures in groups:
        rows.append("".join(map(_cell, [label, f"{tensors:,}", *map(figure, figures)])))
    return _table(rows) if groups else ""


def _blocks(overview: Overview) -> str:
    if not overview.tables:
        return ""
    table = overview.tables[0]
    whole, heat = overview.block_map(table)
    frame = whole.iloc[:_MOST_BLOCKS, :_MOST_ROLES]
    prefix, looks = shared_prefix(list(frame.index)), heat.looks(len(theme.PALETTE))
    rows = [_header([f"{prefix}…" if prefix else "block", *role_labels(list(frame.columns))])]
    for block, sizes, own in zip(frame.index, frame.to_numpy(), looks, strict=False):
        rows.append(_cell(block.removeprefix(prefix), "th") + "".join(map(_heat_cell, sizes, own)))
    rest = "" if frame.shape == whole.shape else " These are the first of them; run.blocks() has all."
    return f"<p>{table.subject} RMS by block and role, the median over the steps.{rest}</p>{_table(rows)}"


def _heat_cell(size: float, look: int) -> str:
    if look == EMPTY:
        return _cell("")
    fill, ink, mark = theme.SWATCHES[look]
    return _cell(mark or f"{size:.1e}", look=f"white-space:nowrap;background:#{fill};color:#{ink}")


def _table(rows: Sequence[str], kind: str = "figures") -> str:
    """The classes keep a notebook from taking what lies between two dollar signs for a formula."""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    look = "border-collapse:collapse;margin:8px 0"
    return f'<table class="tex2jax_ignore mathjax_ignore {kind}" style="{look}">{body}</table>'


def _header(titles: Iterable[str]) -> str:
    return "".join(_cell(title, "th").replace(".", ".<wbr>") for title in titles)


def _cell(text: str, tag: str = "td", look: str = "") -> str:
    return f'<{tag} style="{_CELL};{look}">{_text(text)}</{tag}>'


def _text(text: str) -> str:
    return escape(printable(text))
