"""A process that writes the workbook of a large log once, so that training need not wait for it.

python -m lightning_gradlog.report.workbook.job LOCAL_FOLDER LOCAL_STEM FOLDER STEM STAT...
"""

import os
import sys
import threading

from ...schema import TABLES
from ...storage import files, reader
from ...storage.files import Location
from ...storage.metadata import read_metadata
from ...storage.thinning import thinned_contents
from .write import write_workbook


def main(local: Location, location: Location, stats: list[str]) -> None:
    metadata = read_metadata(local)
    sources = [reader.source(local, table, metadata) for table in TABLES]
    contents = thinned_contents(sources, metadata, location, len(stats))
    with files.replacing(local.path(".xlsx")) as file:
        write_workbook(contents, file, stats)


def _end_with_the_parent() -> None:
    """Only the parent holds the other end of standard input."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    if hasattr(os, "nice"):
        os.nice(10)
    main(Location(*sys.argv[1:3]), Location(*sys.argv[3:5]), sys.argv[5:])
