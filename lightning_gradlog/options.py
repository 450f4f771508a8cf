"""The options that the monitor and the recorder share, checked as soon as they are given."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import Any

from torch import Tensor

from .diagnosis.ignore import parse_ignore
from .diagnosis.rules import RULES
from .model.inventory import Inventory
from .model.patterns import Pattern, as_plain, describe, parse_patterns
from .model.selection import Selection
from .model.splits import How, parse_split
from .notices import listed
from .schema import EXTRA_STATS, KINDS, MODULE_KINDS, STATS, own_stats
from .storage import files

Statistic = Callable[[Tensor], Any]
# In this order, LightningCLI saves a list as a list.
Stats = str | Sequence[str | Statistic] | Statistic

_SAMPLE_EVERY, _FLUSH_EVERY = 50, 100
_TAKEN_NAMES = (*STATS, *EXTRA_STATS, "numel", "status", "underflow")


@dataclass(frozen=True)
class Options:
    """The checked options of a run. `GradientMonitor` says what each one means."""

    include: tuple[Pattern, ...]
    exclude: tuple[Pattern, ...]
    track: tuple[str, ...]
    stats: tuple[str, ...]
    every_n_steps: int | None
    flush_every_n_steps: int | None
    dirpath: str | None
    name: str
    excel: bool
    guard: bool
    on_nonfinite: str
    save_tensors: tuple[Pattern, ...]
    verbose: bool
    ignore: tuple[str, ...] = ()
    on_spike: str = "note"
    capture: bool = False
    split: Mapping[str, How] | None = None
    function_list: tuple[Statistic, ...] = ()  # `stats` has their names.

    def __post_init__(self) -> None:
        if self.handles_bad_steps and not self.guard:
            raise ValueError("Skipping and `capture` need the guard to see every step. Remove guard=False.")

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> "Options":
        """From a constructor's arguments, by name."""
        stats, functions = _stats(given["stats"])
        return cls(
            include=parse_patterns("include", given["include"], required=True),
            exclude=parse_patterns("exclude", given["exclude"]),
            track=tuple(sorted(_choices("track", given["track"], KINDS), key=KINDS.index)),
            stats=stats,
            function_list=functions,
            split=parse_split(given["split"]),
            every_n_steps=_interval("every_n_steps", given["every_n_steps"]),
            flush_every_n_steps=_interval("flush_every_n_steps", given["flush_every_n_steps"]),
            dirpath=_folder(given["dirpath"]),
            name=_stem(given["name"]),
            excel=check_flag("excel", given["excel"]),
            guard=check_flag("guard", given["guard"]),
            on_nonfinite=check_choice("on_nonfinite", given["on_nonfinite"], ("warn", "raise", "skip")),
            on_spike=check_choice("on_spike", given["on_spike"], ("note", "skip")),
            capture=check_flag("capture", given["capture"]),
            save_tensors=parse_patterns("save_tensors", given["save_tensors"]),
            verbose=check_flag("verbose", given["verbose"]),
            ignore=parse_ignore(given["ignore"], [rule.id for rule in RULES]),
        )

    @property
    def flush_interval(self) -> int:
        return self.flush_every_n_steps or _FLUSH_EVERY

    @property
    def skips(self) -> bool:
        return "skip" in (self.on_nonfinite, self.on_spike)

    @property
    def handles_bad_steps(self) -> bool:
        return self.skips or self.capture

    @property
    def waits(self) -> bool:
        """Whether each step is judged before the optimizer takes it, also if that means waiting for a GPU."""
        return self.handles_bad_steps or self.on_nonfinite == "raise"

    def sampling_interval(self, loops_own: int = 0) -> int:
        """By default the loop's own logging interval, but short enough that each flush has a new sample."""
        if self.every_n_steps:
            return self.every_n_steps
        usual = loops_own or _SAMPLE_EVERY
        return min(usual, self.flush_every_n_steps or usual)

    def tracks(self, *kinds: str) -> bool:
        return any(kind in self.track for kind in kinds)

    @property
    def bin_unit(self) -> float | None:
        """For the `measure` of tensors that are not scaled."""
        return 1.0 if "histogram" in self.stats else None

    @property
    def own_stats(self) -> list[str]:
        return own_stats(self.stats)

    @property
    def functions(self) -> dict[str, Statistic]:
        return {function.__name__: function for function in self.function_list}

    @property
    def extra_scalars(self) -> list[str]:
        return [stat for stat in self.stats if stat in ("cosine", "noise_scale")]

    def select(self, inventory: Inventory, *, as_one: bool = False) -> Selection:
        patterns = self.include, self.exclude, self.save_tensors
        return Selection(
            inventory, *patterns, self.split or {}, with_modules=self.tracks(*MODULE_KINDS), as_one=as_one
        )

    def as_plain(self) -> dict[str, Any]:
        """The constructor's arguments as builtins, for a pickle."""
        values = self._without_secrets()
        return {k: tuple(map(as_plain, v)) if isinstance(v, tuple) else v for k, v in values.items()}

    def as_json(self) -> dict[str, Any]:
        values = self._without_secrets()
        return {k: [describe(item) for item in v] if isinstance(v, tuple) else v for k, v in values.items()}

    def _without_secrets(self) -> dict[str, Any]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        del values["function_list"]
        if self.dirpath:
            values["dirpath"] = files.without_credentials(self.dirpath)
        return values


