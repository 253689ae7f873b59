"""Open video containers with a restricted set of demuxers, and list the timestamps of their packets."""

import contextlib
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO

import av
from av.container import InputContainer

# FFmpeg selects a demuxer by content, so a playlist named .mp4 could otherwise make it open other files or URLs.
_ALLOWED_DEMUXERS = "asf,avi,flv,matroska,mov,mpeg,mpegts,mxf"
# An MP4 header describes its streams, so the frame that FFmpeg decodes by default to probe them is not needed.
_NO_PROBE_OPTIONS = {"skip_frame": "all", "probesize": "32"}

# MPEG transport and program streams declare no duration, and their clock may jump or restart at any packet.
_MPEG_STREAM_FORMATS = ("mpeg", "mpegts")
_TRANSPORT_PACKET_BYTES = (188, 192, 204)
_MAX_TAIL_PACKETS = 300  # the end of a longer group of pictures is not checked
_MAX_BACKWARD_JUMP_S = 1
_MIN_CLOCK_RESET_S = 0.1  # as in the ffmpeg command

# Added to the timestamps at each clock reset, so that they keep increasing. It exceeds the range of the 33-bit clock.
CLOCK_RESET_TICKS = 2**40


class InvalidVideoError(Exception):
    """The file's content is invalid, so a retry fails until the file changes."""


@contextlib.contextmanager
def open_video(file: IO[bytes], **options: str) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    if not file.seek(0, os.SEEK_END):
        raise InvalidVideoError("not a video: the file is empty")
    file.seek(0)
    if file.read(8)[4:] == b"ftyp":
        options |= _NO_PROBE_OPTIONS
    file.seek(0)
    try:
        container = av.open(file, "r", options={"format_whitelist": _ALLOWED_DEMUXERS, **options}, buffer_size=2**18)
    except (av.FFmpegError, EOFError) as error:
        raise InvalidVideoError(
            f"not a video that can be opened ({error.args[1]}); a recording that lost power needs repair first"
        ) from error
    with container:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream) or stream.cctx is None:
            raise InvalidVideoError("holds no video stream that can be decoded")
        yield container, stream


def read_start_times(file: IO[bytes]) -> tuple[str, str]:
    """Return the creation time and the timecode in the header of `file`. A missing one is the empty string."""
    with open_video(file) as (container, stream):
        tags = stream.metadata | container.metadata
        timecodes = (each.metadata.get("timecode") for each in container.streams)
        return tags.get("creation_time", ""), tags.get("timecode") or next(filter(None, timecodes), "")


def format_video_error(error: Exception) -> str:
    return str(error) if isinstance(error, InvalidVideoError | ValueError) else f"{type(error).__name__}: {error}"


@dataclass
class PacketSummary:
    displayed_timestamps: list[int] = field(default_factory=list)
    keyframes: list[int] = field(default_factory=list)
    count: int = 0  # video packets, including those that an edit list discards
    end_s: float = 0.0  # end time of the longest stream
    is_damaged: bool = False
    is_mpeg_stream: bool = False
    clock_resets: list[int] = field(default_factory=list)  # byte offsets of the packets at which the clock restarts
    keyframe_offsets: dict[int, int] = field(default_factory=dict)  # byte offsets by timestamp


def summarise_packets(file: IO[bytes], is_legacy: bool = False) -> PacketSummary:
    """With `is_legacy`, a backward jump of up to `_MAX_BACKWARD_JUMP_S` is not a clock reset."""
    min_reset_s = _MAX_BACKWARD_JUMP_S if is_legacy else _MIN_CLOCK_RESET_S
    return _summarise_from_header(file) or _summarise_from_content(file, min_reset_s)


class _ZeroFillReader:
    """Wraps `file`. While `is_zero_filling` is true, `read` returns zeros and fetches nothing."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size, self.is_zero_filling = file, file.seek(0, os.SEEK_END), False
        self.seek, self.tell = file.seek, file.tell

    def read(self, length: int) -> bytes:
        if not self.is_zero_filling:
            return self._file.read(length)
        length = max(0, min(length, self._size - self.tell()))
        self.seek(length, os.SEEK_CUR)
        return bytes(length)


def _summarise_from_header(file: IO[bytes]) -> PacketSummary | None:
    """Read only an MP4's header: FFmpeg reports its timestamps only with packets, so demux zero-filled ones."""
    reader = _ZeroFillReader(file)
    with open_video(reader, fflags="+noparse") as (container, stream):  # type: ignore[arg-type]
        if "mov" not in container.format.name or not 0 < stream.frames == len(stream.index_entries):
            return None  # a fragmented MP4 also stores timestamps between its packets
        reader.is_zero_filling = True
        packets = _read_packets(container, stream)
        is_complete = packets.count == stream.frames and packets.end_s + 1 > (container.duration or 0) / av.time_base
    return packets if is_complete else None


