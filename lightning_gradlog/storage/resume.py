"""Carrying a log's history over to the run that resumes it.

Each start of training opens a segment. A lineage is the chain of segments that led to some point, and
tells which segment wrote each step on the way. A resumed log gets exactly the rows of its checkpoint's
lineage; all others are set aside with their segment, so a later resume of that branch finds them again.
"""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ..schema import ROWS, SCALARS, Table, frame_lines
from . import files, reader
from .appending import keep_copy, write_table
from .files import Location
from .known_rows import KnownRows, carry_known
from .metadata import Metadata, Segment, peek_metadata, read_metadata
from .tables import NotAsWritten, TableSource, concat


def new_segment(start: int, before: Sequence[str] = ()) -> Segment:
    return Segment(id=uuid.uuid4().hex[:12], start=start, before=list(before))


def find_log(saved: Location, root: str, folders: Sequence[str]) -> tuple[Location, Metadata] | None:
    """The log that a checkpoint belongs to: where it says, moved to one of `folders`, or rescued since."""
    homes = dict.fromkeys([saved.folder, *folders])
    found: list[tuple[Location, Metadata]] = []
    for folder in dict.fromkeys([*homes, *rescue_folders()]):
        try:
            names = files.names_in(folder)
        except Exception:  # The folder of an old checkpoint may be on a store that is out of reach.
            continue
        tables = [
            name for name in names if name.endswith(ROWS.suffix) and not name.endswith(ROWS.superseded_suffix)
        ]
        for stem in (name.removesuffix(ROWS.suffix) for name in tables):
            location = Location(folder, stem)
            if stem.startswith(f"{saved.stem}-rescued"):
                metadata = peek_metadata(location.path(".json"))
            elif stem == saved.stem and folder in homes and not any(each.stem == stem for each, _ in found):
                metadata = read_metadata(location)
            else:
                continue
            if metadata.lineage[0]["id"] == root if metadata.lineage else location == saved:
                found.append((location, metadata))
    return max(found, key=lambda log: log[1].updated or 0, default=None)


def rescue_folders() -> list[str]:
    """Where a log goes if its own folder cannot be written."""
    folders = []
    for folder in (os.getcwd, tempfile.gettempdir):
        with suppress(OSError):  # The first may be gone, and the second needs room on the disk.
            folders.append(folder())
    return folders


def carry_table(
    table: Table,
    old: Location,
    metadata: Metadata,
    lineage: list[Segment],
    known: KnownRows | None,
    kept: BinaryIO,
    new: Location,
) -> int:
    """Write the rows of `lineage` to the draft `kept`, and set the rest aside at `new`.

    Returns the last step that was carried over, or -1.
    """
    written_by = metadata.lineage or lineage[:-1]
    suffix = table.superseded_suffix
    source = reader.source(old, table, metadata)
    last_step = -1

    def sort_out(chunks: Iterable[pd.DataFrame], aside: BinaryIO) -> Iterator[pd.DataFrame]:
        nonlocal last_step
        aside.seek(0)
        aside.truncate()
        for chunk in chunks:
            segments = _segments(table, chunk, written_by)
            keep = segments == _segments(table, chunk, lineage)
            for line, segment in zip(frame_lines(table, chunk[~keep]), segments[~keep], strict=True):
                aside.write(f"{line[:-1]},{segment}\n".encode())
            last_step = chunk["global_step"].to_numpy()[keep].max(initial=last_step)
            yield chunk[keep]
        restored = _restore(table, old.path(suffix), lineage)
        # What the log still holds may have been set aside once too, and restored since.
        is_elsewhere = _segments(table, restored, written_by) != _segments(table, restored, lineage)
        restored = restored[is_elsewhere | (restored["global_step"] > last_step)]
        last_step = restored["global_step"].to_numpy().max(initial=last_step)
        yield restored

    with tempfile.TemporaryFile() as aside:
        try:
            is_same_branch = _agree_up_to_the_resume(written_by, lineage)
            if not (
                known
                and is_same_branch
                and (carried := carry_known(source, known, lineage[-1]["start"], kept))
            ):
                raise NotAsWritten
            last_step = carried.last_step
            write_table(kept, table, sort_out(carried.rest.chunks(), aside), carried.size)
        except NotAsWritten:
            last_step = -1
            source.consume(lambda chunks: write_table(kept, table, sort_out(chunks, aside)))
        if old == new and source.path and _was_edited(source.path, table):
            keep_copy(source.path)
        _set_aside(table, aside, old.path(suffix), new.path(suffix))
        kept.flush()
        os.fsync(kept.fileno())
    return int(last_step)


