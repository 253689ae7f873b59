"""Invariants of the linker's output, checked on seeded random sequences."""

from dataclasses import astuple, replace

import numpy as np
import pytest

from fishray.tracking.columns import SequenceDetections
from tests.tracking.linking.swimmers import count_identities, run_linker, select_rows

pytestmark = pytest.mark.filterwarnings("error")


def make_random_sequence(seed):
    """Random walks with degenerate boxes, uneven time steps, and camera motion that is often unknown."""
    rng = np.random.default_rng(seed)
    step_count, walkers = rng.choice([1, 2, 3, 10, 80]), rng.integers(1, 9)
    intervals_s = rng.choice([1 / 60, 1 / 15, 0.2, 3]) * rng.choice([1, 1, 1, 1, 2, 9], step_count)
    moves = rng.normal(0, rng.choice([0, 2, 30]), (step_count, walkers, 2))
    steps, walker = np.nonzero(rng.random((step_count, walkers)) < rng.uniform(0.3, 1.2))
    corners = (rng.uniform(0, 300, (walkers, 2)) + moves.cumsum(axis=0))[steps, walker]
    sides = rng.choice([0.01, 30, 60, 5000], (walkers, 2))[walker]
    sides *= rng.choice([1, 0, -1], sides.shape, p=[0.96, 0.02, 0.02])
    motion = np.eye(2, 3) + rng.normal(0, [0.01, 0.01, 3], (step_count, 2, 3))
    motion *= rng.choice([1, np.nan, 0], (step_count, 1, 1), p=[0.7, 0.25, 0.05])
    scores, classes = rng.choice([0, 0.15, 0.5, 0.8, 0.8, 1], len(steps)), rng.integers(3, size=len(steps))
    boxes, frame_size = np.hstack([corners, corners + sides]), (400, 300) if seed % 2 else None
    return SequenceDetections(intervals_s.cumsum(), motion, steps, boxes, scores, classes, frame_size)


def assert_well_formed(tracks, detections):
    is_detected = tracks.detection_rows >= 0
    rows = tracks.detection_rows[is_detected]
    assert len(set(rows)) == len(rows)
    assert (detections.steps[rows] == tracks.steps[is_detected]).all()
    assert len(set(zip(tracks.steps, tracks.track_ids, strict=True))) == len(tracks.steps)
    assert list(dict.fromkeys(tracks.track_ids)) == list(range(1, count_identities(tracks) + 1))
    assert np.isfinite(tracks.boxes).all()
    assert (tracks.boxes[:, 2:] > tracks.boxes[:, :2]).all()
    for track in range(1, count_identities(tracks) + 1):
        track_mask = tracks.track_ids == track
        assert is_detected[track_mask][[0, -1]].all()
        assert len(set(tracks.class_ids[track_mask])) == 1


def assert_equal_tracks(first, second):
    for left, right in zip(astuple(first), astuple(second), strict=True):
        np.testing.assert_array_equal(left, right)


def test_tracks_are_well_formed_and_repeatable():
    total = 0
    for seed in range(200):
        detections = make_random_sequence(seed)
        tracks = run_linker(detections)
        assert_well_formed(tracks, detections)
        assert_equal_tracks(tracks, run_linker(detections))
        total += count_identities(tracks)
    assert total > 200


def test_linking_across_dives_keeps_every_detected_box():
    merge_count = 0
    for seed in range(100):
        detections = make_random_sequence(seed)
        surfacings, tracks = (run_linker(detections, max_gap_s=0.1, max_dive_s=value) for value in (0, 5))
        assert_well_formed(tracks, detections)
        assert set(tracks.detection_rows) - {-1} == set(surfacings.detection_rows) - {-1}
        merge_count += count_identities(tracks) < count_identities(surfacings)
    assert merge_count > 5


def test_the_order_of_boxes_within_a_frame_does_not_matter():
    for seed in range(40):
        rng = np.random.default_rng(seed)
        detections = make_random_sequence(seed)
        detections = replace(detections, scores=rng.uniform(0.3, 1, len(detections.steps)))
        order = np.lexsort((rng.random(len(detections.steps)), detections.steps))
        shuffled = run_linker(select_rows(detections, order))
        assert_equal_tracks(
            run_linker(detections), replace(shuffled, detection_rows=np.append(order, -1)[shuffled.detection_rows])
        )
