"""The input of every count: analysed frames and observed animals, from a tracker or from labels."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

_NUMBER = re.compile(r"(\d{1,6}(?:\.\d*)?|\.\d+)(%?)")
_MID_LINE_EXTENT = 1000.0  # in frame sizes, so that no track passes around the end of a mid-line

NO_TRACK = -1
_ROW_COLUMNS = ("steps", "class_ids", "track_ids", "counts", "centres", "scores")


class Shape(NamedTuple):
    """Two corners of a rectangle, or the two endpoints of a line."""

    x1: float
    y1: float
    x2: float
    y2: float
    is_normalized: bool = False  # coordinates are fractions of the frame's width and height

    def to_pixels(self, width: int | None, height: int | None) -> "Shape":
        if not self.is_normalized:
            return self
        if not width or not height:
            raise ValueError("the frame's size is unknown, so lines and ignore regions must be given in pixels")
        return Shape(self.x1 * width, self.y1 * height, self.x2 * width, self.y2 * height)


_MID_LINES = {
    "vertical": Shape(0.5, -_MID_LINE_EXTENT, 0.5, _MID_LINE_EXTENT, True),
    "horizontal": Shape(-_MID_LINE_EXTENT, 0.5, _MID_LINE_EXTENT, 0.5, True),
}


@dataclass(frozen=True)
class ObservationArrays:
    """Observations as columns, with rows sorted by step. A step is the index of a frame in `times_s`."""

    times_s: NDArray[np.float64]  # (frames,) increasing; includes empty frames
    weights_s: NDArray[np.float64]  # (frames,)
    steps: NDArray[np.int64]  # (rows,)
    class_ids: NDArray[np.int64]
    track_ids: NDArray[np.int64]  # from 0, or NO_TRACK
    counts: NDArray[np.int64]  # the number of animals that the row represents
    centres: NDArray[np.float64]  # (rows, 2)
    scores: NDArray[np.float64]

    @property
    def effort_s(self) -> float:
        return round(float(self.weights_s.sum()), 9)

    def select_rows(self, rows: NDArray | slice) -> Self:
        """Keep every frame, but only the observations in `rows`."""
        if isinstance(rows, np.ndarray) and rows.dtype == np.bool_ and rows.all():
            return self
        return replace(self, **{name: getattr(self, name)[rows] for name in _ROW_COLUMNS})

    def select_class(self, class_id: int) -> Self:
        return self.select_rows(self.class_ids == class_id)

    def slice_interval(self, start_s: float, end_s: float) -> Self:
        """Return the frames in [`start_s`, `end_s`). Times are unchanged, and steps are renumbered from 0."""
        first, stop = np.searchsorted(self.times_s, round_to_microseconds([start_s, end_s]))
        sliced = self.select_rows(slice(*np.searchsorted(self.steps, [first, stop])))
        times_s, weights_s = self.times_s[first:stop], self.weights_s[first:stop]
        if len(times_s) and round_to_microseconds(times_s[-1] + weights_s[-1] - end_s) > 1e-6:
            weights_s = np.append(weights_s[:-1], end_s - times_s[-1])
        return replace(sliced, times_s=times_s, weights_s=weights_s, steps=sliced.steps - first)

    def drop_in_regions(self, regions: list[Shape]) -> Self:
        """Drop the observations whose centre lies in one of `regions`."""
        return self.select_rows(~find_points_in_regions(self.centres, regions))


def find_points_in_regions(points: NDArray[np.floating], regions: list[Shape]) -> NDArray[np.bool_]:
    is_inside = np.zeros(len(points), np.bool_)
    for region in regions:
        is_inside |= ((points >= region[:2]) & (points <= region[2:4])).all(1)
    return is_inside


def parse_regions(text: str | None) -> list[Shape]:
    regions = [_parse_shape(part) for part in re.split(r"[;|\n]", text or "") if part.strip()]
    if any(region.x2 <= region.x1 or region.y2 <= region.y1 for region in regions):
        raise ValueError("a region is its left, top, right and bottom edge, not a corner and a size")
    return regions


def parse_line(text: str | None) -> Shape | None:
    if not text:
        return None
    line = _MID_LINES.get(text.strip().lower()) or _parse_shape(text)
    if (line.x1, line.y1) == (line.x2, line.y2):
        raise ValueError("a line needs two different endpoints")
    return line


def round_to_microseconds(seconds: ArrayLike) -> NDArray:
    """Round times, so that floating-point error does not decide on which side of a bin edge a frame falls."""
    return np.round(np.asarray(seconds, np.float64), 6) + 0.0  # adding 0.0 converts -0.0 to 0.0


def _parse_shape(text: str) -> Shape:
    tokens = text.strip().strip("[]()").replace(" %", "%").split()
    has_decimal_commas = len(tokens) == 4 and not any(token.endswith(",") for token in tokens)
    tokens = " ".join(tokens).replace(",", "." if has_decimal_commas else " ").split()
    numbers = [match for token in tokens if (match := _NUMBER.fullmatch(token))]
    if not len(numbers) == len(tokens) == 4:
        raise ValueError("expected four numbers, x1 y1 x2 y2, in pixels or as fractions of the frame")
    x1, y1, x2, y2 = (float(number[1]) / (100 if number[2] else 1) for number in numbers)
    is_normalized = max(x1, y1, x2, y2) <= 1
    if not is_normalized and any(number[2] for number in numbers):
        raise ValueError("give all four numbers in pixels, or all as percentages up to 100%")
    return Shape(x1, y1, x2, y2, is_normalized)
