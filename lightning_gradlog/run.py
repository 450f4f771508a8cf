"""`read`, and the `Run` that it returns: the public face of a log."""

import os
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from .analysis.filters import narrowed, why_absent
from .analysis.order import in_model_order, in_scalar_order
from .analysis.parameters import parameter_frame
from .globs import TextPatterns
from .notices import import_extra, listed
from .schema import FINDING_COLUMNS, KINDS, ROWS, SCALARS, STATS, TABLES, Check, Finding
from .storage import files
from .storage.contents import LogContents
from .storage.files import Location
from .storage.metadata import Metadata
from .storage.reader import locate, open_log

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def read(path: "str | os.PathLike[str]") -> "Run":
    """Open a log, also while it is being written.

    Args:
        path: The log's CSV file, its folder, or a Trainer's folder above it. May be an fsspec URL.
            Of several logs, the newest is opened, with a warning that names the others.

    Example:
        >>> run = read("lightning_logs/version_0/gradlog")
        >>> run.wide("rms").plot(logy=True)
    """
    return run_of(open_log(*locate(files.normalize(path))))


def run_of(contents: LogContents) -> "Run":
    run = Run()
    run._contents = replace(contents, tables={**run._contents.tables, **contents.tables})
    return run


class Run:
    """The contents of a log. Get one from `read`, or from the `run` of a monitor or recorder."""

    def __init__(
        self,
        frame: pd.DataFrame | None = None,
        scalar_rows: pd.DataFrame | None = None,
        meta: dict[str, Any] | None = None,
        location: Location | None = None,
    ) -> None:
        given = {ROWS: frame, SCALARS: scalar_rows}
        tables = {table: table.empty() if rows is None else rows for table, rows in given.items()}
        self._contents = LogContents(tables, Metadata.from_json(meta or {}), location)

    def __repr__(self) -> str:
        steps, names = self.frame["global_step"].nunique(), self.frame["name"].nunique()
        return f"<Run {self.path}: {steps} steps, {names} names, {len(self.findings)} findings>"

    def __getstate__(self) -> dict[str, Any]:
        """Frames and plain values, so that a pickle does not depend on how the package is laid out."""
        log = self._contents
        tables = {table.suffix: rows for table, rows in log.tables.items()}
        return {"tables": tables, "_meta": log.metadata.as_json(), "_location": log.location}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "tables" not in state:  # From release 0.1.
            state["tables"] = {ROWS.suffix: state["frame"], SCALARS.suffix: state["_scalar_rows"]}
        tables = {table: state["tables"][table.suffix] for table in TABLES if table.suffix in state["tables"]}
        self._contents = LogContents(tables, Metadata.from_json(state["_meta"]), state["_location"])

    @property
    def frame(self) -> pd.DataFrame:
        """Every row: one tensor at one optimizer step."""
        return self._contents.rows

    @frame.setter
    def frame(self, rows: pd.DataFrame) -> None:
        self._contents = replace(self._contents, tables={**self._contents.tables, ROWS: rows})

    @property
    def path(self) -> str | None:
        """The log's CSV file."""
        return self._contents.path

    def wide(self, stat: str, kind: str = "grad") -> pd.DataFrame:
        """One statistic, with a row per step and a column per name, in model order."""
        if stat not in (*STATS, "numel", "status"):
            raise ValueError(f"There is no statistic {stat!r}. Choose from {listed(STATS, len(STATS))}.")
        rows = self.frame.loc[self.frame["kind"] == kind, ["global_step", "name", stat]]
        if kind not in KINDS or (rows.empty and len(self.frame)):
            raise ValueError(why_absent(kind, list(self.frame["kind"].unique())))
        return _pivot(rows, stat, in_model_order(self._contents, rows, kind))

    @cached_property
    def scalars(self) -> pd.DataFrame:
        """A row per step: `loss`, `lr`, `grad_norm`, `loss_scale` and whatever the module logged."""
        rows = self._contents.scalars
        return _pivot(rows, "value", in_scalar_order(list(rows["name"].unique())))

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """The model's parameter table, as of the last flush. Empty if the JSON file is missing."""
        return parameter_frame(self._contents.metadata.parameters)

    @cached_property
    def findings(self) -> pd.DataFrame:
        """What is wrong with the training, gravest first. Findings that are ignored are left out."""
        findings = pd.DataFrame(list(self._contents.metadata.findings), columns=list(Finding._fields))[
            list(FINDING_COLUMNS)
        ]
        return findings.astype({"first_step": "int64"})

    @property
    def checks(self) -> pd.DataFrame:
        """A row per rule: whether it `ran`, and if not, the `reason`."""
        return pd.DataFrame(list(self._contents.metadata.checks), columns=list(Check._fields)).astype(
            {"ran": bool}
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The options that the run was recorded with. Empty if the JSON file is missing."""
        return deepcopy(dict(self._contents.metadata.settings))

    def tensor(self, name: str, step: int | None = None, kind: str = "grad") -> Any:
        """A whole tensor kept by `save_tensors`, by default at the last step with one. Imports torch."""
        return self._contents.tensor(name, step, kind)

    def plot(
        self,
        include: TextPatterns = (),
        *,
        exclude: TextPatterns = (),
        kind: str | None = None,
    ) -> "Figure":
        """RMS by depth, as a heat map and over time, with the total norm and the loss. Needs matplotlib.

        Args:
            include: Patterns of the names to draw. By default, all.
            exclude: Patterns of the names to leave out.
            kind: By default `grad`, or the first kind of a log without gradients.

        Example:
            >>> run.plot("encoder", exclude="bias").savefig("encoder.png")
        """
        import_extra("matplotlib", "plot")
        from .report.plots import draw

        return draw(narrowed(self._contents, include, exclude, [kind] if kind else []))


def _pivot(rows: pd.DataFrame, values: str, names: list[str]) -> pd.DataFrame:
    rows = rows.drop_duplicates(["global_step", "name"], keep="last")
    wide = rows.pivot(index="global_step", columns="name", values=values)
    return wide.reindex(columns=names).rename_axis(columns=None)
