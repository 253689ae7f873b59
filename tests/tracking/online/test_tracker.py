import pickle
from dataclasses import astuple, replace

import numpy as np
import pytest

from fishray.errors import FishrayError
from fishray.tracking.columns import SequenceDetections
from fishray.tracking.online import tracker as online
from fishray.tracking.online.engine import run_engine
from fishray.tracking.settings import PRESETS
from fishray.tracking.tracker import track_sequence
from tests.tracking.online.scenes import (
    make_box,
    make_random_school,
    make_sequence,
    make_settings,
    track_all_frames,
    track_last_frame,
)

ONLINE_PRESETS = [name for name, settings in PRESETS.items() if settings.linker is None]


def make_frames_with_gap(missed_frames):
    return [[make_box(100)]] * 5 + [[]] * missed_frames + [[make_box(100)]] * 2


def assert_equal_tracks(first, second):
    for left, right in zip(astuple(first), astuple(second), strict=True):
        np.testing.assert_array_equal(left, right)


@pytest.mark.parametrize(("fps", "longest_gap"), [(5, 6), (29.97, 31), (30, 31), (60, 61)])
def test_a_lifetime_is_in_seconds(fps, longest_gap):
    assert track_last_frame(make_frames_with_gap(longest_gap), make_settings("botsort"), fps=fps) == [1]
    assert track_last_frame(make_frames_with_gap(longest_gap + 1), make_settings("botsort"), fps=fps) == [2]


@pytest.mark.parametrize("fps", [1, 60])
def test_a_lifetime_in_steps_ignores_the_rate(fps):
    settings = make_settings("botsort", lost_lifetime_steps=10)
    assert track_last_frame(make_frames_with_gap(10), settings, fps=fps) == [1]
    assert track_last_frame(make_frames_with_gap(11), settings, fps=fps) == [2]


def test_frames_further_apart_than_the_lifetime_still_link():
    assert track_last_frame([[make_box(100)]] * 4, make_settings("botsort"), fps=0.2) == [1]


def test_no_track_survives_a_long_pause():
    times_s = np.array([0, 0.1, 0.2, 0.3, 60, 60.1])
    assert track_last_frame([[make_box(100)]] * 6, make_settings("botsort"), times_s=times_s) == [2]


def test_prediction_spans_dropped_frames():
    kept_frames = np.array([*range(20), 28, 29])
    frames = [[make_box(8 * frame)] for frame in kept_frames]
    assert track_last_frame(frames, make_settings("botsort"), times_s=kept_frames / 30) == [1]
    assert track_last_frame(frames, make_settings("botsort")) == [2]


def test_sort_needs_three_frames_and_survives_one_miss():
    frames = [[]] + [[make_box(100)]] * 3 + [[], [make_box(100)], [], [], [make_box(100)]]
    assert track_all_frames(make_sequence(frames), make_settings("sort")) == [
        [],
        [None],
        [None],
        [1],
        [],
        [1],
        [],
        [],
        [None],
    ]


def test_an_unconfirmed_track_uses_no_id():
    assert track_last_frame([[], [make_box(500)], [make_box(100)], [make_box(100)]], make_settings("botsort")) == [1]


def test_a_track_needs_the_starting_score():
    assert track_last_frame(
        [[make_box(100, score=0.5), make_box(300, score=0.6)]], make_settings("slr", new_track_score=0.6)
    ) == [None, 1]


@pytest.mark.parametrize(("duplicate_iou", "expected"), [(0.85, [1, None]), (1, [1, 2])])
def test_a_lost_duplicate_of_an_older_track_is_dropped(duplicate_iou, expected):
    duplicates = [make_box(100), make_box(102)]
    frames = [[make_box(100)]] * 3 + [duplicates] * 3 + [[make_box(100)], duplicates]
    assert track_last_frame(frames, make_settings("botsort", duplicate_iou=duplicate_iou)) == expected


