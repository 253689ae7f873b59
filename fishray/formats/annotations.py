"""The boxes of one video, with the parsing and formatting that annotation formats have in common.

The parsers and checks raise ValueError, to which the calling reader adds the file and line.
"""

import itertools
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fishray.errors import FishrayError
from fishray.storage.location import Location

MAX_FRAMES = 10_000_000
MAX_PIXELS = 10_000_000
MAX_FILE_BYTES = 2**30
MAX_BOXES = 5_000_000
_FRAME_RANGE = re.compile(r"(\d{1,8})(?:-(\d{1,8})(?:/([1-9]\d{0,7}))?)?")


class Box(NamedTuple):
    frame: int
    track_id: int | None
    x1: float
    y1: float
    x2: float
    y2: float
    class_name: str | None = None
    score: float | None = None
    interpolated: bool = False
    ignore: bool = False
    animals: int = 1

    @property
    def corners(self) -> tuple[float, float, float, float]:
        return self.x1, self.y1, self.x2, self.y2


@dataclass(frozen=True)
class Annotations:
    """A field that the file does not specify is None."""

    boxes: list[Box]
    covered_frames: NDArray[np.int64] | None = None  # sorted frames in which every animal has a box
    video_names: tuple[str, ...] = ()
    size: tuple[int, int] | None = None
    fps: float | None = None  # rate of `Box.frame`, which may be lower than the video's frame rate
    counts_video_frames: bool = False
    video_fps: float | None = None
    may_skip_frames: bool = False  # if true, frames between two boxes may be unlabelled
    from_fishray: bool = False  # if true, track ids are consistent across the chapters of a sequence
    uses_nearest_frames: bool = False  # if true, frame n is the video frame nearest to n / fps, as in detection
    covered_frames_checksum: str | None = None  # replaces `covered_frames` where their list would be too long
    warnings: tuple[str, ...] = ()  # about content of the file that was not used


def interpolate_box(earlier: Box, later: Box, frame: int) -> Box:
    fraction = (frame - earlier.frame) / (later.frame - earlier.frame)
    x1, y1, x2, y2 = (a + fraction * (b - a) for a, b in zip(earlier.corners, later.corners, strict=True))
    return earlier._replace(frame=frame, x1=x1, y1=y1, x2=x2, y2=y2)


def check_file_size(path: str, size_bytes: int | None = None) -> None:
    if (Location.from_path(path).get_info()["size"] if size_bytes is None else size_bytes) > MAX_FILE_BYTES:
        raise FishrayError(f"{path}: larger than the limit of 1 GiB; export one video per file")


