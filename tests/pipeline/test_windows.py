"""Detection skips the cameras and times that the sheet does not count."""

import shutil

import pytest

import fishray
from fishray.synthetic.api import record_scene
from fishray.synthetic.scene import Scene
from tests.support.archives import FAST_OVERRIDES, SIZE, assert_same_tables, read_result_table, use_serial_executor

FPS, CHAPTER_FRAMES = 2, 30
HEADER = "deployment,path,camera,counted,start_s,end_s\n"


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Two cameras, each with three chapters of 15 s."""
    directory = tmp_path_factory.mktemp("stereo")
    for seed, camera in enumerate(("left", "right")):
        chapters = [directory / camera / f"GX0{chapter}0001.MP4" for chapter in (1, 2, 3)]
        record_scene(Scene(seed, fish_count=4, duration_s=45, size=SIZE), chapters, CHAPTER_FRAMES, FPS)
    return directory


@pytest.fixture(autouse=True)
def serial_executor(monkeypatch):
    use_serial_executor(monkeypatch)


def write_sheet(path, start_s, end_s, counted="left"):
    rows = (f"reef,{name},{name},{name == counted},{start_s},{end_s}\n" for name in ("left", "right"))
    path.write_text(HEADER + "".join(rows))
    return {"count.deployments": str(path)}


@pytest.fixture(scope="module")
def windowed(archive, tmp_path_factory):
    directory = tmp_path_factory.mktemp("windowed")
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_serial_executor(monkeypatch)
        overrides = FAST_OVERRIDES | write_sheet(directory / "sheet.csv", 22, 28)
        return fishray.run(archive, directory / "results", "starter", overrides=overrides)


@pytest.fixture
def results(windowed, tmp_path):
    return shutil.copytree(windowed.folder, tmp_path / "results")


def count_detected_frames(summary):
    return sum(summary.last_run.frames_by_backend.values())


def test_only_the_window_of_the_counted_camera_is_detected(windowed):
    assert [(video.status, video.analysed_start_s, video.analysed_end_s) for video in windowed.videos] == [
        ("skipped", None, None),
        ("ok", 2, None),
        ("ok", None, 3),
        *[("skipped", None, None)] * 3,
    ]
    assert (windowed.exit_status, count_detected_frames(windowed)) == (0, 16 * FPS)
    assert [(row["effort_s"], row["complete"]) for row in windowed.counts] == [(6, True)]


def test_the_counts_and_later_the_tables_equal_those_of_detecting_everything(archive, windowed, results, tmp_path):
    overrides = FAST_OVERRIDES | write_sheet(tmp_path / "sheet.csv", 22, 28) | {"archive.skip_uncounted": False}
    complete = fishray.run(archive, tmp_path / "complete", "starter", overrides=overrides)
    for column in ("max_n", "mean_count", "track_count", "max_n_frame"):
        assert windowed.counts[0][column] == complete.counts[0][column] > 0

    extended = fishray.run(None, results, overrides=overrides)

    assert count_detected_frames(extended) == count_detected_frames(complete) - count_detected_frames(windowed)
    assert_same_tables(results, tmp_path / "complete")


def test_a_repeated_run_detects_nothing(results):
    assert fishray.run(None, results).last_run.videos == {}


def test_a_changed_sheet_is_pending_until_the_next_run_detects_what_it_adds(results, tmp_path):
    detection_count = len(read_result_table(results, "detections"))

    pending = fishray.track(results, overrides=write_sheet(tmp_path / "sheet.csv", 0, 4, counted="right"))

    assert [video.video_id for video in pending.videos if video.is_pending] == ["right/GX010001.MP4"]
    assert (pending.exit_status, pending.counts[0]["max_n"]) == (3, None)
    assert fishray.dry_run(None, results).frames == 9 * FPS

    finished = fishray.run(None, results)

    assert (finished.exit_status, count_detected_frames(finished)) == (0, 9 * FPS)
    assert finished.counts[0]["complete"]
    assert len(read_result_table(results, "detections")) > detection_count


def test_a_longer_window_is_incomplete_until_it_is_detected(results, tmp_path):
    pending = fishray.track(results, overrides=write_sheet(tmp_path / "sheet.csv", 22, 36))
    assert ([video.update_status for video in pending.videos[:3]], pending.counts[0]["complete"]) == (
        [None, None, "pending"],
        False,
    )

    finished = fishray.run(None, results)

    assert (count_detected_frames(finished), finished.counts[0]["complete"]) == (8 * FPS, True)
