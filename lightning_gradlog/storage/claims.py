"""Making sure that a log has one writer, and that a new log takes no old one's name."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import suppress
from inspect import signature
from typing import Any

from filelock import FileLock, Timeout

from ..schema import FORMAT_VERSION, ROWS, TABLES
from . import files
from .files import Location
from .metadata import peek_writer

# A soft lock, which newer versions of filelock fall back to, would be left behind by a kill.
_LOCK_OPTIONS: dict[str, Any] = {"thread_local": False}
if "fallback_to_soft" in signature(FileLock.__init__).parameters:
    _LOCK_OPTIONS["fallback_to_soft"] = False


def stems(name: str) -> Iterator[str]:
    """`name`, `name-v1`, `name-v2` and so on."""
    return (f"{name}-v{version}" if version else name for version in itertools.count())


class Claim:
    """The right to write at a location.

    On a local disk this is a lock, which the system lifts when its process dies. Object stores have no
    locks; there the JSON file names its writer, and one that finds another's name moves on.
    """

    def __init__(self, location: Location) -> None:
        self.location = location
        self._lock: FileLock | None = None

    @classmethod
    def new(cls, folder: str, name: str, writer: str) -> "Claim":
        """The first of the `stems` that no file in the folder has."""
        taken = {name.casefold() for name in files.names_in(folder)}  # As Windows and macOS compare them.
        suffixes = [*(table.suffix for table in TABLES), ".json", ".xlsx", ".tensors", ROWS.superseded_suffix]
        for stem in stems(name):
            if not any((stem + suffix).casefold() in taken for suffix in suffixes):
                claim = cls(Location(folder, stem))
                if claim._create_meta(writer):
                    claim._take_lock()
                    return claim
        raise AssertionError("unreachable")

    @classmethod
    def existing(cls, location: Location) -> "Claim | None":
        """None if a running job is writing there."""
        claim = cls(location)
        return claim if claim._take_lock() else None

    def is_lost(self, writer: str) -> bool:
        return peek_writer(self.location) not in (None, writer)

    def give_up(self) -> None:
        """Remove what has been written under a new claim."""
        self.release()
        for suffix in (*(table.suffix for table in TABLES), ".json"):
            with suppress(OSError):
                files.remove(self.location.path(suffix))

    def release(self) -> None:
        if lock := self._lock:
            self._lock = None
            with suppress(OSError):
                lock.release()
                os.remove(lock.lock_file)

    def _create_meta(self, writer: str) -> bool:
        """Creating a file that must not exist is atomic on S3, and on local disks if fsspec is left out."""
        content = json.dumps({"gradlog_format": FORMAT_VERSION, "writer": writer}).encode()
        fs, path = files.filesystem(self.location.path(".json"))
        if not files.is_object_store(fs):
            fs.makedirs(files.filesystem(self.location.folder)[1], exist_ok=True)
        try:
            if files.is_remote(self.location.folder):
                fs.pipe_file(path, content, mode="create")
            else:
                with open(path, "xb") as file:
                    file.write(content)
        except FileExistsError:
            return False
        except OSError:  # Older s3fs has another error for the same refusal.
            if self.is_lost(writer):
                return False
            if not files.is_remote(self.location.folder):  # On a full disk, an empty file is left.
                self.give_up()
            raise
        return True

    def _take_lock(self) -> bool:
        if files.is_remote(self.location.folder):
            return True
        lock = FileLock(os.path.join(self.location.folder, f".{self.location.stem}.lock"), **_LOCK_OPTIONS)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            return False
        except (NotImplementedError, OSError):  # Some cluster file systems have no locks.
            return True
        self._lock = lock
        return True
