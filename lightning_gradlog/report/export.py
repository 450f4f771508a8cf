"""Writing a log, or one of its whole tensors, to a file that the user names."""

import os
from collections.abc import Sequence

import numpy as np

from ..storage import files
from ..storage.dialect import START_BYTES
from ..storage.resaved import has_log_header
from ..storage.run import Run
from ..storage.schema import DEFAULT_STATS, ROWS, SCALARS, TABLES
from . import account
from .data_sheets import matrix_sheets
from .delimited import Dialect, write_delimited
from .grid import grids_of
from .tensors import as_matrix
from .workbook import Progress, counting, write_workbook
from .xlsx.book import write_book

_SEPARATORS = {".csv": ",", ".tsv": "\t"}


def dialect_for(path: str, separator: str | None = None, decimal: str | None = None) -> Dialect | None:
    """How to write the file with this ending; None for a workbook."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix == ".xlsx":
        if separator is not None or decimal is not None:
            raise ValueError(
                "A workbook follows its reader's locale. Drop --sep and --decimal, or write .csv."
            )
        return None
    if suffix not in _SEPARATORS:
        raise ValueError(f"Cannot tell the format of {path}. End its name in .xlsx, .csv or .tsv.")
    if separator is None:
        separator = ";" if decimal == _SEPARATORS[suffix] else _SEPARATORS[suffix]
    return Dialect("\t" if separator in ("tab", r"\t") else separator, decimal or ".")


def refuse_to_overwrite_a_log(run: Run, path: str) -> None:
    """Neither this log's files, even those that are still to be written, nor another log's."""
    suffixes = [*(table.suffix for table in TABLES), ROWS.superseded_suffix, ".json"]
    own = [run._location.path(suffix) for suffix in suffixes] if run._location else []
    if any(_same_file(path, one) for one in own) or _holds_a_log(path):
        raise ValueError(f"{path} is part of a log, and the export would destroy it. Choose another name.")


def _same_file(one: str, other: str) -> bool:
    if files.is_remote(one) or files.is_remote(other):
        return one == other
    if os.path.exists(one) and os.path.exists(other):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _holds_a_log(path: str) -> bool:
    if not files.exists(path):
        return False
    with files.open_binary(path) as file:
        start = file.read(START_BYTES)
    return not start.startswith(b"PK") and (has_log_header(start) or start.startswith(SCALARS.header))


def export_workbook(run: Run, path: str, stats: Sequence[str], progress: Progress | None = None) -> None:
    """Without `stats`, those that the run's own workbook has."""
    stats = stats or run._meta.get("settings", {}).get("stats") or DEFAULT_STATS
    with files.replacing(path) as file:
        write_workbook(run, file, stats, progress=progress)


def export_table(
    run: Run,
    path: str,
    kinds: Sequence[str],
    stats: Sequence[str],
    dialect: Dialect,
    progress: Progress | None = None,
) -> None:
    """A row per step and a column per name. By default, the RMS of the log's first kind."""
    grids = grids_of(run)
    grids = {kind: grid for kind, grid in grids.items() if kind in (kinds or list(grids)[:1])}
    wides = {(kind, stat): grid.wide(stat) for kind, grid in grids.items() for stat in stats or ["rms"]}
    steps = account.sampled_steps(grids)
    header = ["global_step"]
    values = np.full((len(steps), sum(len(wide.names) for wide in wides.values())), np.nan)
    missing = np.ones(values.shape, dtype=bool)
    for (kind, stat), wide in wides.items():
        cells = np.searchsorted(steps, wide.steps), slice(len(header) - 1, len(header) - 1 + len(wide.names))
        values[cells], missing[cells] = wide.values, wide.missing
        header += wide.names if len(wides) == 1 else [f"{kind}/{stat}/{name}" for name in wide.names]
    with files.replacing(path) as file:
        write_delimited(
            file, header, steps, values, missing=missing, digits="%.9g", dialect=dialect, progress=progress
        )


def export_tensor(
    run: Run,
    path: str,
    name: str,
    step: int | None,
    kind: str,
    dialect: Dialect | None,
    progress: Progress | None = None,
) -> None:
    header, values, digits = as_matrix(name, run.tensor(name, step, kind))
    rows = range(len(values))
    with files.replacing(path) as file:
        if dialect:
            write_delimited(file, header, rows, values, digits=digits, dialect=dialect, progress=progress)
        else:
            sheets = matrix_sheets(f"{kind} {name}", header, rows, values, digits)
            write_book(file, sheets, counting(values.size, progress))
