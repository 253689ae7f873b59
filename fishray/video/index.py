"""A video's timestamp index. Frame n has the n-th smallest timestamp; frame counts in headers are not trusted."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import dropwhile, islice
from typing import IO

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import Type as SideDataType
from numpy.typing import NDArray

from fishray.video.container import CLOCK_RESET_TICKS, InvalidVideoError, PacketSummary, open_video, summarise_packets

# Identifies the rules that give frames their numbers and orientation, which stored boxes depend on. None stands for
# the legacy rules of releases up to 0.2.0: no leading frames, no reflections, and no clock resets of under a second.
INDEX_VERSION = 2
MAX_FRAME_PIXELS = 8192 * 8192
_MAX_GAP_S = 10  # in an MPEG stream, a longer gap is a clock jump, as in the ffmpeg command
_DURATION_TOLERANCE_S = 0.25  # plus two frames: headers round, and count audio padding
_HEADER_BYTES = 4096  # enough for the headers of a coded frame


@dataclass(frozen=True)
class VideoIndex:
    """The field names are keys in stored Parquet metadata: do not rename them."""

    timestamps: NDArray[np.int64]  # increasing, in ticks
    keyframes: NDArray[np.int64]  # timestamps; with an edit list, one can precede the first frame
    tick_s: float
    duration_s: float
    width: int  # as displayed
    height: int
    quarter_turns: int  # anticlockwise, from stored to displayed
    fault: str | None  # error message, if part of the recording is missing from the index
    file_names: list[str] = field(default_factory=list)  # only for an image sequence
    is_mirrored: bool = False  # if true, the stored frame is flipped vertically before `quarter_turns` applies
    clock_jumps: list[list[int]] = field(default_factory=list)  # [first frame after it, ticks that are not time]
    clock_resets: list[int] = field(default_factory=list)  # byte offsets; each adds `CLOCK_RESET_TICKS` to timestamps
    keyframe_offsets: list[int] = field(default_factory=list)  # in bytes; only with `clock_resets`

    def get_times_s(self, frames: NDArray[np.int64]) -> NDArray[np.float64]:
        timestamps = _remove_clock_jumps(self.timestamps, self.clock_jumps)
        return (timestamps[frames] - timestamps[0]) * self.tick_s

    @property
    def fps(self) -> float:
        return len(self.timestamps) / self.duration_s


def build_index(file: IO[bytes], version: int | None = INDEX_VERSION) -> VideoIndex:
    is_legacy = version is None
    with open_video(file) as (container, stream):
        validate_frame_size(stream.cctx.width, stream.cctx.height)
        frames = _iter_probe_frames(container, stream)
        if not (first := next(frames, None)):
            raise InvalidVideoError("none of its frames can be decoded")
        first_timestamps = [frame.pts or 0 for frame in (first, *islice(frames, 8 if first.interlaced_frame else 0))]
        width, height, quarter_turns = _get_display_shape(first, stream)
        tick_s, declared_s = float(stream.time_base or 0), (container.duration or 0) / av.time_base
        declared_frame_s = 1 / float(stream.guessed_rate or 1)
        is_mirrored = not is_legacy and _has_reflection(first)
    packets = summarise_packets(file, is_legacy)
    keyframes, timestamps = _select_decodable(packets, None if is_legacy else file)
    if len(first_timestamps) > 2:
        timestamps = drop_second_fields(timestamps, float(np.median(np.diff(sorted(first_timestamps)))))
    jumps = _find_clock_jumps(timestamps, tick_s, declared_frame_s) if packets.is_mpeg_stream else []
    continuous = _remove_clock_jumps(timestamps, jumps)
    frame_s = float(np.median(np.diff(continuous[-31:]))) * tick_s if len(timestamps) > 1 else declared_frame_s
    duration_s = float(continuous[-1] - continuous[0]) * tick_s + frame_s
    fault = _describe_truncation(packets, declared_s, frame_s)
    if fault and jumps:
        jump_s = float(continuous[jumps[0][0]] - continuous[0]) * tick_s
        fault += f", or joined from several files: its clock jumps at {jump_s:.1f} s"
    return VideoIndex(
        *(timestamps, keyframes, tick_s, duration_s, width, height, quarter_turns, fault),
        is_mirrored=is_mirrored,
        clock_jumps=jumps,
        clock_resets=packets.clock_resets,
        keyframe_offsets=[packets.keyframe_offsets[key] for key in keyframes.tolist()] if packets.clock_resets else [],
    )


def validate_frame_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise InvalidVideoError(f"its frames of {width}×{height} are past the limit of 8192×8192")


def drop_second_fields(timestamps: NDArray[np.int64], frame_ticks: float) -> NDArray[np.int64]:
    """Keep one timestamp per frame: camcorders store each field of an interlaced frame as a timestamped packet."""
    kept = timestamps[:1].tolist()
    for timestamp in timestamps[1:].tolist():
        if timestamp - kept[-1] > 0.6 * frame_ticks:
            kept.append(timestamp)
    return np.array(kept, np.int64)


def _iter_probe_frames(container: InputContainer, stream: av.VideoStream) -> Iterator[av.VideoFrame]:
    stream.cctx.thread_count = 1
    stream.cctx.options = {"skip_loop_filter": "all", "ec": "0"}  # only sizes and timestamps are needed
    with contextlib.suppress(av.FFmpegError):
        for number, packet in enumerate(container.demux(stream)):
            if not number and (frame := _decode_progressive_frame(stream, packet)):
                yield frame
                return
            with contextlib.suppress(av.FFmpegError):
                yield from stream.decode(packet)


def _decode_progressive_frame(stream: av.VideoStream, packet: av.Packet) -> av.VideoFrame | None:
    """Return `packet`'s frame if it is progressive. Draining avoids the decoder's delay of two more frames."""
    with contextlib.suppress(av.FFmpegError):
        for frame in [*stream.decode(_truncate_packet(stream, packet)), *stream.decode(None)]:
            if not frame.interlaced_frame:
                return frame
    stream.cctx.flush_buffers()
    return None


def _truncate_packet(stream: av.VideoStream, packet: av.Packet) -> av.Packet:
    """Cut an H.264 or HEVC `packet` to its headers. They give the frame size, and the rest dominates scan time."""
    if stream.cctx.name not in ("h264", "hevc") or (stream.cctx.extradata or b"")[:1] != b"\x01":
        return packet  # its NAL units are not length-prefixed
    content, start = bytes(packet), 0
    while 0 < (length := int.from_bytes(content[start : start + 4])) <= _HEADER_BYTES:
        start += 4 + length
    if not length:
        return packet
    return av.Packet(content[:start] + _HEADER_BYTES.to_bytes(4) + content[start + 4 : start + 4 + _HEADER_BYTES])


def _get_display_shape(frame: av.VideoFrame, stream: av.VideoStream) -> tuple[int, int, int]:
    pixel_shape = stream.sample_aspect_ratio or stream.cctx.sample_aspect_ratio or 1
    width, quarter_turns = round(frame.width * pixel_shape), round(frame.rotation / 90) % 4
    return (frame.height, width, quarter_turns) if quarter_turns % 2 else (width, frame.height, quarter_turns)


def _has_reflection(frame: av.VideoFrame) -> bool:
    """`frame.rotation` describes only the first row of the display matrix; a reflection negates its determinant."""
    matrix = frame.side_data.get(SideDataType.DISPLAYMATRIX)
    return matrix is not None and bool(np.linalg.det(np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2]) < 0)


def _select_decodable(packets: PacketSummary, file: IO[bytes] | None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the keyframes, and the timestamps from the first keyframe on, or from the leading frames in `file`."""
    keyframes, timestamps = (
        np.unique(np.array(values, np.int64)) for values in (packets.keyframes, packets.displayed_timestamps)
    )
    if not len(keyframes) or not (timestamps >= keyframes[0]).any():
        raise InvalidVideoError("holds no keyframe with a timestamp")
    first = int(keyframes[0])
    if file is not None and timestamps[0] < first:
        first = _find_first_decodable(file, first)
    return keyframes, timestamps[timestamps >= first]


