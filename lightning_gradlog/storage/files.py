"""Paths and whole-file operations that work alike on local disks and fsspec URLs.

A path that has been through `normalize` holds no password or token, so it can be printed and stored
anywhere. The secrets stay in this module, and only the file system gets to see them.
"""

import errno
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast
from urllib.request import url2pathname

from fsspec.core import url_to_fs

from ..notices import LogError

# The endings of the folders in which a step can have a file of its own.
INCIDENT_FOLDER = ".incidents"
STEP_FOLDERS = (".tensors", INCIDENT_FOLDER)

# Here an upload appears whole or not at all, and a rename would only be a second copy.
_OBJECT_STORES = {"s3", "gs", "gcs", "abfs", "az", "memory"}
_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.5)
_held_long: set[Path] = set()

_NO_ROOM = {errno.ENOSPC, errno.EFBIG, errno.EDQUOT}
# How mounts of object stores refuse what they cannot do.
_REFUSALS = {
    errno.ENOSYS,
    errno.ENOTSUP,
    errno.EOPNOTSUPP,
    errno.EPERM,
    errno.ESPIPE,
    errno.EINVAL,
    errno.EIO,
}


class _Abilities(NamedTuple):
    """What a local folder allows, besides writing a new file from its start to its end."""

    appends: bool = True
    renames: bool = True


_tried_folders: dict[str, _Abilities] = {}

_URL_START = re.compile(
    r"""\b(?P<scheme>\w+)://
    (?P<login>
        [^/\s:]* : (?![:\s]|\d+/) [^@\n]* @ (?:[^/\n]*@)?  # A password may hold a / or an @. A port is none.
        | [^/\s]* @
    )?""",
    re.VERBOSE,
)
_QUERY = re.compile(r"""(://[^\s?]*)\?[^\s=]*=(?:(?!::)[^\s'"])*""")
# Here a name before the @ is an account or a container. Elsewhere it may be a token.
_SCHEMES_WITH_NAMES = {"ftp", "sftp", "ssh", "smb", "hdfs", "webhdfs", "abfs", "abfss", "wasb", "wasbs"}
# The URLs that this process has been given, each under its form without secrets.
_given_urls: dict[str, str] = {}


def without_credentials(text: str) -> str:
    """The text without the password, token and query string of each URL in it."""

    def public_part(start: re.Match[str]) -> str:
        scheme, login = start["scheme"], start["login"]
        if login and scheme.lower() in _SCHEMES_WITH_NAMES:
            return f"{scheme}://{login[:-1].partition(':')[0]}@"
        return f"{scheme}://"

    return _QUERY.sub(r"\1", _URL_START.sub(public_part, text))


def keep_credentials(url: str, *, are_current: bool = True) -> str:
    """The URL without its secrets. They will be used for it, and a password also for the rest of its host."""
    public = without_credentials(url).rstrip("/")
    if public == url:
        return url
    host_start = list(_URL_START.finditer(url))[-1].end()
    host = url[:host_start] + re.split("[/?]", url[host_start:])[0]
    for given in (host, url):
        key = without_credentials(given).rstrip("/")
        if key != given and (are_current or key not in _given_urls):
            _given_urls[key] = given
    return public


def cause(error: Exception) -> str:
    """An error's text, to go inside a sentence."""
    text = str(error) if isinstance(error, OSError | LogError) else f"{type(error).__name__}: {error}"
    return without_credentials(text).rstrip(".")


class Attempt:
    """A `with` block that keeps its first error instead of raising it. It may be entered again.

    This is the one place that catches everything. Remote file systems raise errors of every kind, and
    neither those nor a fault in drawing the workbook may stop the training or cost a row.
    """

    error: Exception | None = None

    def __enter__(self) -> "Attempt":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        # A warning is raised only if the user has asked for warnings to be errors.
        if not isinstance(error, Exception) or isinstance(error, Warning):
            return False
        self.error = self.error or error
        return True


def is_disk_full(error: Exception) -> bool:
    """`tempfile` has an error of its own for that."""
    return isinstance(error, OSError) and (error.errno in _NO_ROOM or "No usable temporary" in str(error))


def is_remote(path: str) -> bool:
    return "://" in path


def normalize(path: "str | os.PathLike[str]") -> str:
    """An absolute local path, or a URL without its secrets. pathlib would collapse a URL's double slash."""
    text = os.fspath(path)
    if text.startswith("file://"):
        text = url2pathname(text.removeprefix("file://"))
    if is_remote(text):
        return keep_credentials(text.rstrip("/"))
    return os.path.abspath(os.path.expanduser(text))


def join(folder: str, *names: str) -> str:
    return "/".join([folder, *names]) if is_remote(folder) else os.path.join(folder, *names)


def split(path: str) -> tuple[str, str]:
    if not is_remote(path):
        return os.path.split(path)
    folder, _, name = path.rpartition("/")
    return folder, name


@dataclass(frozen=True)
class Location:
    """Where a log is: a folder, and the stem that its files share."""

    folder: str
    stem: str

    def path(self, suffix: str) -> str:
        return join(self.folder, self.stem + suffix)

    def tensor_path(self, step: int, folder: str = ".tensors") -> str:
        return join(self.path(folder), f"step_{step:06d}.pt")

    def tensor_steps(self, folder: str = ".tensors") -> list[int]:
        names = names_in(self.path(folder))
        return sorted(int(name[5:-3]) for name in names if name.endswith(".pt") and name[5:-3].isdigit())


