"""The format of a log, version 1, as the manual describes it."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from . import bins

FORMAT_VERSION = 1

PARAMETER_KINDS = ("grad", "weight", "update")
MODULE_KINDS = ("input", "output", "output_grad")
KINDS = PARAMETER_KINDS + MODULE_KINDS
# These are the columns of `{name}.csv`, and never change. A new measurement gets a table of its own.
STATS = ("mean", "std", "rms", "norm", "abs_mean", "abs_max", "min", "max", "zero_frac", "nonfinite")
DEFAULT_STATS = ("rms", "mean", "norm")
# These cost extra, and are measured only if `stats` names them.
EXTRA_STATS = ("histogram", "cosine", "noise_scale")
SEVERITIES = ("error", "warning", "note")  # The gravest first.
STATUSES = ("ok", "zero", "nonfinite", "overflow", "no_grad")
FINDING_COLUMNS = ("rule", "severity", "name", "first_step", "message")
# With more parts than this in all, the default statistics of a part are only its RMS and norm.
MANY_PARTS = 2000
NOT_SPLIT = "whole"
_PARTS_IN_A_LINE = 1024  # More might not fit a spreadsheet's cell.
OWN_SCALARS = ("loss", "lr", "grad_norm", "loss_scale")
PARAMETER_COLUMNS = (
    "name",
    "submodel",
    "shape",
    "dtype",
    "numel",
    "requires_grad",
    "optimizer",
    "group",
    "status",
    "grad_rms",
    "aliases",
)

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Finding(NamedTuple):
    """Something that a rule has found wrong. `names` is all that it is about, if that is more than `name`."""

    rule: str
    severity: str
    name: str
    first_step: int
    message: str
    names: Sequence[str] = ()

    @property
    def subjects(self) -> Sequence[str]:
        return self.names or [self.name]


class Check(NamedTuple):
    """Whether a rule has run, and if not, why."""

    rule: str
    ran: bool
    reason: str


class Group(NamedTuple):
    """A parameter group of an optimizer. `scalar` is the name under which its learning rate is logged."""

    optimizer: int
    group: int
    name: str
    scalar: str


@dataclass(frozen=True, eq=False)
class Table:
    """One of a log's CSV files. Its first columns are `global_step` and `epoch`.

    Attributes:
        suffix: The ending of the file's name.
        columns: The other columns, each with its type: `str`, `"int64"` or `"float64"`.
        key: The columns that tell the rows of one step apart.
        has_gaps: A float cell may be empty. The last column is then an integer, so that a short line shows.
    """

    suffix: str
    columns: dict[str, Any]
    key: tuple[str, ...]
    has_gaps: bool = False

    @cached_property
    def dtypes(self) -> dict[str, Any]:
        return {"global_step": "int64", "epoch": "int64"} | self.columns

    @property
    def header(self) -> bytes:
        return (",".join(self.dtypes) + "\n").encode()

    @property
    def superseded_suffix(self) -> str:
        """The ending of the file with the rows that a resume has set aside."""
        return self.suffix.replace(".csv", ".superseded.csv")

    @property
    def short_floats(self) -> list[str]:
        """The columns with 9 digits. Other floats have 17, and `read_csv` of pandas 2 may lose the last."""
        return self.of_type("float64") if self is ROWS else []

    def of_type(self, dtype: Any) -> list[str]:
        return [column for column, own in self.dtypes.items() if own == dtype]

    def empty(self) -> pd.DataFrame:
        return self._empty.copy()

    @cached_property
    def _empty(self) -> pd.DataFrame:
        return pd.DataFrame({column: pd.Series(dtype=dtype) for column, dtype in self.dtypes.items()})

    def line(self, *values: Any) -> str:
        return ",".join([cell(value) for cell, value in zip(self._cells, values, strict=True)]) + "\n"

    @cached_property
    def _cells(self) -> list[Callable[[Any], str]]:
        return [_CELLS[dtype] for dtype in self.dtypes.values()]


ROWS = Table(
    ".csv",
    {"kind": str, "name": str, "status": str, "numel": "int64"} | dict.fromkeys(STATS, "float64"),
    key=("kind", "name"),
)
SCALARS = Table(".scalars.csv", {"name": str, "value": "float64"}, key=("name",))

STEPS = Table(
    ".steps.csv",
    dict.fromkeys(["batch_idx", "batches"], "float64")
    | {"optimizer": "int64"}
    | dict.fromkeys(["lr", "loss", "grad_norm", "total_norm", "applied_norm"], "float64")
    | {"skipped": "int64", "nonfinite": "int64"},
    key=(),
    has_gaps=True,
)
COSINES = Table(".cosines.csv", {"name": str, "cosine": "float64"}, key=("name",))
HISTOGRAMS = Table(".histograms.csv", {"kind": str, "name": str, "counts": str}, key=("kind", "name"))
LOSSES = Table(
    ".losses.csv",
    {"a": str, "b": str} | dict.fromkeys(["norm_a", "norm_b", "cosine"], "float64"),
    key=("a", "b"),
)
PARTS = Table(
    ".parts.csv",
    {"kind": str, "name": str, "stat": str, "value": "float64", "first_part": "int64", "parts": str},
    key=("kind", "name", "stat", "first_part"),
)
INCIDENTS = Table(
    ".incidents.csv", {"reason": str, "indices": str, "message": str, "skipped": "int64"}, key=()
)
# Every log has the first two. Another table's file is made when it gets its first row.
TABLES = [ROWS, SCALARS, STEPS, COSINES, HISTOGRAMS, LOSSES, PARTS, INCIDENTS]


def sheet_stats(stats: Iterable[str]) -> list[str]:
    """Those of a run's `stats` that are columns of its rows, or else the RMS."""
    return [stat for stat in stats if stat in STATS] or ["rms"]


