"""Encode H.264 videos and single images."""

import io
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import Literal

import av
from av.container import OutputContainer
from PIL import Image

from fishray.video.decode import Pixels

_TICKS_PER_S = 90_000


def write_video(path: Path, images: Iterable[Pixels], size: tuple[int, int], fps: int) -> None:
    """Encode RGB `images` of `size` (width, height), with one keyframe per second, as cameras do."""
    with av.open(path, "w") as container:
        stream = _add_stream(container, size, Fraction(fps))
        for pixels in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def write_timed_video(path: Path, images: Iterable[tuple[float, Pixels]], size: tuple[int, int], fps: float) -> None:
    """Write a browser-compatible MP4 from `images`, which yields (presentation time in seconds, RGB image)."""
    with av.open(path, "w", "mp4", options={"movflags": "+faststart"}) as container:
        stream = _add_stream(container, size, Fraction(fps).limit_denominator(1001))
        stream.cctx.time_base, tick = Fraction(1, _TICKS_PER_S), -1
        for time_s, pixels in images:
            frame, tick = av.VideoFrame.from_ndarray(pixels, "rgb24"), max(tick + 1, round(time_s * _TICKS_PER_S))
            frame.pts, frame.time_base = tick, Fraction(1, _TICKS_PER_S)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def encode_image(pixels: Pixels, file_format: Literal["jpeg", "png", "webp"], quality: int) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, file_format, quality=quality)
    return file.getvalue()


def _add_stream(container: OutputContainer, size: tuple[int, int], fps: Fraction) -> av.VideoStream:
    stream = container.add_stream("libx264", fps, {"crf": "20", "preset": "veryfast", "g": str(max(1, round(fps)))})
    stream.cctx.width, stream.cctx.height = size
    return stream