def filesystem(path: str) -> tuple[Any, str]:
    """The file system of a path, without remembered listings, and the path within it."""
    known = [url for url in _given_urls if f"{path}/".startswith(f"{url}/")]
    if known:
        nearest = max(known, key=len)
        fs, inner = url_to_fs(_given_urls[nearest])
        if path != nearest:
            inner = inner.rstrip("/") + path.removeprefix(nearest)
    else:
        fs, inner = url_to_fs(path)
    fs.invalidate_cache()
    return fs, inner


def protocols(fs: Any) -> set[str]:
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def is_object_store(fs: Any) -> bool:
    return bool(protocols(fs) & _OBJECT_STORES)


def exists(path: str) -> bool:
    fs, inner = filesystem(path)
    return bool(fs.exists(inner))


def is_folder(path: str) -> bool:
    fs, inner = filesystem(path)
    return bool(fs.isdir(inner))


def names_in(folder: str) -> list[str]:
    fs, inner = filesystem(folder)
    try:
        return sorted(entry.rstrip("/").rpartition("/")[2] for entry in fs.ls(inner, detail=False))
    except (FileNotFoundError, NotADirectoryError):
        return []


def folders_in(folder: str) -> list[str]:
    """Links are left out, as they could lead in a circle."""
    fs, inner = filesystem(folder)
    try:
        entries = [e for e in fs.ls(inner, detail=True) if e["type"] == "directory" and not e.get("islink")]
    except OSError:
        return []
    return sorted(e["name"].rstrip("/").rpartition("/")[2] for e in entries if e["name"].rstrip("/") != inner)


def open_binary(path: str) -> BinaryIO:
    if not is_remote(path):
        return open(path, "rb")
    fs, inner = filesystem(path)
    return cast(BinaryIO, fs.open(inner, "rb"))


def start_of(path: str, size: int) -> bytes:
    """The first bytes of a file, or none if there is no such file."""
    try:
        with open_binary(path) as file:
            return file.read(size)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return b""


def remove(path: str) -> None:
    fs, inner = filesystem(path)
    fs.rm_file(inner)


def can_append(folder: str) -> bool:
    """False for a folder that takes only whole files: a URL, or a mount such as a Databricks Volume."""
    return not is_remote(folder) and all(_abilities(folder))


def _abilities(folder: str) -> _Abilities:
    """They are tried once. A folder that cannot be written just now counts as an ordinary one."""
    if folder not in _tried_folders:
        with suppress(OSError):
            _tried_folders[folder] = _try_out(folder)
    return _tried_folders.get(folder, _Abilities())


def _try_out(folder: str) -> _Abilities:
    path = os.path.join(folder, f".gradlog-{uuid.uuid4().hex}")

    def append() -> None:
        with open(path, "r+b") as file:
            file.truncate(1)
            file.seek(1)
            file.write(b"\n")

    try:
        with open(path, "wb") as file:
            file.write(b"\n")
        return _Abilities(_is_allowed(append), _is_allowed(lambda: os.replace(path, f"{path}.tmp")))
    finally:
        for leftover in (path, f"{path}.tmp"):
            with suppress(OSError):
                os.remove(leftover)


def _is_allowed(action: Callable[[], None]) -> bool:
    try:
        action()
    except OSError as error:
        if error.errno not in _REFUSALS:
            raise
        return False
    return True


def upload(local: str, target: str) -> None:
    """Copy a local file to a folder that takes only whole files, so that no reader sees half of it."""
    fs, inner = filesystem(target)
    if is_object_store(fs):
        fs.put_file(local, inner)
        return
    fs.makedirs(inner.rpartition("/")[0], exist_ok=True)
    if is_remote(target):
        fs.put_file(local, f"{inner}.tmp")
        _rename_over(fs, f"{inner}.tmp", inner)
    elif _abilities(os.path.dirname(target)).renames:
        os.replace(shutil.copyfile(local, f"{target}.tmp"), target)
    else:  # Such a mount shows a file only once it is closed.
        shutil.copyfile(local, target)


def _rename_over(fs: Any, draft: str, target: str) -> None:
    """WebHDFS and SMB do not rename onto a file that exists, and the first does not even say so."""
    with suppress(OSError):
        fs.mv(draft, target)
    fs.invalidate_cache()
    if fs.exists(draft):
        if fs.exists(target):
            fs.rm_file(target)
        fs.mv(draft, target)
        fs.invalidate_cache()
        if fs.exists(draft):
            raise OSError(f"{draft} could not be renamed to {target}")


def _replace(draft: Path, target: Path) -> None:
    """A virus scanner holds a fresh file for a moment. One that Excel holds is waited for only once."""
    for pause in () if target in _held_long else _PAUSES:
        try:
            return os.replace(draft, target)
        except PermissionError:
            time.sleep(pause)
    _held_long.add(target)
    os.replace(draft, target)
    return _held_long.discard(target)


@contextmanager
def replacing(path: str) -> Iterator[BinaryIO]:
    """Write a file that takes the place of `path` at the end of the block, or not at all."""
    if not is_remote(path):
        Path(path).parent.mkdir(parents=True, exist_ok=True)
    if not can_append(split(path)[0]):
        with tempfile.TemporaryDirectory() as scratch:
            with open(os.path.join(scratch, "draft"), "w+b") as file:
                yield file
            upload(file.name, path)
        return
    target = Path(path)
    # A log has one writer, so a fixed name is safe, and a draft left by a kill is reused.
    draft = target.with_name(f".{target.name}.tmp")
    try:
        with open(draft, "w+b") as file:
            yield file
        _replace(draft, target)
    finally:
        with suppress(OSError):
            draft.unlink()


def copy(source: str, target: str) -> None:
    with open_binary(source) as old, replacing(target) as new:
        shutil.copyfileobj(old, new)
