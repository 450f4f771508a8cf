"""Text patterns over dotted names. Shared by live selection and by filters on a saved log."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import translate

TextPattern = str | re.Pattern[str]
TextPatterns = TextPattern | Sequence[TextPattern]
Matcher = Callable[[str], object]


def as_regex(pattern: TextPattern) -> "re.Pattern[str] | None":
    """The regular expression that `pattern` stands for, or None if it is a glob."""
    if isinstance(pattern, re.Pattern):
        return pattern
    if not pattern.startswith("re:"):
        return None
    try:
        return re.compile(pattern[3:])
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(
            f"{pattern!r} is not a valid regular expression: {error}. Mend it, or drop 're:' to use a glob."
        ) from None


def matchers(pattern: TextPattern, *, below: bool = True) -> list[Matcher]:
    """Ways to match a name, to be tried in order until one selects something.

    A regex is searched. A glob is matched from the start of the name, then after any dot. With
    `below`, a glob also matches whatever lies under the name it gives: `a` covers `a.b` and `a[0]`.
    """
    regex = as_regex(pattern)
    if regex:
        return [regex.search]
    glob = re.sub(r"\\[Zz]$", "", translate(str(pattern)))
    name = rf"(?:{re.escape(str(pattern))}|{glob})" + (r"(?:\Z|[.\[])" if below else r"\Z")
    return [re.compile(name).match, re.compile(rf"\.{name}").search]


def select(pattern: TextPattern, names: Iterable[str]) -> list[str]:
    """Those of `names` that the pattern selects, in their order."""
    names = list(names)
    for matches in matchers(pattern):
        found = list(filter(matches, names))
        if found:
            return found
    return []


def common_prefix(names: Iterable[str]) -> str:
    """The dotted segments, with their final dot, that every name starts with and none ends with."""
    shared = []
    for segments in zip(*(name.split(".")[:-1] for name in names), strict=False):
        if len(set(segments)) > 1:
            break
        shared.append(f"{segments[0]}.")
    return "".join(shared)


def heads(name: str) -> Iterator[str]:
    """The name, and those of the modules above it."""
    yield name
    for cut in re.finditer(r"[.\[]", name):
        yield name[: cut.start()]