def own_stats(stats: Iterable[str]) -> list[str]:
    """Those of a run's `stats` that are the user's functions."""
    return [stat for stat in stats if stat not in STATS + EXTRA_STATS]


class Records(NamedTuple):
    """Rows for any table at one step, each without the step and the epoch."""

    table: Table
    values: Sequence[Sequence[Any]]

    def lines(self, step: int, epoch: int) -> list[str]:
        return [self.table.line(step, epoch, *record) for record in self.values]


class Statistics(NamedTuple):
    """The rows of `ROWS` for one kind at one step. `stats` has a column for each of `STATS`."""

    kind: str
    names: Sequence[str]
    status: Sequence[str]
    numel: Sequence[int]
    stats: Floats

    @property
    def table(self) -> Table:
        return ROWS

    def lines(self, step: int, epoch: int) -> list[str]:
        columns = map(name_cell, self.names), self.status, self.numel, *self.stats.T.tolist()
        template = f"{step},{epoch},{self.kind},%s,%s,%d,{_MEASURED}\n"
        lines = [template % row for row in zip(*columns, strict=True)]
        if "no_grad" in self.status or 0 in self.numel:
            for row, (status, numel) in enumerate(zip(self.status, self.numel, strict=True)):
                if status == "no_grad" or not numel:
                    lines[row] = row_line(step, epoch, self.kind, self.names[row], status, numel, ())
        return lines


class Histograms(NamedTuple):
    """The rows of `HISTOGRAMS` for one kind at one step. `counts` has a column for each bin."""

    kind: str
    names: Sequence[str]
    counts: Integers

    @property
    def table(self) -> Table:
        return HISTOGRAMS

    def lines(self, step: int, epoch: int) -> list[str]:
        cells = zip(map(name_cell, self.names), bins.as_texts(self.counts), strict=True)
        return [f"{step},{epoch},{self.kind},{name},{counts}\n" for name, counts in cells]


class PartRow(NamedTuple):
    """One statistic of a tensor, and of each of its parts if it is split. `noun` says what those are."""

    name: str
    stat: str
    value: float
    noun: str
    parts: Floats


