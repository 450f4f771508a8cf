"""The format of a log, version 1, as described in docs/format.md."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

FORMAT_VERSION = 1

PARAMETER_KINDS = ("grad", "weight", "update")
MODULE_KINDS = ("input", "output", "output_grad")
KINDS = PARAMETER_KINDS + MODULE_KINDS
STATS = ("mean", "std", "rms", "norm", "abs_mean", "abs_max", "min", "max", "zero_frac", "nonfinite")
DEFAULT_STATS = ("rms", "mean", "norm")
STATUSES = ("ok", "zero", "nonfinite", "overflow", "no_grad")

FINDING_COLUMNS = ("rule", "severity", "name", "first_step", "message")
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


@dataclass(frozen=True)
class Table:
    """One of a log's CSV files: its ending, and its columns with their types."""

    suffix: str
    dtypes: dict[str, Any]

    @property
    def header(self) -> bytes:
        return (",".join(self.dtypes) + "\n").encode()

    @property
    def superseded_suffix(self) -> str:
        """The ending of the file with the rows that a resume has set aside."""
        return self.suffix.replace(".csv", ".superseded.csv")

    def empty(self) -> pd.DataFrame:
        return pd.DataFrame({column: pd.Series(dtype=dtype) for column, dtype in self.dtypes.items()})


ROWS = Table(
    ".csv",
    {"global_step": "int64", "epoch": "int64", "kind": str, "name": str, "status": str, "numel": "int64"}
    | dict.fromkeys(STATS, "float64"),
)
SCALARS = Table(".scalars.csv", {"global_step": "int64", "epoch": "int64", "name": str, "value": "float64"})
TABLES = (ROWS, SCALARS)


class Rows(NamedTuple):
    """The rows of one kind at one step. `stats` has a column for each of `STATS`."""

    kind: str
    names: Sequence[str]
    status: Sequence[str]
    numel: Sequence[int]
    stats: Floats


# What a spreadsheet or pandas would take for a formula, a number, a date, a truth value or a gap.
# A `?` is escaped too, so that a bare one shows where a legacy code page has lost a character.
_NOT_PLAIN_TEXT = re.compile(
    r"""^[=+\-@'\#\s] | \s$ | [?\ufffd\x00-\x1f\x7f\x85\u2028\u2029]
    | ^[\d\s.,:/%$()+-]* (\d\.?e[+-]?\d+)? $
    | ^(na|n/a|<na>|nan|null|none|inf|infinity|true|false|1\.\#ind|1\.\#qnan)$
    | ^(\d+[\s./-]?)? (jan|feb|mar|apr|may|jun|jul|aug|sept?|oct|nov|dec) ([\s./-]?\d+)? $""",
    re.IGNORECASE | re.VERBOSE,
)


def escape_name(name: str) -> str:
    """Mark a name as text with an apostrophe where it needs one, and keep it on one line."""
    if not _NOT_PLAIN_TEXT.search(name):
        return name
    return "'" + re.sub(
        r"[?\ufffd\\\x00-\x1f\x7f\x85\u2028\u2029]|\s$", lambda m: f"\\u{ord(m[0]):04x}", name
    )


def unescape_name(cell: str) -> str:
    if not cell.startswith("'"):
        return cell
    return re.sub(r"\\u([0-9a-f]{4})", lambda m: chr(int(m[1], 16)), cell[1:])


@lru_cache(maxsize=1 << 16)
def _name_cell(name: str) -> str:
    cell = escape_name(name)
    return '"' + cell.replace('"', '""') + '"' if re.search('[",;]', cell) else cell


# Nine digits give back a float32 exactly. NaN is written as `nan`; a missing number is an empty cell.
_MEASURED = "%.9g," * (len(STATS) - 1) + "%d"
_MISSING = "," * (len(STATS) - 1)
_NO_ELEMENTS = ",".join("0" if stat in ("norm", "nonfinite") else "" for stat in STATS)


def row_line(
    step: int, epoch: int, kind: str, name: str, status: str, numel: int, stats: Iterable[float]
) -> str:
    numbers = _MISSING if status == "no_grad" else _MEASURED % tuple(stats) if numel else _NO_ELEMENTS
    return f"{step},{epoch},{kind},{_name_cell(name)},{status},{numel},{numbers}\n"


def scalar_line(step: int, epoch: int, name: str, value: float) -> str:
    return f"{step},{epoch},{_name_cell(name)},{float(value)!r}\n"


def frame_lines(table: Table, frame: pd.DataFrame) -> list[str]:
    """The lines that hold a frame of this table."""
    records = zip(*(frame[column].tolist() for column in table.dtypes), strict=True)
    if table is SCALARS:
        return [scalar_line(*record) for record in records]
    return [row_line(s, e, kind, name, status, n, stats) for s, e, kind, name, status, n, *stats in records]
