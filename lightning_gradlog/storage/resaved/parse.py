"""Reading one re-saved table.

Each line is checked and spelled again as the format has it, and pandas reads the result. So the
numbers are, to the last bit, those that the file would give if nobody had touched it.
"""

import io
import os
import warnings
from collections.abc import Mapping
from typing import Any, BinaryIO

import pandas as pd

from ...notices import DamagedLine, LogError, listed, warn
from ...schema import PARAMETER_KINDS, ROWS, SCALARS, Table
from ..metadata import Metadata, peek_metadata
from .dialect import START_BYTES, Dialect, sniff
from .lines import LineCleaner
from .names import restore_names

_SIGNATURES = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel 97 workbook",
    b"\x1f\x8b": "a gzip archive",
}


def has_log_header(start: bytes) -> bool:
    """Whether a file that starts with these bytes holds the rows of a log."""
    return sniff(start, ROWS) is not None


def parse_resaved(file: BinaryIO, table: Table, path: str) -> pd.DataFrame:
    """The table in a file of any dialect.

    Raises:
        LogError: If the file is foreign or damaged, or could be read in two ways.
    """
    start = file.read(START_BYTES)
    dialect = sniff(start, table)
    if dialect is None or (len(start) < len(table.header) - 1 and table.header.startswith(start)):
        raise LogError(f"{path} {_what_it_is(start, table)}")
    _check_header(dialect, table, path)
    metadata = _metadata_beside(path, table)
    cleaner = LineCleaner(file, table, path, dialect)
    # Only in our own dialect can a writer have been cut off within the last cell.
    may_be_cut = start.startswith(table.header)
    lines = cleaner.clean(may_be_cut, metadata.last_lines.get(table.suffix))
    # Other tables have all 17 digits, which Python reads exactly and pandas 2 does not.
    exact = dict.fromkeys([] if table is ROWS else table.of_type("float64"), object)
    frame = pd.read_csv(lines, dtype=table.dtypes | dict.fromkeys(cleaner.name_columns, "int64") | exact)
    sizes = {entry["name"]: entry["numel"] for entry in metadata.parameters}
    names = pd.Series(restore_names(list(cleaner.names), sizes, path), dtype=str)
    for column in cleaner.name_columns:
        frame[column] = names.take(frame[column].to_numpy()).set_axis(frame.index)
    frame = frame.astype(dict.fromkeys(exact, "float64"))
    _restore_sizes(frame, cleaner.rounded, sizes, path)
    return frame if len(frame) else table.empty()


def check_lines(part: bytes, table: Table, path: str, skipped: int) -> None:
    """Raise `DamagedLine` if the header and some lines of a file are enough to tell that one is damaged."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            if dialect := sniff(part[:START_BYTES], table):
                LineCleaner(io.BytesIO(part), table, path, dialect, skipped).clean(False, None)
        except DamagedLine:
            raise
        except LogError:  # The rest of the file may settle this.
            return


def _what_it_is(start: bytes, table: Table) -> str:
    """Why a file without the table's header is not that table, and what to do."""
    if table.header.startswith(start.strip(b"\xef\xbb\xbf\xff\xfe\0 \t\r\n")):
        return "is empty, or ends within its header. Restore it from a copy, or delete it."
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            return f'is {kind}, not a CSV file. Open it, and save or unpack the table as "CSV UTF-8".'
    if table is ROWS and (other := sniff(start, SCALARS)) and "value" in other.header:
        return "holds the scalars of a log, not its rows. Give the CSV file that was written beside it."
    first = start.decode("utf-8-sig", "replace").strip().partition("\n")[0].strip()
    return (
        f"is not a log: it starts with {first[:60]!r}, and no line near its top is the header "
        f"{table.header.decode().strip()!r}. Give a log's CSV file, or put its header back."
    )


def _check_header(dialect: Dialect, table: Table, path: str) -> None:
    where = f"{path}, line {dialect.header_line}: the header"
    if missing := [column for column in table.dtypes if column not in dialect.header]:
        others = [cell for cell in dialect.header if cell and cell not in table.dtypes]
        renamed = f" If you renamed it, it may be among {listed(others)}." if others else ""
        raise LogError(f"{where} lacks {listed(missing, len(missing))}. Put each column back.{renamed}")
    if repeated := [column for column in table.dtypes if dialect.header.count(column) > 1]:
        raise LogError(f"{where} has {listed(repeated)} more than once. Rename or delete the added column.")


def _metadata_beside(path: str, table: Table) -> Metadata:
    stem = path.removesuffix(table.suffix) if path.endswith(table.suffix) else os.path.splitext(path)[0]
    return peek_metadata(f"{stem}.json")


def _restore_sizes(frame: pd.DataFrame, rounded: dict[int, int], sizes: Mapping[str, Any], path: str) -> None:
    """Take each `numel` that has lost digits from the parameter table, or say that it is rounded."""
    if not rounded:
        return
    rows = frame.loc[list(rounded)]
    exact = rows["name"].map(sizes).astype("float64")
    is_known = rows["kind"].isin(PARAMETER_KINDS) & ((exact - rows["numel"]).abs() < pd.Series(rounded))
    frame.loc[rows.index[is_known], "numel"] = exact[is_known].astype("int64")
    if not is_known.all():
        names = listed(rows.loc[~is_known, "name"].unique())
        warn(f"{path} was saved with `numel` in scientific notation, so it is rounded for {names}.")
