"""Long and large videos from short real clips. Each clip is encoded once, and its packets are repeated."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np


@dataclass(frozen=True)
class Encoding:
    size: tuple[int, int] = (1920, 1080)
    fps: int = 30
    codec: str = "libx264"
    layout: str = "yuv420p"


def iter_clip_frames(clip: Path) -> Iterator[np.ndarray]:
    """Cycle RGB frames forwards and backwards, so that motion stays continuous."""
    with av.open(clip) as container:
        images = [frame.to_ndarray(format="rgb24") for frame in itertools.islice(container.decode(video=0), 300)]
    return itertools.cycle(images + images[-2:0:-1])


def encode_video(path: Path, images: Iterable[np.ndarray], encoding: Encoding) -> Path:
    """Encode with one keyframe per second, as cameras do. An existing file is kept."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"crf": "20", "preset": "veryfast", "g": str(encoding.fps)}
    if encoding.codec == "libx265":
        options["x265-params"] = "log-level=none:open-gop=0"
    with av.open(temporary_path := path.with_suffix(".draft"), "w", "mp4") as container:
        stream = container.add_stream(encoding.codec, encoding.fps, options)
        (stream.cctx.width, stream.cctx.height), stream.cctx.pix_fmt = encoding.size, encoding.layout
        for image in images:
            scaled = cv2.resize(image, encoding.size, interpolation=cv2.INTER_CUBIC)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scaled, "rgb24")))
        container.mux(stream.encode())
    return temporary_path.rename(path)


def concatenate_videos(path: Path, pieces: Sequence[Path]) -> Path:
    """One video of pieces that have the same encoding."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as joined, av.open(pieces[0]) as first:
        joined.metadata["title"] = path.name  # gives each copy its own content hash
        stream, offset_s = joined.add_stream_from_template(first.streams.video[0]), Fraction(0)
        for piece in pieces:
            with av.open(piece) as container:
                source = container.streams.video[0]
                shift = round(offset_s / source.time_base)
                for packet in filter(lambda packet: packet.size, container.demux(source)):
                    packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                    joined.mux(packet)
                offset_s += source.frames / source.guessed_rate
    return path


def write_repeated_videos(
    clip: Path, directory: Path, encoding: Encoding, piece_frames: int, pieces: int, files: int = 1
) -> Path:
    """A directory of `files` videos, each of `pieces` times the clip's first `piece_frames`."""
    name = f"{clip.stem}-{encoding.size[1]}p{encoding.fps}-{encoding.codec}-{piece_frames}"
    piece = encode_video(directory / f"{name}.mp4", itertools.islice(iter_clip_frames(clip), piece_frames), encoding)
    videos = directory / f"{name}x{pieces}x{files}"
    for index in range(files):
        if not (path := videos / f"video {index}.mp4").exists():
            concatenate_videos(path, [piece] * pieces)
    return videos
