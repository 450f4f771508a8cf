"""Names short enough for a table or an axis. They lose whole words, and never parts of one."""

from collections import Counter
from collections.abc import Sequence

from ..globs import common_prefix

# A shorter prefix, such as `net.`, is not worth saying apart.
_SHORTEST_PREFIX = 9
_SAYS_LITTLE = ("weight", "default")


def shared_prefix(names: Sequence[str]) -> str:
    """What a table can say once, in its heading."""
    prefix = common_prefix(names) if len(names) > 1 else ""
    return prefix if len(prefix) >= _SHORTEST_PREFIX else ""


def role_labels(roles: Sequence[str]) -> list[str]:
    """`mlp.up.lora_A.default.weight` becomes `mlp.up.lora_A`, unless that could be taken for another."""
    short = [".".join(_without(role.split("."), *_SAYS_LITTLE)) for role in roles]
    counts = Counter(short)
    return [label if counts[label] == 1 else role for label, role in zip(short, roles, strict=True)]


def short_labels(names: Sequence[str], longest: int) -> list[str]:
    """Names that fit stay as they are. Otherwise they lose their commonest words, and no number."""
    if max(map(len, names), default=0) <= longest:
        return list(names)
    shared = len(common_prefix(names))
    words = [label.split(".") for label in role_labels([name[shared:] for name in names])]
    counts = Counter(word for own in words for word in dict.fromkeys(own) if not word[-1:].isdigit())
    for word, count in counts.most_common(20):
        # A word that only some names have tells them apart, and goes only if that is badly needed.
        allowed = longest if count > 0.6 * len(names) else max(longest, 26)
        if max(len(".".join(own)) for own in words) <= allowed:
            break
        fewer = [_without(own, word) for own in words]
        if len(set(map(tuple, fewer))) == len(set(map(tuple, words))):
            words = fewer
    return [".".join(own) for own in words]


def _without(words: list[str], *unwanted: str) -> list[str]:
    """Unless nothing would be left."""
    return [word for word in words if word not in unwanted] or words
