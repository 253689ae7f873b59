"""Runs on unusual video files, and on results that a release stored for them."""

import os
import platform
import shutil

import cv2
import numpy as np
import pytest

import fishray
from fishray.detector.postprocess import Letterbox
from fishray.pipeline import plan
from fishray.results.frame_reader import FrameReader
from fishray.results.store import Results
from fishray.results.videos import read_videos
from fishray.synthetic.scene import Scene
from fishray.video.encode import encode_image, write_video
from tests.support.archives import get_file_mtimes, use_serial_executor
from tests.support.clips import (
    decode_clip,
    index_clip,
    make_numbered_image,
    read_frame_number,
    write_clip,
    write_clip_with_leading_frames,
)

OVERRIDES = {"detect.image_size": 64, "detect.fps": 1}


@pytest.fixture(autouse=True)
def serial_executor(monkeypatch):
    use_serial_executor(monkeypatch)


def read_second_frames(directory):
    """Return frame 1 of each video, as render, review and dataset read it."""
    results = Results(directory)
    return {video.video_id: next(FrameReader(results, video).iter_frames(1, 2))[1] for video in read_videos(results)}


def test_unusual_files_have_the_right_status_and_effort(tmp_path):
    videos, results = tmp_path / os.fsdecode(b"plong\xe9e"), tmp_path / "results"
    write_clip(videos / "jump.mts", ticks=[*range(60), *range(108_000, 108_060)])
    write_clip(videos / "matrix.mp4", options={"x264-params": "colormatrix=bt2020c"})
    write_clip(videos / os.fsdecode(b"r\xe9cif.mp4"))
    (videos / "reset.mts").write_bytes(write_clip(tmp_path / "part.mts").read_bytes() * 2)
    for name, codec in {"cut.mts": "libx264", "cut.mpg": "mpeg2video"}.items():
        content = write_clip(videos / name, 200, codec).read_bytes()
        (videos / name).write_bytes(content[: len(content) // 2 + 1])
    (videos / "frames").mkdir()
    for number in range(3):
        image = encode_image(make_numbered_image(number), "jpeg", 90)
        (videos / "frames" / os.fsdecode(b"\xe9t\xe9%d.jpg" % number)).write_bytes(image)

    fishray.run(videos, results, "starter", overrides=OVERRIDES | {"archive.folder_fps": 1})

    rows = {video.video_id: video for video in read_videos(Results(results))}
    assert [rows[name].status for name in ("jump.mts", "matrix.mp4", r"r\udce9cif.mp4", "frames")] == ["ok"] * 4
    assert [rows[name].status for name in ("cut.mts", "cut.mpg")] == ["partial"] * 2
    efforts = fishray.query(results, "SELECT effort_s FROM counts WHERE deployment SIMILAR TO '(jump|reset).*'")
    assert efforts["effort_s"].to_pylist() == pytest.approx([4, 4])
    assert {read_frame_number(image) for image in read_second_frames(results).values()} == {1}
    assert fishray.run(videos, results).last_run.videos == {}


def test_a_release_s_videos_keep_their_frame_numbers_and_orientation(tmp_path, monkeypatch):
    def assert_legacy_frames(directory, names):
        frames = read_second_frames(directory)
        for name, original in names.items():
            np.testing.assert_array_equal(frames[name], legacy_frames[original])

    videos, results, names = tmp_path / "videos", tmp_path / "results", {"a.mp4": "a.mp4", "b.ts": "b.ts"}
    write_clip(videos / "a.mp4", prepare=lambda _, stream: stream.set_display_rotation(0, hflip=True))
    write_clip_with_leading_frames(videos / "b.ts")
    with monkeypatch.context() as release:
        release.setattr(plan, "INDEX_VERSION", None)
        fishray.run(videos, results, "starter", overrides=OVERRIDES)
    legacy_frames, mtimes = read_second_frames(results), get_file_mtimes(results / "detections")
    for name in names:
        assert not np.array_equal(legacy_frames[name], decode_clip(videos / name, index_clip(videos / name))[1])

    shutil.rmtree(results / "_work/indexes")
    (videos / "a.mp4").rename(videos / "c.mp4")
    write_clip(videos / "new.mp4", 5, prepare=lambda _, stream: stream.set_display_rotation(0, hflip=True))
    fishray.run(videos, results)
    names["c.mp4"] = names.pop("a.mp4")
    assert_legacy_frames(results, names)
    assert mtimes.items() & get_file_mtimes(results / "detections").items()
    assert np.abs(read_second_frames(results)["new.mp4"] - make_numbered_image(1)[:, ::-1].astype(int)).mean() < 3

    with (videos / "b.ts").open("ab") as file:
        file.write(b"\x47\x1f\xff\x10" + bytes(184))  # a null packet: the file has grown
    fishray.run(videos, results, overrides={"detect.fps": 2}, redo=True)
    assert_legacy_frames(results, names)

    fishray.remove(results, ["c.mp4"])
    fishray.run(videos, tmp_path / "trial", from_results=results)
    assert_legacy_frames(tmp_path / "trial", names)
    fishray.run(videos, results)
    assert_legacy_frames(results, names)


def test_only_float32_scales_large_frames_exactly_as_opencv_does(tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    size, inputs, pad_images = (1536, 864), [], Letterbox.pad_images
    write_video(path := tmp_path / "clip.mp4", [Scene(1, 5, 2, size=size).render_frame(1).pixels] * 2, size, 10)
    monkeypatch.setattr(
        Letterbox, "pad_images", lambda self, images: inputs.append(images[0]) or pad_images(self, images)
    )

    for precision in ("float32", "auto"):
        fishray.run(path, tmp_path / precision, "starter", overrides={"detect.precision": precision})

    expected = cv2.resize(cv2.VideoCapture(str(path)).read()[1], (512, 288))[..., ::-1].astype(int)
    exact_error, default_error = (np.abs(image - expected).mean() for image in inputs)
    assert exact_error == 0 or platform.machine() != "x86_64"
    assert 0 < default_error < 1.5
