"""Narrowing a saved log to some names, kinds and steps."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..globs import TextPatterns, select
from ..notices import closest, listed, warn
from ..schema import KINDS, ROWS
from ..storage.contents import LogContents


def narrowed(
    log: LogContents,
    include: TextPatterns = (),
    exclude: TextPatterns = (),
    kinds: Sequence[str] = (),
    steps: tuple[float, float] | None = None,
) -> LogContents:
    """The rows that pass every filter; an empty one passes all. `steps` includes both of its ends.

    Findings and the parameter table stay those of the whole run.
    """
    frame, tables = log.rows, log.tables
    if kinds:
        present = list(frame["kind"].unique())
        for kind in kinds:
            if kind not in present:
                raise ValueError(why_absent(kind, present))
        frame = frame[frame["kind"].isin(kinds)]
    if include or exclude:
        frame = frame[frame["name"].isin(_chosen(log, list(frame["name"].unique()), include, exclude))]
    if steps:
        logged = frame["global_step"]
        frame = frame[logged.between(*steps)]
        tables = {table: rows[rows["global_step"].between(*steps)] for table, rows in tables.items()}
        if frame.empty and len(logged):
            nearest = logged.iloc[np.abs(logged.to_numpy() - steps[0]).argmin()]
            raise ValueError(
                f"No step in that range has rows. They run from {logged.min()} to {logged.max()}, "
                f"and the nearest is {nearest}."
            )
    return replace(log, tables={**tables, ROWS: frame}, is_excerpt=bool(steps))


def _chosen(log: LogContents, names: list[str], include: TextPatterns, exclude: TextPatterns) -> list[str]:
    # A tied parameter is logged once, and matches by any of its names.
    logged_as = {name: name for name in names}
    for record in log.metadata.parameters:
        if record["name"] in logged_as:
            logged_as |= dict.fromkeys(record["aliases"], record["name"])
    wanted, unwanted = _matches(include or "*", logged_as), _matches(exclude, logged_as)
    if not any(wanted.values()):
        pattern = next(iter(wanted))
        raise ValueError(f"No name in this log matches {listed(wanted)}.{closest(pattern, names)}")
    for pattern, found in (wanted | unwanted).items():
        if not found:
            warn(f"No name in this log matches {pattern!r}.{closest(pattern, names)}")
    chosen = set().union(*wanted.values()).difference(*unwanted.values())
    if not chosen:
        raise ValueError(f"Excluding {listed(unwanted)} leaves no names. Exclude less, or include more.")
    return list(chosen)


def _matches(patterns: TextPatterns, logged_as: dict[str, str]) -> dict[str, set[str]]:
    found = {}
    for pattern in [patterns] if isinstance(patterns, str | re.Pattern) else patterns:
        text = pattern if isinstance(pattern, str) else f"re:{pattern.pattern}"
        if text.startswith("type:"):
            raise ValueError(f"A saved log does not know the types of modules. Replace {text!r} with a name.")
        found[text] = {logged_as[name] for name in select(pattern, logged_as)}
    return found


def why_absent(kind: str, present: list[str]) -> str:
    """What to tell someone who asks for a kind that is not among those of the log."""
    if kind not in KINDS:
        return f"There is no kind {kind!r}. Choose from {listed(KINDS, len(KINDS))}."
    only = f", only {listed(present, len(KINDS))}" if present else ""
    return f"This log has no {kind!r} rows{only}. To record them, add {kind!r} to `track`."
