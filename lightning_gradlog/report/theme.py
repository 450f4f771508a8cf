"""The colours that the workbook, the plots and the graph share."""

from collections.abc import Sequence

import numpy as np

NAVY, BLUE, PALE_BLUE = "1F3864", "2E75B6", "A9C7E6"
RED, ORANGE, GREEN, MAGENTA = "C00000", "ED7D31", "2E7D32", "E0218A"
PALE_ORANGE, GREY, LIGHT_GREY = "FFDDB0", "6B6B6B", "D9D9D9"
LINES = (BLUE, ORANGE, GREEN, "7030A0", "00A0B0", "8C564B")

# For each series of the depth chart: its colour, and the width of its line and size of its dots in points.
DEPTH_LOOKS = {
    "first step": (PALE_BLUE, 1, 3),
    "last step": (BLUE, 1, 3),
    "median": (NAVY, 2.25, 5),
    "zero or no gradient": (ORANGE, 0, 7),
    "NaN or inf": (RED, 0, 7),
    "named in a finding": (MAGENTA, 0, 10),
}


def blend(colors: Sequence[tuple[int, int, int]], place: float, low: float = 0, high: float = 1) -> str:
    """The RRGGBB at `place`, with the colours spread evenly from `low` to `high`."""
    stops = np.linspace(low, high, len(colors))
    return "".join(f"{round(np.interp(place, stops, channel)):02X}" for channel in np.transpose(colors))


# Pale for small and dark for large, so that a vanishing gradient fades. Lightness falls all the way,
# which keeps the order visible in greyscale and to colour-blind readers.
_ANCHORS = [(255, 253, 225), (205, 235, 185), (110, 198, 190), (40, 145, 190), (35, 75, 160), (15, 30, 90)]
PALETTE = [blend(_ANCHORS, shade / 31) for shade in range(32)]
