"""Determines the rate at which a VIAME file numbers its frames, and checks it against the rows' timestamps."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

_TIME = re.compile(r"(\d{1,4}):(\d\d):(\d\d(?:\.(\d{1,9}))?)")
_PRECISE_RESOLUTION_S = 0.001  # a coarser time was rounded by a spreadsheet
_DECLARED_TOLERANCE_FRAMES = 1.5  # VIAME writes the time of the video frame that it sampled, in some versions from 1
_INFERRED_TOLERANCE_FRAMES = 0.25
_FIX = "give --fps with the rate at which the file numbers its frames"


class Timestamp(NamedTuple):
    frame: int
    time_s: float
    resolution_s: float
    text: str


def parse_timestamp(text: str, frame: int) -> Timestamp | None:
    if not (match := _TIME.fullmatch(text)):
        return None
    time_s = 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3])
    return Timestamp(frame, time_s, 10.0 ** -len(match[4] or ""), text)


def validate_declared_fps(fps: float, timestamps: Collection[Timestamp]) -> list[str]:
    """Raise ValueError if `timestamps` contradict `fps`. Return a warning if they have a constant offset."""
    rows = sorted(timestamps)
    if not rows:
        return []
    frames, times_s, resolutions_s = np.array([row[:3] for row in rows]).T
    offsets, rounding = times_s * fps - frames, resolutions_s.max() * fps
    if np.abs(offsets).max() <= _DECLARED_TOLERANCE_FRAMES + rounding:
        return []
    if np.ptp(offsets) + rounding < min(_DECLARED_TOLERANCE_FRAMES + 2 * rounding, np.ptp(frames) / 4):
        return [f"its times start at {offsets[0] / fps:,.1f} s, not at 0; only the frame numbers were used"]
    row = rows[np.abs(offsets).argmax()]
    raise ValueError(
        f"it declares {fps:g} fps, at which frame {row.frame} is at {row.frame / fps:.2f} s, "
        f"but column 2 gives that frame the time {row.text}; {_FIX}"
    )


def infer_fps(timestamps: Collection[Timestamp]) -> float | None:
    """Return the rate that the precise `timestamps` imply. Raise ValueError if they are not times within a video."""
    rows = sorted(row for row in timestamps if row.resolution_s <= _PRECISE_RESOLUTION_S)
    if not rows or not rows[-1].frame or not rows[-1].time_s:
        return None
    last = rows[-1]
    fps = last.frame / last.time_s
    for row in rows:
        if abs(row.time_s * fps - row.frame) >= _INFERRED_TOLERANCE_FRAMES:
            raise ValueError(
                f"it declares no frame rate, and none puts frame {row.frame} at {row.text} "
                f"and frame {last.frame} at {last.text}; {_FIX}"
            )
    # Any single time is proportional to its frame, so a time of day is recognized only by its magnitude.
    if rows[0].frame == last.frame and (fps < 1 or last.time_s >= 3600):
        raise ValueError(
            f"it declares no frame rate, and frame {last.frame} at {last.text} would mean {fps:.2g} fps, "
            f"so column 2 may be the time of day; {_FIX}"
        )
    return fps
