"""Small video files in which each frame encodes its own number as a bar code."""

from fractions import Fraction

import av
import numpy as np

from fishray.video.decode import decode_range
from fishray.video.index import build_index
from fishray.video.scaling import FrameScaler

WIDTH, HEIGHT = 128, 64


def make_numbered_image(number):
    bits = (number >> np.arange(8)) & 1
    image = np.full((HEIGHT, WIDTH, 3), 128, np.uint8)
    image[: HEIGHT // 2] = np.repeat(30 + 200 * bits, WIDTH // 8)[:, None]
    return image


def read_frame_number(image):
    return int(((image[HEIGHT // 4, WIDTH // 16 :: WIDTH // 8, 1] > 128) << np.arange(8)).sum())


def write_clip(
    path, frames=60, codec="libx264", options=None, pixel_format="yuv420p", ticks=None, prepare=None, muxing=None
):
    """Write a clip at 30 fps. `ticks` overrides each frame's timestamp, in units of 1/30 s."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=muxing) as container:
        no_scene_cuts = {"sc_threshold": "0"} if codec in ("libx264", "mpeg4") else {}
        stream = container.add_stream(codec, 30, {"g": "12", **no_scene_cuts, **(options or {})})
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = WIDTH, HEIGHT, pixel_format
        if prepare:
            prepare(container, stream)
        for number, tick in enumerate(ticks or range(frames)):
            frame = av.VideoFrame.from_ndarray(make_numbered_image(number), "rgb24")
            frame.pts, frame.time_base = tick, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_clip_with_leading_frames(path, is_closed=True):
    """Write MPEG-2 that starts at an open group of pictures, whose two B-frames precede its keyframe.

    If `is_closed`, the group's header says that they need no earlier frame, so that FFmpeg decodes them.
    """
    options = {"bf": "2", "sc_threshold": "1000000000"}
    source = write_clip(path.with_suffix(".nut"), codec="mpeg2video", options=options)
    with av.open(str(source)) as reader, av.open(str(path), "w") as writer:
        stream = writer.add_stream_from_template(reader.streams.video[0])
        packets = [packet for packet in reader.demux(video=0) if packet.size]
        first = [number for number, packet in enumerate(packets) if packet.is_keyframe][1]
        content = bytearray(packets[first])
        content[content.index(b"\0\0\1\xb8") + 7] |= 0x40 * is_closed  # the `closed_gop` bit
        packets[first].update(bytes(content))
        for packet in packets[first:]:
            packet.stream = stream
            writer.mux(packet)
    source.unlink()
    return path


def index_clip(path):
    with path.open("rb") as file:
        return build_index(file)


def decode_clip(path, index, start=0, stop=None):
    scale = FrameScaler(index, (index.width, index.height))
    with path.open("rb") as file:
        decoded = decode_range(file, index, start, stop or len(index.timestamps))
        return {number: scale(frame) for number, frame in decoded}
