"""No ordinary command spoils a finished results directory."""

import dataclasses
import json
import os
import re
import shutil
from pathlib import Path

import pytest

import fishray
from fishray.detector.loading import STARTER_PATH
from fishray.errors import UsageError
from fishray.storage.location import Location
from tests.end_to_end.surveys import CHAPTER_1, CHAPTER_2, EMPTY, REEF, get_max_n
from tests.reviewing.faulty_results import ReviewClient
from tests.support.archives import (
    FAST_OVERRIDES,
    assert_same_tables,
    read_result_table,
    run_command,
    use_serial_executor,
)
from tests.support.clips import write_clip

MODEL = "model.safetensors"


def read_files(directory):
    return {file: file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()}


def import_label(survey, video_id, class_name="eel"):
    (file := survey.videos.parent / "labels.csv").write_text(
        f"frame,x1,y1,x2,y2,class_name\n1,5,5,30,20,{class_name}\n"
    )
    fishray.import_csv(file, survey.results, video=video_id)


def list_labels(results):
    return [
        tuple(row.values()) for row in fishray.query(results, "SELECT video_id, class_name FROM labels").to_pylist()
    ]


def import_track(survey):
    (file := survey.videos.parent / "tracks.csv").write_text("frame,track_id,x1,y1,x2,y2\n0,1,5,5,30,20\n")
    fishray.import_csv(file, survey.results, table="tracks", video=EMPTY)


@pytest.fixture
def other_model(tmp_path, starter, monkeypatch):
    """Other bytes that stand for the starter's network, which spares a conversion."""
    monkeypatch.setattr("fishray.pipeline.plan.prepare_model", lambda file: dataclasses.replace(starter, file=file))
    (tmp_path / MODEL).write_bytes(b"other weights")
    return tmp_path / MODEL


def test_a_rollout_replaces_only_finished_videos_and_shows_the_mix(survey, looped_results, other_model, monkeypatch):
    summary = fishray.run(survey.videos, survey.results, other_model, redo=True, overrides={"cluster.deadline": "0s"})
    assert (summary.exit_status, summary.last_run.outcome) == (3, "deadline")
    assert_same_tables(survey.results, looped_results, ("path", "file_stamp", "update_status"))

    frames_done = [0]
    with monkeypatch.context() as patch:
        patch.setattr("fishray.pipeline.stop.StopCondition.is_met", lambda _: frames_done[-1] >= 40)
        summary = fishray.run(None, survey.results, progress=lambda _, unit, done, total: frames_done.append(done))
    models = {row["deployment"]: row["model"] for row in summary.counts}
    assert models == {"leer Wasser é": "starter", REEF: str(other_model)}
    assert get_max_n(summary) == get_max_n(fishray.status(looped_results))
    assert f"), 1 deployments: {REEF}" in run_command("status", survey.results).stdout

    other_model.unlink()
    summary = fishray.run(None, survey.results)
    assert (summary.exit_status, [entry["model"] for entry in summary.models]) == (0, [str(other_model)])


def test_videos_that_left_the_archive_keep_their_model_visibly(survey, other_model):
    shutil.rmtree(survey.videos / "reef")
    fishray.run(survey.videos, survey.results, other_model, redo=True)
    other_model.write_bytes(b"retrained, under the same name")
    write_clip(survey.videos / "new.mp4", frames=3)
    (survey.videos / EMPTY).unlink()

    summary = fishray.run(survey.videos, survey.results, other_model, redo=True)

    assert len({row["model"] for row in summary.counts}) == len(summary.models) == 3


def test_an_upgrade_of_the_starter_changes_no_directory_until_redo(survey, other_model, monkeypatch, caplog):
    monkeypatch.setattr("fishray.detector.loading.STARTER_PATH", other_model)
    write_clip(survey.videos / "new.mp4", frames=3)

    assert len(survey.run_pipeline().models) == 1
    assert (survey.frames_detected, "keeps an earlier starter" in caplog.text) == (3, True)
    survey.run_pipeline(redo=True)
    assert survey.frames_detected == 55


