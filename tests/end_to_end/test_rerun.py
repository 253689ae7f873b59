"""Repeated runs after changes to the archive or the settings, and with unreadable files."""

import os
import re
import shutil
from dataclasses import replace

import cv2
import pyarrow as pa
import pytest

import fishray
from fishray.errors import FishrayError, UsageError
from fishray.pipeline.detect import SegmentDetector
from fishray.results.frame_reader import FrameReader
from fishray.results.lease import acquire_lease
from fishray.results.store import Results
from fishray.results.videos import read_videos, write_videos
from fishray.schemas import SCHEMAS
from fishray.storage.location import Location
from tests.end_to_end.surveys import CHAPTER_1, CHAPTER_2, EMPTY
from tests.support.archives import (
    FAST_ARGUMENTS,
    FAST_OVERRIDES,
    assert_same_tables,
    get_file_mtimes,
    read_result_table,
    run_command,
)
from tests.support.clips import make_numbered_image, write_clip


def test_a_moved_or_touched_archive_is_not_detected_again(survey, looped_results):
    assert survey.frames_detected == 0
    os.utime(survey.videos / CHAPTER_1, (0, 0))

    survey.run_pipeline()

    assert survey.frames_detected == 0
    assert_same_tables(survey.results, looped_results)


def test_an_unreadable_file_is_failed_not_zero_and_the_rest_finish(survey):
    (survey.videos / "broken.mp4").write_bytes(b"\0" * 999)
    write_clip(survey.videos / "new.mp4", frames=5)
    untouched = {file: mtime for file, mtime in get_file_mtimes(survey.results).items() if "reef" in file.name}

    assert survey.run_pipeline().exit_status == 3

    assert (survey.rows["broken.mp4"].status, survey.rows["new.mp4"].status) == ("failed", "ok")
    assert [survey.counts["broken"][column] for column in ("max_n", "track_count", "complete")] == [None, None, False]
    assert survey.frames_detected == 5
    assert untouched.items() < get_file_mtimes(survey.results).items()
    before = get_file_mtimes(survey.results)
    second_run = run_command("run", survey.videos, "--out", survey.results, *FAST_ARGUMENTS)
    assert second_run.returncode == 3
    assert "failed: broken.mp4: not a video" in second_run.stdout
    assert get_file_mtimes(survey.results) == before


def test_nothing_readable_is_exit_status_1(tmp_path):
    (tmp_path / "a.mp4").touch()

    assert fishray.run(tmp_path, tmp_path / "results", "starter").exit_status == 1


def test_a_truncated_file_is_partial_until_it_is_complete(survey):
    path = write_clip(survey.videos / "upload.mkv", frames=120)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 2 // 3])
    survey.run_pipeline()
    assert (survey.rows["upload.mkv"].status, survey.counts["upload"]["complete"]) == ("partial", False)
    assert 0 < survey.counts["upload"]["effort_s"] < 3.5

    path.write_bytes(content)

    assert survey.run_pipeline().exit_status == 0
    assert survey.counts["upload"]["effort_s"] == pytest.approx(4, abs=0.01)


