"""How the library speaks to its user: console lines, warnings and errors."""

import sys
import warnings
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from difflib import get_close_matches
from heapq import nlargest
from importlib import import_module
from threading import RLock
from types import ModuleType

from tqdm import tqdm


class GradlogWarning(UserWarning):
    """The category of every warning from this library."""


class NonFiniteError(FloatingPointError, RuntimeError):
    """A gradient holds NaN or inf. Raised before the optimizer step under `on_nonfinite="raise"`."""


class LogError(ValueError):
    """A file cannot be read as a log. The message gives the cause and the fix."""


def say(line: str) -> None:
    """Print a line above any progress bar, whatever the console can encode."""
    if sys.stdout is None:  # As under pythonw.
        return
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    with suppress(OSError, ValueError):  # A closed pipe or file is no reason to stop training.
        # tqdm's lock is a multiprocessing one, and making it would fix the user's start method.
        tqdm.write(line.encode(encoding, "backslashreplace").decode(encoding), nolock=True)


def warn(message: str) -> None:
    """Python shows a text only once for each place in the code, and so would keep it from a second run."""
    caller = sys._getframe(1)
    place = caller.f_code.co_filename, caller.f_lineno, caller.f_globals["__name__"]
    # A closed stream is no reason to stop training.
    with suppress(OSError, ValueError), ExitStack() as stack:
        with suppress(OSError, ValueError):
            stack.enter_context(tqdm.external_write_mode(file=sys.stderr, nolock=True))
        warnings.warn_explicit(message, GradlogWarning, *place)


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """A bar that appears once the work proves to be long. It starts no thread and takes no process lock."""

    monitor_interval = 0
    _lock = RLock()

    def __init__(self, title: str, unit: str, total: int) -> None:
        is_open = sys.stderr is not None and not getattr(sys.stderr, "closed", False)
        disable = None if is_open else True  # None: unless it goes to a terminal.
        super().__init__(
            desc=title, total=total, unit=unit, unit_scale=True, delay=1, leave=False, disable=disable
        )


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('tch') else 's'}"


def coverage(selected: int, total: int, frozen: int, noun: str) -> str:
    """`4 of 56 tensors`, or `180 of 180 trainable tensors (272 frozen)`."""
    if not frozen or frozen == total:
        return f"{selected:,} of {counted(total, noun)}"
    return f"{selected:,} of {counted(total - frozen, 'trainable tensor')} ({frozen:,} frozen)"


def listed(names: Iterable[str], most: int = 3) -> str:
    """`'a', 'b', 'c' and 4 more`."""
    names = list(names)
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def closest(wrong: str, names: Iterable[str]) -> str:
    """A sentence with the names most like `wrong`, or nothing if there are no names."""
    # difflib is slow, so it gets only the names that share most runs of three letters.
    runs = {wrong[start : start + 3] for start in range(len(wrong) - 2)}
    likely = nlargest(
        300, names, key=lambda name: (sum(map(name.__contains__, runs)), -abs(len(name) - len(wrong)))
    )
    matches = get_close_matches(wrong, likely, n=3, cutoff=0)
    return f" Closest: {listed(matches)}." if matches else ""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(
            f"This needs {package}, which is part of the '{extra}' extra. Run: pip install {package}"
        ) from error
