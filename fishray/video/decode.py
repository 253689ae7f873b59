"""Decode ranges or selections of frames from videos and image sequences."""

import bisect
import contextlib
import io
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Generator, Iterator, Mapping
from itertools import chain, islice
from typing import IO

import av
import cv2
import numpy as np
from av.container import InputContainer
from numpy.typing import NDArray
from PIL import Image

from fishray.video.container import CLOCK_RESET_TICKS, InvalidVideoError, open_video
from fishray.video.index import VideoIndex, validate_frame_size

Pixels = NDArray[np.uint8]
DecodedFrame = av.VideoFrame
ReadFile = Callable[[str], bytes]

_REORDER_DEPTH = 16  # maximum delay of a decoder's output, in frames
_KEYFRAME_BACKOFF = (0, 1, 4, math.inf)
_GUESSED_TIMES_FORMAT = "mpeg"  # FFmpeg guesses this format's timestamps, and guesses differently after a seek
_CODECS_WITH_REFERENCE_FLAGS = ("h264", "hevc")


def decode_range(
    file: IO[bytes], index: VideoIndex, start: int, stop: int, threads: int = 1
) -> Iterator[tuple[int, DecodedFrame]]:
    """Yield `(frame number, frame)` in order, from `start` up to but excluding `stop`. Damaged frames are omitted."""
    numbers_by_timestamp = {
        int(timestamp): number for number, timestamp in enumerate(index.timestamps[start:stop], start)
    }
    last = start - 1
    for frame in _decode_with_backoff(file, index, index.timestamps[start], index.timestamps[stop - 1], threads):
        number = numbers_by_timestamp.get(frame.pts, -1)  # type: ignore[arg-type]
        if number > last and not frame.is_corrupt:
            last = number
            yield number, frame
        if last == stop - 1:
            return


def decode_selected(
    file: IO[bytes], index: VideoIndex, selected_frames: NDArray[np.int64], threads: int = 1
) -> Iterator[tuple[int, DecodedFrame | None]]:
    """Yield `selected_frames` in order, with the same pixels as `decode_range`.

    Every frame that is found damaged, selected or not, is yielded as `(frame number, None)`.
    """
    selected, next_frame = set(selected_frames.tolist()), int(selected_frames[0])
    if len(selected_frames) <= selected_frames[-1] - selected_frames[0]:
        with (
            contextlib.suppress(_IrregularStreamError),
            contextlib.closing(_decode_sparsely(file, index, selected_frames, threads)) as frames,
        ):
            for number, frame in zip(selected_frames.tolist(), frames, strict=False):
                if frame.pts != index.timestamps[number]:
                    break
                yield number, frame
                next_frame = number + 1
    if next_frame <= selected_frames[-1]:
        for number, frame in decode_range(file, index, next_frame, selected_frames[-1] + 1, threads):
            yield from ((missing, None) for missing in range(next_frame, number))
            next_frame = number + 1
            if number in selected:
                yield number, frame
        yield from ((missing, None) for missing in range(next_frame, selected_frames[-1] + 1))


def index_image_sequence(names: Mapping[int, str], fps: float, read: ReadFile) -> VideoIndex:
    """Index the image files `names`, keyed by frame number. The numbers are timestamps, so a gap is a gap in time."""
    numbers = np.array(sorted(names), np.int64)
    file_names = [names[number] for number in sorted(names)]
    first = next(filter(None, (_decode_image(read(name)) for name in file_names)), None)
    if first is None:
        raise InvalidVideoError("none of its images can be decoded")
    duration_s = float(numbers[-1] - numbers[0] + np.median(np.diff(numbers))) / fps
    return VideoIndex(numbers, numbers, 1 / fps, duration_s, first.width, first.height, 0, None, file_names)


def decode_image_sequence(
    index: VideoIndex, start: int, stop: int, read: ReadFile
) -> Iterator[tuple[int, DecodedFrame]]:
    """Like `decode_range`, for an image sequence."""
    for number in range(start, stop):
        if frame := _decode_image(read(index.file_names[number])):
            yield number, frame


class _IrregularStreamError(Exception):
    """Sparse decoding cannot continue: only sequential decoding can identify the damaged frames."""


def _decode_with_backoff(
    file: IO[bytes], index: VideoIndex, first: int, last: int, threads: int
) -> Iterator[DecodedFrame]:
    """Retry from earlier keyframes while `first` is missed: seeks overshoot, and intra refresh delays the output."""
    nearest = int(np.searchsorted(index.keyframes, first, "right")) - 1
    attempts = sorted({int(max(nearest - back, 0)) for back in _KEYFRAME_BACKOFF}, reverse=True)
    for keyframe in attempts:
        with contextlib.closing(_decode_from_keyframe(file, index, keyframe, last, threads)) as frames:
            first_frames = list(islice(frames, 1))
            if keyframe == attempts[-1] or any(frame.pts is not None and frame.pts <= first for frame in first_frames):
                yield from chain(first_frames, frames)
                return


def _decode_from_keyframe(
    file: IO[bytes], index: VideoIndex, keyframe: int, until: int, threads: int
) -> Generator[DecodedFrame, None, None]:
    with open_video(file) as (container, stream):
        needs_timestamps = _has_no_display_times(container, stream)
        _configure_threads(container, stream, threads)
        overshoot, recent = 0, deque[int | None](maxlen=stream.cctx.reorder_depth + 1)
        for packet in chain(_iter_packets(container, stream, index, keyframe), [None]):  # None drains the decoder
            if packet is not None:
                recent.append(packet.pts)
                overshoot += packet.pts is not None and packet.pts > until
            with contextlib.suppress(av.FFmpegError):  # the caller detects the missing frames
                frames = stream.decode(packet)
                yield from _assign_timestamps(frames, list(recent), packet is None) if needs_timestamps else frames
            if overshoot > 2 * _REORDER_DEPTH + threads:
                return


