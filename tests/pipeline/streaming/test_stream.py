"""A large run: scanning overlaps detection, actors write the tables, and the driver commits as it goes."""

import math
import shutil
import time
from types import SimpleNamespace

import pytest

import fishray
from fishray.deployments.telemetry import find_subtitles
from fishray.pipeline.detect import SegmentDetector
from fishray.pipeline.partition import Segment
from fishray.pipeline.streaming.collector import ResultCollector
from fishray.pipeline.streaming.committer import ProgressCommitter
from fishray.pipeline.streaming.rows import VideoWork
from fishray.pipeline.streaming.stream import batch_scans
from fishray.results.store import Results
from fishray.results.transaction import is_stale
from fishray.results.videos import Video, read_videos, write_videos
from fishray.storage.location import Location
from tests.support import s3
from tests.support.archives import (
    FAST_ARGUMENTS,
    FAST_OVERRIDES,
    assert_same_tables,
    read_result_table,
    run_command,
    use_serial_executor,
)
from tests.support.clips import write_clip

TINY = {"detect.image_size": 32}


@pytest.fixture(autouse=True)
def large_run(monkeypatch):
    monkeypatch.setattr("fishray.pipeline.run._MAX_PRESCANNED_VIDEOS", 0)


@pytest.fixture
def videos(drawn_archive, tmp_path):
    return shutil.copytree(drawn_archive.directory, tmp_path / "videos")


def test_a_streamed_run_on_ray_gives_the_same_tables(ray_cluster, drawn_archive, looped_results, tmp_path):
    summary = fishray.run(
        drawn_archive.directory, tmp_path, "starter", overrides=FAST_OVERRIDES | {"cluster.segment_s": 0.5}
    )

    assert "scan" not in summary.last_run.seconds
    assert_same_tables(tmp_path, looped_results)
    assert not list(tmp_path.glob("_work/segments/*"))


def test_the_drivers_requests_do_not_grow_with_the_videos(ray_cluster, s3_bucket, tmp_path, monkeypatch):
    monkeypatch.setattr("fishray.pipeline.run._COMMIT_INTERVAL_S", math.inf)
    clip, request_counts, redo_counts = write_clip(tmp_path / "clip.mp4", frames=3).read_bytes(), {}, {}
    for video_count in (2, 22):
        directory = tmp_path / str(video_count)
        directory.mkdir()
        for index in range(video_count):
            (directory / f"site{index}").mkdir()
            (directory / f"site{index}/clip.mp4").write_bytes(clip)
        archive = s3.upload_directory(directory, f"{s3_bucket}/{video_count}/videos")
        with s3.record_requests() as operations:
            overrides = TINY | {"cluster.min_work_s": 0, "cluster.workers": 1}
            summary = fishray.run(archive, f"{s3_bucket}/{video_count}/results", "starter", overrides=overrides)
        assert summary.last_run.videos == {"ok": video_count}
        request_counts[video_count] = len([key for _, key in operations if "lease" not in str(key)])  # a heartbeat
        with s3.record_requests() as operations:
            summary = fishray.run(None, summary.folder, overrides=overrides | {"detect.min_score": 0.2}, redo=True)
        assert summary.last_run.videos == {"ok": video_count}
        redo_counts[video_count] = len([key for _, key in operations if "lease" not in str(key)])

    assert request_counts[22] <= request_counts[2] < 0.05 * 10_000
    assert redo_counts[22] <= redo_counts[2] < 0.05 * 10_000


