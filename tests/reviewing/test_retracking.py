"""Corrections give the same counts after another tracker has chosen other boxes, also with scenery."""

import pyarrow.parquet as pq
import pytest

import fishray
from tests.pipeline.test_scenery import Rock
from tests.reviewing.faulty_results import ReviewClient, make_track, write_campaign
from tests.support.detection_results import DetectionFixture, SyntheticFish
from tests.support.tracked_results import query_rows

BODY, LOOSE_BODY, HEAD, NEIGHBOUR = (10, 30, 50, 50), (12, 30, 54, 52), (10, 32, 24, 46), (26, 34, 66, 54)
FRAMES, OVERLAP_FRAMES = range(30), range(10, 22)


def read_counts(results):
    return query_rows(
        results, "SELECT class_name, max_n, round(30 * mean_count) FROM counts WHERE max_n > 0 ORDER BY 1"
    )


@pytest.mark.parametrize("duplicate", [LOOSE_BODY, HEAD])
def test_another_trackers_second_box_on_a_named_fish_is_not_counted(tmp_path, duplicate):
    results = write_campaign(tmp_path, make_track(1, FRAMES, BODY))
    ReviewClient(results).apply_edit("set_class", tracks=[1], class_name="bream")
    write_campaign(tmp_path, make_track(4, FRAMES, BODY) + make_track(1, OVERLAP_FRAMES, duplicate))
    assert read_counts(results) == [("bream", 1, 30)]


def test_an_overlapping_neighbour_of_a_named_fish_is_still_counted(tmp_path):
    results = write_campaign(tmp_path, make_track(1, FRAMES, BODY) + make_track(2, OVERLAP_FRAMES, NEIGHBOUR))
    ReviewClient(results).apply_edit("set_class", tracks=[1], class_name="bream")
    assert read_counts(results) == [("bream", 1, 30), ("fish", 1, 12)]
    write_campaign(tmp_path, make_track(2, FRAMES, LOOSE_BODY) + make_track(1, OVERLAP_FRAMES, NEIGHBOUR))
    assert read_counts(results) == [("bream", 1, 30), ("fish", 1, 12)]


def test_a_fish_keeps_its_boxes_if_another_tracker_uses_its_deleted_duplicate(tmp_path):
    results = write_campaign(tmp_path, make_track(1, range(8, 24), BODY) + make_track(9, OVERLAP_FRAMES, LOOSE_BODY))
    ReviewClient(results).apply_edit("delete_tracks", tracks=[9])
    assert read_counts(results) == [("fish", 1, 16)]
    write_campaign(tmp_path, make_track(1, [8, 9, 22, 23], BODY) + make_track(1, OVERLAP_FRAMES, LOOSE_BODY))
    assert read_counts(results) == [("fish", 1, 16)]
    assert query_rows(results, "SELECT max(track_count) FROM counts") == [(1,)]


def test_an_edit_of_an_earlier_release_hides_no_neighbour(tmp_path):
    """Those releases stored neither the overlapping boxes nor the column `exclusive`."""
    results = write_campaign(tmp_path, make_track(1, FRAMES, BODY))
    ReviewClient(results).apply_edit("set_class", tracks=[1], class_name="bream")
    file = next(results.glob("edits/*/00000001.parquet"))
    pq.write_table(pq.read_table(file).drop_columns("exclusive"), file)
    write_campaign(tmp_path, make_track(1, FRAMES, BODY) + make_track(2, OVERLAP_FRAMES, NEIGHBOUR))
    assert read_counts(results) == [("bream", 1, 30), ("fish", 1, 12)]
    ReviewClient(results).apply_edit("delete_box", track=2, step=10)
    assert read_counts(results) == [("bream", 1, 30), ("fish", 1, 11)]


def test_scenery_is_offered_and_counted_only_once_accepted(tmp_path):
    results = DetectionFixture(tmp_path).add_videos({"reef.mp4": [Rock(0), SyntheticFish(1, 2)]}).results_directory
    fishray.track(results)
    overview = (client := ReviewClient(results, "reef")).get_json("overview")
    assert [track["state"] for track in overview["tracks"]] == ["open", "scenery"]
    assert ("scenery", 2) in [(item["kind"], item["track"]) for item in overview["queue"]]
    client.apply_edit("review", start=40, stop=45)
    for table in ("corrected_tracks", "labels"):
        assert query_rows(results, f"SELECT DISTINCT track_id FROM {table}") == [(1,)]
    assert query_rows(results, "SELECT false_boxes FROM disagreements") == [(0,)]
    client.apply_edit("accept", tracks=[2])
    assert query_rows(results, "SELECT max(max_n) FROM counts") == [(2,)]
