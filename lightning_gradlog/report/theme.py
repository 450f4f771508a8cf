"""The colours that the workbook, the plots and the graph share."""

import re
from collections.abc import Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from ..analysis.curves import Curve
from ..analysis.depth import Depth
from ..analysis.layers import NO_GRADIENT, NONFINITE, SILENT, ZERO

NAVY, BLUE, PALE_BLUE = "1F3864", "2E75B6", "A9C7E6"
RED, ORANGE, GREEN, MAGENTA = "C00000", "ED7D31", "2E7D32", "E0218A"
PALE_ORANGE, GREY, LIGHT_GREY = "FFDDB0", "6B6B6B", "D9D9D9"
LINES = (BLUE, ORANGE, GREEN, "7030A0", "00A0B0", "8C564B")
MARKS = {ZERO: PALE_ORANGE, NO_GRADIENT: ORANGE, SILENT: ORANGE, NONFINITE: RED}
SIGNS = {ZERO: "0", NO_GRADIENT: "-", NONFINITE: "!"}

_ROLES = ("1F77B4", "2CA02C", "9467BD", "17A2B8", "8C564B", "BCAD22", "1F3864", "7F7F7F", "98C9A3", "AEC7E8")
_WEAKEST = ("D62728", "FF7F0E", "E377C2", "A01010")
_LAYER_LOOKS = {
    "first step": (PALE_BLUE, 1, 3),
    "last step": (BLUE, 1, 3),
    "median": (NAVY, 2.25, 5),
    "other weights": (GREY, 0, 5),
    SILENT: (ORANGE, 0, 7),
    NONFINITE: (RED, 0, 7),
    "named in a finding": (MAGENTA, 0, 8),
}
_MOST_MARKERS, _MOST_MARKED_STEPS = 60, 30


class Look(NamedTuple):
    """A line's colour, and its width and the size of its dots in points."""

    color: str
    width: float
    marker: int
    dashed: bool = False


def depth_looks(depth: Depth) -> list[Look]:
    """The weakest roles are thick and red. The two halves of a LoRA adapter share a colour."""
    looks = []
    colors: dict[str, int] = {}
    weakest_colors = cycle(_WEAKEST)
    for label, look, values in depth.series:
        if look == "role":
            index = colors.setdefault(re.sub(r"lora_[AB]", "", label), len(colors))
            own = Look(_ROLES[index % len(_ROLES)], 1.25, 3, "lora_B" in label or index >= len(_ROLES))
        elif look == "weakest":
            own = Look(next(weakest_colors), 2.75, 4)
        else:
            own = Look(*_LAYER_LOOKS[look])
        is_crowded = own.width and sum(value is not None for value in values) > _MOST_MARKERS
        looks.append(own._replace(marker=0) if is_crowded else own)
    return looks


def curve_looks(curve: Curve) -> list[Look]:
    """Once the colours are used up, they come again with dashes."""
    looks = []
    for place, line in enumerate(curve.lines):
        marker = 2 if line.has_lone_points else 0
        if len(line.steps) <= _MOST_MARKED_STEPS:
            marker = 4
        looks.append(Look(LINES[place % len(LINES)], 1.5, marker, dashed=place >= len(LINES)))
    return looks


def blend(colors: Sequence[tuple[int, int, int]], place: float, low: float = 0, high: float = 1) -> str:
    """The RRGGBB at `place`, with the colours spread evenly from `low` to `high`."""
    stops = np.linspace(low, high, len(colors))
    return "".join(f"{round(np.interp(place, stops, channel)):02X}" for channel in np.transpose(colors))


# Pale for small and dark for large, so that a vanishing gradient fades. Lightness falls all the way,
# which keeps the order visible in greyscale and to colour-blind readers.
_ANCHORS = [(255, 253, 225), (205, 235, 185), (110, 198, 190), (40, 145, 190), (35, 75, 160), (15, 30, 90)]
PALETTE = [blend(_ANCHORS, shade / 31) for shade in range(32)]
# For a ratio: purple below 1, and green above.
RATIO_PALETTE = [blend([(94, 60, 153), (240, 240, 240), (27, 120, 55)], shade / 32) for shade in range(33)]


class Swatch(NamedTuple):
    """The colours of a heat map's cell and of its text. A `mark` stands in place of the cell's number."""

    fill: str
    ink: str
    mark: str = ""


# In the order of `Heat.looks`, which ends with the empty cell.
SWATCHES = [
    *(Swatch(fill, "000000") for fill in PALETTE[:18]),
    *(Swatch(fill, "FFFFFF") for fill in PALETTE[18:]),
    Swatch(MARKS[ZERO], "000000", ZERO),
    Swatch(MARKS[NO_GRADIENT], "000000", NO_GRADIENT),
    Swatch(MARKS[NONFINITE], "FFFFFF", NONFINITE),
]
