import numpy as np
import pytest

from fishray.metrics.scoring import pool, score_sequence
from fishray.settings.loading import UltralyticsTracker, convert_ultralytics_settings
from fishray.tracking.tracker import track_sequence
from tests.support.tracking_sets import load_sequences
from tests.support.ultralytics_tracker import track_with_ultralytics
from tests.tracking.embeddings import attach_identity_embeddings
from tests.tracking.online.scenes import make_random_school

TUNED = {"track_high_thresh": 0.5, "track_low_thresh": 0.2, "new_track_thresh": 0.6, "match_thresh": 0.6}


@pytest.mark.parametrize("kind", ["bytetrack", "botsort"])
@pytest.mark.parametrize(("seed", "changes"), [(0, {}), (1, {"fuse_score": False}), (2, TUNED)])
def test_every_box_and_identity_equals_ultralytics(kind, seed, changes):
    detections = make_random_school(seed, steps=60, moving_camera=kind == "botsort")
    assert_equal_to_ultralytics(detections, UltralyticsTracker(tracker_type=kind, track_buffer=60, **changes))


@pytest.mark.parametrize(
    ("seed", "changes"),
    [(0, {"match_thresh": 0.4}), (1, TUNED | {"proximity_thresh": 0.1}), (2, TUNED | {"appearance_thresh": 0.9})],
)
def test_with_appearance_too(seed, changes):
    school = make_random_school(seed, animals=12, steps=60, moving_camera=True)
    detections = attach_identity_embeddings(school, school.class_ids, noise=0.6)
    detections.embeddings[::7] = 0
    settings = UltralyticsTracker(tracker_type="botsort", track_buffer=60, **changes)
    with_reid = settings.model_copy(update={"with_reid": True})

    assert_equal_to_ultralytics(detections, with_reid)
    off, on = (track_sequence(detections, convert_ultralytics_settings(variant)) for variant in (settings, with_reid))
    assert off.detection_rows.tolist() != on.detection_rows.tolist()


def assert_equal_to_ultralytics(detections, settings):
    actual, expected = (
        track_sequence(detections, convert_ultralytics_settings(settings)),
        track_with_ultralytics(detections, settings),
    )
    actual_order, expected_order = (np.lexsort((tracks.boxes[:, 0], tracks.steps)) for tracks in (actual, expected))
    np.testing.assert_allclose(actual.boxes[actual_order], expected.boxes[expected_order], atol=1e-2)
    id_pairs = set(zip(actual.track_ids[actual_order], expected.track_ids[expected_order], strict=True))
    assert len(id_pairs) == actual.track_ids.max() == expected.identity_count


@pytest.mark.parametrize(
    ("kind", "directory"),
    [("bytetrack", "zebrafish-15fps"), ("botsort", "zebrafish-15fps"), ("botsort", "mot17/MOT17-13")],
)
def test_real_sequences_score_as_with_ultralytics(test_data, kind, directory):
    sequences, settings = (
        load_sequences(test_data / directory, camera_motion=True),
        UltralyticsTracker(tracker_type=kind),
    )
    actual = pool(
        score_sequence(truth, track_sequence(detections, convert_ultralytics_settings(settings)))
        for detections, truth in sequences
    )
    expected = pool(
        score_sequence(truth, track_with_ultralytics(detections, settings)) for detections, truth in sequences
    )
    assert actual.metrics()["HOTA"] == pytest.approx(expected.metrics()["HOTA"], abs=0.2)
    assert actual.metrics()["identities"] == pytest.approx(expected.metrics()["identities"], rel=0.02)
