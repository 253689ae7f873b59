import io
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest

from fishray.video import decode
from fishray.video.container import InvalidVideoError
from fishray.video.decode import decode_range, decode_selected
from fishray.video.index import VideoIndex, build_index, drop_second_fields
from fishray.video.scaling import FrameScaler
from tests.support.clips import (
    HEIGHT,
    WIDTH,
    decode_clip,
    index_clip,
    make_numbered_image,
    read_frame_number,
    write_clip,
)

B_FRAMES = "bframes=3:b-adapt=0"
OPEN_GOP = {"x264-params": f"open-gop=1:{B_FRAMES}"}
HEVC = {"codec": "libx265", "options": {"x265-params": f"log-level=none:keyint=12:scenecut=0:{B_FRAMES}"}}


def add_telemetry(container, _):
    stream, packet = container.add_data_stream("bin_data"), av.Packet(b"GPS5" * 20)
    packet.stream, packet.pts, packet.dts, packet.time_base = stream, 0, 0, Fraction(1, 30)
    stream.time_base = packet.time_base
    container.mux(packet)


CLIP_OPTIONS = {
    "closed.mp4": {"options": {"x264-params": B_FRAMES}},
    "open.mp4": {"options": OPEN_GOP},
    "open.mkv": {"options": OPEN_GOP},
    "open.mov": {"options": OPEN_GOP},
    "open.m2ts": {"options": OPEN_GOP},
    "interlaced.mts": {"options": {"x264-params": f"interlaced=1:{B_FRAMES}"}},
    "hevc10.mp4": HEVC | {"pixel_format": "yuv420p10le"},
    "hevc.mkv": HEVC,
    "h264.avi": {"options": {"x264-params": B_FRAMES}},
    "open.avi": {"options": OPEN_GOP},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2"}},
    "mjpeg.avi": {"codec": "mjpeg", "pixel_format": "yuvj420p"},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": {"bf": "2", "sc_threshold": "1000000000"}},
    "vp9.webm": {"codec": "libvpx-vp9"},
    "fragmented.mp4": {"muxing": {"movflags": "frag_keyframe"}},
    "indexed-fragments.mp4": {"muxing": {"movflags": "frag_keyframe+empty_moov+default_base_moof+global_sidx"}},
    "data.ts": {"prepare": add_telemetry},
    "timecode.mp4": {"prepare": lambda container, _: container.metadata.update(timecode="10:00:00:00")},
    "late.mp4": {"ticks": range(90, 150)},
    "variable.mp4": {"ticks": [*range(30), *range(30, 120, 3)]},
}


@pytest.mark.parametrize("name", CLIP_OPTIONS)
def test_any_range_gives_exactly_its_frames(tmp_path, name):
    path = write_clip(tmp_path / name, **CLIP_OPTIONS[name])
    index, ticks = index_clip(path), np.array(CLIP_OPTIONS[name].get("ticks", range(60)))

    assert index.fault is None
    np.testing.assert_allclose(index.get_times_s(np.arange(60)), (ticks - ticks[0]) / 30, atol=1e-3)
    all_images = decode_clip(path, index)
    assert {frame: read_frame_number(image) for frame, image in all_images.items()} == {n: n for n in range(60)}
    with av.open(str(path)) as container:
        assert [read_frame_number(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)] == list(
            range(60)
        )
    for start in range(60):
        stop = min(start + 5, 60)
        range_images = decode_clip(path, index, start, stop)
        assert list(range_images) == list(range(start, stop))
        assert all(np.array_equal(image, all_images[frame]) for frame, image in range_images.items())


LAYERED = {"codec": "libx265", "options": {"x265-params": "log-level=none:keyint=24:scenecut=0:temporal-layers=3"}}
SPARSE_CLIP_OPTIONS = CLIP_OPTIONS | {
    "layered.mp4": LAYERED,
    "refreshed.mp4": {"options": {"x264-params": "intra-refresh=1:bframes=0"}},
    "trimmed.mp4": {"ticks": range(-5, 60)},
}


def decode_selected_images(path, index, selected, threads=1):
    scale = FrameScaler(index, (index.width, index.height))
    with path.open("rb") as file:
        return {n: frame and scale(frame) for n, frame in decode_selected(file, index, np.array(selected), threads)}


@pytest.mark.parametrize("name", SPARSE_CLIP_OPTIONS)
def test_selected_frames_have_the_pixels_of_a_full_decode(tmp_path, name):
    path, rng = write_clip(tmp_path / name, **SPARSE_CLIP_OPTIONS[name]), np.random.default_rng(0)
    index = index_clip(path)
    all_images = decode_clip(path, index)

    for count in (2, 2, 2, 3, 3, 3, 5, 5, 8, 12, 30, 59):
        selected = np.sort(rng.choice(60, count, replace=False)).tolist()
        images = decode_selected_images(path, index, selected, threads=1 + count % 2)
        assert list(images) == selected
        assert [read_frame_number(images[frame]) for frame in selected] == [
            read_frame_number(all_images[frame]) for frame in selected
        ]
        assert name == "refreshed.mp4" or all(np.array_equal(images[frame], all_images[frame]) for frame in selected)