def _summarise_from_content(file: IO[bytes], min_reset_s: float) -> PacketSummary:
    size_bytes = file.seek(0, os.SEEK_END)
    with open_video(file) as (container, stream):
        if container.format.name not in _MPEG_STREAM_FORMATS:
            return _read_packets(container, stream)
        packets, tail = _read_mpeg_packets(container, stream, min_reset_s)
        is_cut_in_packet = container.format.name == "mpegts" and _has_partial_transport_packet(tail, size_bytes)
        packets.is_damaged = packets.is_damaged or is_cut_in_packet or _has_partial_last_frame(stream, tail)
        return packets


def _read_packets(container: InputContainer, stream: av.VideoStream) -> PacketSummary:
    packets, last_dts = PacketSummary(), None
    ticks_s = {other.index: float(other.time_base or 0) for other in container.streams}
    try:
        for packet in container.demux():
            if packet.pts is None:
                continue
            tick_s = ticks_s.get(packet.stream_index, 0)
            packets.end_s = max(packets.end_s, (packet.pts + (packet.duration or 0)) * tick_s)
            if packet.stream_index == stream.index:
                if _measure_backward_jump(last_dts, packet) * tick_s > _MAX_BACKWARD_JUMP_S:
                    raise InvalidVideoError(
                        "its timestamps jump backwards, as in concatenated files; remux or split it"
                    )
                last_dts = packet.dts
                _record_packet(packets, packet, packet.pts)
    except av.FFmpegError:
        packets.is_damaged = True
    return packets


def _read_mpeg_packets(
    container: InputContainer, stream: av.VideoStream, min_reset_s: float
) -> tuple[PacketSummary, list[av.Packet]]:
    """Return the summary, and the last video packets."""
    packets, tail = PacketSummary(is_mpeg_stream=True), deque[av.Packet](maxlen=_MAX_TAIL_PACKETS)
    last_dts, offset, min_reset_ticks = None, 0, min_reset_s / float(stream.time_base or 1)
    try:
        for packet in container.demux(stream):
            if packet.size:
                tail.append(packet)
            if packet.pts is None:
                continue
            if packet.pos is not None:  # FFmpeg extrapolates the timestamps of the other packets
                offset = packet.pos
                if _measure_backward_jump(last_dts, packet) > min_reset_ticks:
                    packets.clock_resets.append(offset)
            last_dts = packet.dts
            timestamp = packet.pts + len(packets.clock_resets) * CLOCK_RESET_TICKS
            _record_packet(packets, packet, timestamp)
            if packet.is_keyframe:
                packets.keyframe_offsets.setdefault(timestamp, offset)
    except av.FFmpegError:
        packets.is_damaged = True
    return packets, list(tail)


def _measure_backward_jump(last_dts: int | None, packet: av.Packet) -> int:
    return 0 if last_dts is None or packet.dts is None else last_dts - packet.dts


def _has_partial_transport_packet(tail: list[av.Packet], size_bytes: int) -> bool:
    offsets = [packet.pos for packet in tail if packet.pos is not None]
    return bool(offsets) and all((size_bytes - offsets[-1]) % length for length in _TRANSPORT_PACKET_BYTES)


def _has_partial_last_frame(stream: av.VideoStream, tail: list[av.Packet]) -> bool:
    """Decode the last packet of `tail` and its references: only the decoder can tell that a frame is incomplete."""
    last_pts = tail[-1].pts if tail else None
    keyframes = [
        number
        for number, packet in enumerate(tail)
        if packet.is_keyframe and (last_pts is None or packet.pts is None or packet.pts <= last_pts)
    ]
    if not keyframes:
        return False
    stream.cctx.thread_count, stream.cctx.options = 1, {"skip_loop_filter": "all"}
    is_partial = False
    for number, packet in enumerate([*tail[keyframes[-1] :], None], keyframes[-1]):  # None drains the decoder
        remaining_count = len(tail) - number
        # An interlaced frame can take two packets, so the last frame's `pts` becomes -1 or -2.
        stream.cctx.skip_frame = "NONREF" if remaining_count > 4 else "DEFAULT"
        if packet is not None:
            packet.pts = -remaining_count
        try:
            is_partial |= any(frame.decode_error_flags and frame.pts in (-1, -2) for frame in stream.decode(packet))
        except av.FFmpegError:
            is_partial |= remaining_count <= 1
    return is_partial


def _record_packet(packets: PacketSummary, packet: av.Packet, timestamp: int) -> None:
    packets.count += 1
    packets.is_damaged |= packet.is_corrupt
    if packet.is_keyframe:
        packets.keyframes.append(timestamp)
    if not packet.is_discard:
        packets.displayed_timestamps.append(timestamp)
