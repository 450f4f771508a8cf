"""Tables that `gradlog` writes to a file that the user names."""

import codecs
import os
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

import numpy as np
import pandas as pd

from ..analysis.grid import Wide
from ..analysis.samples import Samples
from ..notices import ProgressBar, import_extra
from ..schema import ROWS, STATS, TABLES, escape_name, name_cell
from ..storage import files
from ..storage.files import Location
from ..storage.resaved.dialect import START_BYTES, has_log_header
from .workbook.data_sheets import frame_sheets
from .workbook.xlsx.book import write_book

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_WITHOUT_DELIMITERS = {".xlsx": "A workbook", ".html": "A page", ".parquet": "A Parquet file"}


class Delimiters(NamedTuple):
    """The signs between the cells and before the decimals of an exported file."""

    separator: str
    decimal: str


def suffix_of(path: str) -> str:
    return os.path.splitext(path)[1].lower()


def delimiters_for(path: str, separator: str | None, decimal: str | None) -> Delimiters | None:
    """How to write the file with this ending; None if it is no text table."""
    suffix = suffix_of(path)
    if suffix in _WITHOUT_DELIMITERS:
        if separator is not None or decimal is not None:
            raise ValueError(
                f"{_WITHOUT_DELIMITERS[suffix]} has no separators. Drop --sep and --decimal, or write .csv."
            )
        return None
    if suffix not in _SEPARATORS:
        raise ValueError(
            f"Cannot tell the format of {path}. End its name in .xlsx, .csv, .tsv, .html or .parquet."
        )
    if separator is None:
        separator = ";" if decimal == _SEPARATORS[suffix] else _SEPARATORS[suffix]
    elif separator in ("tab", r"\t"):
        separator = "\t"
    if len(separator) != 1 or separator.isalnum() or separator in '"\r\n+-':
        raise ValueError(f"{separator!r} cannot separate cells. Use one sign such as ';', or 'tab'.")
    if separator == (decimal or "."):
        raise ValueError(f"{separator!r} cannot be both separator and decimal mark. Separate with ';'.")
    return Delimiters(separator, decimal or ".")


def refuse_to_overwrite_a_log(path: str, exported: Location | None = None) -> None:
    """Neither the files of the `exported` log, even those that are still to be written, nor another log's."""
    suffixes = [*(table.suffix for table in TABLES), ROWS.superseded_suffix, ".json"]
    own = [exported.path(suffix) for suffix in suffixes] if exported else []
    if any(_same_file(path, one) for one in own) or _holds_a_log(path):
        raise ValueError(f"{path} is part of a log, and the export would destroy it. Choose another name.")


def _same_file(one: str, other: str) -> bool:
    if files.is_remote(one) or files.is_remote(other):
        return one == other
    if os.path.exists(one) and os.path.exists(other):
        return os.path.samefile(one, other)
    return os.path.realpath(one) == os.path.realpath(other)


def _holds_a_log(path: str) -> bool:
    start = files.start_of(path, START_BYTES)
    if start.startswith(b"PK"):  # A workbook.
        return False
    return has_log_header(start) or start.startswith(tuple(table.header for table in TABLES))


def side_by_side(samples: Samples, kinds: Sequence[str], stats: Sequence[str]) -> Wide:
    """A column for each kind, statistic and name. By default, the RMS of the log's first kind."""
    kinds = [kind for kind in samples.grids if kind in kinds] or list(samples.grids)[:1]
    wides = {(kind, stat): samples.wide(kind, stat) for kind in kinds for stat in stats or ["rms"]}
    steps = np.array(sorted({step for kind in kinds for step in samples.grids[kind].steps}), dtype=np.int64)
    names: list[str] = []
    values = np.full((len(steps), sum(len(wide.names) for wide in wides.values())), np.nan)
    missing = np.ones(values.shape, dtype=bool)
    for (kind, stat), wide in wides.items():
        cells = np.searchsorted(steps, wide.steps), slice(len(names), len(names) + len(wide.names))
        values[cells], missing[cells] = wide.values, wide.missing
        names += wide.names if len(wides) == 1 else [f"{kind}/{stat}/{name}" for name in wide.names]
    return Wide(steps, names, values, missing, np.zeros_like(missing))


def write_delimited(file: BinaryIO, title: str, wide: Wide, digits: str, delimiters: Delimiters) -> None:
    """`title` heads the first column. The byte order mark is what makes Excel read the file as UTF-8."""
    separator, decimal = delimiters
    header = [name_cell(name, separator) for name in (title, *wide.names)]
    file.write(codecs.BOM_UTF8 + f"{separator.join(header)}\n".encode())
    signs = str.maketrans({",": separator, ".": decimal})
    templates = np.array([f",{digits}", ","], dtype=object)
    with ProgressBar("gradlog: writing the table", " rows", len(wide.steps)) as bar:
        for step, values, missing in zip(wide.steps, wide.values, wide.missing, strict=True):
            cells = "".join(templates[missing.astype(int)]) % tuple(values[~missing].tolist())
            file.write(f"{step}{cells.translate(signs)}\n".encode())
            bar.update()


def write_parquet(file: BinaryIO, rows: pd.DataFrame, stats: Sequence[str]) -> None:
    """What was not measured is null, and NaN stays NaN."""
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    unmeasured = ((rows["status"] == "no_grad") | (rows["numel"] == 0)).to_numpy()
    columns = {}
    for name, dtype in ROWS.dtypes.items():
        values = rows[name].to_numpy()
        if name not in STATS:
            columns[name] = arrow.array(values, arrow.string() if dtype is str else arrow.int64())
        elif name in (stats or STATS):
            measured = arrow.array(values, arrow.float64(), mask=unmeasured & np.isnan(values))
            columns[name] = measured.cast(arrow.int64()) if name == "nonfinite" else measured
    parquet.write_table(arrow.table(columns), file)


def write_runs(file: BinaryIO, runs: pd.DataFrame, path: str) -> None:
    """In the format that the path's ending names."""
    suffix = suffix_of(path)
    if suffix == ".xlsx":
        write_book(file, frame_sheets("Runs", runs))
    elif suffix == ".parquet":
        import_extra("pyarrow", "parquet")
        texts = {name: "string" for name in runs if runs[name].dtype == object}
        runs.astype(texts).to_parquet(file, index=False)
    elif suffix in _SEPARATORS:
        safe = runs.map(lambda value: escape_name(value) if isinstance(value, str) and value else value)
        safe = safe.rename(columns=escape_name)
        safe.to_csv(file, sep=_SEPARATORS[suffix], index=False, encoding="utf-8-sig")
    else:
        raise ValueError(f"Cannot tell the format of {path}. End its name in .xlsx, .csv, .tsv or .parquet.")
