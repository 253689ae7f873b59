import numpy as np
import pytest

import fishray
from fishray.detector.loading import fetch_model
from fishray.errors import FishrayError, UsageError
from fishray.metrics.detection_errors import Agreement, measure_agreement
from tests.support.archives import FAST_OVERRIDES, read_result_table, use_serial_executor


def test_an_int8_model_counts_the_same_and_is_never_mixed_with_the_original(
    drawn_archive, looped_results, tmp_path, monkeypatch
):
    use_serial_executor(monkeypatch)
    file, results = tmp_path / "mine.int8", tmp_path / "results"

    metrics = fishray.quantise(drawn_archive.directory, file, "starter", frames=9, overrides=FAST_OVERRIDES)
    summary = fishray.run(drawn_archive.directory, results, file, overrides=FAST_OVERRIDES)

    assert metrics["frames_calibrated"] == metrics["frames_compared"] == 9
    assert metrics["share_found_by_both"] > 0.9
    assert summary.last_run.frames_by_backend == {"openvino int8": 52}
    assert read_result_table(results, "counts")["max_n"] == read_result_table(looped_results, "counts")["max_n"]
    assert read_result_table(results, "detections")["score"] != read_result_table(looped_results, "detections")["score"]
    with pytest.raises(UsageError, match="weights differ"):
        fishray.run(drawn_archive.directory, results, "starter", overrides=FAST_OVERRIDES)
    with pytest.raises(UsageError, match="exists"):
        fishray.quantise(drawn_archive.directory, file, "starter")


def test_videos_without_detections_and_invalid_int8_files_are_rejected(drawn_archive, tmp_path):
    (tmp_path / "other.int8").write_bytes(b"weights")

    with pytest.raises(FishrayError, match="finds no animal"):
        fishray.quantise(
            next(drawn_archive.directory.glob("leer*")), tmp_path / "a.int8", "starter", overrides=FAST_OVERRIDES
        )
    with pytest.raises(FishrayError, match=r"other\.int8: .* not a file that `fishray quantise` wrote"):
        fetch_model(str(tmp_path / "other.int8"))


def test_agreement_counts_the_boxes_of_both_sides():
    def make_frame(*rows):
        rows = np.reshape(rows, (-1, 2))
        return rows[:, :1] + [0, 0, 20, 20], np.zeros(len(rows)), rows[:, 1]

    left = [make_frame((0, 0.9), (50, 0.8), (100, 0.26)), make_frame((0, 0.5))]
    right = [make_frame((0.5, 0.89), (52, 0.8), (100, 0.245)), make_frame()]

    assert measure_agreement(left, right) == Agreement(
        box_count=6, equal_fraction=3 / 6, matched_fraction=5 / 6, same_count_fraction=0
    )
