"""All that the views show of a log, each part worked out once and only if it is asked for."""

from functools import cached_property

import numpy as np
import pandas as pd

from ..schema import HISTOGRAMS, LOSSES, PARAMETER_KINDS, STATS
from ..storage.contents import LogContents
from . import answers, verdict
from .blocks import Layout
from .curves import COSINE, Curve, curves_of, extra_curves
from .filters import cosine_rows, why_absent, why_no_column
from .grid import Grid, Wide, cosine_wide, grids_of, scalars_of
from .groups import GroupSummary, group_summaries
from .histograms import Magnitudes
from .layers import LayerTable, layer_table, layer_tables, median_by_name
from .roles import RoleTable, block_frame, role_table

# A longer layer table does not fit a screen, and gives way to its roles.
_MOST_LAYERS = 40


class Overview:
    """The one analysis behind the workbook, the plot, the page, the terminal and notebooks."""

    def __init__(self, log: LogContents) -> None:
        self.log, self.grids = log, grids_of(log)
        self._roles: dict[str, RoleTable] = {}

    @cached_property
    def scalars(self) -> Wide:
        return scalars_of(self.log, self.grids)

    @cached_property
    def tables(self) -> list[LayerTable]:
        return layer_tables(self.log, self.grids)

    @property
    def is_large(self) -> bool:
        return any(len(table.layers) > _MOST_LAYERS for table in self.tables)

    @cached_property
    def layout(self) -> Layout:
        kinds = [kind for kind in self.grids if kind in PARAMETER_KINDS] or list(self.grids)
        return Layout(self.log.metadata, self.grids[kinds[0]].names if kinds else ())

    def roles(self, table: LayerTable) -> RoleTable:
        if table.grid.kind not in self._roles:
            self._roles[table.grid.kind] = role_table(table, self.layout)
        return self._roles[table.grid.kind]

    @cached_property
    def curves(self) -> list[Curve]:
        return curves_of(self.log, self.grids, self.scalars)

    @cached_property
    def step_range(self) -> tuple[int, int]:
        """Of all curves together."""
        parts = [
            part
            for curve in self.curves
            for part in (curve.nonfinite_steps, *(line.steps for line in curve.lines))
        ]
        steps = np.concatenate(parts)
        return int(steps.min()), int(steps.max())

    @cached_property
    def groups(self) -> list[GroupSummary]:
        return group_summaries(self.log, self.grids, self.scalars, self.tables[0] if self.tables else None)

    @property
    def telling_groups(self) -> list[GroupSummary]:
        """None for a single group without updates, of which the layer table says all."""
        return self.groups if len(self.groups) > 1 or "update" in self.grids else []

    @cached_property
    def magnitudes(self) -> dict[str, Magnitudes]:
        kinds = self.grids if len(self.log.table(HISTOGRAMS)) else ()
        return {kind: found for kind in kinds if (found := Magnitudes(self.log, kind))}

    @cached_property
    def answers(self) -> list[answers.Answer]:
        found = [answer for table in self.tables[:1] for answer in answers.about_roles(self.roles(table))]
        found += answers.about_steps(self.log.metadata.tallies)
        interval = (self.log.metadata.settings.get("every_n_steps") or 1) * len(self.log.metadata.tallies)
        recent = max(verdict.sampled_steps(self.grids), default=0) - 2 * interval
        for curve in extra_curves(self.log, self.grids, self.scalars):
            found += (
                answers.about_cosine(curve)
                if curve.title == COSINE
                else answers.about_noise_scale(curve, recent)
            )
        found += answers.about_losses(self.log.table(LOSSES))
        return found + [
            a for each in list(self.magnitudes.values())[:1] for a in answers.about_underflow(each)
        ]

    def wide(self, kind: str, stat: str) -> Wide:
        if stat == "cosine":
            return cosine_wide(cosine_rows(self.log, kind), self._grid(kind))
        if stat not in STATS:
            raise ValueError(why_no_column(stat))
        return self._grid(kind).wide(stat)

    def layer_frame(self, kind: str) -> pd.DataFrame:
        columns = [
            "block",
            "role",
            "status",
            "first",
            "median",
            "last",
            "largest",
            "update_rms",
            "update_ratio",
        ]
        layers = layer_table(self.log, self.grids, self._grid(kind).kind).layers if self.grids else []
        rows = [
            (one.name, *self.layout.place(one.name)[:2], one.verdict, *one.figures(True), tuple(one.findings))
            for one in layers
        ]
        frame = pd.DataFrame(rows, columns=["name", *columns, "findings"])
        return frame.astype(dict.fromkeys(columns[3:], "float64")).set_index("name")

    def block_frame(self, stat: str, kind: str) -> pd.DataFrame:
        if not self.grids:
            return block_frame([], {}, self.layout)
        grid = self._grid(kind)
        wides = (strip.wide(stat) for strip in grid.strips()) if stat in STATS else [self.wide(kind, stat)]
        return block_frame(grid.names, median_by_name(wides), self.layout)

    def _grid(self, kind: str) -> Grid:
        if kind not in self.grids:
            raise ValueError(why_absent(kind, list(self.grids)))
        return self.grids[kind]
