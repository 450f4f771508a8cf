"""`read`, and the `Run` that it returns: the public face of a log."""

import os
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from .analysis.filters import narrowed
from .analysis.groups import GroupSummary
from .analysis.histograms import Magnitudes, one_histogram
from .analysis.layers import layer_table
from .analysis.overview import Overview
from .analysis.parameters import parameter_frame
from .analysis.parts import part_frame
from .analysis.roles import block_frame
from .analysis.samples import Samples
from .globs import TextPatterns
from .notices import import_extra
from .report.notebook import as_html
from .schema import FINDING_COLUMNS, INCIDENTS, LOSSES, ROWS, SCALARS, STATS, STEPS, TABLES, Check, Finding
from .storage import files
from .storage.contents import LogContents
from .storage.metadata import Metadata
from .storage.reader import locate, open_log

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from .incidents.saved import Incident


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

    def __init__(self) -> None:
        self._contents = LogContents({ROWS: ROWS.empty(), SCALARS: SCALARS.empty()})

    def __repr__(self) -> str:
        steps, names = self.frame["global_step"].nunique(), self.frame["name"].nunique()
        return f"<Run {self.path}: {steps} steps, {names} names, {len(self.findings)} findings>"

    def _repr_html_(self) -> str:
        return as_html(Overview(self._contents))

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy of a `Table` would be another table, so they go by their endings."""
        log = self._contents
        tables = {table.suffix: rows for table, rows in log.tables.items()}
        metadata = replace(log.metadata, hyperparameters={})  # An older log's may hold secrets.
        return tables, metadata.as_json(), log.location

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        by_suffix, metadata, location = state
        tables = {table: by_suffix[table.suffix] for table in TABLES if table.suffix in by_suffix}
        self._contents = LogContents(tables, Metadata.from_json(metadata), location)

    @property
    def frame(self) -> pd.DataFrame:
        """Every row: one tensor at one optimizer step."""
        return self._contents.rows

    @property
    def path(self) -> str | None:
        """The log's CSV file."""
        return self._contents.path

    def wide(self, stat: str, kind: str = "grad") -> pd.DataFrame:
        """One statistic, with a row per step and a column per name, in model order."""
        samples = Samples(self._contents)
        if stat in (*STATS, "numel", "status"):
            return samples.grid(kind).cells(stat)
        wide = samples.wide(kind, stat).as_frame()
        return wide.dropna(how="all").dropna(how="all", axis=1) if stat == "cosine" else wide

    def parts(self, name: str, stat: str = "rms", kind: str = "grad") -> pd.DataFrame:
        """One statistic of a tensor's experts, heads or other parts: a row per step and a column per part."""
        return part_frame(self._contents, name, stat, kind)

    @cached_property
    def scalars(self) -> pd.DataFrame:
        """A row per step: `loss`, `lr`, `grad_norm`, `loss_scale` and whatever the module logged."""
        return Samples(self._contents).scalars.as_frame()

    @cached_property
    def steps(self) -> pd.DataFrame:
        """A row per optimizer step: its batches, its loss, and its total norm before and after clipping."""
        rows = self._contents.table(STEPS).drop_duplicates("global_step", keep="last")
        rows = rows.set_index("global_step")
        return rows.astype({"batch_idx": "Int64", "batches": "Int64", "skipped": bool, "nonfinite": bool})

    @cached_property
    def losses(self) -> pd.DataFrame:
        """For each sample and each pair of terms from `watch_losses`, their gradients' norms and cosine."""
        return self._contents.table(LOSSES).drop(columns="epoch")

    @cached_property
    def incidents(self) -> pd.DataFrame:
        """A row per step that `capture` has saved: its `reason`, whether it was `skipped`, and the blame."""
        rows = self._contents.table(INCIDENTS).drop_duplicates("global_step", keep="last")
        indices = [[int(index) for index in text.split()] for text in rows["indices"]]
        rows = rows.assign(indices=pd.Series(indices, rows.index, object)).astype({"skipped": bool})
        columns = ["global_step", "epoch", "reason", "skipped", "indices", "message"]
        return rows[columns].reset_index(drop=True)

    def incident(self, step: int, *, weights_only: bool = True) -> "Incident":
        """A saved step, with its `batches`, the guilty `rows`, their `indices`, and `restore`. Imports torch.

        Args:
            weights_only: False also loads batches with objects of other classes. That can run code.
        """
        location = self._contents.location
        steps = location.tensor_steps(files.INCIDENT_FOLDER) if location else []
        if location is None or not steps:
            raise ValueError("This log has no saved steps. With capture=True, a NaN or a spike is saved.")
        if step not in steps:
            raise ValueError(f"Step {step} was not saved. Choose from {', '.join(map(str, steps))}.")
        from .incidents.saved import Incident

        return Incident(location.tensor_path(int(step), files.INCIDENT_FOLDER), weights_only=weights_only)

    def histogram(self, name: str, step: int | None = None, kind: str = "grad") -> pd.DataFrame:
        """A tensor's `count` of values in each bin from `low` to `high`, by default at its last sample."""
        return one_histogram(self._contents, name, step, kind)

    def underflow(self, kind: str = "grad") -> pd.DataFrame:
        """For each name, the share of its nonzero values that are too small for float16 and for float8."""
        return Magnitudes(self._contents, kind).underflow().drop(columns="values")

    def layers(self, kind: str = "grad") -> pd.DataFrame:
        """A row per name: its `block` and `role`, its status, its RMS over the run, and its findings."""
        samples, rows = Samples(self._contents), []
        for layer in layer_table(samples, kind).layers:
            block, role, _ = samples.layout.place(layer.name)
            rows.append((layer.name, block, role, layer.verdict, *layer.figures, tuple(layer.findings)))
        figures = ["first", "median", "last", "largest", "update_rms", "update_ratio"]
        frame = pd.DataFrame(rows, columns=["name", "block", "role", "status", *figures, "findings"])
        return frame.astype(dict.fromkeys(figures, "float64")).set_index("name")

    def blocks(self, stat: str = "rms", kind: str = "grad") -> pd.DataFrame:
        """One statistic's median over the steps, with a row per block and a column per role."""
        return block_frame(Samples(self._contents), kind, stat)

    @cached_property
    def groups(self) -> pd.DataFrame:
        """A row per parameter group of the optimizers: its name, its rate, its gradients and its updates."""
        frame = pd.DataFrame(Overview(self._contents).groups, columns=list(GroupSummary._fields))
        return frame.astype(dict.fromkeys(GroupSummary._fields[5:], "float64"))

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """The model's parameter table, as of the last flush. Empty if the JSON file is missing."""
        return parameter_frame(self._contents.metadata.parameters)

    @cached_property
    def findings(self) -> pd.DataFrame:
        """What is wrong with the training, gravest first. Findings that are ignored are left out."""
        findings = pd.DataFrame(list(self._contents.metadata.findings), columns=list(Finding._fields))
        return findings[list(FINDING_COLUMNS)].astype({"first_step": "int64"})

    @property
    def checks(self) -> pd.DataFrame:
        """A row per rule: whether it `ran`, and if not, the `reason`."""
        checks = pd.DataFrame(list(self._contents.metadata.checks), columns=list(Check._fields))
        return checks.astype({"ran": bool})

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