def _find_first_decodable(file: IO[bytes], keyframe: int) -> int:
    """Return the timestamp of the first intact frame that decoding from the first `keyframe` gives.

    Leading frames are displayed before their keyframe. Those of a closed group of pictures, as in AVCHD, are decodable,
    and those of an open one refer to frames that are not in the file.
    """
    with open_video(file) as (container, stream), contextlib.suppress(av.FFmpegError):
        for packet in dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream)):
            with contextlib.suppress(av.FFmpegError):
                for frame in stream.decode(packet):
                    if frame.pts is not None and not frame.is_corrupt:
                        return min(frame.pts, keyframe)
    return keyframe


def _find_clock_jumps(timestamps: NDArray[np.int64], tick_s: float, declared_frame_s: float) -> list[list[int]]:
    """Return `VideoIndex.clock_jumps`. Removing a jump leaves the median interval between its two frames."""
    intervals = np.diff(timestamps)
    regular = intervals[intervals < CLOCK_RESET_TICKS // 2]
    excess = intervals - round(float(np.median(regular)) if len(regular) > 2 else declared_frame_s / tick_s)
    return [[frame + 1, int(excess[frame])] for frame in np.flatnonzero(excess * tick_s > _MAX_GAP_S).tolist()]


def _remove_clock_jumps(timestamps: NDArray[np.int64], jumps: list[list[int]]) -> NDArray[np.int64]:
    if not jumps:
        return timestamps
    skipped, (frames, ticks) = np.zeros_like(timestamps), np.transpose(jumps)
    skipped[frames] = ticks
    return timestamps - np.cumsum(skipped)


def _describe_truncation(packets: PacketSummary, declared_s: float, frame_s: float) -> str | None:
    """Return a message if the file is truncated or damaged. Often the only sign is a longer `declared_s`."""
    if not packets.is_mpeg_stream and packets.end_s + _DURATION_TOLERANCE_S + 2 * frame_s < declared_s:
        return f"cut off after {packets.end_s:.1f} s of {declared_s:.1f} s"
    return "cut off or damaged" if packets.is_damaged else None
