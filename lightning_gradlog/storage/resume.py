"""Carrying a log's history over to the run that resumes it.

Each start of training opens a segment. A lineage is the chain of segments that led to some point, and
tells which segment wrote each step on the way. A resumed log gets exactly the rows of its checkpoint's
lineage; all others are set aside with their segment, so a later resume of that branch finds them again.
"""

import itertools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import BinaryIO
from zlib import crc32

from ..schema import ROWS, SCALARS, Table, frame_lines, name_cell
from . import files, reader
from .appending import KnownRows
from .files import Location
from .metadata import Metadata, Segment, peek_metadata, read_metadata
from .tables import NotAsWritten, TableSource, concat, line_blocks, parse_own, step_of

_STARTS_ANEW = "The log goes on without that table's earlier rows, and the damaged file is kept."


def new_segment(start: int, before: Sequence[str] = ()) -> Segment:
    return Segment(id=uuid.uuid4().hex[:12], start=start, before=list(before))


def rescue_name(stem: str) -> str:
    """The name under which a log goes on if it cannot keep its own."""
    return stem.partition("-rescued")[0] + "-rescued"


def rescue_folders() -> list[str]:
    """Where a log goes if its own folder cannot be written."""
    folders = []
    for folder in (os.getcwd, tempfile.gettempdir):
        with suppress(OSError):  # The first may be gone, and the second needs room on the disk.
            folders.append(folder())
    return folders


def find_log(
    saved: Location, lineage: Sequence[Segment], folders: Sequence[str]
) -> tuple[Location, Metadata] | None:
    """The log that a checkpoint belongs to: where it says, moved to one of `folders`, or rescued since."""
    homes = [saved.folder, *folders]
    found: list[tuple[Location, Metadata]] = []
    for location in _logs_in([*homes, *rescue_folders()]):
        is_found = any(each.stem == saved.stem for each, _ in found)
        if location.stem == saved.stem and location.folder in homes and not is_found:
            metadata = read_metadata(location)
        elif location.stem.startswith(rescue_name(saved.stem)):
            metadata = peek_metadata(location.path(".json"))
        else:
            continue
        if _ids(metadata.lineage[:1]) == _ids(lineage[:1]) or (not metadata.lineage and location == saved):
            found.append((location, metadata))

    def fitness(log: tuple[Location, Metadata]) -> tuple[bool, float]:
        return lineage[-1]["id"] in _ids(log[1].lineage), log[1].updated or 0

    return max(found, key=fitness, default=None)


def _logs_in(folders: Iterable[str]) -> Iterator[Location]:
    for folder in dict.fromkeys(folders):
        names = []
        with files.Attempt():  # The folder of an old checkpoint may be on a store that is out of reach.
            names = files.names_in(folder)
        for name in names:
            if name.endswith(ROWS.suffix) and not name.endswith(ROWS.superseded_suffix):
                yield Location(folder, name.removesuffix(ROWS.suffix))