def check_flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"`{option}` must be True or False, not {value!r}.")
    return value


def check_choice(option: str, value: object, allowed: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ValueError(f"`{option}` cannot be {value!r}. Choose from {listed(allowed, len(allowed))}.")
    return value


def _as_list(values: object) -> list[Any]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]


def _choices(option: str, values: object, allowed: Sequence[str]) -> tuple[str, ...]:
    given = _as_list(values)
    if not given:
        raise ValueError(f"`{option}` is empty. Choose one or more of {listed(allowed, len(allowed))}.")
    return tuple(dict.fromkeys(check_choice(option, value, allowed) for value in given))


def _stats(values: object) -> tuple[tuple[str, ...], tuple[Statistic, ...]]:
    """The names of all, and the functions among them."""
    given = _as_list(values)
    functions: dict[str, Statistic] = {}
    for function in filter(callable, given):
        name = getattr(function, "__name__", None)
        if not isinstance(name, str) or not name:
            raise TypeError(
                f"A function in `stats` needs a __name__, and {function!r:.80} has none. Use def."
            )
        if name in _TAKEN_NAMES or functions.setdefault(name, function) is not function:
            raise ValueError(
                f"`stats` already has a statistic named {name!r}. Give the function another name."
            )
    names = [value.__name__ if callable(value) else value for value in given]
    return _choices("stats", names, (*STATS, *EXTRA_STATS, *functions)), tuple(functions.values())


def _interval(option: str, value: object) -> int | None:
    if value is None:
        return None
    message = f"`{option}` must be a whole number of steps, 1 or more, not {value!r}."
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(message)
    if int(value) < 1:
        raise ValueError(message)
    return int(value)


def _folder(dirpath: object) -> str | None:
    if dirpath is None:
        return None
    if not isinstance(dirpath, str | os.PathLike):
        raise TypeError(f"`dirpath` must be a folder's path or URL, not {dirpath!r}.")
    folder = files.normalize(dirpath)
    if folder.lower().endswith((".xlsx", ".csv")):
        parent, file = files.split(folder)
        raise ValueError(
            f"`dirpath` must be a folder, and {file!r} looks like a file. "
            f"Use dirpath={parent!r}, name={file.rpartition('.')[0]!r}."
        )
    # A URL stays whole, since a spawned worker needs its password too.
    return os.fspath(dirpath) if files.is_remote(folder) else folder


def _stem(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"`name` must be a string, not {name!r}.")
    if not name.strip(". ") or len(name.encode()) > 200 or re.search(r'[\\/:*?"<>|\x00-\x1f]', name):
        raise ValueError(
            f"`name` is the stem of the log's files, and {name!r} cannot be part of a file name. "
            "Use a short word such as 'gradients', and give the folder as `dirpath`."
        )
    ending = re.search(r"\.(csv|xlsx|json|superseded|tensors|scalars)$", name, re.IGNORECASE)
    if ending:
        raise ValueError(f"`name` gets its endings from the log. Use name={name[: ending.start()]!r}.")
    return name