def _assign_timestamps(
    frames: list[DecodedFrame], recent: list[int | None], is_draining: bool
) -> Iterator[DecodedFrame]:
    """Give reordered `frames` the timestamps of the `recent` packets, because AVI stores no presentation times."""
    for frame, timestamp in zip(frames, recent[-len(frames) :] if is_draining else recent, strict=False):
        frame.pts = timestamp
        yield frame


def _has_no_display_times(container: InputContainer, stream: av.VideoStream) -> bool:
    return container.format.name == "avi" and stream.cctx.name in ("h264", "hevc")


def _has_stored_times(container: InputContainer, stream: av.VideoStream) -> bool:
    return container.format.name != _GUESSED_TIMES_FORMAT and not _has_no_display_times(container, stream)


def _configure_threads(container: InputContainer, stream: av.VideoStream, threads: int) -> None:
    stream.cctx.thread_count = threads
    stream.cctx.thread_type = "SLICE" if _has_no_display_times(container, stream) else "AUTO"


def _iter_packets(
    container: InputContainer, stream: av.VideoStream, index: VideoIndex, keyframe: int
) -> Iterator[av.Packet]:
    """Yield the non-empty packets from `index.keyframes[keyframe]` onwards."""
    if keyframe > 1 and container.format.name != _GUESSED_TIMES_FORMAT:
        # Seek accuracy depends on the container, so seek one keyframe early and skip forward.
        if index.clock_resets:  # the file's own timestamps are ambiguous
            container.seek(index.keyframe_offsets[keyframe - 1], unsupported_byte_offset=True)
        else:
            container.seek(int(index.keyframes[keyframe - 1]), stream=stream)
    reached, first = False, index.keyframes[keyframe]
    with contextlib.suppress(av.FFmpegError):
        packets = container.demux(stream)
        for packet in _shift_timestamps(packets, index.clock_resets) if index.clock_resets else packets:
            reached = reached or (packet.is_keyframe and packet.pts is not None and packet.pts >= first)
            if reached and packet.size:
                yield packet


def _shift_timestamps(packets: Iterator[av.Packet], clock_resets: list[int]) -> Iterator[av.Packet]:
    """Give `packets` the timestamps that they have in the index."""
    reset_count = 0
    for packet in packets:
        if packet.pos is not None:
            reset_count = bisect.bisect_right(clock_resets, packet.pos)
        if packet.pts is not None:
            packet.pts += reset_count * CLOCK_RESET_TICKS
        yield packet


def _decode_image(content: bytes) -> DecodedFrame | None:
    try:
        validate_frame_size(*Image.open(io.BytesIO(content)).size)  # reads only the header
    except Image.DecompressionBombError as error:
        raise InvalidVideoError(f"its frames are past the limit: {error}") from error
    except (OSError, ImportError):  # ultralytics patches PIL to import a missing plug-in for unknown formats
        return None
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB)
    return None if pixels is None else av.VideoFrame.from_ndarray(np.asarray(pixels, np.uint8), "rgb24")


def _decode_sparsely(
    file: IO[bytes], index: VideoIndex, selected_frames: NDArray[np.int64], threads: int
) -> Generator[DecodedFrame, None, None]:
    timestamps = set(index.timestamps[selected_frames].tolist())
    with open_video(file) as (container, stream):
        if not _has_stored_times(container, stream):
            raise _IrregularStreamError
        _configure_threads(container, stream, threads)
        can_skip_frames = stream.cctx.name in _CODECS_WITH_REFERENCE_FLAGS
        for packet in _iter_required_packets(container, stream, index, selected_frames):
            if packet is not None and can_skip_frames:
                stream.cctx.skip_frame = "DEFAULT" if packet.pts in timestamps else "NONREF"
            yield from (frame for frame in _decode_intact_frames(stream, packet) if frame.pts in timestamps)
            if packet is None:
                stream.cctx.flush_buffers()


def _decode_intact_frames(stream: av.VideoStream, packet: av.Packet | None) -> list[DecodedFrame]:
    try:
        frames = stream.decode(packet)
    except av.FFmpegError as error:
        raise _IrregularStreamError from error
    if any(frame.is_corrupt for frame in frames):
        raise _IrregularStreamError
    return frames


def _iter_required_packets(
    container: InputContainer, stream: av.VideoStream, index: VideoIndex, selected_frames: NDArray[np.int64]
) -> Iterator[av.Packet | None]:
    """Yield the packets from each selected frame's keyframe to that frame, and None before each gap and at the end."""
    timestamps = index.timestamps[selected_frames]
    keyframes = (np.searchsorted(index.keyframes, timestamps, "right") - 1).clip(0)  # leading frames precede the first
    pending = OrderedDict(zip(timestamps.tolist(), index.keyframes[keyframes].tolist(), strict=True))
    latest_keyframe, was_required = -np.inf, False
    for packet in _iter_packets(container, stream, index, int(keyframes[0])):
        if packet.pts is None or packet.is_corrupt or _is_second_field(packet.pts, index):
            raise _IrregularStreamError
        latest_keyframe = packet.pts if packet.is_keyframe else latest_keyframe
        is_required = next(iter(pending.values())) <= latest_keyframe
        if is_required or was_required:
            yield packet if is_required else None
        was_required = is_required
        pending.pop(packet.pts, None)
        if not pending:
            break
    yield None


def _is_second_field(timestamp: int, index: VideoIndex) -> bool:
    position = np.searchsorted(index.timestamps, timestamp)
    return bool(0 < position < len(index.timestamps) and index.timestamps[position] != timestamp)