def test_a_run_that_fails_its_checks_changes_nothing(survey):
    before = read_files(survey.results)

    with pytest.raises(UsageError, match="no GPU"):
        survey.run_pipeline({"detect.backend": "cuda", "detect.fps": 2}, redo=True, tracker="sort")

    assert read_files(survey.results) == before


@pytest.mark.parametrize("cause", ["the file is empty", "InvalidObjectState"])
def test_an_unreadable_source_keeps_its_results(survey, looped_results, monkeypatch, cause):
    def read_unless_archived(self, *arguments, read=Location.read):
        if self.name == EMPTY:
            raise PermissionError(cause)
        return read(self, *arguments)

    path = survey.videos / EMPTY
    content = path.read_bytes()
    path.write_bytes(b"" if "empty" in cause else content)
    with monkeypatch.context() as patch:
        patch.setattr(Location, "read", read_unless_archived)
        assert survey.run_pipeline(redo=True).exit_status == 3

    assert (survey.rows[EMPTY].update_status, survey.rows[EMPTY].update_error) == ("unreadable", cause)
    assert_same_tables(survey.results, looped_results, ("path", "file_stamp", "update_status", "update_error"))
    path.write_bytes(content)
    assert (survey.run_pipeline().exit_status, survey.frames_detected) == (0, 0)


@pytest.mark.parametrize("settlement", ["redo", "remove"])
def test_another_recording_at_a_path_is_a_conflict_and_never_gets_its_labels(survey, looped_results, settlement):
    import_label(survey, EMPTY)
    ReviewClient(survey.results, "leer Wasser é").apply_edit("set_box", step=0, box=[5, 5, 30, 20], class_name="ray")
    original = (survey.videos / EMPTY).read_bytes()
    write_clip(survey.videos / EMPTY, frames=200, options={"qp": "0"})

    finished = run_command("run", "--out", survey.results)

    assert (finished.returncode, f"conflict: {EMPTY}" in finished.stdout) == (3, True)
    assert read_result_table(survey.results, "detections") == read_result_table(looped_results, "detections")
    assert list_labels(survey.results) == [(EMPTY, "eel")]
    with pytest.raises(UsageError, match="settle that conflict"):
        import_label(survey, EMPTY)

    if settlement == "remove":
        fishray.remove(survey.results, EMPTY)
    summary = survey.run_pipeline({"detect.fps": None}, redo=settlement == "redo")
    assert (summary.exit_status, survey.frames_detected, list_labels(survey.results)) == (0, 200, [])
    assert {row["class_name"] for row in summary.counts if row["max_n"]} == {"fish"}

    (survey.videos / "found again.mp4").write_bytes(original)
    assert "ray" in {row["class_name"] for row in survey.run_pipeline().counts if row["max_n"]}
    assert list_labels(survey.results) == [("found again.mp4", "eel")]


def test_swapped_names_are_a_conflict_and_redo_swaps_the_results(survey):
    import_label(survey, CHAPTER_1, "first")
    import_label(survey, CHAPTER_2, "second")
    contents = [(survey.videos / name).read_bytes() for name in (CHAPTER_1, CHAPTER_2)]
    for name, content in zip((CHAPTER_2, CHAPTER_1), contents, strict=True):
        (survey.videos / name).write_bytes(content)

    assert survey.run_pipeline().last_run.videos == {"conflict": 2}
    assert sorted(list_labels(survey.results)) == [(CHAPTER_1, "first"), (CHAPTER_2, "second")]
    assert (survey.run_pipeline(redo=True).exit_status, survey.frames_detected) == (0, 0)
    assert sorted(list_labels(survey.results)) == [(CHAPTER_1, "second"), (CHAPTER_2, "first")]


