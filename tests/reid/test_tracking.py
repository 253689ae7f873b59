"""ReID from a trained model through stored embeddings to tracks, `evaluate` and `tune`."""

import shutil

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError, UsageError
from fishray.results.detections import read_contiguous_chapters
from fishray.results.store import Results
from fishray.results.videos import read_videos
from fishray.settings.loading import load_tracker
from tests.reid.settings import CROP_OVERRIDES
from tests.support.archives import get_file_mtimes, read_result_table, use_serial_executor
from tests.support.reid_videos import run_and_import_labels
from tests.support.tuning_sequences import patch_search_in_process

WITH_REID = {"tracker.with_reid": True}
# This cost limit allows almost no match by motion alone, so appearance must make a difference.
STRICT = "preset: botsort\nmatch_cost_limit: 0.2\nreid_min_iou: 0.1\nreid_min_similarity: 0.6\n"
SMALL = {"tune.search": "random", "tune.population": 3, "tune.generations": 1}


@pytest.fixture(scope="module")
def embedded(labelled_videos, trained, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_serial_executor(monkeypatch)
        directory = tmp_path_factory.mktemp("embedded")
        return run_and_import_labels(
            labelled_videos, directory, image_size=288, reid_model=trained["model"], reid_min_score=0.3
        )


@pytest.fixture
def strict(tmp_path):
    (tmp_path / "strict.yaml").write_text(STRICT)
    return tmp_path / "strict.yaml"


def test_each_embedding_reaches_its_box_across_chapters(embedded):
    results = Results(embedded)
    chapters = read_videos(results)
    for index, video in enumerate(chapters):
        video.chapter, video.offset_s = index + 1, 4.0 * index

    (contiguous,) = read_contiguous_chapters(results, chapters, with_embeddings=True)

    detections, is_strong = contiguous.columns, contiguous.columns.scores >= 0.3
    assert 0 < is_strong.mean() < 1
    np.testing.assert_array_equal(
        detections.embeddings[is_strong], read_result_table(embedded, "embeddings")["embedding"].to_pylist()
    )
    assert not detections.embeddings[~is_strong].any()


def test_evaluate_shows_what_track_stores_with_and_without_appearance(embedded, strict, tmp_path):
    results = shutil.copytree(embedded, tmp_path / "results")
    (expected,) = fishray.evaluate(results, trackers=[strict]).reid
    assert expected.with_reid.pooled["HOTA"] > expected.motion_only.pooled["HOTA"]

    for overrides, scores in ((WITH_REID, expected.with_reid), ({}, expected.motion_only)):
        fishray.track(results, tracker=strict, overrides=overrides)
        stored = fishray.evaluate(results)
        assert stored.trackers[0].pooled == scores.pooled
        assert stored.reid[0].with_reid.pooled == expected.with_reid.pooled
    output = CliRunner().invoke(app, ["evaluate", str(results)]).output
    assert "motion only" in output
    assert f"{expected.with_reid.pooled['HOTA']:.3f}" in output


def test_asking_for_appearance_that_is_not_stored_changes_nothing(labelled_videos, labelled, tmp_path):
    (tracker := tmp_path / "botsort.yaml").write_text("tracker_type: botsort\nwith_reid: True\nmodel: auto")
    before, message = get_file_mtimes(labelled), r"no appearance is stored for scene0\.mp4.*detect\.reid_model"

    with pytest.raises(FishrayError, match=message):
        fishray.track(labelled, overrides=WITH_REID)
    with pytest.raises(FishrayError, match=message):
        fishray.evaluate(labelled, trackers=[tracker])
    with pytest.raises(FishrayError, match=message):
        fishray.tune(labelled, tmp_path / "tuned", tracker=tracker)
    with pytest.raises(UsageError, match=r"set detect\.reid_model"):
        fishray.run(labelled_videos / "videos", tmp_path / "results", "starter", overrides=WITH_REID)
    assert fishray.evaluate(labelled).reid == []
    assert get_file_mtimes(labelled) == before


def test_unused_settings_of_appearance_leave_the_tracks_current(embedded, tmp_path):
    results = shutil.copytree(embedded, tmp_path / "results")
    before = get_file_mtimes(results / "tracks")

    fishray.track(results, overrides={"tracker.reid_min_iou": 0.1, "tracker.linker.appearance_weight": 2})

    assert get_file_mtimes(results / "tracks") == before


def test_embeddings_of_other_detections_are_rejected(embedded, tmp_path):
    results = Results(shutil.copytree(embedded, tmp_path / "results"))
    stored = results.read_table("embeddings", "scene1.mp4")
    shifted = stored.drop_columns("frame").append_column("frame", pc.add(stored["frame"], 100))
    results.write_table("embeddings", "scene1.mp4", shifted, {})

    with pytest.raises(FishrayError, match=r"does not fit the detections of scene1\.mp4"):
        fishray.track(results.root.url, overrides=WITH_REID)


def test_tune_searches_the_settings_of_appearance(embedded, strict, tmp_path, monkeypatch):
    patch_search_in_process(monkeypatch)

    for tracker, setting in (("botsort", "reid_min_similarity"), ("linked", "linker.appearance_weight")):
        fishray.tune(embedded, tmp_path / tracker, tracker=tracker, overrides=SMALL | WITH_REID)
        assert setting in pq.read_schema(tmp_path / tracker / "trials.parquet").names
    toggle = {"tune.space.with_reid": "true,false", "tune.search": "grid"}
    fishray.tune(embedded, tmp_path / "whether", tracker=strict, overrides=toggle)
    assert load_tracker(str(tmp_path / "whether" / "best.yaml")).with_reid
    with pytest.raises(UsageError, match="reid_min_iou has no effect with a linker"):
        fishray.tune(embedded, tmp_path / "idle", overrides=WITH_REID | {"tune.space.reid_min_iou": "0..1"})
    with pytest.raises(UsageError, match="reid_min_iou has no effect unless"):
        fishray.tune(embedded, tmp_path / "idle", tracker="botsort", overrides={"tune.space.reid_min_iou": "0..1"})


def test_crops_of_tracks_are_marked_as_model_labelled(embedded, tmp_path):
    summary = fishray.reid_crops(
        embedded, tmp_path / "crops", overrides=CROP_OVERRIDES | {"reid.crops.source": "tracks"}
    )
    tiny = {
        "reid.train.osnet_width": 0.1,
        "reid.train.epochs": 1,
        "reid.train.width_px": 32,
        "reid.train.height_px": 32,
    }

    assert sum(summary.verdicts.values()) == read_result_table(embedded, "tracks")["interpolated"].to_pylist().count(
        False
    )
    assert fishray.reid_train(tmp_path / "crops", tmp_path / "model", overrides=tiny)["model_labelled"]
