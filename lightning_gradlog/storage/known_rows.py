"""Carrying over the rows that a checkpoint vouches for, as bytes and without parsing them."""

import sys
from bisect import bisect_left
from dataclasses import replace
from typing import BinaryIO, NamedTuple, TypedDict
from zlib import crc32

from . import files
from .tables import TableSource


class KnownRows(TypedDict):
    """What a checkpoint knows of a table: the size and checksum of its file, and the lines not yet in it."""

    size: int
    crc: int
    waiting: str


class Carried(NamedTuple):
    """The bytes that have been carried over, their last step, and the rows after them."""

    size: int
    last_step: int
    rest: TableSource


def carry_known(source: TableSource, known: KnownRows, step: int, draft: BinaryIO) -> Carried | None:
    """Copy the rows before `step` to `draft`. None if the file is no longer as the checkpoint knew it."""
    if source.path is None:
        return None
    waiting, crc = known["waiting"].encode(), 0
    with files.open_binary(source.path) as file:
        while block := file.read(min(1 << 22, known["size"] - draft.tell())):
            crc = crc32(block, crc)
            draft.write(block)
        written_later = file.read(len(waiting))
    if (draft.tell(), crc) != (known["size"], known["crc"]) or not waiting.startswith(written_later):
        return None
    end = known["size"] + draft.write(waiting)

    def line_after(place: int) -> int:
        draft.seek(place)
        return place + len(draft.readline())

    def step_after(place: int) -> int:
        return int(draft.readline().partition(b",")[0]) if line_after(place) < end else sys.maxsize

    # We wrote these bytes, and so they are in the order of steps.
    last_kept = bisect_left(range(end), step, key=step_after)
    size = line_after(last_kept)
    last_step = step_after(last_kept - 1) if last_kept else -1
    if written_later == waiting:
        return Carried(size, last_step, replace(source, start=size))
    draft.seek(size)
    return Carried(size, last_step, TableSource(source.table, None, unwritten=draft.read()))