def test_damage_in_the_middle_is_partial(survey):
    path = survey.videos / CHAPTER_1
    content = bytearray(path.read_bytes())
    content[len(content) // 3 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 3)
    path.write_bytes(content + b"\0\0\0\x08free")
    survey.run_pipeline()
    assert (survey.rows[CHAPTER_1].status, survey.rows[CHAPTER_1].update_status) == ("ok", "failed")

    survey.run_pipeline(redo=True)

    assert survey.rows[CHAPTER_1].status == "partial"
    assert "frames are damaged" in survey.rows[CHAPTER_1].error
    assert not survey.counts["reef/GX0001"]["complete"]


def test_a_transient_error_is_retried_by_the_next_run(survey, monkeypatch):
    write_clip(survey.videos / "new.mp4", frames=20)
    process_segment = SegmentDetector._process_segment

    def fail_first_segment(self, segment, *networks):
        if segment.start == 0:
            raise ConnectionResetError("the server disconnected")
        return process_segment(self, segment, *networks)

    with monkeypatch.context() as patch:
        patch.setattr(SegmentDetector, "_process_segment", fail_first_segment)
        survey.run_pipeline({"cluster.segment_s": 0.2})
    assert survey.rows["new.mp4"].status == "partial"
    assert "the server disconnected" in survey.rows["new.mp4"].error

    assert survey.run_pipeline().exit_status == 0
    assert (survey.frames_detected, survey.rows["new.mp4"].frames_analysed) == (6, 20)


def test_no_track_crosses_a_missing_chapter(survey):
    (survey.videos / CHAPTER_2).rename(survey.videos / "reef/GX030001.MP4")

    summary = survey.run_pipeline()

    assert summary.deployments[1]["missing_chapters"] == [2]
    status = run_command("status", survey.results)
    assert re.findall("missing: .*", status.stdout + status.stderr) == ["missing: reef/GX0001: chapter 2"]
    assert not survey.counts["reef/GX0001"]["complete"]
    assert survey.rows["reef/GX030001.MP4"].offset_s == pytest.approx(4)
    files_per_track = (
        read_result_table(survey.results, "tracks")
        .group_by(["sequence_id", "track_id"])
        .aggregate([("video_id", "count_distinct")])
    )
    assert set(files_per_track["video_id_count_distinct"].to_pylist()) == {1}


def test_a_late_first_chapter_gives_the_same_tables(survey, looped_results):
    shutil.rmtree(survey.results)
    hidden = (survey.videos / CHAPTER_1).rename(survey.videos / ".hidden")
    survey.run_pipeline()
    hidden.rename(survey.videos / CHAPTER_1)

    survey.run_pipeline()

    assert survey.frames_detected == 20
    assert_same_tables(survey.results, looped_results)


def test_a_renamed_directory_is_neither_detected_nor_counted_twice(survey, looped_results):
    (survey.videos / "reef").rename(survey.videos / "north reef")

    survey.run_pipeline()

    assert survey.frames_detected == 0
    assert list(survey.counts) == ["leer Wasser é", "north reef/GX0001"]
    for name in ("detections", "tracks"):
        assert read_result_table(survey.results, name)["x1"] == read_result_table(looped_results, name)["x1"]
        assert {id_.partition("/")[0] for id_ in read_result_table(survey.results, name)["video_id"].to_pylist()} <= {
            "north reef",
            EMPTY,
        }


def test_results_of_files_that_left_the_archive_are_kept(survey, looped_results):
    shutil.rmtree(survey.videos / "reef")

    survey.run_pipeline()

    assert_same_tables(survey.results, looped_results)


def test_another_archive_with_the_same_names_cannot_replace_results(survey, tmp_path):
    survey.videos = tmp_path / "day 2"
    write_clip(survey.videos / CHAPTER_1, frames=3)
    before = get_file_mtimes(survey.results)

    with pytest.raises(UsageError, match="other content"):
        survey.run_pipeline()

    assert get_file_mtimes(survey.results) == before


def test_changed_detection_settings_require_redo(survey):
    with pytest.raises(UsageError, match=r"detect\.fps was None.*--redo"):
        survey.run_pipeline({"detect.fps": 5})

    survey.run_pipeline({"detect.fps": 5}, redo=True)

    frames = read_result_table(survey.results, "frames").to_pydict()
    assert (survey.frames_detected, survey.rows[CHAPTER_1].frames_decoded) == (26, 20)
    assert frames["frame"][-10:] == list(range(0, 20, 2))
    assert frames["weight_s"] == pytest.approx([0.2] * 26)
    assert [dx is None for dx in frames["motion_dx"]] == [frame == 0 for frame in frames["frame"]]


def test_another_tracker_redoes_only_tracks_and_counts(survey, looped_results):
    before = get_file_mtimes(survey.results)

    fishray.track(survey.results, tracker="sort")

    changed = {file.parent.name for file, mtime in get_file_mtimes(survey.results).items() if mtime != before[file]}
    counted = {"counts", "frame_counts", "time_bins", "crossings", "groups"}
    assert changed == {"tracks", "track_summaries", "deployments", *counted}
    assert read_result_table(survey.results, "tracks")["x1"] != read_result_table(looped_results, "tracks")["x1"]
    fishray.track(survey.results, tracker="linked")
    assert_same_tables(survey.results, looped_results)


def test_deleting_a_broken_file_clears_its_error(survey, looped_results):
    (survey.videos / "broken.mp4").touch()
    assert survey.run_pipeline().last_run.failures == [
        {"video_id": "broken.mp4", "error": "not a video: the file is empty"}
    ]

    (survey.videos / "broken.mp4").unlink()

    assert survey.run_pipeline().exit_status == 0
    assert_same_tables(survey.results, looped_results)


def test_labels_follow_a_renamed_video(survey):
    ranges = pa.table({"video_id": [EMPTY], "start_frame": [0], "stop_frame": [5]})
    Results(survey.results).write_table("label_ranges", EMPTY, ranges, {})
    Results(survey.results).write_table("labels", EMPTY, SCHEMAS["labels"].empty_table(), {})
    (survey.videos / EMPTY).rename(survey.videos / "empty.mp4")

    survey.run_pipeline()

    assert read_result_table(survey.results, "label_ranges").to_pylist() == [
        {"video_id": "empty.mp4", "start_frame": 0, "stop_frame": 5}
    ]


def test_the_same_name_in_two_directories_is_two_videos(survey):
    for directory, frames in (("north", 3), ("south", 4)):
        write_clip(survey.videos / directory / "GX010001.MP4", frames=frames)

    survey.run_pipeline()

    assert [survey.counts[f"{directory}/GX0001"]["effort_s"] * 30 for directory in ("north", "south")] == pytest.approx(
        [3, 4]
    )


def test_a_frame_directory_is_a_video_once_its_rate_is_known(survey):
    directory, numbers = survey.videos / "dive 1", [8, 9, 10, 11, 13]
    directory.mkdir()
    for number in numbers:
        cv2.imwrite(str(directory / f"frame{number}.PNG"), make_numbered_image(number))
        cv2.imwrite(
            str(survey.videos / "reef" / f"GOPR{number:04}.JPG"), make_numbered_image(number)
        )  # photos beside videos
    survey.run_pipeline()
    assert "set archive.folder_fps" in survey.rows["dive 1"].error

    assert survey.run_pipeline({"archive.folder_fps": 2}).exit_status == 0

    results = Results(survey.results)
    assert results.read_table("frames", "dive 1")["time_s"].to_pylist() == [0, 0.5, 1, 1.5, 2.5]
    frames = dict(FrameReader(results, survey.rows["dive 1"]).iter_frames(0, 5))
    assert all((frames[frame] == make_numbered_image(number)).all() for frame, number in enumerate(numbers))
    assert len(survey.rows) == 4
    assert (survey.run_pipeline().exit_status, survey.frames_detected) == (0, 0)
    survey.run_pipeline({"archive.folder_fps": 4})
    assert survey.counts["dive 1"]["effort_s"] == 1.5


def test_a_frame_directory_takes_its_rate_from_seqinfo_and_reports_a_truncated_image(survey):
    (directory := survey.videos / "seq" / "img1").mkdir(parents=True)
    (directory.parent / "seqinfo.ini").write_text("[Sequence]\nframeRate=4\n")
    for number in range(1, 5):
        cv2.imwrite(str(directory / f"{number:06}.jpg"), make_numbered_image(number))
    (directory / "000002.jpg").write_bytes((directory / "000002.jpg").read_bytes()[:-150])

    survey.run_pipeline()

    video = survey.rows["seq/img1"]
    assert (video.fps, video.status, video.error) == (4, "partial", "1 of 4 frames are damaged")


def test_a_video_rendered_into_results_inside_the_archive_is_not_an_input(survey):
    survey.results = survey.results.rename(survey.videos / "results")

    assert fishray.render(survey.results, video=EMPTY).startswith(str(survey.videos))

    assert len(survey.run_pipeline().videos) == 3


def test_excluded_paths_are_not_analysed(survey):
    (survey.videos / "Deck.mp4").touch()

    assert survey.run_pipeline({"archive.exclude": "deck*"}).exit_status == 0


def test_the_frame_reader_rejects_a_replaced_video(survey):
    write_clip(survey.videos / EMPTY)

    with pytest.raises(FishrayError, match="not the video that these results were made from"):
        next(FrameReader(Results(survey.results), survey.rows[EMPTY]).iter_frames(0, 1))


def test_a_deadline_stops_cleanly_and_the_next_run_resumes(survey, looped_results, monkeypatch):
    shutil.rmtree(survey.results)
    with monkeypatch.context() as patch:
        patch.setattr("fishray.pipeline.stop.StopCondition.is_met", lambda _: survey.frames_detected >= 25)
        summary = survey.run_pipeline({"cluster.segment_s": 0.5})
    assert (summary.exit_status, summary.last_run.outcome) == (3, "deadline")
    assert [video.status for video in summary.videos] == ["pending", "ok", "pending"]
    assert (survey.counts["leer Wasser é"]["max_n"], survey.counts["reef/GX0001"]["complete"]) == (None, False)
    first_run_frames = survey.frames_detected
    assert survey.run_pipeline({"cluster.deadline": "0s"}).last_run.outcome == "deadline"

    summary = survey.run_pipeline({"cluster.deadline": "1h"})

    assert first_run_frames + survey.frames_detected == 52
    assert (summary.last_run.outcome, summary.last_run.videos) == ("finished", {"ok": 2})
    assert_same_tables(survey.results, looped_results)


def test_a_run_with_nothing_new_opens_no_video(survey, monkeypatch):
    opened = []
    for method in ("open", "read"):
        original = getattr(Location, method)
        monkeypatch.setattr(
            Location, method, lambda self, *a, original=original: opened.append(self.url) or original(self, *a)
        )

    survey.run_pipeline()

    assert opened
    assert not [url for url in opened if url.startswith(str(survey.videos)) or "/detections/" in url]


def test_a_second_writer_is_rejected(survey):
    with acquire_lease(Results(survey.results)), pytest.raises(FishrayError, match=f"in use by process {os.getpid()}"):
        survey.run_pipeline()


def test_tracks_that_the_manifest_does_not_list_are_removed_with_their_video(survey, looped_results):
    def raise_during_counting(activity, *_):
        if activity == "Counting":
            raise KeyboardInterrupt

    manifest_file = survey.results / "deployments/deployments.parquet"
    manifest = manifest_file.read_bytes()
    write_clip(survey.videos / "visitor.mp4", 3)
    with pytest.raises(KeyboardInterrupt):
        fishray.run(survey.videos, survey.results, "starter", overrides=FAST_OVERRIDES, progress=raise_during_counting)
    # The state after an earlier release, which tracked during detection, crashed: tracks of a pending video.
    manifest_file.write_bytes(manifest)
    store = Results(survey.results)
    rows = [replace(row, status="pending") if row.video_id == "visitor.mp4" else row for row in read_videos(store)]
    write_videos(store, rows, store.read_settings("videos"))
    (survey.videos / "visitor.mp4").unlink()
    assert list(survey.results.glob("tracks/visitor*"))

    survey.run_pipeline()

    assert not list(survey.results.glob("track*/visitor*"))
    assert_same_tables(survey.results, looped_results)
