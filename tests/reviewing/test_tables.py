"""The effect of edits on other commands. No server here refreshes the tables, which simulates a killed server."""

import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path

import pytest

import fishray
from fishray.results.lease import acquire_lease
from fishray.results.store import Results
from fishray.results.videos import read_videos, write_videos
from tests.reviewing.faulty_results import (
    CHAPTER_FRAME_COUNT,
    MISSED,
    SWAP_FRAME,
    UPPER,
    ReviewClient,
    get_true_box,
    read_class_counts,
    write_faulty_survey,
)
from tests.support.archives import FAST_OVERRIDES, get_file_mtimes, read_result_table, use_serial_executor
from tests.support.tracked_results import FIRST, REEF, SECOND, query_rows, recount_results


def correct_all_errors(client):
    client.apply_edit("swap", tracks=[1, 2], step=SWAP_FRAME)
    client.apply_edit("delete_tracks", tracks=[3])
    return client.add_missed_animal(10, 49)


def read_label_ranges(results):
    return query_rows(results, "FROM label_ranges ORDER BY ALL")


def import_upper_fish(results, frames, track_id=2):
    rows = [",".join(map(str, [frame, track_id, "cod", *get_true_box(UPPER, frame)])) for frame in frames]
    (file := results.parent / "truth.csv").write_text("\n".join(["frame,id,class,x1,y1,x2,y2", *rows]))
    fishray.import_csv(file, results, video=FIRST, replace=True)


@pytest.mark.parametrize("settings", [{}, {"ignore_regions": "0 50 50 64"}, {"source": "labels"}])
def test_displayed_counts_equal_stored_counts(results, settings):
    recount_results(results, f"deployment,path,start_s,end_s\nearly,{REEF},0.1,0.9\nlate,{REEF},1.5,2", **settings)
    client = ReviewClient(results)
    client.apply_edit("set_class", tracks=[correct_all_errors(client), 2], class_name="eel")
    client.apply_edit("review", start=5, stop=55)
    stored = {(row["deployment"], row["class_name"]): row for row in fishray.status(results).counts}
    displayed = {(row["deployment"], row["class_name"]): row for row in client.get_json("overview")["counts"]}
    assert stored["late", "eel"]["max_n"] == 2
    for key, row in stored.items():
        assert {name: row[name] for name in displayed[key] if name != "step"}.items() <= displayed[key].items()


def test_counts_use_corrections_but_only_reviewed_frames_become_labels(results, client):
    before, tracks = read_class_counts(results), read_result_table(results, "tracks")
    track = correct_all_errors(client)
    after = read_class_counts(results)
    assert (before["reviewed"], after["reviewed"], after["max_n_track_ids"]) == (False, True, [1, 2, track])
    assert after["mean_count"] == pytest.approx(2 + 40 / 60)
    assert read_result_table(results, "tracks") == tracks
    assert query_rows(results, "FROM labels") == read_label_ranges(results) == []
    assert "with a person's corrections" in Path(fishray.report(results)).read_text().replace("&#39;", "'")
    client.apply_edit("review", start=15, stop=35)
    assert fishray.evaluate(results).trackers[0].pooled["IDSW"] == 2
    assert read_label_ranges(results) == [(FIRST, 15, 30), (SECOND, 0, 5)]
    assert query_rows(results, "SELECT count(*), count(DISTINCT track_id), any_value(source) FROM labels") == [
        (60, 3, "review")
    ]
    errors_sql = "SELECT frames, differing_frames, labels, missed, false_boxes, id_switches FROM disagreements"
    assert query_rows(results, errors_sql) == [(20, 20, 60, 20, 20, 2)]
    mtimes = get_file_mtimes(results)
    fishray.status(results)
    assert get_file_mtimes(results) == mtimes
    while client.post_edit("undo").status_code == 200:
        pass
    assert read_class_counts(results) == before
    assert not [*results.glob("label*/*"), *results.glob("corrected_tracks/*"), *query_rows(results, errors_sql)]


def test_only_the_corrected_deployment_is_flagged_reviewed(results):
    client = ReviewClient(
        recount_results(results, f"deployment,path,start_s,end_s\nearly,{REEF},0,0.5\nlate,{REEF},0.5,2")
    )
    client.apply_edit("delete_box", track=3, step=40)
    assert query_rows(results, "SELECT DISTINCT deployment, reviewed FROM counts ORDER BY 1") == [
        ("early", False),
        ("late", True),
    ]


def test_either_table_of_tracks_is_exported_and_not_as_validated(results, client, tmp_path):
    client.apply_edit("delete_tracks", tracks=[3])
    for name, tracks in {"tracks": 3, "corrected_tracks": 2}.items():
        files = fishray.export_cvat(results, tmp_path / name, table=name)
        assert Path(files[0]).read_text().count("<track ") == tracks
    fishray.export_darwin_core(results, tmp_path, campaign="reef")
    assert "PredictedByMachine" in (tmp_path / "occurrence.csv").read_text()


def test_labels_persist_while_their_videos_are_pending(results, client):
    client.apply_edit("review", start=0, stop=4)
    store = Results(results)
    write_videos(store, [replace(video, status="pending", content_hash=None) for video in read_videos(store)], {})
    assert (read_label_ranges(results), read_class_counts(results)["max_n"]) == ([(FIRST, 0, 4)], None)
    write_videos(
        store, [replace(video, status="ok", content_hash="different content") for video in read_videos(store)], {}
    )
    fishray.track(results)
    assert (read_label_ranges(results), read_class_counts(results)["reviewed"]) == ([], False)