def test_status_shows_the_progress_and_a_killed_run_keeps_it(videos, looped_results, tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    monkeypatch.setattr("fishray.pipeline.run._COMMIT_INTERVAL_S", 0)
    results, summaries = tmp_path / "results", []

    def interrupt_run(activity, unit, done, total):
        if activity == "Detecting" and done == 2:
            summaries.append(fishray.status(results))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fishray.run(videos, results, "starter", overrides=FAST_OVERRIDES, progress=interrupt_run)

    (summary,) = summaries
    assert sorted(video.status for video in summary.videos) == ["ok", "pending", "pending"]
    assert (summary.last_run.outcome, summary.errors) == ("running", [])
    assert (summary.last_run.progress["done"], summary.last_run.progress["total"]) == (1, 3)
    assert summary.last_run.progress["remaining_s"] >= 0
    resumed = fishray.run(None, results)
    assert (resumed.last_run.videos, resumed.last_run.frames_by_backend) == ({"ok": 2}, {"openvino f32": 20})
    assert_same_tables(results, looped_results)


def test_failures_are_logged_with_their_time_and_are_new_only_once(videos, tmp_path, monkeypatch, caplog):
    use_serial_executor(monkeypatch)
    (videos / "broken.mp4").write_bytes(b"not a video")

    first = fishray.run(videos, tmp_path / "results", "starter", overrides=TINY).last_run

    assert (first.new_failures, first.known_failure_count) == (["broken.mp4"], 0)
    assert any(
        message.startswith(time.strftime("%Y-")) and "Z failed: broken.mp4: " in message for message in caplog.messages
    )
    second = fishray.run(None, tmp_path / "results").last_run
    assert (second.new_failures, second.known_failure_count) == ([], 1)
    assert run_command("run", "--out", tmp_path / "results", "--only-new-failures").returncode == 0


def test_a_new_failure_is_always_an_exit_status(tmp_path):
    (tmp_path / "broken.mp4").write_bytes(b"not a video")
    arguments = ["run", tmp_path / "broken.mp4", "--out", tmp_path / "results", *FAST_ARGUMENTS, "--only-new-failures"]
    assert run_command(*arguments).returncode == 1


def test_a_failed_segment_makes_its_video_partial_until_the_next_run(videos, looped_results, tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    process_segment, overrides = SegmentDetector._process_segment, FAST_OVERRIDES | {"cluster.segment_s": 1}

    def fail_first_segments(detector, segment, *arguments):
        return 1 / segment.start and process_segment(detector, segment, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(SegmentDetector, "_process_segment", fail_first_segments)
        assert fishray.run(videos, tmp_path / "results", "starter", overrides=overrides).last_run.videos == {
            "partial": 3
        }

    fishray.run(None, tmp_path / "results")
    assert_same_tables(tmp_path / "results", looped_results)


def test_a_renamed_video_and_an_uncounted_camera_are_not_detected(videos, tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    fishray.run(videos / "reef", tmp_path / "results", "starter", overrides=TINY)
    (videos / "reef/GX010001.MP4").rename(videos / "reef/renamed.MP4")
    for camera in ("left", "right"):
        write_clip(videos / f"reef/{camera}.mp4", frames=4)
    (sheet := tmp_path / "sheet.csv").write_text("deployment,path,camera\nbay,left.mp4,left\nbay,right.mp4,right\n")

    summary = fishray.run(None, tmp_path / "results", overrides={"count.deployments": str(sheet)})

    assert sum(summary.last_run.frames_by_backend.values()) == 4
    assert {video.video_id for video in summary.videos if video.status != "ok"} == {"right.mp4"}


def test_a_streamed_rollout_replaces_the_results(videos, looped_results, tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    fishray.run(videos, tmp_path / "results", "starter", overrides=TINY)
    assert len(read_result_table(tmp_path / "results", "frames"))

    fishray.run(None, tmp_path / "results", overrides=FAST_OVERRIDES, redo=True)

    assert_same_tables(tmp_path / "results", looped_results)


def test_the_deadline_ends_the_wait_for_a_slow_segment(ray_cluster, videos, tmp_path):
    overrides = {"detect.image_size": 4096, "detect.tile_px": 64, "cluster.deadline": "4s", "cluster.workers": 1}

    summary = fishray.run(videos, tmp_path / "results", "starter", overrides=overrides)

    assert (summary.last_run.outcome, summary.last_run.frames_by_backend) == ("deadline", {})


def test_a_progress_commit_costs_two_requests_after_the_first(s3_bucket):
    results, rows = Results(f"{s3_bucket}/results"), {"a.mp4": Video("a.mp4", "a.mp4", "a")}
    write_videos(results, rows.values(), {})
    committer = ProgressCommitter(results, {})
    committer.commit_rows(rows, [], [])
    rows["a.mp4"].status = "ok"

    with s3.record_requests() as operations:
        committer.commit_rows(rows, rows.values(), ["a.mp4"])

    assert len(operations) == 2
    assert read_videos(results) == list(rows.values())
    assert is_stale(results)


def test_one_listing_finds_the_subtitles_of_many_directories(s3_bucket):
    videos = [Video(f"{index}/a.mp4", f"{s3_bucket}/videos/{index}/a.mp4") for index in range(30)]
    (subtitles := Location(f"{s3_bucket}/videos/7/a.SRT")).write(b"1")

    with s3.record_requests() as operations:
        assert find_subtitles(videos) == [("7/a.mp4", subtitles)]

    assert len(operations) == 1
    assert find_subtitles(videos[6:8]) == [("7/a.mp4", subtitles)]


@pytest.mark.parametrize("actor_count", [1, 800])
def test_scan_batches_grow_and_hold_each_video_once(actor_count):
    work = [VideoWork(Video(str(index), ""), False, is_counted=index != 1) for index in range(10_000)]

    batches = list(batch_scans(work, actor_count))

    assert [each for batch in batches for each in batch] == work
    sizes = list(map(len, batches[:-1]))
    assert sizes == sorted(sizes)
    assert (sizes[:2], len(batches) < 300) == ([1, 1], True)
    assert [work[index].later_count for index in (0, 1, 2, -1)] == [9998, 9998, 9997, 0]


def test_the_time_left_weights_segments_by_their_frames(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("fishray.pipeline.streaming.collector.time", clock)
    job = Video("a.mp4", "", duration_s=100, size_bytes=5000)
    collector = ResultCollector(None, None, None, [job], lambda *_: None)

    collector.add_work(VideoWork(job, False, segments=[Segment("a.mp4", "", "", 0, 900, 900)], total_frames=1000))
    clock.monotonic = lambda: 90

    assert collector.describe_progress() == "0 of 1 videos are done, about 0:00:10 left"


@pytest.mark.parametrize(("image_size", "is_split"), [(512, False), (1280, True)])
def test_only_a_slow_network_splits_a_clip_between_keyframes(tmp_path, monkeypatch, image_size, is_split):
    use_serial_executor(monkeypatch)
    segments = []
    monkeypatch.setattr(SegmentDetector, "_process_segment", lambda _, segment, *__: segments.append(segment) or 1 / 0)
    clip = write_clip(tmp_path / "clip.mp4", frames=12)

    fishray.run(clip, tmp_path / "results", "starter", overrides={"detect.image_size": image_size})

    assert sum(segment.frames_to_analyse for segment in segments) == 12
    assert (len(segments) > 1) == is_split
