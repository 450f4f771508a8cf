"""Which parameters and modules a user's patterns select."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import nn

from .. import globs
from ..notices import closest, listed
from .names import WRAPPER_SEGMENTS, Named, NamedModule, NamedParameter

Pattern = globs.TextPattern | type[nn.Module]
Patterns = Pattern | Sequence[Pattern]

# Containers that are never called, so there is nothing of theirs to hook.
_NEVER_CALLED = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


def parse_patterns(option: str, given: object, *, required: bool = False) -> tuple[Pattern, ...]:
    if isinstance(given, nn.Module):
        raise TypeError(
            f"`{option}` takes names or classes, not a module. Use its name, such as 'encoder', "
            f"or its class, 'type:{type(given).__name__}'."
        )
    patterns: tuple[Any, ...] = () if given is None else (given,)
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        patterns = tuple(given)
    for pattern in patterns:
        if not _is_pattern(pattern):
            raise TypeError(
                f"`{option}` takes globs such as '*.conv1.weight', 're:...', 'type:...', compiled regular "
                f"expressions and nn.Module classes, not {pattern!r:.80}."
            )
        if pattern in ("", "re:", "type:"):
            raise ValueError(f"`{option}` has the empty pattern {pattern!r}. Use '*' to select everything.")
        if isinstance(pattern, str):
            globs.as_regex(pattern)
    if required and not patterns:
        raise ValueError(f"`{option}` is empty. Name some layers, or use '*' to select everything.")
    return patterns


def as_plain(pattern: Pattern) -> str:
    """A text that selects the same, for a pickle."""
    if isinstance(pattern, re.Pattern):
        flags = "".join(letter for letter in "aimsx" if pattern.flags & getattr(re, letter.upper()))
        return f"re:(?{flags}){pattern.pattern}" if flags else f"re:{pattern.pattern}"
    return describe(pattern)


def describe(pattern: Pattern) -> str:
    if isinstance(pattern, re.Pattern):
        return f"re:{pattern.pattern}"
    return pattern if isinstance(pattern, str) else f"type:{pattern.__name__}"


@dataclass
class Matches:
    """What was selected, in model order, and a sentence for each pattern that selected nothing."""

    parameters: list[NamedParameter]
    modules: list[NamedModule]
    idle: list[str]
    why_empty: str

    def require_any(self) -> None:
        if not (self.parameters or self.modules):
            raise ValueError(self.why_empty)


def select(
    parameters: Sequence[NamedParameter],
    modules: Sequence[NamedModule],
    include: Sequence[Pattern],
    exclude: Sequence[Pattern] = (),
    *,
    with_modules: bool,
    with_inner: bool = True,
) -> Matches:
    """Apply patterns to the result of `names.walk`.

    Modules count only `with_modules`. One is selected if it matches or directly owns a selected parameter;
    without `with_inner`, the owners inside a module that matches are left out.
    """
    chosen: set[Named] = set()
    excluded: set[Named] = set()
    idle = []
    for patterns, found in ((include, chosen), (exclude, excluded)):
        for pattern in patterns:
            matched = _matched(pattern, parameters, modules if with_modules else (), below=found is excluded)
            found |= matched
            if not matched:
                idle.append(_why_idle(pattern, parameters, modules, with_modules))
    why_empty = " ".join(idle) or "The patterns select only containers, which never run."
    if exclude and chosen:
        why_empty = (
            f"`exclude` ({listed(map(describe, exclude))}) removes all that `include` "
            f"({listed(map(describe, include))}) selects. Narrow the one or widen the other."
        )
    kept = [entry for entry in parameters if entry in chosen and entry not in excluded]
    if not with_modules:
        return Matches(kept, [], idle, why_empty)
    owners = {holder for entry in kept for holder in entry.holders}
    chosen |= {owner for owner in owners if with_inner or chosen.isdisjoint(owner.ancestors())}
    wanted = [entry for entry in modules if entry in chosen and entry not in excluded]
    hooked = [entry for entry in wanted if not isinstance(entry.module, _NEVER_CALLED)]
    return Matches(kept, hooked, idle, why_empty)


def _is_pattern(value: object) -> bool:
    if isinstance(value, re.Pattern):
        return isinstance(value.pattern, str)
    return isinstance(value, str) or (isinstance(value, type) and issubclass(value, nn.Module))


def _matched(
    pattern: Pattern, parameters: Sequence[NamedParameter], modules: Sequence[NamedModule], *, below: bool
) -> set[Named]:
    """A module's parameters always go with it; with `below`, its submodules do too."""
    if pattern == "*" and not below:
        return {*parameters, *(entry for entry in modules if entry.is_leaf)}
    for test in _attempts(pattern):
        found: set[Named] = {entry for entry in parameters if test(entry, True)}
        found.update(entry for entry in modules if test(entry, below))
        if found:
            return found
    return set()


def _attempts(pattern: Pattern) -> Iterator[Callable[[Named, bool], bool]]:
    """Tests of an entry, given whether lying under a match counts, from the strictest to the loosest."""
    if isinstance(pattern, type) or (isinstance(pattern, str) and pattern.startswith("type:")):
        yield partial(_has_type, pattern)
        return
    bare = None
    if isinstance(pattern, str) and not globs.as_regex(pattern):
        bare = ".".join(segment for segment in pattern.split(".") if segment not in WRAPPER_SEGMENTS)
    for level in range(len(globs.matchers(pattern))):
        for text, raw in ((bare or pattern, False), (pattern, True)):
            tests = {below: globs.matchers(text, below=below)[level] for below in (False, True)}
            yield partial(_has_name, tests, raw)


def _has_name(tests: dict[bool, globs.Matcher], raw: bool, entry: Named, below: bool) -> bool:
    plain = entry.plain if isinstance(entry, NamedParameter) else []
    return any(tests[below](name) for name in (entry.raw if raw else entry.aliases + plain) if name)


def _has_type(wanted: str | type[nn.Module], entry: Named, below: bool) -> bool:
    candidates = {entry, *(entry.ancestors() if below else ())}
    modules = [candidate.module for candidate in candidates if isinstance(candidate, NamedModule)]
    if isinstance(wanted, type):
        return any(isinstance(module, wanted) for module in modules)
    name = wanted.removeprefix("type:").rpartition(".")[2].strip()
    return any(base.__name__ == name for module in modules for base in type(module).__mro__)


def _why_idle(
    pattern: Pattern, parameters: Sequence[NamedParameter], modules: Sequence[NamedModule], with_modules: bool
) -> str:
    text = describe(pattern)
    start = f"No parameter{' or module' if with_modules else ''} matches {text!r}."
    if not with_modules and _matched(pattern, (), modules, below=False):
        return (
            f"{start} It matches only modules. Match a parameter's name, or record the modules "
            "with track=('output', 'output_grad')."
        )
    if text.startswith("type:"):
        return start + closest(text, {f"type:{type(entry.module).__name__}" for entry in modules})
    names = [entry.name for entry in (*parameters, *(modules if with_modules else ()))]
    return start + (closest(text.removeprefix("re:"), names) or " The model has no parameters.")