def carry_tensors(old: Location, new: Location, metadata: Metadata, lineage: list[Segment]) -> None:
    """Whole tensors follow their rows: those of other branches go to a folder named for their segment."""
    steps = pd.DataFrame({"global_step": old.tensor_steps()}, dtype="int64")
    written_by = _segments(ROWS, steps, metadata.lineage or lineage[:-1])
    for step, segment, wanted in zip(
        steps["global_step"], written_by, _segments(ROWS, steps, lineage), strict=True
    ):
        if old != new and segment == wanted:
            files.copy(old.tensor_path(step), new.tensor_path(step))
        elif old == new and segment != wanted:
            folder, name = files.split(old.tensor_path(step))
            files.copy(old.tensor_path(step), files.join(folder, f"superseded-{segment}", name))
            files.remove(old.tensor_path(step))


def _agree_up_to_the_resume(written_by: Sequence[Segment], lineage: Sequence[Segment]) -> bool:
    step = lineage[-1]["start"]
    return [s["id"] for s in written_by if s["start"] < step] == [
        s["id"] for s in lineage if s["start"] < step
    ]


def _segments(table: Table, rows: pd.DataFrame, lineage: Sequence[Segment]) -> NDArray[np.object_]:
    """For each row, the segment of the lineage that answers for its step."""
    steps = rows["global_step"].to_numpy()
    segments = np.full(len(rows), lineage[0]["id"], dtype=object)
    for segment in lineage[1:]:
        later = steps >= segment["start"]
        if table is SCALARS:
            later &= ~((steps == segment["start"]) & rows["name"].isin(segment["before"]).to_numpy())
        segments[later] = segment["id"]
    return segments


def _restore(table: Table, superseded: str, lineage: list[Segment]) -> pd.DataFrame:
    """The rows of this lineage that an earlier resume set aside."""
    if not (files.exists(superseded) and _starts_with(superseded, _aside_header(table))):
        return table.empty()
    with files.open_binary(superseded) as file:
        lines: dict[str, list[bytes]] = {segment["id"]: [] for segment in lineage}
        for line in file:
            row, _, segment = line.rstrip().rpartition(b",")
            lines.get(segment.decode(errors="replace"), []).append(row + b"\n")
        found = {id: TableSource(table, None, unwritten=b"".join(rows)).read() for id, rows in lines.items()}
    rows = concat(table, [rows[_segments(table, rows, lineage) == id] for id, rows in found.items()])
    return rows.drop_duplicates(["global_step", *table.key])


def _set_aside(table: Table, lines: BinaryIO, old_path: str, new_path: str) -> None:
    earlier = files.exists(old_path)
    if not lines.tell():
        if earlier and old_path != new_path:
            files.copy(old_path, new_path)
        return
    if earlier and not _starts_with(old_path, _aside_header(table)):
        keep_copy(old_path)
        earlier = False
    with files.replacing(new_path) as file:
        if earlier:
            with files.open_binary(old_path) as old:
                shutil.copyfileobj(old, file)
        else:
            file.write(_aside_header(table))
        lines.seek(0)
        shutil.copyfileobj(lines, file)


def _aside_header(table: Table) -> bytes:
    return table.header[:-1] + b",segment\n"


def _was_edited(path: str, table: Table) -> bool:
    """Such a file may hold notes in columns of its own, which the log cannot keep."""
    return not _starts_with(path, table.header)


def _starts_with(path: str, start: bytes) -> bool:
    with files.open_binary(path) as file:
        return file.read(len(start)) == start