@pytest.mark.parametrize("name", ["closed.mp4", "open.mp4", "open.m2ts", "hevc10.mp4", "mjpeg.avi", "vp9.webm"])
def test_frames_that_no_selected_frame_references_are_not_decoded(tmp_path, monkeypatch, name):
    def count_frames(*arguments):
        frames = decode_intact(*arguments)
        decoded.extend(frames)
        return frames

    path, decoded, decode_intact = write_clip(tmp_path / name, **CLIP_OPTIONS[name]), [], decode._decode_intact_frames
    monkeypatch.setattr(decode, "_decode_intact_frames", count_frames)
    monkeypatch.setattr(decode, "decode_range", None)

    assert list(decode_selected_images(path, index_clip(path), [0, 24, 53])) == [0, 24, 53]
    assert len(decoded) <= 8


def test_a_damaged_reference_frame_is_reported(tmp_path):
    path = write_clip(tmp_path / "a.mp4", options={"bf": "0"})
    with av.open(str(path)) as container:
        packet = list(container.demux(video=0))[15]
    with path.open("r+b") as file:
        file.seek(packet.pos)
        file.write(bytes(packet.size))

    images = decode_selected_images(path, index_clip(path), [3, 20, 30])

    assert [frame for frame, image in images.items() if image is None] == [15]
    assert list(images) == [3, 15, 20, 30]


def test_intra_refresh_loses_no_frame(tmp_path):
    path = write_clip(tmp_path / "refreshed.mp4", options={"x264-params": "intra-refresh=1:bframes=0"})
    index = index_clip(path)

    assert [read_frame_number(decode_clip(path, index, frame, frame + 1)[frame]) for frame in range(60)] == list(
        range(60)
    )


def test_frames_that_an_edit_list_hides_are_not_numbered(tmp_path):
    path = write_clip(tmp_path / "trimmed.mp4", ticks=range(-5, 55))

    images = decode_clip(path, index_clip(path))

    assert {frame: read_frame_number(image) for frame, image in images.items()} == {n: n + 5 for n in range(55)}


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_rotation_is_applied_as_players_do(tmp_path, degrees):
    path = write_clip(tmp_path / "turned.mp4", prepare=lambda _, stream: stream.set_display_rotation(degrees))
    index = index_clip(path)

    reference = cv2.VideoCapture(str(path)).read()[1][..., ::-1]

    assert (index.height, index.width) == reference.shape[:2]
    assert np.abs(decode_clip(path, index)[0].astype(int) - reference).mean() < 1
    assert np.abs(reference.astype(int) - np.rot90(make_numbered_image(0), degrees // 90)).mean() < 3


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {}),
        ("libx264", {"x264-params": "slices=4"}),
        ("libx264", {"x264-params": "interlaced=1"}),
        ("libx265", {"x265-params": "log-level=none"}),
    ],
)
def test_a_large_first_frame_gives_the_display_size_and_no_frame_is_lost(tmp_path, name, codec, options):
    rng, is_rotated = np.random.default_rng(0), name != "a.ts"
    with av.open(path := tmp_path / name, "w") as container:
        stream = container.add_stream(codec, 30, {"crf": "5", "preset": "ultrafast"} | options)
        stream.cctx.width, stream.cctx.height, stream.cctx.sample_aspect_ratio = 320, 180, Fraction(3, 2)
        stream.set_display_rotation(90 * is_rotated)
        for _ in range(5):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rng.integers(0, 256, (180, 320, 3), np.uint8))))
        container.mux(stream.encode())

    index = index_clip(path)

    assert path.stat().st_size > 100_000
    assert (index.width, index.height, index.quarter_turns) == ((180, 480, 1) if is_rotated else (480, 180, 0))
    assert list(decode_clip(path, index)) == list(range(5))


@pytest.mark.parametrize("layout", ["yuv420p", "yuvj422p", "yuv444p", "yuv420p10le", "gray", "rgb24"])
@pytest.mark.parametrize("size", [(64, 35), (66, 36), (72, 40), (80, 48), (63, 33), (16, 2)])
def test_a_frame_of_any_size_and_layout_keeps_its_colours(layout, size):
    scale = FrameScaler(VideoIndex(np.zeros(1), np.zeros(1), 1, 1, *size, 0, None), size)
    frames = [av.VideoFrame.solid(*size, colour, "rgb24").reformat(format=layout) for colour in ("teal", "orange")]

    images = [scale(frame) for frame in frames]

    for image, frame in zip(images, frames, strict=True):
        np.testing.assert_allclose(image, frame.to_ndarray(format="rgb24"), atol=4)


