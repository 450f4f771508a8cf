"""A log in memory."""

import math
import pickle
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import pandas as pd

from ..notices import LogError, closest, import_extra, listed
from . import files
from .files import Location
from .schema import FINDING_COLUMNS, KINDS, PARAMETER_COLUMNS, PARAMETER_KINDS, ROWS, SCALARS, STATS

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OWN_SCALARS = ("loss", "lr", "grad_norm", "loss_scale")


class Run:
    """The contents of a log. Get one from `read`, or from the `run` of a monitor or recorder.

    Attributes:
        frame: Every row: one tensor at one optimizer step.
    """

    def __init__(
        self,
        frame: pd.DataFrame | None = None,
        scalar_rows: pd.DataFrame | None = None,
        meta: dict[str, Any] | None = None,
        location: Location | None = None,
    ) -> None:
        self.frame = ROWS.empty() if frame is None else frame
        # For the reports in this package; not part of the public interface.
        self._scalar_rows = SCALARS.empty() if scalar_rows is None else scalar_rows
        self._meta = meta or {}
        self._location = location

    def __repr__(self) -> str:
        steps, names = self.frame["global_step"].nunique(), self.frame["name"].nunique()
        return f"<Run {self.path}: {steps} steps, {names} names, {len(self.findings)} findings>"

    @property
    def path(self) -> str | None:
        """The log's CSV file."""
        return self._location.path(ROWS.suffix) if self._location else None

    def wide(self, stat: str, kind: str = "grad") -> pd.DataFrame:
        """One statistic, with a row per step and a column per name, in model order."""
        if stat not in (*STATS, "numel", "status"):
            raise ValueError(f"There is no statistic {stat!r}. Choose from {listed(STATS, len(STATS))}.")
        rows = self.frame.loc[self.frame["kind"] == kind, ["global_step", "name", stat]]
        if kind not in KINDS or (rows.empty and len(self.frame)):
            raise ValueError(why_absent(kind, list(self.frame["kind"].unique())))
        return _pivot(rows, stat, self._in_model_order(rows, kind))

    @cached_property
    def scalars(self) -> pd.DataFrame:
        """A row per step: `loss`, `lr`, `grad_norm`, `loss_scale` and whatever the module logged."""
        return _pivot(self._scalar_rows, "value", in_scalar_order(list(self._scalar_rows["name"].unique())))

    @cached_property
    def parameters(self) -> pd.DataFrame:
        """The model's parameter table, as of the last flush. Empty if the JSON file is missing."""
        return parameter_frame(self._meta.get("parameters", []))

    @cached_property
    def findings(self) -> pd.DataFrame:
        """What is wrong with the training, gravest first. Empty if the JSON file is missing."""
        findings = pd.DataFrame(self._meta.get("findings", []), columns=list(FINDING_COLUMNS))
        return findings.astype({"first_step": "int64"})

    def tensor(self, name: str, step: int | None = None, kind: str = "grad") -> Any:
        """A whole tensor kept by `save_tensors`, by default at the last step with one. Imports torch."""
        steps = self._location.tensor_steps() if self._location else []
        if self._location is None or not steps:
            raise ValueError(f"This log has no whole tensors. Train with save_tensors={name!r} to keep them.")
        if step is not None and step not in steps:
            nearest = min(steps, key=lambda saved: abs(saved - step))
            raise ValueError(f"No tensors were saved at step {step}. The nearest step with any is {nearest}.")
        import torch

        known: set[str] = set()
        for candidate in reversed(steps) if step is None else [step]:
            path = self._location.tensor_path(candidate)
            try:
                with files.open_binary(path) as file:
                    saved = torch.load(file, map_location="cpu", weights_only=True).get(kind, {})
            except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
                raise LogError(f"{path} is damaged. Ask for another step.") from error
            if name in saved:
                return saved[name]
            known.update(saved)
        raise ValueError(f"No {kind!r} tensor named {name!r} was saved.{closest(name, known)}")

    def plot(
        self,
        include: str | re.Pattern[str] | Sequence[str | re.Pattern[str]] = (),
        *,
        exclude: str | re.Pattern[str] | Sequence[str | re.Pattern[str]] = (),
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
        from ..report.filters import narrowed
        from ..report.plots import draw

        return draw(narrowed(self, include, exclude, [kind] if kind else []))

    def _in_model_order(self, rows: pd.DataFrame, kind: str) -> list[str]:
        names = _order_of_rows(rows)
        places = {entry["name"]: place for place, entry in enumerate(self._meta.get("parameters", []))}
        if kind in PARAMETER_KINDS and all(name in places for name in names):
            names.sort(key=places.__getitem__)
        return names


def why_absent(kind: str, present: list[str]) -> str:
    """What to tell someone who asks for a kind that is not among those of the log."""
    if kind not in KINDS:
        return f"There is no kind {kind!r}. Choose from {listed(KINDS, len(KINDS))}."
    only = f", only {listed(present, len(KINDS))}" if present else ""
    return f"This log has no {kind!r} rows{only}. To record them, add {kind!r} to `track`."


def in_scalar_order(names: list[str]) -> list[str]:
    """Our own scalars, then the module's."""
    return [name for name in OWN_SCALARS if name in names] + [n for n in names if n not in OWN_SCALARS]


def parameter_frame(records: list[dict[str, Any]]) -> pd.DataFrame:
    """The parameter table, from records as the JSON file holds them."""
    extra = ["update_ratio"] if any("update_ratio" in record for record in records) else []
    frame = pd.DataFrame(records, columns=[*PARAMETER_COLUMNS, *extra])
    for column in ("shape", "aliases"):
        frame[column] = pd.Series([tuple(value) for value in frame[column]], dtype=object)
    integers = {"numel": "int64", "requires_grad": "bool", "optimizer": "Int64", "group": "Int64"}
    return frame.astype(integers | dict.fromkeys(["grad_rms", *extra], "float64"))


def parameter_totals(parameters: pd.DataFrame) -> pd.DataFrame:
    """A row per sub-model and a last one for the whole model."""
    # Plain records: a Sequential has a sub-model per layer, and pandas takes a millisecond for each group.
    records = parameters.to_dict("records")
    parts = defaultdict(list)
    for record in records:
        parts[record["submodel"]].append(record)
    return pd.DataFrame([{"name": n} | _totals(part) for n, part in [*parts.items(), ("(total)", records)]])


def _totals(part: list[dict[Any, Any]]) -> dict[str, Any]:
    measured = [p for p in part if p["status"] in ("ok", "zero", "nonfinite", "overflow") and p["numel"]]
    elements = sum(p["numel"] for p in measured)
    norm = math.hypot(*(p["grad_rms"] * math.sqrt(p["numel"]) for p in measured))
    counts = Counter(p["status"] for p in part)
    return {
        "tensors": len(part),
        "numel": sum(p["numel"] for p in part),
        "trainable": sum(p["numel"] for p in part if p["requires_grad"]),
        "status": ", ".join(f"{n} {s}" if len(counts) > 1 else s for s, n in counts.items()),
        "grad_rms": norm / math.sqrt(elements) if elements else math.nan,
    }


def _pivot(rows: pd.DataFrame, values: str, names: list[str]) -> pd.DataFrame:
    rows = rows.drop_duplicates(["global_step", "name"], keep="last")
    wide = rows.pivot(index="global_step", columns="name", values=values)
    return wide.reindex(columns=names).rename_axis(columns=None)


def _order_of_rows(rows: pd.DataFrame) -> list[str]:
    """Each step lists its names in model order; fit the names that join later between the others."""
    joining = rows.drop_duplicates("name")["global_step"].unique()
    order: list[str] = []
    for _, step in rows[rows["global_step"].isin(joining)].groupby("global_step"):
        known = set(order)
        before: dict[str, list[str]] = {}
        new: list[str] = []
        for name in step["name"].unique():
            if name in known:
                before[name], new = new, []
            else:
                new.append(name)
        order = [name for old in order for name in (*before.get(old, ()), old)] + new
    return order