class Carrier:
    """Takes what belongs to `lineage` from the log at `old`, and sets the rest aside at `new`.

    The two locations may be the same. `known` has what the checkpoint knows, by the tables' endings.
    """

    def __init__(
        self,
        old: Location,
        metadata: Metadata,
        new: Location,
        lineage: list[Segment],
        known: Mapping[str, KnownRows],
    ) -> None:
        self._old, self._metadata, self._new = old, metadata, new
        self._lineage, self._known = lineage, known
        self._written_by = metadata.lineage or lineage[:-1]
        # Before this step, the log's lineage and ours agree.
        both = set(_ids(self._written_by)) & set(_ids(lineage))
        self._parting = min(each["start"] for each in (*self._written_by, *lineage) if each["id"] not in both)

    def carry_table(self, table: Table, draft: BinaryIO) -> None:
        """Write the table's history to `draft`."""
        source, known = reader.source(self._old, table, self._metadata), self._known.get(table.suffix)
        ways = [_parsed_lines(source), self._edited_lines(source)]
        if known and self._parting == self._lineage[-1]["start"]:
            ways.insert(0, _known_lines(source, known))
        with tempfile.TemporaryFile() as aside:
            for blocks in ways:  # The quickest first. The last reads whatever can be read.
                with suppress(NotAsWritten):
                    last_step = self._sort_out(table, blocks, draft, aside)
                    break
            self._bring_back(table, last_step, draft)
            self._set_aside(table, aside)
        draft.flush()
        os.fsync(draft.fileno())

    def carry_tensors(self, kind: str) -> None:
        """Whole tensors follow their rows: those of other branches go to a folder named for their segment."""
        for step in self._old.tensor_steps(kind):
            path, segment = self._old.tensor_path(step, kind), _segment_at(self._written_by, step)
            is_wanted = segment == _segment_at(self._lineage, step)
            if is_wanted and self._old != self._new:
                files.copy(path, self._new.tensor_path(step, kind))
            elif not is_wanted and self._old == self._new:
                folder, name = files.split(path)
                files.copy(path, files.join(folder, f"superseded-{segment}", name))
                files.remove(path)

    def _edited_lines(self, source: TableSource) -> Iterator[bytes]:
        yield frame_lines(source.table, source.read_edited(_STARTS_ANEW))
        if source.path and self._old == self._new:  # It may hold notes in columns of its own.
            _keep_copy(source.path)

    def _sort_out(self, table: Table, blocks: Iterable[bytes], draft: BinaryIO, aside: BinaryIO) -> int:
        """Our lines go to `draft`, and the others to `aside` with their segments. Returns our last step."""
        for file in (draft, aside):
            file.truncate(file.seek(0))
        draft.write(table.header)
        last_step = -1
        for block in filter(None, blocks):
            if step_of(block) < last_step:  # Earlier rows have been pasted below what the checkpoint knows.
                raise NotAsWritten
            end = step_of(block[block.rfind(b"\n", 0, -1) + 1 :])
            if end < self._parting:
                draft.write(block)
                last_step = end
                continue
            for line in block.splitlines():
                written_by, ours = self._segments_of(table, line)
                if written_by == ours:
                    draft.write(line + b"\n")
                    last_step = step_of(line)
                else:
                    aside.write(line + f",{written_by}\n".encode())
        return last_step

    def _bring_back(self, table: Table, last_step: int, draft: BinaryIO) -> None:
        """Append the rows of our lineage that an earlier resume set aside."""
        if not _holds_superseded_rows(self._old, table):
            return
        lines = []
        with files.open_binary(self._old.path(table.superseded_suffix)) as file:
            for entry in file:
                line, _, segment = entry.rstrip().rpartition(b",")
                written_by, ours = self._segments_of(table, line)
                # What the log still holds may have been set aside once too, and brought back since.
                if segment == ours.encode() and (written_by != ours or step_of(line) > last_step):
                    lines.append(line + b"\n")
        with suppress(NotAsWritten):  # If they are damaged, the log goes on with a gap.
            rows = concat(table, [parse_own(table, b"".join(lines))])
            draft.write(frame_lines(table, rows.drop_duplicates(["global_step", *table.key])))

    def _set_aside(self, table: Table, lines: BinaryIO) -> None:
        has_earlier = _holds_superseded_rows(self._old, table)
        if not (lines.tell() or (has_earlier and self._old != self._new)):
            return
        path = self._new.path(table.superseded_suffix)
        if not has_earlier and files.exists(path):
            _keep_copy(path)
        with files.replacing(path) as file:
            if has_earlier:
                with files.open_binary(self._old.path(table.superseded_suffix)) as earlier:
                    shutil.copyfileobj(earlier, file)
            else:
                file.write(_superseded_header(table))
            lines.seek(0)
            shutil.copyfileobj(lines, file)

    def _segments_of(self, table: Table, line: bytes) -> tuple[str, str]:
        """The segment that answers for a line in the log's lineage, and that in ours."""
        step, scalar = step_of(line), ""
        if table is SCALARS:
            scalar = line.split(b",", 2)[-1].rpartition(b",")[0].decode(errors="replace")
        return _segment_at(self._written_by, step, scalar), _segment_at(self._lineage, step, scalar)


def _segment_at(lineage: Sequence[Segment], step: int, scalar: str = "") -> str:
    """`scalar` is the cell with a scalar's name. One that was logged before a start belongs before it."""
    for segment in lineage[:0:-1]:
        if step > segment["start"]:
            return segment["id"]
        if step == segment["start"] and scalar not in map(name_cell, segment["before"]):
            return segment["id"]
    return lineage[0]["id"]


def _known_lines(source: TableSource, known: KnownRows) -> Iterator[bytes]:
    """Without parsing what the checkpoint vouches for. Raises `NotAsWritten` if that has changed."""
    if source.path is None:
        raise NotAsWritten
    waiting = known["waiting"].encode()
    with files.open_binary(source.path) as file:
        crc = crc32(file.read(len(source.table.header)))
        for block in line_blocks(file, known["size"]):
            crc = crc32(block, crc)
            yield block
        size, written_later = file.tell(), file.read(len(waiting))
    if (size, crc) != (known["size"], known["crc"]) or not waiting.startswith(written_later):
        raise NotAsWritten
    yield waiting
    if written_later == waiting:
        yield from _parsed_lines(replace(source, start=size + len(waiting)))


def _parsed_lines(source: TableSource) -> Iterator[bytes]:
    for chunk in source.chunks():
        yield frame_lines(source.table, chunk)


def _ids(lineage: Sequence[Segment]) -> list[str]:
    return [segment["id"] for segment in lineage]


def _superseded_header(table: Table) -> bytes:
    return table.header[:-1] + b",segment\n"


def _holds_superseded_rows(location: Location, table: Table) -> bool:
    header = _superseded_header(table)
    return files.start_of(location.path(table.superseded_suffix), len(header)) == header


def _keep_copy(path: str) -> None:
    """Back up a file that someone has edited, before it is put back into the log's own form."""
    backups = (f"{path}.edited-{number}" for number in itertools.count(1))
    files.copy(path, next(backup for backup in backups if not files.exists(backup)))
