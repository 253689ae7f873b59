"""`detect.scan_fps` against the dense run, on a recording in which fish come and go."""

import pytest

import fishray
from fishray.errors import UsageError
from fishray.synthetic.scene import Scene
from fishray.video.encode import write_video
from tests.support.archives import FAST_OVERRIDES, FPS, SIZE, assert_same_tables, read_result_table, use_serial_executor

VISITS = (range(23, 38), range(111, 126))
ADAPTIVE = FAST_OVERRIDES | {"detect.scan_fps": 2, "detect.scan_trigger": 0.3}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("adaptive")
    empty, busy = (Scene(4, fish, 4, SIZE, moving_camera=False) for fish in (0, 3))
    fish_frames = {
        frame: busy.render_frame(1 + (frame - visit.start) / FPS).pixels for visit in VISITS for frame in visit
    }
    empty_frame = empty.render_frame(0).pixels
    write_video(directory / "bay.mp4", (fish_frames.get(frame, empty_frame) for frame in range(150)), SIZE, FPS)
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_serial_executor(monkeypatch)
        for name, overrides in {
            "dense": FAST_OVERRIDES,
            "adaptive": ADAPTIVE,
            "cut": ADAPTIVE | {"cluster.segment_s": 0.7},
        }.items():
            assert fishray.run(directory / "bay.mp4", directory / name, "starter", overrides=overrides).exit_status == 0
    return directory


def test_every_frame_of_a_visit_is_analysed_and_empty_frames_are_skipped(runs):
    frames = read_result_table(runs / "adaptive", "frames")

    assert {*VISITS[0], *VISITS[1]} < set(frames["frame"].to_pylist())
    assert len(frames) == read_result_table(runs / "adaptive", "videos")["frames_analysed"][0].as_py() < 80
    assert sum(frames["weight_s"].to_pylist()) == pytest.approx(15)


def test_the_counts_are_those_of_the_dense_run(runs):
    (dense,), (adaptive,) = (read_result_table(runs / name, "counts").to_pylist() for name in ("dense", "adaptive"))

    assert dense["max_n"] >= 2
    assert adaptive.pop("detect_key") != dense.pop("detect_key")
    for row in (dense, adaptive):  # Review can ask only about analysed frames.
        del row["open_questions"], row["review_priority"]
    assert adaptive == dense | {name: pytest.approx(dense[name]) for name in ("mean_count", "effort_s")}


def test_segment_edges_change_nothing(runs):
    assert_same_tables(runs / "cut", runs / "adaptive")


def test_adaptive_and_dense_results_are_never_mixed(runs):
    with pytest.raises(UsageError, match=r"detect\.scan_fps was 2"):
        fishray.run(runs / "bay.mp4", runs / "adaptive", "starter", overrides={"detect.scan_fps": None})