def parse_float(text: str, name: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        hint = "; write decimals with a point" if "," in text else ""
        raise ValueError(f"the {name} must be a number, not '{text[:40]}'{hint}")
    return value


def parse_fps(text: str) -> float:
    if not 0.001 <= (fps := parse_float(text, "fps")) <= 100_000:
        raise ValueError(f"the fps must be from 0.001 to 100,000, not {fps:g}")
    return fps


def parse_integer(text: str, name: str) -> int:
    """Also accepts `3.0`, which data frame libraries write for integers."""
    if not (match := re.fullmatch(r"\s*([+-]?\d{1,18})(\.0*)?\s*", text)):
        raise ValueError(f"the {name} must be an integer of up to 18 digits, not '{text[:40]}'")
    return int(match[1])


def parse_frame(text: str) -> int:
    if not 0 <= (frame := parse_integer(text, "frame")) < MAX_FRAMES:
        raise ValueError(f"the frame must be from 0 to {MAX_FRAMES - 1:,}, not {frame}")
    return frame


def validate_corners(corners: Iterable[float]) -> tuple[float, float, float, float]:
    x1, y1, x2, y2 = corners
    if max(map(abs, (x1, y1, x2, y2))) > MAX_PIXELS:
        raise ValueError(f"a box must lie within {MAX_PIXELS:,} pixels")
    if x2 < x1 or y2 < y1:
        raise ValueError("a box must be its left, top, right and bottom edges, not a corner and a size")
    return x1, y1, x2, y2


def check_unique_track_frames(boxes: list[Box]) -> None:
    keys = sorted((box.frame, box.track_id) for box in boxes if box.track_id is not None)
    for (frame, track_id), _ in filter(lambda pair: pair[0] == pair[1], itertools.pairwise(keys)):
        raise ValueError(f"track {track_id} has two boxes in frame {frame}")


def check_box_count(count: int) -> None:
    if count > MAX_BOXES:
        raise ValueError(f"more than the limit of {MAX_BOXES:,} boxes")


def get_box_attributes(box: Box) -> dict[str, str]:
    """Return the non-default fields of `box` for which VIAME and CVAT have no column."""
    flags = {"ignored": box.ignore, "anonymous": box.track_id is None}
    attributes = {name: "true" for name, is_set in flags.items() if is_set}
    return attributes | ({"stands_for": str(box.animals)} if box.animals != 1 else {})


def apply_box_attributes(box: Box, attributes: Mapping[str, str]) -> Box:
    if not attributes:
        return box
    true_flags = {name for name, value in attributes.items() if value.strip().lower() == "true"}
    count = attributes.get("stands_for", "").strip()
    return box._replace(
        track_id=None if "anonymous" in true_flags else box.track_id,
        interpolated=box.interpolated or "interpolated" in true_flags,
        ignore="ignored" in true_flags,
        animals=int(count) if re.fullmatch(r"[0-9]{1,9}", count) else 1,
    )


def assign_export_ids(boxes: list[Box]) -> list[int]:
    """Return a track id per box. VIAME and CVAT require one, so boxes without an id get unused ids."""
    unused_ids = itertools.count(max((box.track_id or 0 for box in boxes), default=0) + 1)
    return [next(unused_ids) if box.track_id is None else box.track_id for box in boxes]


def format_pixels(value: float) -> str:
    """Return the shortest decimal that round-trips as a float32."""
    return np.format_float_positional(np.float32(value), trim="-")


def format_box_caption(box: Box) -> str:
    """Return the track id (or the score, if there is no id), the class and any animal count above 1."""
    identity = f"#{box.track_id}" if box.track_id is not None else "" if box.score is None else f"{box.score:.2f}"
    return " ".join(filter(None, (identity, box.class_name, f"×{box.animals}" if box.animals > 1 else "")))


def format_frames(frames: NDArray[np.int64]) -> Iterator[str]:
    """Yield inclusive ranges such as `7`, `0-99` or `0-98/2`."""
    numbers, first = frames.tolist(), 0
    while first < len(numbers):
        last = min(first + 1, len(numbers) - 1)
        step = numbers[last] - numbers[first]
        while last + 1 < len(numbers) and numbers[last + 1] - numbers[last] == step:
            last += 1
        yield f"{numbers[first]}-{numbers[last]}/{step}".removesuffix("/1") if step else str(numbers[first])
        first = last + 1


def compute_frames_checksum(frames: NDArray[np.int64]) -> str:
    return f"{zlib.crc32(frames.astype('<i8').tobytes()):08x}"


def parse_frames(text: str) -> NDArray[np.int64]:
    frame_ranges = [_parse_frame_range(token) for token in text.replace(",", " ").split()]
    if sum(map(len, frame_ranges)) > MAX_FRAMES:
        raise ValueError(f"more than the limit of {MAX_FRAMES:,} frames")
    arrays = (np.arange(frames.start, frames.stop, frames.step) for frames in frame_ranges)
    return np.unique(np.concatenate([np.empty(0, np.int64), *arrays]))


def _parse_frame_range(token: str) -> range:
    match = _FRAME_RANGE.fullmatch(token)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise ValueError(f"expected frames such as 0-899, not '{token[:40]}'")
    return range(int(match[1]), parse_frame(match[2] or match[1]) + 1, int(match[3] or 1))
