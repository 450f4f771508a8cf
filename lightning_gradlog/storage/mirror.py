"""Appending to files in a remote folder, by way of local copies.

fsspec's append mode is not safe for this: s3fs builds the new object from a download of the old one and
commits whatever it has when the file is closed, also after a failure, and other stores simply overwrite.
"""

import os
import shutil
import tempfile
from multiprocessing.util import Finalize

from . import files

# S3 joins objects on the server if each but the last has at least 5 MiB and none has over 5 GiB.
_JOINABLE = range(5 << 20, 5 << 30)


class Mirror:
    """A temporary folder whose files are published as they grow."""

    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="gradlog-")
        self._published: dict[str, int] = {}
        # At exit this comes after the last workbook, and it does not run in a forked data loader.
        Finalize(self, shutil.rmtree, (self.folder, True), exitpriority=-1)

    def publish(self, local: str, url: str) -> None:
        size, published = os.path.getsize(local), self._published.get(url, 0)
        if size == published:
            return
        fs, inner = files.filesystem(url)
        if "s3" in files.protocols(fs) and published in _JOINABLE and _size(url) == published:
            with open(local, "rb") as file:
                file.seek(published)
                fs.pipe_file(f"{inner}.tail", file.read())
            fs.merge(inner, [inner, f"{inner}.tail"])
            fs.rm_file(f"{inner}.tail")
        else:
            files.upload(local, url)
        self._published[url] = size


def _size(url: str) -> int | None:
    fs, inner = files.filesystem(url)
    return int(fs.size(inner)) if fs.exists(inner) else None
