"""Draw boxes, labels and captions on an image, and make zoomed crops."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple, Self, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw, ImageFont

from fishray.video.decode import Pixels

Corners = tuple[float, float, float, float]
Colour = tuple[int, int, int]

# Light, mostly warm colours, which contrast with water and with dark text.
PALETTE: tuple[Colour, ...] = (
    (255, 209, 74), (255, 138, 112), (140, 240, 160), (255, 150, 214),
    (130, 226, 255), (255, 172, 64), (200, 176, 255), (222, 244, 110),
)  # fmt: skip
_DARK_COLOUR, _LIGHT_COLOUR = (10, 24, 32), (255, 255, 255)
_MAX_LABEL_LENGTH = 32

_CONTEXT_FACTOR = 2.2  # view size as a multiple of the box size
_MIN_VIEW_FRACTION = 0.2  # of the frame's long side; limits the zoom on very small boxes


class BoxOverlay(NamedTuple):
    corners: Corners  # in image pixels, like `trajectory`
    label: str
    colour: Colour
    is_faint: bool = False  # if true, only the corners are drawn
    trajectory: Sequence[tuple[float, float]] = ()


class Canvas:
    """An RGB image to draw on. Font size and line width are proportional to the image size."""

    def __init__(self, pixels: Pixels) -> None:
        self._image = Image.fromarray(pixels)
        self._draw = ImageDraw.Draw(self._image, "RGBA")
        self._text_px = max(10, round(max(self._image.size) / 80))
        self._stroke, self._font = max(1, round(self._text_px / 6)), _load_font(self._text_px)

    @property
    def pixels(self) -> Pixels:
        return np.asarray(self._image)

    def draw_shaded_region(self, corners: Corners) -> None:
        self._draw.rectangle(self._clip_corners(corners), (*_DARK_COLOUR, 150), (*_LIGHT_COLOUR, 110))

    def draw_line(self, ends: Corners) -> None:
        self._draw.line(self._clip_corners(ends), (*_LIGHT_COLOUR, 190), self._stroke)

    def draw_boxes(self, boxes: Sequence[BoxOverlay]) -> None:
        """Draw all labels after all outlines, so that no outline covers a label."""
        for box in boxes:
            if len(box.trajectory) > 1:
                self._draw.line(list(box.trajectory), (*box.colour, 130), self._stroke, "curve")
            self._draw_outline(box)
        for box in boxes:
            self._draw_label(box)

    def draw_caption(self, left: str, right: str) -> None:
        """Draw `left` and `right` along the bottom edge. If they do not fit, truncate the start of `left`."""
        (width, height), margin = self._image.size, self._text_px * 0.7
        available_width = width - 3 * margin - self._font.getlength(right)
        while left and self._font.getlength(left) > available_width:
            left = "…" + left[2:] if len(left) > 2 else ""
        self._draw.rectangle((0, height - 1.9 * self._text_px, width, height), (*_DARK_COLOUR, 165))
        self._draw.text(
            (margin, height - 0.95 * self._text_px), _normalize_whitespace(left), _LIGHT_COLOUR, self._font, "lm"
        )
        self._draw.text(
            (width - margin, height - 0.95 * self._text_px),
            _normalize_whitespace(right),
            _LIGHT_COLOUR,
            self._font,
            "rm",
        )

    def _draw_outline(self, box: BoxOverlay) -> None:
        x1, y1, x2, y2 = self._normalize_corners(box.corners)
        if not box.is_faint:
            self._draw.rectangle((x1, y1, x2, y2), None, box.colour, self._stroke)
            return
        length = min(x2 - x1, y2 - y1) / 4
        for x, dx in ((x1, length), (x2, -length)):
            for y, dy in ((y1, length), (y2, -length)):
                self._draw.line([(x + dx, y), (x, y), (x, y + dy)], box.colour, self._stroke)

    def _draw_label(self, box: BoxOverlay) -> None:
        text = _normalize_whitespace(
            box.label if len(box.label) <= _MAX_LABEL_LENGTH else box.label[: _MAX_LABEL_LENGTH - 1] + "…"
        )
        width, height = self._font.getlength(text) + 0.6 * self._text_px, round(1.3 * self._text_px)
        x1, y1, _, _ = self._normalize_corners(box.corners)
        left, top = max(0, min(x1, self._image.width - width)), max(0, y1 - height)
        self._draw.rectangle((left, top, left + width, top + height), (*box.colour, 130 if box.is_faint else 235))
        self._draw.text((left + width / 2, top + height / 2), text, _DARK_COLOUR, self._font, "mm")

    def _normalize_corners(self, corners: Corners) -> Corners:
        """Clip `corners`, enlarge a point, and reorder inverted corners, which a Kalman filter can produce."""
        x1, y1, x2, y2 = self._clip_corners(corners)
        margin = 2 * self._stroke if (x1, y1) == (x2, y2) else 0
        return min(x1, x2) - margin, min(y1, y2) - margin, max(x1, x2) + margin, max(y1, y2) + margin

    def _clip_corners(self, corners: Corners) -> Corners:
        x1, y1, x2, y2 = np.clip(corners, 0, np.tile(self._image.size, 2) - 1).round().tolist()
        return x1, y1, x2, y2


@dataclass(frozen=True)
class ZoomedCrop:
    """A region of a frame, magnified by `zoom` to `size` (width, height)."""

    origin: NDArray[np.float64]  # top left corner of the region, in frame pixels
    zoom: float
    size: tuple[int, int]

    @classmethod
    def from_box(cls, box: ArrayLike, frame_size: tuple[int, int], size: tuple[int, int]) -> Self:
        """Centre the region on `box` within the frame. It extends beyond the frame only if `box` would not fit."""
        (start, stop), frame = np.reshape(box, (2, 2)), np.array(frame_size)
        max_zoom = 1 / max(((stop - start) / size).max(), 1e-9)
        preferred_zoom = min(max_zoom / _CONTEXT_FACTOR, max(size) / (_MIN_VIEW_FRACTION * frame.max()))
        zoom = min(max(preferred_zoom, (size / frame).max()), max_zoom)
        slack = frame - np.divide(size, zoom)
        centred = (start + stop - np.divide(size, zoom)) / 2
        return cls(np.where(slack < 0, slack / 2, centred.clip(0, slack.clip(0))), float(zoom), size)

    @classmethod
    def from_full_frame(cls, frame_size: tuple[int, int], width: int, max_height: int) -> Self:
        zoom = min(width / frame_size[0], max_height / frame_size[1])
        origin = np.array([frame_size[0] - width / zoom, 0]) / 2
        return cls(origin, zoom, (width, max(1, round(zoom * frame_size[1]))))

    def crop_image(self, pixels: Pixels) -> Pixels:
        """Crop RGB or grey `pixels`, with black outside the frame. Pillow's resize antialiases, unlike a warp."""
        image, output = Image.fromarray(pixels), Image.new("RGB" if pixels.ndim == 3 else "L", self.size)
        ends = np.clip([self.origin, self.origin + np.divide(self.size, self.zoom)], 0, image.size).ravel()
        left, top, right, bottom = map(round, self.transform_box(ends))
        resized = image.resize((max(1, right - left), max(1, bottom - top)), Image.Resampling.BICUBIC, tuple(ends))
        output.paste(resized, (left, top))
        return np.asarray(output)

    def transform_box(self, box: ArrayLike) -> Corners:
        """Convert `box` from frame pixels to crop pixels."""
        return cast(Corners, tuple(((np.reshape(box, (2, 2)) - self.origin) * self.zoom).ravel().tolist()))


def fit_output_size(width: int, height: int, max_width: int) -> tuple[int, int]:
    """Scale down to at most `max_width`, and round to even sides, which H.264 requires."""
    scale = min(1, max_width / width)
    return max(2, round(width * scale / 2) * 2), max(2, round(height * scale / 2) * 2)


def _normalize_whitespace(text: str) -> str:
    return " ".join(text.split())


@functools.cache
def _load_font(size_px: int) -> ImageFont.FreeTypeFont:
    """Load Matplotlib's DejaVu Sans, because Pillow's default font lacks accented letters."""
    package = find_spec("matplotlib")
    assert package and package.origin
    return ImageFont.truetype(Path(package.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", size_px)
