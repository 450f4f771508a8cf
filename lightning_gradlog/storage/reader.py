"""Finding a log and opening it."""

import json
import os
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ..notices import LogError, counted, listed, warn
from . import files
from .dialect import START_BYTES
from .files import Location
from .resaved import has_log_header
from .run import Run
from .schema import FORMAT_VERSION, ROWS, SCALARS, STATS, Table
from .tables import Source

# Where logs lie under a Trainer's folders, from the nearest to the farthest.
_SUBFOLDERS = ("gradlog", "version_*/gradlog", "lightning_logs/version_*/gradlog")
_NOT_ROWS = (SCALARS.suffix, ROWS.superseded_suffix)


def read(path: "str | os.PathLike[str]") -> Run:
    """Open a log, also while it is being written.

    Args:
        path: The log's CSV file, its folder, or a Trainer's folder above it. May be an fsspec URL.
            Of several logs, the newest is opened, with a warning that names the others.

    Example:
        >>> run = read("lightning_logs/version_0/gradlog")
        >>> run.wide("rms").plot(logy=True)
    """
    return open_log(*locate(files.normalize(path)))


def open_log(location: Location, rows_path: str | None = None, *, stats: Collection[str] = STATS) -> Run:
    """Of the statistics, the frame is sure to hold only `stats`."""
    meta = read_meta(location)
    rows = source(location, ROWS, meta)
    rows = replace(rows, path=rows_path or rows.path, needless=frozenset(STATS[:-1]).difference(stats))
    return Run(rows.read(), source(location, SCALARS, meta).read(), meta, location)


def source(location: Location, table: Table, meta: dict[str, Any]) -> Source:
    path = location.path(table.suffix)
    present = table is ROWS or files.exists(path)
    last_line = meta.get("last_lines", {}).get(table.suffix)
    return Source(table, path if present else None, last_line=last_line)


def read_meta(location: Location) -> dict[str, Any]:
    """The log's JSON file; empty if there is none, since the CSV alone is a log."""
    path = location.path(".json")
    try:
        with files.open_binary(path) as file:
            meta = json.load(file)
        version = int(meta["gradlog_format"])
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError, KeyError):
        warn(f"{path} is damaged or from another program, so this log has no findings or parameter table.")
        return {}
    if version > FORMAT_VERSION:
        raise LogError(
            f"{path} is in format {version}, and this release reads formats up to {FORMAT_VERSION}. "
            "Upgrade lightning-gradlog to open it."
        )
    return dict(meta)


def locate(path: str) -> tuple[Location, str]:
    """The log that a path means, and the file with its rows."""
    if files.is_folder(path):
        path = _newest_in(path)
    elif not files.exists(path):
        raise FileNotFoundError(f"{path} does not exist. Give a log's folder or its CSV file.")
    folder, name = files.split(path)
    for suffix in (SCALARS.suffix, ".xlsx", ".json"):
        if name.endswith(suffix):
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
    paths = [files.join(folder, n) for n in names if not n.lower().endswith(_NOT_ROWS)]
    return [path for path in paths if _holds_rows(path)]


def _holds_rows(path: str) -> bool:
    """A damaged log counts too, if its JSON file vouches for it, so that opening it tells what is wrong."""
    try:
        with files.open_binary(path) as file:
            return has_log_header(file.read(START_BYTES)) or bool(_meta_of(path))
    except (IsADirectoryError, FileNotFoundError):
        return False


def _newest_in(folder: str) -> str:
    logs = logs_in(folder)
    for pattern in _SUBFOLDERS:
        logs = logs or [log for inner in _expand(folder, pattern) for log in logs_in(inner)]
    if not logs:
        raise FileNotFoundError(
            f"There is no log in {folder}. Give the folder that the run named at its start, or its CSV file."
        )
    *others, newest = sorted(logs, key=_age) if len(logs) > 1 else logs
    if others:
        inside = len(folder) + 1
        warn(
            f"{folder} holds {counted(len(logs), 'log')}; opening the newest, {newest[inside:]!r}. "
            f"For another, give its CSV file: {listed(log[inside:] for log in reversed(others))}."
        )
    return newest


def _expand(folder: str, pattern: str) -> list[str]:
    head, star, tail = pattern.partition("version_*/")
    if not star:
        return [files.join(folder, pattern)]
    parent = files.join(folder, head.rstrip("/")) if head else folder
    return [files.join(parent, name, tail) for name in files.names_in(parent) if name.startswith("version_")]


def _age(path: str) -> tuple[float, float, str]:
    """When the log was started, and last written. Copying changes file times, so they are a last resort."""
    meta = _meta_of(path)
    if isinstance(meta.get("started"), int | float):
        return meta["started"], meta.get("updated", 0), path
    fs, inner = files.filesystem(path)
    return fs.modified(inner).timestamp(), 0, path


def _meta_of(path: str) -> dict[str, Any]:
    return files.peek_meta(os.path.splitext(path)[0] + ".json")
