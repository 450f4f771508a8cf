"""Layer names short enough for the axis of a chart."""

import re

from ..globs import common_prefix


def short_labels(names: list[str], longest: int) -> list[str]:
    """Names that fit stay as they are. Otherwise they lose what says least, and never their numbers first."""
    if max(map(len, names)) <= longest:
        return names
    shared = len(common_prefix(names))
    return [_abbreviated(name[shared:], longest) for name in names]


def _abbreviated(name: str, longest: int) -> str:
    """`encoder.layers.3.attention.query.weight` becomes `enc.lay.3.att.query`."""
    if len(name) <= longest:
        return name
    segments = name.removesuffix(".weight").split(".")
    for place, segment in enumerate(segments[:-1]):
        if len(".".join(segments)) > longest:
            segments[place] = re.sub(r"^(\D{3})\D+", r"\1", segment)
    label = ".".join(segments)
    return label if len(label) <= longest else f"…{label[1 - longest :]}"