def test_an_empty_range_is_a_label_too(results, client):
    client.apply_edit("delete_tracks", tracks=[1, 2, 3])
    client.apply_edit("review", start=0, stop=10)
    assert (read_label_ranges(results), query_rows(results, "FROM labels")) == ([(FIRST, 0, 10)], [])
    assert (read_class_counts(results)["max_n"], read_class_counts(results)["reviewed"]) == (0, True)


def test_unanalysed_frames_get_corrections_but_no_labels(tmp_path):
    client = ReviewClient(results := write_faulty_survey(tmp_path, step=3))
    client.apply_edit("delete_tracks", tracks=[3])
    missed = client.add_missed_animal(0, 5, frames_per_step=3)
    client.apply_edit("review", start=0, stop=3)
    reviewed_ranges = [(FIRST, frame, frame + 1) for frame in (0, 3, 6)]
    assert read_label_ranges(results) == reviewed_ranges
    client = ReviewClient(write_faulty_survey(tmp_path, step=1))
    boxes = client.get_boxes()
    assert [boxes[missed, frame] for frame in range(16)] == [get_true_box(MISSED, frame) for frame in range(16)]
    assert {track for track, _ in boxes} == {1, 2, missed}
    later = client.apply_edit("set_id", tracks=[missed], step=4)["track"]
    assert client.get_boxes() == {
        (later if track == missed and step >= 4 else track, step): box for (track, step), box in boxes.items()
    }
    assert read_label_ranges(results) == reviewed_ranges


def test_imported_labels_merge_with_reviewed_frames_and_are_restored_by_undo(results):
    import_upper_fish(results, range(15))
    imported, client = next((results / "labels").glob("*")).read_bytes(), ReviewClient(results)
    client.apply_edit("review", start=10, stop=18)
    assert read_label_ranges(results) == [(FIRST, 0, 18)]
    tracks_sql = "SELECT track_id, min(y1), min(frame), max(frame), count(*) FROM labels GROUP BY 1 ORDER BY 2"
    assert query_rows(results, tracks_sql) == [(2, 33, 0, 17, 18), (3, 34, 10, 17, 8), (4, 44, 10, 17, 8)]
    import_upper_fish(results, range(5))
    assert read_result_table(results, "label_ranges")["stop_frame"].to_pylist() == [5, 18]
    import_upper_fish(results, range(15))
    client.apply_edit("undo")
    fishray.status(results)
    assert next((results / "labels").glob("*")).read_bytes() == imported


def test_imported_labels_can_be_converted_to_annotations(results):
    import_upper_fish(results, range(15), track_id=9)
    assert not read_class_counts(results)["reviewed"]
    client = ReviewClient(results)
    client.apply_edit("take_imported", start=0, stop=2 * CHAPTER_FRAME_COUNT)
    assert [track for track, step in client.get_boxes() if step == 14] == [1]
    assert read_class_counts(results)["mean_count"] == pytest.approx((15 + 3 * 45) / 60)


def test_under_a_lease_labels_are_updated_and_stale_counts_warn(results, client, caplog):
    with acquire_lease(Results(results)):
        client.apply_edit("delete_tracks", tracks=[3])
        client.apply_edit("review", start=0, stop=4)
        assert read_label_ranges(results) == [(FIRST, 0, 4)]
        assert read_class_counts(results)["max_n"] == 3
        assert "the counts do not include the latest edits" in caplog.text
    caplog.clear()
    assert (read_class_counts(results)["max_n"], caplog.text) == (2, "")


def test_a_run_waits_for_a_refresh(results):
    is_acquired, order = threading.Event(), []

    def hold_brief_lease():
        with acquire_lease(Results(results), brief=True):
            is_acquired.set()
            time.sleep(0.3)
            order.append("refresh")

    threading.Thread(target=hold_brief_lease).start()
    is_acquired.wait()
    with acquire_lease(Results(results)):
        assert order == ["refresh"]


def test_edits_survive_a_renamed_video_and_new_detections(drawn_archive, tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    videos, results = tmp_path / "videos", tmp_path / "out"
    shutil.copytree(drawn_archive.directory / "reef", videos / "reef")
    assert fishray.run(videos, results, "starter", overrides=FAST_OVERRIDES).counts[0]["track_count"] == 3
    client = ReviewClient(results)
    client.apply_edit("delete_tracks", tracks=[1])
    client.apply_edit("set_class", tracks=[2], class_name="wrasse")
    client.apply_edit("review", start=15, stop=25)

    def read_counts_and_labels():
        counts = query_rows(results, "SELECT class_name, track_count, reviewed FROM counts ORDER BY 1")
        return counts, query_rows(results, "SELECT frame, track_id, x1, class_name FROM labels ORDER BY ALL")

    expected = read_counts_and_labels()
    assert expected[0] == [("fish", 1, True), ("wrasse", 1, True)]
    (videos / "reef").rename(videos / "north")
    fishray.run(videos, results, "starter", overrides=FAST_OVERRIDES)
    assert read_counts_and_labels() == expected
    assert read_label_ranges(results) == [("north/GX010001.MP4", 15, 20), ("north/GX020001.MP4", 0, 5)]
    fishray.run(videos, results, "starter", overrides={"detect.image_size": 320, "detect.fps": 5}, redo=True)
    assert read_counts_and_labels() == expected
    rounds = ReviewClient(results, "north/GX0001").get_json("deployments")["rounds"]
    assert [(row["round"], row["frames"], row["differing_frames"]) for row in rounds] == [(1, 10, 10), (2, 5, 5)]
