"""A log as a piece of HTML without scripts: for notebooks, and for the top of the page."""

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np

from ..analysis import verdict
from ..analysis.groups import group_labels
from ..analysis.heat import heat_of_values
from ..analysis.labels import role_labels, shared_prefix
from ..analysis.overview import Overview
from . import theme
from .text import figure, printable

_MOST_BLOCKS, _MOST_ROLES = 100, 40
_COLORS = {"error": theme.RED, "warning": "B45309", "note": theme.GREY}
_CELL = "padding:2px 8px;text-align:left;vertical-align:top"


def as_html(overview: Overview) -> str:
    return f"<div>{summary(overview)}{_blocks(overview)}</div>"


def summary(overview: Overview) -> str:
    """The verdict, each finding whole, the answers and the groups."""
    log, findings = overview.log, overview.log.metadata.findings
    color = (
        theme.GREEN
        if verdict.is_all_clear(log)
        else _COLORS.get(findings[0].severity if findings else "", theme.GREY)
    )
    lines = [(f"{f.severity.capitalize()}: {f.rule}", f.message, _COLORS.get(f.severity)) for f in findings]
    lines += [(label, text, _COLORS["warning"]) for label, text in verdict.caveats(log, overview.grids)]
    lines += [(label, text, None) for label, text in overview.answers]
    rows = [
        _cell(label, "th", f"white-space:nowrap;color:#{ink}" if ink else "white-space:nowrap") + _cell(text)
        for label, text, ink in lines
    ]
    checks = "".join(f"<p>{_text(label)}: {_text(text)}</p>" for label, text in verdict.checks(log))
    return (
        f'<h3 style="color:#{color};margin-bottom:4px">{_text(verdict.headline(log))}</h3>'
        f"<p>{_text(verdict.extent(log, overview.grids))}</p>{_table(rows)}{_groups(overview)}"
        f"<details><summary>What was checked</summary>{checks}</details>"
    )


def _groups(overview: Overview) -> str:
    groups = overview.telling_groups
    titles = [
        "Optimizer group",
        "Tensors",
        "Largest lr",
        "Last lr",
        "Grad RMS",
        "Update RMS",
        "Update / weight",
    ]
    rows = [
        "".join(map(_cell, [label, f"{group.tensors:,}", *map(figure, group.figures)]))
        for label, group in zip(group_labels(groups), groups, strict=True)
    ]
    return _table([_header(titles), *rows]) if groups else ""


def _blocks(overview: Overview) -> str:
    if not overview.tables:
        return ""
    table = overview.tables[0]
    whole = overview.block_frame("rms", table.grid.kind)
    frame = whole.iloc[:_MOST_BLOCKS, :_MOST_ROLES]
    values, prefix = frame.to_numpy(), shared_prefix(list(frame.index))
    shades = heat_of_values(values).shades(len(theme.PALETTE))
    rows = [_header([f"{prefix}…" if prefix else "block", *role_labels(list(frame.columns))])]
    for block, sizes, own in zip(frame.index, values.tolist(), shades.tolist(), strict=True):
        cells = (
            _cell("" if np.isnan(size) else f"{size:.1e}", look=_shaded(shade))
            for size, shade in zip(sizes, own, strict=True)
        )
        rows.append(_cell(block.removeprefix(prefix), "th") + "".join(cells))
    rest = " These are the first of them; run.blocks() has all." * (frame.shape != whole.shape)
    return f"<p>{table.subject} RMS by block and role, the median over the steps.{rest}</p>{_table(rows)}"


def _shaded(shade: int) -> str:
    return (
        f"white-space:nowrap;background:#{theme.PALETTE[shade]};color:#{theme.ink_on(shade)}"
        if shade >= 0
        else ""
    )


def _table(rows: Sequence[str]) -> str:
    """The classes keep a notebook from taking what lies between two dollar signs for a formula."""
    body = "".join(f"<tr>{row}</tr>" for row in rows)
    look = "border-collapse:collapse;margin:8px 0"
    return f'<table class="tex2jax_ignore mathjax_ignore" style="{look}">{body}</table>'


def _header(titles: Iterable[str]) -> str:
    return "".join(_cell(title, "th").replace(".", ".<wbr>") for title in titles)


def _cell(text: str, tag: str = "td", look: str = "") -> str:
    return f'<{tag} style="{_CELL};{look}">{_text(text)}</{tag}>'


def _text(text: str) -> str:
    return escape(printable(text))
