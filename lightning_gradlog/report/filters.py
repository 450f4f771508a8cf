"""Narrowing a saved log to some names, kinds and steps."""

import re
from collections.abc import Sequence

import numpy as np

from ..globs import select
from ..notices import closest, listed, warn
from ..storage.run import Run, why_absent

Pattern = str | re.Pattern[str]
Patterns = Pattern | Sequence[Pattern]


def narrowed(
    run: Run,
    include: Patterns = (),
    exclude: Patterns = (),
    kinds: Sequence[str] = (),
    steps: tuple[float, float] | None = None,
) -> Run:
    """The rows that pass every filter; an empty one passes all. `steps` includes both of its ends.

    Findings and the parameter table stay those of the whole run.
    """
    frame, scalars = run.frame, run._scalar_rows
    if kinds:
        present = list(frame["kind"].unique())
        for kind in kinds:
            if kind not in present:
                raise ValueError(why_absent(kind, present))
        frame = frame[frame["kind"].isin(kinds)]
    if include or exclude:
        frame = frame[frame["name"].isin(_chosen(run, list(frame["name"].unique()), include, exclude))]
    if steps:
        logged = frame["global_step"]
        frame, scalars = frame[logged.between(*steps)], scalars[scalars["global_step"].between(*steps)]
        if frame.empty and len(logged):
            nearest = logged.iloc[np.abs(logged.to_numpy() - steps[0]).argmin()]
            raise ValueError(
                f"No step in that range has rows. They run from {logged.min()} to {logged.max()}, "
                f"and the nearest is {nearest}."
            )
    return Run(frame, scalars, run._meta, run._location)


def _chosen(run: Run, names: list[str], include: Patterns, exclude: Patterns) -> list[str]:
    # A tied parameter is logged once, and matches by any of its names.
    logged_as = {name: name for name in names}
    for record in run._meta.get("parameters", []):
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


def _matches(patterns: Patterns, logged_as: dict[str, str]) -> dict[str, set[str]]:
    found = {}
    for pattern in [patterns] if isinstance(patterns, str | re.Pattern) else patterns:
        text = pattern if isinstance(pattern, str) else f"re:{pattern.pattern}"
        if text.startswith("type:"):
            raise ValueError(f"A saved log does not know the types of modules. Replace {text!r} with a name.")
        found[text] = {logged_as[name] for name in select(pattern, logged_as)}
    return found
