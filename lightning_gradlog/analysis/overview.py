"""All that the views show of a log, each part worked out once and only if it is asked for."""

from functools import cached_property

import numpy as np
import pandas as pd

from ..schema import HISTOGRAMS, LOSSES, PARTS
from . import answers
from .curves import COSINE, Curve, curves_of, extra_curves
from .groups import GroupSummary, group_summaries
from .heat import Heat, block_heat
from .histograms import Magnitudes
from .layers import LayerTable, layer_table
from .parts import PartMap, about_parts, part_maps
from .roles import RoleTable, block_frame, role_table
from .samples import Samples
from .verdict import Remark, Verdict, extent, remarks

# A longer layer table does not fit a screen, and gives way to its roles.
_MOST_LAYERS = 40


class Overview(Samples):
    """The one analysis behind the workbook, the plot, the page, the terminal and notebooks."""

    @cached_property
    def verdict(self) -> Verdict:
        return Verdict.of(self.log)

    @property
    def extent(self) -> str:
        return extent(self)

    @property
    def remarks(self) -> list[Remark]:
        """What stands between the verdict and the data."""
        return remarks(self) + [Remark(label, text, "answer") for label, text in self.answers]

    @cached_property
    def tables(self) -> list[LayerTable]:
        """A table per kind. Beside gradients, weights and updates appear only as their ratio."""
        left_out = ("weight", "update") if "grad" in self.grids else ()
        return [layer_table(self, kind) for kind in self.grids if kind not in left_out]

    @property
    def is_large(self) -> bool:
        return any(len(table.layers) > _MOST_LAYERS for table in self.tables)

    @cached_property
    def roles(self) -> list[RoleTable]:
        """For each of the `tables`."""
        return [role_table(table, self.layout) for table in self.tables]

    @cached_property
    def curves(self) -> list[Curve]:
        return curves_of(self)

    @cached_property
    def step_range(self) -> tuple[int, int]:
        """Of the rows and all curves together."""
        parts = [grid.steps for grid in self.grids.values()]
        for curve in self.curves:
            parts += [*curve.marks.values(), *(line.steps for line in curve.lines)]
        steps = np.concatenate(parts or [np.zeros(1, dtype=np.int64)])
        return int(steps.min()), int(steps.max())

    @cached_property
    def groups(self) -> list[GroupSummary]:
        return group_summaries(self, self.tables[0] if self.tables else None)

    @property
    def telling_groups(self) -> list[GroupSummary]:
        """None for a single group without updates, of which the layer table says all."""
        return self.groups if len(self.groups) > 1 or "update" in self.grids else []

    @cached_property
    def magnitudes(self) -> dict[str, Magnitudes]:
        counted = set(self.log.table(HISTOGRAMS)["kind"].unique())
        by_kind = {kind: Magnitudes(self.log, kind) for kind in self.grids if kind in counted}
        return {kind: magnitudes for kind, magnitudes in by_kind.items() if magnitudes}

    @cached_property
    def part_maps(self) -> list[PartMap]:
        """Of the first kind."""
        return part_maps(self, next(iter(self.grids))) if self.grids and len(self.log.table(PARTS)) else []

    @cached_property
    def answers(self) -> list[answers.Answer]:
        metadata = self.log.metadata
        found = list(answers.about_roles(self.roles[0])) if self.tables else []
        found += about_parts(self.part_maps)
        scope = ", whole run" if self.log.is_excerpt else ""
        found += [(label + scope, text) for label, text in answers.about_steps(metadata.tallies)]
        interval = (metadata.settings.get("every_n_steps") or 1) * len(metadata.tallies)
        recent_step = max(self.steps, default=0) - 2 * interval
        for curve in extra_curves(self):
            if curve.title == COSINE:
                found += answers.about_cosine(curve)
            else:
                found += answers.about_noise_scale(curve, recent_step)
        found += answers.about_losses(self.log.table(LOSSES))
        if self.magnitudes:
            found.append(answers.about_underflow(next(iter(self.magnitudes.values()))))
        return found

    def block_map(self, table: LayerTable) -> tuple[pd.DataFrame, Heat]:
        """The median RMS by block and role, and how to colour it."""
        sizes = block_frame(self, table.grid.kind, "rms")
        return sizes, block_heat(sizes, table, self.layout)
