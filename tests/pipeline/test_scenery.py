import numpy as np
import pyarrow as pa
import pytest

import fishray
from tests.support.archives import read_result_table
from tests.support.detection_results import DetectionFixture, SyntheticFish


class Rock(SyntheticFish):
    def iter_boxes(self, video_id):
        rng = np.random.default_rng(0)
        for box in super().iter_boxes(video_id):
            yield box | {"x1": 500, "x2": 560, "score": rng.uniform(0.3, 0.6)}


@pytest.fixture
def results(tmp_path):
    fixture = DetectionFixture(tmp_path).add_videos({"reef.mp4": [Rock(0), SyntheticFish(1, 2)], "sand.mp4": [Rock(0)]})
    fishray.track(fixture.results_directory)
    return fixture.results_directory


def query_rows(results, sql):
    return [tuple(row.values()) for row in pa.table(fishray.query(results, sql)).to_pylist()]


def test_scenery_is_stored_after_the_animals_and_is_not_counted(results):
    summaries = read_result_table(results, "track_summaries").select(["sequence_id", "track_id", "boxes", "static"])
    assert sorted(tuple(row.values()) for row in summaries.to_pylist()) == [
        ("reef", 1, 80, False),
        ("reef", 2, 100, True),
        ("sand", 1, 100, True),
    ]
    assert query_rows(results, "SELECT max_n FROM counts WHERE class_name = 'fish' ORDER BY deployment") == [(1,), (0,)]
    assert query_rows(results, "SELECT DISTINCT sequence_id, track_id FROM counted_tracks") == [("reef", 1)]


def test_exports_leave_scenery_out(results, tmp_path):
    fishray.export_mot(results, tmp_path / "mot")
    assert set(np.loadtxt(tmp_path / "mot/reef.txt", delimiter=",")[:, 1]) == {1}
    assert not (tmp_path / "mot/sand.txt").read_text()


def test_scenery_is_counted_if_the_rule_is_off(results):
    fishray.track(results, overrides={"tracker.linker.min_motionless_score": 0})
    assert query_rows(results, "SELECT max_n FROM counts WHERE class_name = 'fish' ORDER BY deployment") == [(2,), (1,)]