def test_a_change_of_size_midway_keeps_the_first_size(tmp_path):
    def set_double_size(_, stream):
        stream.cctx.width, stream.cctx.height = 2 * WIDTH, 2 * HEIGHT

    halves = [
        write_clip(tmp_path / "1.ts", ticks=range(9, 25), options={"bf": "0"}),
        write_clip(tmp_path / "2.ts", ticks=range(25, 41), options={"bf": "0"}, prepare=set_double_size),
    ]
    (path := tmp_path / "both.ts").write_bytes(b"".join(half.read_bytes() for half in halves))
    index = index_clip(path)

    images = decode_clip(path, index)

    assert [read_frame_number(image) for image in images.values()] == [*range(16), *range(16)]
    assert {image.shape for image in images.values()} == {(HEIGHT, WIDTH, 3)}
    np.testing.assert_allclose(index.get_times_s(np.arange(32)), np.arange(32) / 30, atol=1e-3)


def test_an_interlaced_frame_shows_one_field(tmp_path, monkeypatch):
    combed = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
    combed[::2] = 200
    monkeypatch.setattr("tests.support.clips.make_numbered_image", lambda _: combed)
    path = write_clip(tmp_path / "a.mts", frames=5, options={"x264-params": "interlaced=1"})

    assert np.abs(decode_clip(path, index_clip(path))[2].astype(int) - 200).max() < 10


def test_fields_stored_apart_count_as_one_frame():
    assert drop_second_fields(np.array([0, 5, 10, 20, 25, 30, 35]), 10).tolist() == [0, 10, 20, 30]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.mts"])
def test_an_io_error_is_never_reported_as_a_damaged_file(tmp_path, name):
    class Failing(io.BytesIO):
        def read(self, length):
            self.reads_left -= 1
            if self.reads_left < 0:
                raise ConnectionResetError("gone")
            return super().read(min(length, 700))

    path = write_clip(tmp_path / name)
    results = set()
    for reads in (0, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 9999):
        file = Failing(path.read_bytes())
        file.reads_left = reads
        try:
            index = build_index(file)
            results.add((index.fault, len(list(decode_range(file, index, 0, 60)))))
        except ConnectionResetError:
            results.add("raised")

    assert results == {"raised", (None, 60)}


def test_the_sample_aspect_ratio_is_applied(tmp_path):
    def set_wide_pixels(_, stream):
        stream.cctx.sample_aspect_ratio = Fraction(3, 2)

    index = index_clip(write_clip(tmp_path / "wide.mp4", prepare=set_wide_pixels))

    assert (index.width, index.height) == (WIDTH * 3 // 2, HEIGHT)


@pytest.mark.parametrize("name", ["sound.mp4", "sound.mkv", "sound.mts"])
def test_audio_longer_than_the_video_is_not_an_error(tmp_path, name):
    def add_sound(container, _):
        stream = container.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4 * 8000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 8000, 0
        container.mux(stream.encode(silence) + stream.encode())

    index = index_clip(write_clip(tmp_path / name, prepare=add_sound))

    assert (index.fault, len(index.timestamps)) == (None, 60)


@pytest.mark.parametrize(("name", "muxing"), [("a.mkv", {}), ("a.mp4", {"movflags": "faststart"}), ("a.avi", {})])
def test_a_truncated_file_is_reported_and_keeps_its_first_frames(tmp_path, name, muxing):
    path = write_clip(tmp_path / name, frames=240, muxing=muxing)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])

    index = index_clip(path)

    assert "cut off" in index.fault
    assert [read_frame_number(image) for image in decode_clip(path, index, 0, 20).values()] == list(range(20))


@pytest.mark.parametrize("content", [b"", b"not a video" * 500, b"ffconcat version 1.0\nfile other.mp4\n"])
def test_other_content_is_an_invalid_video(tmp_path, monkeypatch, content):
    monkeypatch.chdir(tmp_path)
    write_clip(tmp_path / "other.mp4")
    (tmp_path / "a.mp4").write_bytes(content)

    with pytest.raises(InvalidVideoError, match="not a video"):
        index_clip(tmp_path / "a.mp4")


def test_a_backward_jump_outside_an_mpeg_stream_is_rejected(tmp_path):
    path = write_clip(tmp_path / "a.flv")
    content = path.read_bytes()
    path.write_bytes(content + content[13:])  # without the second file header

    with pytest.raises(InvalidVideoError, match="timestamps jump backwards"):
        index_clip(path)


def test_frames_past_the_size_limit_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("fishray.video.index.MAX_FRAME_PIXELS", WIDTH * HEIGHT - 1)

    with pytest.raises(InvalidVideoError, match="128×64 are past the limit"):
        index_clip(write_clip(tmp_path / "a.mp4"))


@pytest.mark.parametrize("name", ["tagged.mp4", "tagged.avi"])
def test_a_tag_in_another_encoding_does_not_stop_a_video(tmp_path, name):
    path = write_clip(tmp_path / name, prepare=lambda container, _: container.metadata.update(title="Recif sud"))
    content = path.read_bytes()
    assert b"Recif" in content
    path.write_bytes(content.replace(b"Recif", "Récif".encode("latin-1")))

    assert len(decode_clip(path, index_clip(path))) == 60
