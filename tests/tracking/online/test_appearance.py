from dataclasses import replace

import numpy as np
import pytest

from fishray.tracking.online import tracker as online
from fishray.tracking.settings import PRESETS
from fishray.tracking.tracker import track_sequence
from tests.tracking.embeddings import attach_embeddings, attach_identity_embeddings
from tests.tracking.online.scenes import make_box, make_random_school, make_sequence, make_settings, track_all_frames

RED, BLUE, NONE = (1, 0), (-1, 0.1), (0, 0)


def track_position_swap(last_embeddings=(BLUE, RED), **changes):
    """Track two overlapping fish, RED on the left; return their ids in a last frame with `last_embeddings`."""
    detections = attach_embeddings(
        make_sequence([[make_box(100, 0.8), make_box(110, 0.8)]] * 6), np.array([RED, BLUE] * 5 + [*last_embeddings])
    )
    return track_all_frames(detections, make_settings("botsort", **{"with_reid": True} | changes))[-1]


def is_equal_output(first, second):
    return all(np.array_equal(column, getattr(second, name)) for name, column in vars(first).items())


def test_appearance_overrules_overlap():
    assert track_position_swap() == [2, 1]
    assert track_position_swap(with_reid=False) == [1, 2]


def test_appearance_needs_overlap_and_similarity():
    assert track_position_swap(reid_min_iou=0.7) == [1, 2]
    approximate = [(-1, 1), (1, 1)]
    assert track_position_swap(approximate, reid_min_similarity=0.8) == [2, 1]
    assert track_position_swap(approximate, reid_min_similarity=0.95) == [1, 2]


def test_a_box_without_an_embedding_has_zero_similarity():
    weak = attach_embeddings(
        make_sequence([[make_box(100)]] * 3 + [[make_box(110, 0.26)]]), np.array([RED] * 3 + [NONE])
    )
    settings = make_settings("botsort", with_reid=True, reid_min_similarity=0)

    assert track_all_frames(weak, settings)[-1] == [None]
    assert track_all_frames(attach_embeddings(weak, np.array([RED] * 4)), settings)[-1] == [1]


@pytest.mark.parametrize("name", PRESETS)
def test_embeddings_are_ignored_without_with_reid(name):
    school = make_random_school(0)

    assert is_equal_output(
        *(
            track_sequence(detections, PRESETS[name])
            for detections in (school, attach_identity_embeddings(school, school.class_ids))
        )
    )


@pytest.mark.parametrize("name", ["botsort", "linked"])
def test_a_sequence_in_which_no_box_has_an_embedding(name):
    school = replace(make_random_school(1), embeddings=np.empty((len(make_random_school(1).steps), 0)))

    assert is_equal_output(
        track_sequence(school, make_settings(name, with_reid=True)), track_sequence(school, PRESETS[name])
    )


def test_a_larger_workspace_gives_the_same_tracks(monkeypatch):
    school, settings = make_random_school(2), make_settings("botsort", with_reid=True)
    school = attach_identity_embeddings(school, school.class_ids)
    expected = track_sequence(school, settings)
    monkeypatch.setattr(online, "WORKSPACE_SIZES", (9, 200))

    assert is_equal_output(track_sequence(school, settings), expected)


def test_embeddings_must_be_present_and_normalized():
    detections = make_sequence([[make_box(100)]])
    with pytest.raises(ValueError, match="no embeddings"):
        track_sequence(detections, make_settings("botsort", with_reid=True))
    for bad in ([[2.0, 0]], [[np.nan, 0]], [[1.0, 0], [0, 1]]):
        with pytest.raises(ValueError, match="embeddings must"):
            replace(detections, embeddings=np.array(bad))
