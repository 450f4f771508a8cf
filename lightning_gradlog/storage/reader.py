"""Finding a log and opening it."""

import os
from collections.abc import Iterator
from dataclasses import replace

from ..notices import LogError, counted, listed, warn
from ..schema import HISTOGRAMS, LOSSES, PARTS, ROWS, SCALARS, TABLES, Table
from . import files
from .compact import compact_rows
from .contents import LogContents
from .files import Location
from .metadata import Metadata, peek_metadata, read_metadata
from .resaved.dialect import START_BYTES, has_log_header
from .tables import TableSource
from .thinning import few_samples

_DEEPEST = 10


def open_log(location: Location, rows_path: str | None = None, *, only_rms: bool = False) -> LogContents:
    """`rows_path` is the file with the rows, if it has been renamed.

    With `only_rms`, it gives what `gradlog show` needs. All rows are checked, but only their RMS is kept.
    """
    metadata = read_metadata(location)
    sources = {table: source(location, table, metadata) for table in TABLES}
    sources[ROWS] = replace(sources[ROWS], path=rows_path or sources[ROWS].path)
    if only_rms:
        tables = {table: sources[table].read() for table in (SCALARS, LOSSES)}
        tables[ROWS] = sources[ROWS].consume(compact_rows)
    else:
        tables = {table: each.read() for table, each in sources.items()}
    for table, rows in tables.items():
        sources[table].warn_if_cut_short(rows)
    if only_rms:
        tables |= {table: few_samples(sources[table]) for table in (HISTOGRAMS, PARTS)}
    return LogContents(tables, metadata, location)


def source(location: Location, table: Table, metadata: Metadata) -> TableSource:
    path = location.path(table.suffix) if table is ROWS or has_table(location, table) else None
    return TableSource(table, path, last_line=metadata.last_lines.get(table.suffix))


def has_table(location: Location, table: Table) -> bool:
    """A file of that name may instead be another log, such as one named `run.steps`."""
    path = location.path(table.suffix)
    return files.exists(path) and not _holds_rows(path)


def locate(path: str) -> tuple[Location, str]:
    """The log that a path means, and the file with its rows."""
    if files.is_folder(path):
        path = _newest_in(path)
    elif not files.exists(path):
        raise FileNotFoundError(f"{path} does not exist. Give a log's folder or its CSV file.")
    folder, name = files.split(path)
    side_suffixes = [table.suffix for table in TABLES if table is not ROWS]
    for suffix in (*side_suffixes, ".xlsx", ".json"):
        if name.endswith(suffix) and not (suffix.endswith(".csv") and _holds_rows(path)):
            location = Location(folder, name.removesuffix(suffix))
            if not files.exists(location.path(ROWS.suffix)):
                raise LogError(
                    f"The rows of a log are in its CSV file, and there is no {location.stem}.csv "
                    f"beside {path}. Give the log's folder or its CSV file."
                )
            return location, location.path(ROWS.suffix)
    return Location(folder, os.path.splitext(name)[0]), path


def logs_in(folder: str) -> list[str]:
    """The CSV files in a folder that hold the rows of a log."""
    names = [name for name in files.names_in(folder) if name.lower().endswith(".csv")]
    paths = [files.join(folder, name) for name in names if not name.lower().endswith(ROWS.superseded_suffix)]
    return [path for path in paths if _holds_rows(path)]


def logs_under(path: str) -> list[str]:
    """The CSV files of all logs in a folder and its subfolders, oldest first."""
    if not files.is_folder(path):
        return [locate(path)[1]]
    logs, folders = [], [path]
    for _ in range(_DEEPEST):
        deeper = []
        for folder in folders:
            logs += logs_in(folder)
            for name in files.folders_in(folder):
                if not (name.startswith(".") or name.endswith(files.STEP_FOLDERS)):
                    deeper.append(files.join(folder, name))
        folders = deeper
    if not logs:
        raise FileNotFoundError(
            f"There is no log in {path} or below it. Give the folder that holds your runs."
        )
    return sorted(logs, key=_age)


def _holds_rows(path: str) -> bool:
    """A damaged log counts too, if its JSON file vouches for it, so that opening it tells what is wrong."""
    return has_log_header(files.start_of(path, START_BYTES)) or _metadata_of(path).exists


def _newest_in(folder: str) -> str:
    for folders in _usual_folders(folder):
        logs = [log for inner in folders for log in logs_in(inner)]
        if logs:
            break
    else:
        raise FileNotFoundError(
            f"There is no log in {folder}. Give the folder that the run named at its start, or its CSV file."
        )
    *others, newest = sorted(logs, key=_age) if len(logs) > 1 else logs
    if others:
        inside = len(folder) + 1
        warn(
            f"{folder} holds {counted(len(logs), 'log')}; opening the newest, {newest[inside:]!r}. "
            f"For another, give its CSV file: {listed(log[inside:] for log in reversed(others))}. "
            f"To see and check them all, run: gradlog runs {folder}"
        )
    return newest


def _usual_folders(folder: str) -> Iterator[list[str]]:
    """Where logs lie under a Trainer's folders, from the nearest to the farthest."""
    yield [folder]
    yield [files.join(folder, "gradlog")]
    for parent in (folder, files.join(folder, "lightning_logs")):
        versions = [name for name in files.names_in(parent) if name.startswith("version_")]
        yield [files.join(parent, version, "gradlog") for version in versions]
    yield [files.join(folder, "mlruns", "gradlog")]


def _age(path: str) -> tuple[float, float, str]:
    """When the log was started, and last written. Copying changes file times, so they are a last resort."""
    metadata = _metadata_of(path)
    if metadata.started is not None:
        return metadata.started, metadata.updated or 0, path
    fs, inner = files.filesystem(path)
    return fs.modified(inner).timestamp(), 0, path


def _metadata_of(path: str) -> Metadata:
    return peek_metadata(os.path.splitext(path)[0] + ".json")