@pytest.mark.parametrize("box_model", ["width-height", "aspect-height"])
def test_tracks_follow_a_camera_that_pans_and_zooms(box_model):
    motion = np.tile(np.eye(2, 3), (5, 1, 1))
    motion[4] = [[3, 0, 50], [0, 3, -20]]
    detections = make_sequence([[make_box(100)]] * 4 + [[(290, 250, 410, 310, 1, 0)]], camera_motion=motion)
    settings = make_settings("botsort", box_model=box_model)
    np.testing.assert_allclose(track_sequence(detections, settings).boxes[4], [290, 250, 410, 310], atol=1e-3)
    assert track_all_frames(detections, make_settings("botsort", camera_motion=False))[-1] == [None]


def test_a_track_has_the_class_with_the_highest_total_score():
    frames = [[make_box(100, score, class_id=class_id)] for score, class_id in [(0.4, 0), (0.9, 2), (0.4, 0)]]
    assert track_sequence(make_sequence(frames), make_settings("botsort")).class_ids.tolist() == [2, 2, 2]


def test_boxes_without_area_are_left_out():
    frames = [[(5, 5, 5, 9, 1, 0), (9, 9, 5, 5, 1, 0), make_box(100)]] * 2
    assert track_last_frame(frames, make_settings("bytetrack")) == [None, None, 1]


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("times_s", [[], [0, 1, 2]])
def test_empty_input_gives_empty_output(name, times_s):
    assert track_sequence(SequenceDetections.make_empty(times_s), PRESETS[name]).boxes.shape == (0, 4)


@pytest.mark.parametrize("name", ONLINE_PRESETS)
@pytest.mark.parametrize("seed", range(10))
def test_the_output_satisfies_its_invariants(name, seed):
    detections = make_random_school(seed, moving_camera=seed % 2)
    tracks = track_sequence(detections, PRESETS[name])
    ids, first_rows = np.unique(tracks.track_ids, return_index=True)
    assert ids.tolist() == list(range(1, len(ids) + 1))
    assert (np.diff(first_rows) > 0).all()
    assert len(set(tracks.detection_rows)) == len(set(zip(tracks.steps, tracks.track_ids, strict=True)))
    assert len(set(tracks.detection_rows)) == len(tracks.steps) > 0
    assert len(set(zip(tracks.track_ids, tracks.class_ids, strict=True))) == len(ids)
    assert (detections.scores[tracks.detection_rows] > PRESETS[name].low_score).all()
    assert (tracks.boxes[:, 2:] > tracks.boxes[:, :2]).all()


@pytest.mark.parametrize("seed", range(5))
def test_ids_are_invariant_to_time_offset_and_pixel_scale(seed):
    detections = make_random_school(seed)
    transformed = replace(detections, times_s=detections.times_s + 36_000, boxes=detections.boxes * 4)
    assert track_all_frames(transformed, PRESETS["slr-tdr"]) == track_all_frames(detections, PRESETS["slr-tdr"])


def test_exceeding_a_workspace_gives_the_same_tracks(monkeypatch):
    school = make_random_school(0, animals=500, steps=20)
    expected = track_sequence(school, PRESETS["slr-tdr"])
    monkeypatch.setattr(online, "WORKSPACE_SIZES", (1, 300, 450, 600, 100_000))
    assert_equal_tracks(track_sequence(school, PRESETS["slr-tdr"]), expected)


def test_a_frame_beyond_the_largest_workspace_is_rejected():
    with pytest.raises(FishrayError, match="1,000,000 tracks or overlapping pairs"):
        track_sequence(make_sequence([[make_box(100)] * 1100] * 2), PRESETS["botsort"])


def test_read_only_columns_from_ray_need_no_second_compilation():
    detections, buffers = make_random_school(0), []
    message = pickle.dumps(detections, protocol=5, buffer_callback=buffers.append)
    deserialized = pickle.loads(message, buffers=[bytes(buffer) for buffer in buffers])
    assert not deserialized.boxes.flags.writeable
    assert_equal_tracks(track_sequence(deserialized, PRESETS["slr"]), track_sequence(detections, PRESETS["slr"]))
    assert len(run_engine.signatures) == 1