def test_moving_the_first_card_aside_is_no_conflict(survey):
    (survey.videos / EMPTY).rename(survey.videos / "card 1.mp4")
    write_clip(survey.videos / EMPTY, frames=4)

    assert (survey.run_pipeline().exit_status, survey.frames_detected, len(survey.rows)) == (0, 4, 4)


@pytest.mark.parametrize("is_preallocated", [False, True])
def test_a_completed_upload_keeps_its_edits(survey, is_preallocated):
    path = write_clip(survey.videos / "upload.mkv", frames=90, options={"qp": "0"})
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) * 3 // 4].ljust(len(whole) * is_preallocated, b"\0"))
    survey.run_pipeline()
    ReviewClient(survey.results, "upload").apply_edit("set_box", step=0, box=[5, 5, 30, 20], class_name="ray")
    path.write_bytes(whole)

    summary = survey.run_pipeline()

    assert (summary.exit_status, survey.rows["upload.mkv"].frames_analysed) == (0, 90)
    rays = {row["deployment"]: row["max_n"] for row in summary.counts if row["class_name"] == "ray"}
    assert rays == {"leer Wasser é": 0, "reef/GX0001": None, "upload": 1}  # The reef's unnamed fish could be rays.


def test_settings_persist_and_each_change_is_printed(survey, looped_results):
    finished = run_command("track", survey.results, "--tracker", "sort", "--set", "count.line=vertical")
    tables = {name: read_result_table(survey.results, name) for name in ("tracks", "counts")}
    assert "changed count.line: null → vertical" in finished.stderr

    record = fishray.run(survey.videos, survey.results).last_run
    fishray.track(survey.results)

    assert {name: read_result_table(survey.results, name) for name in tables} == tables
    assert (record.changes, record.settings["count"]["line"], record.settings["tracker"]["linker"]) == (
        [],
        "vertical",
        None,
    )
    assert "detect.image_size = 288\n" in run_command("config", survey.results).stdout
    with pytest.raises(UsageError, match=r"nearest is 'count\.line'"):
        fishray.config(survey.results, reset="count.lines")
    assert fishray.config(survey.results, reset=["tracker", "count.line"])["count.line"] is None
    assert_same_tables(survey.results, looped_results)


def test_a_job_file_changes_only_the_keys_that_it_names(survey, tmp_path):
    fishray.track(survey.results, tracker="sort", overrides={"count.bin_s": 5})
    (tmp_path / "job.yaml").write_text("count: {line: vertical}\ntracker: {high_score: 0.4}\ncluster: {deadline: 8h}")

    changes = fishray.run(None, survey.results, config=tmp_path / "job.yaml").last_run.changes

    assert changes == ["tracker.high_score: 0.25 → 0.4", "count.line: null → vertical"]


def test_imported_tracks_stay_until_tracking_is_requested(survey):
    import_track(survey)
    (survey.videos / EMPTY).rename(survey.videos / "renamed.mp4")

    assert get_max_n(survey.run_pipeline())["renamed"] == 1
    shutil.rmtree(survey.results / "tracks")
    assert get_max_n(fishray.track(survey.results, overrides={"count.bin_s": 5}))["renamed"] == 1
    assert get_max_n(fishray.track(survey.results, overrides={"detect.fps": 5}))["renamed"] == 1
    assert get_max_n(fishray.track(survey.results))["renamed"] == 0
    assert len(list(survey.results.glob("_imported_tracks/replaced/*"))) == 1


def test_an_excluded_video_stays_until_it_is_removed(survey):
    assert len(survey.run_pipeline({"archive.exclude": "reef/*"}).videos) == 3
    with pytest.raises(UsageError, match="no video matches 'kelp'"):
        fishray.remove(survey.results, ["reef", "kelp"])

    assert f"removed: {CHAPTER_2}" in run_command("remove", survey.results, "reef/*").stdout

    assert list(get_max_n(survey.run_pipeline())) == ["leer Wasser é"]
    assert not list(survey.results.rglob("reef*"))


