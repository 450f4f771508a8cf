"""A log's JSON file."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypedDict

from ..notices import LogError, warn
from ..schema import FORMAT_VERSION, PARAMETER_COLUMNS, Check, Finding, Group
from . import files
from .files import Location
from .liveness import state_of_open_log
from .parameters import ParameterRecords
from .tally import Tally

# The keys whose values are lists of named tuples.
_RECORDS = {"findings": Finding, "ignored": Finding, "checks": Check, "groups": Group}


class Segment(TypedDict):
    """A stretch of training between two starts.

    `before` names the scalars that were logged at step `start` before it, such as validation metrics.
    """

    id: str
    start: int
    before: list[str]


@dataclass(frozen=True)
class Metadata:
    """What a log's JSON file holds, key by key. `Metadata()` stands for a missing file."""

    gradlog_format: int | None = None
    writer: str | None = None
    started: float | None = None
    updated: float | None = None
    longest_pause: float = 0
    locked_at: str | None = None
    state: str | None = None
    stopped_by: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    versions: Mapping[str, str] = field(default_factory=dict)
    findings: Sequence[Finding] = ()
    ignored: Sequence[Finding] = ()
    checks: Sequence[Check] = ()
    selected: int | None = None
    parameters: Sequence[dict[str, Any]] = ()
    forward_order: Sequence[int] = ()
    groups: Sequence[Group] = ()
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    steps: int | None = None
    tallies: Sequence[Tally] = ()
    dropped_rows: int = 0
    dropped_tensor_files: int = 0
    lineage: Sequence[Segment] = ()
    last_lines: Mapping[str, str] = field(default_factory=dict)

    @property
    def exists(self) -> bool:
        return self.gradlog_format is not None

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> "Metadata":
        """Raises TypeError, ValueError or KeyError if a value does not have the form that we write."""
        return cls(**{key: read(content[key]) for key, read in _READERS.items() if key in content})

    def as_json(self) -> dict[str, Any]:
        content = {key: value for key, value in vars(self).items() if value is not None}
        content |= {"parameters": list(self.parameters), "tallies": [each.as_json() for each in self.tallies]}
        for key in _RECORDS:
            content[key] = [record._asdict() for record in content[key]]
        return content


def _tuples(kind: Any, records: Any) -> list[Any]:
    return [kind(**{key: record[key] for key in kind._fields if key in record}) for record in records]


def _dicts(keys: Sequence[str], records: Any) -> list[Any]:
    if any(set(keys).difference(record) for record in records):
        raise KeyError(keys)
    return list(records)


def _settings(content: Any) -> dict[str, Any]:
    """Releases up to 0.2.0 wrote the folder's URL with its password."""
    settings = dict(content)
    if settings.get("dirpath"):
        settings["dirpath"] = files.without_credentials(settings["dirpath"])
    return settings


_READERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["gradlog_format", "selected", "steps", "dropped_rows", "dropped_tensor_files"], int),
    **dict.fromkeys(["started", "updated", "longest_pause"], float),
    **dict.fromkeys(["writer", "locked_at", "state", "stopped_by"], str),
    **dict.fromkeys(["versions", "hyperparameters", "last_lines"], dict),
    "settings": _settings,
    **{key: partial(_tuples, kind) for key, kind in _RECORDS.items()},
    "forward_order": lambda order: [int(index) for index in order],
    "tallies": lambda tallies: [Tally.from_json(tally) for tally in tallies],
    "parameters": partial(_dicts, PARAMETER_COLUMNS),
    "lineage": partial(_dicts, list(Segment.__annotations__)),
}
_DAMAGE = (ValueError, TypeError, KeyError, OverflowError)


def read_metadata(location: Location) -> Metadata:
    """A missing file is no fault, since the CSV alone is a log.

    A `state` of "running" becomes "killed" if the writer is known to be dead, and "unknown" if it may be.
    """
    path = location.path(".json")
    try:
        metadata = _load(path)
    except FileNotFoundError:
        return Metadata()
    except _DAMAGE:
        warn(f"{path} is damaged or from another program, so this log has no findings or parameter table.")
        return Metadata()
    if (metadata.gradlog_format or 0) > FORMAT_VERSION:
        raise LogError(
            f"{path} is in format {metadata.gradlog_format}, and this release reads formats up to "
            f"{FORMAT_VERSION}. Upgrade lightning-gradlog to open it."
        )
    if metadata.state != "running":
        return metadata
    state = state_of_open_log(location, metadata.locked_at, metadata.updated or 0, metadata.longest_pause)
    return replace(metadata, state=state)


def peek_metadata(path: str) -> Metadata:
    """The same without warnings or errors, for callers that can do without the file."""
    try:
        return _load(path)
    except (OSError, *_DAMAGE):
        return Metadata()


def peek_writer(location: Location) -> str | None:
    """Only the file's start is read, since this is asked at every flush."""
    try:
        with files.open_binary(location.path(".json")) as file:
            match = re.match(rb'\{"gradlog_format": \d+, "writer": "(\w+)"', file.read(100))
    except OSError:
        return None
    return match[1].decode() if match else None


def write_metadata(location: Location, metadata: Metadata) -> None:
    with files.replacing(location.path(".json")) as file:
        file.write(encoded(metadata))


def encoded(metadata: Metadata) -> bytes:
    table = metadata.parameters
    parameters = table.as_json_text() if isinstance(table, ParameterRecords) else json.dumps(table)
    rest = replace(metadata, parameters=()).as_json()
    del rest["parameters"]
    return f'{json.dumps(rest, allow_nan=False)[:-1]}, "parameters": {parameters}}}'.encode()


def _load(path: str) -> Metadata:
    with files.open_binary(path) as file:
        content = json.load(file)
    if int(content["gradlog_format"]) > FORMAT_VERSION:  # Only these keys are sure to keep their form.
        content = {key: content[key] for key in ("gradlog_format", "writer", "started") if key in content}
    return Metadata.from_json(content)
