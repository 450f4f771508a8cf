"""All numbers of a log's samples by step and name, whichever table holds them."""

from functools import cached_property

import numpy as np
import pandas as pd

from ..notices import listed
from ..schema import COSINES, KINDS, OWN_SCALARS, PARAMETER_KINDS, PARTS, STATS, Integers, Mask, own_stats
from ..storage.contents import LogContents
from .blocks import Layout
from .filters import why_absent
from .grid import Grid, Wide, grid_of, median_by_name, spread


class Samples:
    """A log, arranged for analysis."""

    def __init__(self, log: LogContents) -> None:
        self.log = log

    @cached_property
    def grids(self) -> dict[str, Grid]:
        """One for each kind that the log has."""
        kinds, grids = pd.Categorical(self.log.rows["kind"]), {}
        for kind in KINDS:
            is_wanted = np.asarray(kinds == kind)
            if is_wanted.any():
                grids[kind] = grid_of(self.log, kind, is_wanted)
        return grids

    @cached_property
    def steps(self) -> list[int]:
        """Those that have rows."""
        return sorted({step for grid in self.grids.values() for step in grid.steps.tolist()})

    @cached_property
    def layout(self) -> Layout:
        kinds = [kind for kind in self.grids if kind in PARAMETER_KINDS] or list(self.grids)
        return Layout(self.log.metadata, self.grids[kinds[0]].names if kinds else ())

    @cached_property
    def own_stats(self) -> list[str]:
        """The names of the user's functions. Without the JSON file, the table tells them."""
        named = self.log.metadata.settings.get("stats")
        return own_stats(self.log.table(PARTS)["stat"].unique() if named is None else named)

    @cached_property
    def scalars(self) -> Wide:
        """Our own, then the module's."""
        rows = self.log.scalars
        logged = list(rows["name"].unique())
        names = list(dict.fromkeys([name for name in OWN_SCALARS if name in logged] + logged))
        steps = np.unique(rows["global_step"])
        overflow = np.outer(np.isin(steps, self.gradient_steps("overflow")), np.isin(names, ["grad_norm"]))
        return spread(rows, "value", steps, names, overflow)

    @cached_property
    def turns(self) -> dict[int, Integers]:
        """The steps of each optimizer, known by whose parameters have rows. Empty unless they take turns."""
        if len(set(self._owners.values())) < 2 or "grad" not in self.grids:
            return {}
        grid, turns = self.grids["grad"], {}
        for optimizer in sorted(set(self._owners.values())):
            is_own = [self._owners.get(name) == optimizer for name in grid.names]
            turns[optimizer] = grid.steps[(grid.places[:, is_own] >= 0).any(axis=1)]
        steps = np.concatenate(list(turns.values()))
        return turns if len(np.unique(steps)) == len(steps) else {}

    @cached_property
    def _owners(self) -> dict[str, int]:
        records = self.log.metadata.parameters
        return {each["name"]: each["optimizer"] for each in records if each["optimizer"] is not None}

    def grid(self, kind: str) -> Grid:
        """Before a log has any rows, each kind has an empty one."""
        if kind in self.grids:
            return self.grids[kind]
        if self.grids or kind not in KINDS:
            raise ValueError(why_absent(kind, list(self.grids)))
        return grid_of(self.log, kind, np.zeros(0, dtype=bool))

    def gradient_steps(self, *statuses: str) -> Integers:
        """Those at which a gradient has any of these statuses."""
        return self.grids["grad"].steps_with(*statuses) if "grad" in self.grids else np.empty(0, np.int64)

    def check_stat(self, stat: str) -> None:
        """Raises ValueError unless it is a number for each layer."""
        homes = {"histogram": "run.histogram(name)", "noise_scale": "run.scalars['noise_scale']"}
        known = [*STATS, "cosine", *self.own_stats]
        if stat in homes:
            raise ValueError(f"{stat!r} is not a number for each layer. In Python, use {homes[stat]}.")
        if stat not in known:
            raise ValueError(f"There is no statistic {stat!r}. Choose from {listed(known, len(known))}.")

    def wide(self, kind: str, stat: str) -> Wide:
        """A column of the rows, the cosine, or one of the user's statistics."""
        self.check_stat(stat)
        if stat in STATS:
            return self.grid(kind).wide(stat)
        if stat == "cosine":
            rows, column = self._cosine_rows(kind), "cosine"
        else:
            rows, column = self.part_rows(kind, stat), "value"
        grid = self.grid(kind)
        return spread(rows, column, grid.steps, grid.names, grid.has("overflow"))

    def medians(self, kind: str, stat: str) -> dict[str, float]:
        """Each name's median over the steps, if it has any finite value."""
        strips = self.grid(kind).strips()
        wides = (strip.wide(stat) for strip in strips) if stat in STATS else [self.wide(kind, stat)]
        found: dict[str, float] = {}
        for wide in wides:
            found |= median_by_name(wide.names, wide.finite)
        return found

    def gaps(self, kind: str, stat: str = "rms") -> Mask:
        """Where each layer's line breaks: at zero, NaN or inf, without a gradient, and without a row.

        It goes on over a step that the loss scaler skipped, and over that of another optimizer. One of the
        user's statistics breaks wherever it has no number, though its layer had its turn.
        """
        grid = self.grids[kind]
        gaps = grid.places < 0
        if len(set(self._owners.values())) > 1:
            for place, name in enumerate(grid.names):
                gaps[:, place] &= np.isin(grid.steps, self.turns.get(self._owners.get(name, -1), []))
        gaps |= grid.has("zero", "no_grad", "nonfinite")
        if stat in self.own_stats:
            gaps = (gaps | grid.has("ok")) & np.isnan(self.wide(kind, stat).finite)
        return gaps

    def part_rows(self, kind: str, stat: str) -> pd.DataFrame:
        rows = self.log.table(PARTS)
        return rows[(rows["stat"] == stat) & (rows["kind"] == kind)]

    def _cosine_rows(self, kind: str) -> pd.DataFrame:
        if kind != "grad":
            raise ValueError(
                f"Only gradients have a `cosine`, and {kind!r} rows do not. Ask for the kind 'grad'."
            )
        rows = self.log.table(COSINES)
        if rows.empty and "cosine" not in self.log.metadata.settings.get("stats", ()):
            raise ValueError("This log has no cosines. To record them, add 'cosine' to `stats`.")
        return rows