def test_a_dry_run_reports_the_work_and_writes_nothing(survey, tmp_path):
    write_clip(survey.videos / "new.mp4", frames=60)
    (survey.videos / "broken.mp4").touch()
    (survey.videos / EMPTY).rename(survey.videos / "renamed.mp4")
    (tmp_path / "sheet.csv").write_text("Deployment,Path,Site\nA,new.mp4,North\nB,lost.mp4,South")
    arguments, before = ["run", "--out", survey.results, "--deployments", tmp_path / "sheet.csv"], read_files(tmp_path)

    estimate = json.loads(run_command(*arguments, "--dry-run", "--json").stdout)

    groups = {"unreadable": ["broken.mp4"], "new": ["new.mp4"], "renamed": ["renamed.mp4"]}
    assert estimate["videos"] == groups | {"unchanged": [CHAPTER_1, CHAPTER_2]}
    assert (estimate["frames"], estimate["hours"]) == (60, pytest.approx(2 / 3600))
    assert min(estimate["estimated_s"], estimate["estimated_bytes"]) > 0
    assert re.search(r"sheet: B ← NO VIDEO \(.*site=South", run_command(*arguments, "--dry-run").stdout)
    assert read_files(tmp_path) == before


def test_a_new_directory_takes_the_configuration_labels_and_edits_of_an_old_one(survey, tmp_path):
    import_label(survey, CHAPTER_2)
    ReviewClient(survey.results, REEF).apply_edit("set_box", step=0, box=[5, 5, 30, 20], class_name="ray")
    fishray.track(survey.results, tracker="sort")
    before = read_files(survey.results)

    summary = fishray.run(
        survey.videos / "reef", tmp_path / "new", overrides={"detect.fps": 5}, from_results=survey.results
    )

    old_values, new_values = fishray.config(survey.results), fishray.config(tmp_path / "new")
    assert [key for key in new_values if new_values[key] != old_values[key]] == ["videos", "detect.fps"]
    assert list_labels(tmp_path / "new") == [("GX020001.MP4", "eel")]
    assert {row["class_name"] for row in summary.counts} == {"fish", "ray"}
    assert read_files(survey.results) == before


def test_the_first_run_needs_a_model_and_keeps_a_copy(drawn_archive, tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    with pytest.raises(UsageError, match="give --model"):
        fishray.run(drawn_archive.directory, tmp_path / "results")
    assert not (tmp_path / "results").exists()

    fishray.run(drawn_archive.directory / EMPTY, tmp_path / "results", "starter", overrides=FAST_OVERRIDES)

    assert [file.read_bytes() for file in (tmp_path / "results/_models").iterdir()] == [STARTER_PATH.read_bytes()]


def test_a_rollout_keeps_complete_results_if_the_video_has_decayed(survey):
    path = write_clip(survey.videos / "large.mp4", frames=900, options={"qp": "0", "g": "1"})
    survey.run_pipeline({"detect.fps": 1}, redo=True)
    content, times_ns = bytearray(path.read_bytes()), (path.stat().st_atime_ns, path.stat().st_mtime_ns)
    content[len(content) // 3 : len(content) // 2] = bytes(len(content) // 2 - len(content) // 3)
    path.write_bytes(content)
    os.utime(path, ns=times_ns)

    survey.run_pipeline({"detect.fps": 2}, redo=True)
    assert (survey.rows["large.mp4"].status, survey.rows["large.mp4"].update_status) == ("ok", "failed")
    survey.run_pipeline(redo=True)
    assert (survey.rows["large.mp4"].status, survey.rows["large.mp4"].update_status) == ("partial", None)


def test_a_run_on_one_file_keeps_the_stored_archive_and_exclude_takes_a_list(survey):
    fishray.run(survey.videos / EMPTY, survey.results, overrides={"archive.exclude": '["a/*", "[bc].mp4"]'})

    values = fishray.config(survey.results)

    assert (values["videos"], values["archive.exclude"]) == (str(survey.videos), ["a/*", "[bc].mp4"])
