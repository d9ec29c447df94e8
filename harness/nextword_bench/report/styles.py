"""The color and marker of each data series, which are the same in every table and chart of a report."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nextword_bench.decoders.specs import get_decoder_spec

# Okabe and Ito's palette for color-blind readers, with gray instead of black and a darker yellow,
# so that every color is visible on a light and on a dark background.
_PALETTE = ("#d55e00", "#cc79a7", "#56b4e9", "#009e73", "#d9cc2e", "#e69f00", "#0072b2", "#8c8c8c")
MARKERS = "osD^vPX<>"
_LUMINANCE_WEIGHTS = (0.2126, 0.7152, 0.0722)  # red, green, blue
_MIN_LUMINANCE, _MAX_LUMINANCE = 0.09, 0.5  # the range that is visible on both backgrounds
_DISTANCE_WEIGHTS = (2, 4, 3)  # approximate perceptual weights of squared differences in red, green, blue


class SeriesStyle(NamedTuple):
    color: str
    marker: str  # distinguishes series in print, and when their colors are similar


def assign_styles(labels: Iterable[str]) -> dict[str, SeriesStyle]:
    """Return a style for each distinct label.

    A decoder whose spec has a color gets it in every report. Other labels get the unused colors of the
    palette, and then generated ones.
    """
    fixed_colors = {label: get_decoder_spec(label).color for label in labels}
    unused_colors = [color for color in _PALETTE if color not in fixed_colors.values()]
    spare_colors = itertools.chain(unused_colors, _generate_distinct_colors())
    return {
        label: SeriesStyle(color or next(spare_colors), marker)
        for (label, color), marker in zip(fixed_colors.items(), itertools.cycle(MARKERS))
    }


def _generate_distinct_colors() -> Iterator[str]:
    """Yield colors that each have the maximum distance from the palette and from all earlier ones."""
    candidates = np.array(list(itertools.product(range(0x11, 0xEF, 0x11), repeat=3)))
    luminance = (candidates / 255) ** 2.2 @ _LUMINANCE_WEIGHTS
    candidates = candidates[(luminance > _MIN_LUMINANCE) & (luminance < _MAX_LUMINANCE)]
    palette = np.array([list(bytes.fromhex(color[1:])) for color in _PALETTE])
    min_distances = ((candidates[:, None] - palette) ** 2 @ _DISTANCE_WEIGHTS).min(axis=1)
    while True:
        color = candidates[min_distances.argmax()]
        min_distances = np.minimum(min_distances, (candidates - color) ** 2 @ _DISTANCE_WEIGHTS)
        yield f"#{bytes(color.tolist()).hex()}"
