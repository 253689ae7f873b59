"""Frame numbers, times and pixels of unusual files agree with what FFmpeg decodes and displays."""

import av
import numpy as np
import pytest

from fishray.video.decode import decode_selected
from fishray.video.index import VideoIndex, build_index
from fishray.video.scaling import FrameScaler
from tests.support.clips import (
    HEIGHT,
    WIDTH,
    decode_clip,
    index_clip,
    make_numbered_image,
    read_frame_number,
    write_clip,
    write_clip_with_leading_frames,
)

MPEG2 = {"codec": "mpeg2video", "options": {"bf": "2", "sc_threshold": "1000000000", "qmax": "2"}}
STREAM_OPTIONS = {
    "a.ts": {"options": {"x264-params": "bframes=3:b-adapt=0"}},
    "a.m2ts": {"options": {"x264-params": "interlaced=1:bframes=0"}},
    "mpeg2.ts": MPEG2,
    "a.mpg": MPEG2,
}
HOUR_TICKS, WRAP_TICKS = 30 * 3600, 2**33 // 3000


@pytest.fixture
def large_frames(monkeypatch):
    """Add noise. A program stream has one timestamp per 2 kB, and FFmpeg guesses those of smaller frames."""

    def make_noisy_image(number):
        image = make_numbered_image(number)
        image[HEIGHT // 2 :] = rng.integers(0, 256, (HEIGHT // 2, WIDTH, 3))
        return image

    rng = np.random.default_rng(0)
    monkeypatch.setattr("tests.support.clips.make_numbered_image", make_noisy_image)


def decode_with_ffmpeg(path):
    with av.open(str(path)) as container:
        return [read_frame_number(frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def assert_random_access(path, index, expected):
    """`expected` has the bar code of each frame."""
    scaler, frame_count = FrameScaler(index, (WIDTH, HEIGHT)), len(expected)
    assert [read_frame_number(image) for image in decode_clip(path, index).values()] == expected
    for start in range(0, frame_count - 3, 7):
        images = decode_clip(path, index, start, start + 3)
        assert [read_frame_number(image) for image in images.values()] == expected[start : start + 3]
        with path.open("rb") as file:
            frames = decode_selected(file, index, np.arange(start, frame_count, 17))
            assert [read_frame_number(scaler(frame)) for _, frame in frames] == expected[start::17]


def assert_continuous_times(index, frame_count):
    np.testing.assert_allclose(index.get_times_s(np.arange(frame_count)), np.arange(frame_count) / 30, atol=1e-3)
    assert index.duration_s == pytest.approx(frame_count / 30, abs=1e-3)


@pytest.mark.parametrize("name", STREAM_OPTIONS)
@pytest.mark.parametrize(
    "starts",
    [(0, HOUR_TICKS), (0, 0, 0), (HOUR_TICKS, 0), (30, 55), (300, HOUR_TICKS, 600)],
    ids=["forward", "restarts", "back-an-hour", "overlap", "both"],
)
@pytest.mark.usefixtures("large_frames")
def test_joined_streams_have_every_frame_and_continuous_times(tmp_path, name, starts):
    lengths = [40 + part for part in range(len(starts))]  # unequal, so that the parts' bar codes differ
    parts = [
        write_clip(tmp_path / name, ticks=range(start, start + length), **STREAM_OPTIONS[name]).read_bytes()
        for start, length in zip(starts, lengths, strict=True)
    ]
    (path := tmp_path / name).write_bytes(b"".join(parts))

    index = index_clip(path)

    assert_continuous_times(index, sum(lengths))
    assert_random_access(path, index, [number for length in lengths for number in range(length)])
    assert index.fault is None or "its clock jumps at 1.3 s" in index.fault


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts", "mpeg2.ts"])
@pytest.mark.parametrize(
    "ticks",
    [[*range(29), *range(HOUR_TICKS, HOUR_TICKS + 31)], range(WRAP_TICKS - 40, WRAP_TICKS + 20)],
    ids=["jump", "wrap"],
)
def test_a_jump_or_wrap_inside_a_group_of_pictures_takes_no_time(tmp_path, name, ticks):
    path = write_clip(tmp_path / name, ticks=ticks, **STREAM_OPTIONS[name])

    index = index_clip(path)

    assert index.fault is None
    assert_continuous_times(index, 60)
    assert_random_access(path, index, list(range(60)))


@pytest.mark.parametrize(
    ("name", "ticks"),
    [("dropped.ts", [*range(20), *range(200, 220)]), ("paused.mkv", [*range(20), *range(900, 920)])],
)
def test_a_gap_that_ffmpeg_keeps_is_time(tmp_path, name, ticks):
    index = index_clip(write_clip(tmp_path / name, ticks=ticks))

    np.testing.assert_allclose(index.get_times_s(np.arange(40)), np.array(ticks) / 30, atol=1e-3)


@pytest.mark.parametrize("name", ["a.ts", "a.m2ts", "a.mkv"])
def test_decodable_leading_frames_are_numbered(tmp_path, name):
    path = write_clip_with_leading_frames(tmp_path / name)

    index = index_clip(path)

    assert index.timestamps[1] < index.keyframes[0]
    assert_random_access(path, index, decode_with_ffmpeg(path))
    with path.open("rb") as file:
        assert_random_access(path, build_index(file, None), decode_with_ffmpeg(path)[2:])


def test_the_leading_frames_of_an_open_group_are_not_numbered(tmp_path):
    path = write_clip_with_leading_frames(tmp_path / "a.ts", is_closed=False)

    index = index_clip(path)

    assert index.timestamps[0] == index.keyframes[0]
    assert_random_access(path, index, decode_with_ffmpeg(path))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("flip", [None, "hflip", "vflip"])
def test_each_orientation_is_applied(tmp_path, name, degrees, flip):
    flips = {flip: True} if flip else {}
    path = write_clip(tmp_path / name, 2, prepare=lambda _, stream: stream.set_display_rotation(degrees, **flips))
    expected = np.flip(np.rot90(make_numbered_image(1), degrees // 90), {None: (), "hflip": 1, "vflip": 0}[flip])

    image = decode_clip(path, index_clip(path))[1]

    assert image.shape == expected.shape
    assert np.abs(image.astype(int) - expected).mean() < 3


@pytest.mark.parametrize("matrix", ["bt2020c", "YCgCo", "smpte2085", "chroma-derived-nc", "chroma-derived-c", "ICtCp"])
def test_a_file_with_an_unusual_colour_matrix_is_decoded(tmp_path, matrix):
    path = write_clip(tmp_path / "a.mp4", 5, options={"x264-params": f"colormatrix={matrix}"})
    with av.open(str(path)) as container:
        assert next(container.decode(video=0)).colorspace >= 8

    assert [read_frame_number(image) for image in decode_clip(path, index_clip(path)).values()] == list(range(5))


@pytest.mark.parametrize(("layout", "width"), [("yuv420p", 64), ("yuv420p", 66), ("yuv420p10le", 192)])
def test_every_colour_tag_is_converted(layout, width):
    def convert(**tags):
        frame = av.VideoFrame.solid(width, 32, "teal", "rgb24").reformat(format=layout)
        for name, value in ({"colorspace": 2} | tags).items():
            setattr(frame, name, value)
        return FrameScaler(VideoIndex(np.zeros(1), np.zeros(1), 1, 1, width, 32, 0, None), (64, 32))(frame)

    untagged, bt2020 = convert(), convert(colorspace=9)

    assert not np.array_equal(untagged, bt2020)
    np.testing.assert_array_equal(convert(colorspace=10), bt2020)
    for matrix in (3, 8, *range(11, 19)):
        np.testing.assert_array_equal(convert(colorspace=matrix), untagged)
    for value in range(23):
        np.testing.assert_array_equal(convert(color_primaries=value, color_trc=min(value, 18)), untagged)


@pytest.mark.parametrize("name", STREAM_OPTIONS)
@pytest.mark.usefixtures("large_frames")
def test_the_index_reports_each_cut_that_a_full_decode_finds(tmp_path, name):
    path, rng = write_clip(tmp_path / name, 40, **STREAM_OPTIONS[name]), np.random.default_rng(0)
    content, packet_bytes = path.read_bytes(), {"a.m2ts": 192, "a.mpg": 2048}.get(name, 188)
    assert index_clip(path).fault is None
    damaged_count = 0

    for size in rng.integers(len(content) // 4, len(content) - 4096, 12).tolist():
        for cut_size in (size, size - size % packet_bytes):
            path.write_bytes(content[:cut_size])
            index = index_clip(path)
            is_damaged = len(decode_clip(path, index)) < len(index.timestamps)
            damaged_count += is_damaged
            assert index.fault or not (is_damaged or cut_size % packet_bytes), cut_size

    assert damaged_count > 12