class PartRows(NamedTuple):
    """The rows of `PARTS` for one kind at one step. A line for each part would swamp the log."""

    kind: str
    rows: Sequence[PartRow]

    @property
    def table(self) -> Table:
        return PARTS

    def lines(self, step: int, epoch: int) -> list[str]:
        lines = []
        for name, stat, value, noun, parts in self.rows:
            start = f"{step},{epoch},{self.kind},{name_cell(name)},{name_cell(stat)},{float(value)!r}"
            for first in range(0, max(len(parts), 1), _PARTS_IN_A_LINE):
                values = tuple(parts[first : first + _PARTS_IN_A_LINE].tolist())
                lines.append(f"{start},{first},{noun or NOT_SPLIT}{' %.6g' * len(values) % values}\n")
        return lines


Rows = Records | Statistics | Histograms | PartRows


# What a spreadsheet or pandas would take for a formula, a number, a date, a truth value or a gap.
# A `?` is escaped too, so that a bare one shows where a legacy code page has lost a character.
_NOT_PLAIN_TEXT = re.compile(
    r"""^[=+\-@'\#\s] | \s$ | [?\ufffd\x00-\x1f\x7f\x85\u2028\u2029]
    | ^[\d\s.,:/%$()+-]* (\d\.?e[+-]?\d+)? $
    | ^(na|n/a|<na>|nan|null|none|inf|infinity|true|false|1\.\#ind|1\.\#qnan)$
    | ^(\d+[\s./-]?)? (jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec) ([\s./-]?\d+)? $""",
    re.IGNORECASE | re.VERBOSE,
)
_NEEDS_CODE = re.compile(r"[?\ufffd\\\x00-\x1f\x7f\x85\u2028\u2029]|\s$")


def escape_name(name: str) -> str:
    """Mark a name as text with an apostrophe where it needs one, and keep it on one line."""
    if not _NOT_PLAIN_TEXT.search(name):
        return name
    return "'" + _NEEDS_CODE.sub(lambda sign: f"\\u{ord(sign[0]):04x}", name)


def unescape_name(cell: str) -> str:
    if not cell.startswith("'"):
        return cell
    return re.sub(r"\\u([0-9a-f]{4})", lambda m: chr(int(m[1], 16)), cell[1:])


@lru_cache(maxsize=1 << 16)
def name_cell(name: str, separator: str = ",") -> str:
    cell = escape_name(name)
    if any(sign in cell for sign in f'",;{separator}'):
        return '"' + cell.replace('"', '""') + '"'
    return cell


def _float_cell(value: float | None) -> str:
    if value is None:
        return ""
    return repr(value if type(value) is int else float(value))


_CELLS: dict[Any, Any] = {str: name_cell, "int64": "%d".__mod__, "float64": _float_cell}

# Nine digits give back a float32 exactly. NaN is written as `nan`; a missing number is an empty cell.
_MEASURED = "%.9g," * (len(STATS) - 1) + "%d"
_MISSING = "," * (len(STATS) - 1)
_NO_ELEMENTS = ",".join("0" if stat in ("norm", "nonfinite") else "" for stat in STATS)


def row_line(
    step: int, epoch: int, kind: str, name: str, status: str, numel: int, stats: Iterable[float]
) -> str:
    numbers = _MISSING
    if status != "no_grad":
        numbers = _MEASURED % tuple(stats) if numel else _NO_ELEMENTS
    return f"{step},{epoch},{kind},{name_cell(name)},{status},{numel},{numbers}\n"


def frame_lines(table: Table, frame: pd.DataFrame) -> bytes:
    """The lines that hold a frame of this table."""
    if table.has_gaps:
        frame = frame.astype(object).where(frame.notna(), None)
    lines = []
    for record in zip(*(frame[column].tolist() for column in table.dtypes), strict=True):
        if table is ROWS:
            step, epoch, kind, name, status, numel, *stats = record
            lines.append(row_line(step, epoch, kind, name, status, numel, stats))
        else:
            lines.append(table.line(*record))
    return "".join(lines).encode()
