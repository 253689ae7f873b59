from dataclasses import replace

import numpy as np
import pytest

from fishray.tracking.settings import LinkerSettings, TrackerSettings
from fishray.tracking.tracker import track_animals_and_scenery
from tests.tracking.linking.swimmers import (
    Animal,
    apply_pan,
    clip_to_frame,
    count_identities,
    group_animals_by_track,
    make_times_s,
    simulate_detections,
)

ROCK = Animal((900, 500), (0, 0), score=0.5)
each_frame_rate = pytest.mark.parametrize("fps", [2, 5, 30])


def split_tracks(detections, **settings):
    noise = np.random.default_rng(1).uniform(-0.01, 0.01, len(detections.steps))
    detections = replace(detections, scores=(detections.scores + noise).clip(0, 1))
    return track_animals_and_scenery(detections, TrackerSettings(linker=LinkerSettings(**settings)))


def count_animals_and_scenery(detections, **settings):
    return tuple(map(count_identities, split_tracks(detections, **settings)))


@pytest.mark.parametrize("score_noise", [0, 0.2])
@pytest.mark.parametrize(
    ("changes", "settings", "expected"),
    [
        ({}, {}, (0, 1)),
        ({}, {"min_motionless_score": 0.4}, (1, 0)),
        ({"score": 0.8}, {}, (1, 0)),
        ({"velocity": (2, 0)}, {}, (1, 0)),
        ({"start_s": 10}, {}, (1, 0)),
        ({"missed_s": (4, 25)}, {}, (0, 1)),
    ],
    ids=["scenery", "lower threshold", "confident", "slow", "appears late", "intermittent"],
)
def test_an_uncertain_box_that_stays_throughout_is_scenery(changes, settings, expected, score_noise):
    detections, _ = simulate_detections(make_times_s(30), replace(ROCK, **changes))
    noise = np.random.default_rng(0).uniform(-score_noise, score_noise, len(detections.steps))
    assert count_animals_and_scenery(replace(detections, scores=detections.scores + noise), **settings) == expected


def test_a_steady_medium_score_is_confident_and_a_fluctuating_one_is_not():
    detections, _ = simulate_detections(make_times_s(30), replace(ROCK, score=0.6))
    assert count_animals_and_scenery(detections) == (1, 0)
    scores = np.random.default_rng(0).uniform(0.4, 0.8, len(detections.steps))
    assert count_animals_and_scenery(replace(detections, scores=scores)) == (0, 1)


def test_boxes_too_weak_for_a_track_show_that_the_spot_always_looks_alike():
    detections, _ = simulate_detections(make_times_s(60), ROCK, jitter=3)
    is_lit = abs(detections.times_s - 30) < 3
    assert count_animals_and_scenery(replace(detections, scores=np.where(is_lit, 0.7, 0.07))) == (0, 1)


@each_frame_rate
@pytest.mark.parametrize(("arrives", "leaves"), [(True, True), (True, False), (False, True)])
def test_an_uncertain_fish_that_arrives_or_leaves_is_an_animal_however_long_it_rests(fps, arrives, leaves):
    phases = [replace(ROCK, start_s=4 * arrives, stop_s=120 - 4 * leaves)]
    phases += [Animal((660, 500), (60, 0), stop_s=4, score=0.5)] * arrives
    phases += [Animal((900, 500), (60, 0), start_s=116, score=0.5)] * leaves
    animals, scenery = split_tracks(simulate_detections(make_times_s(120, fps), *phases)[0])
    assert count_identities(scenery) == 0
    assert (animals.detection_rows >= 0).sum() >= 0.98 * 120 * fps


@each_frame_rate
def test_no_track_runs_from_scenery_onto_a_passing_fish(fps):
    """The fish hides the rock, and is itself detected only from there on."""
    rock, fish = replace(ROCK, missed_s=(10, 14)), Animal((930, 500), (50, 0), start_s=10, stop_s=20, score=0.6)
    detections, animal_ids = simulate_detections(make_times_s(30, fps), rock, fish)
    assert {0, 1} in group_animals_by_track(split_tracks(detections, min_motionless_score=0)[0], animal_ids)

    animals, scenery = split_tracks(detections)

    assert group_animals_by_track(animals, animal_ids) == [{1}]
    assert set(np.flatnonzero(animal_ids == 0)) <= set(scenery.detection_rows)


def test_a_spot_that_many_fish_pause_at_is_no_scenery():
    visits = []
    for start_s in range(0, 120, 12):
        visits += [Animal((600, 500), (150, 0), start_s, start_s + 2, score=0.5)]
        visits += [replace(ROCK, start_s=start_s + 2, stop_s=start_s + 7)]
        visits += [Animal((900, 500), (150, 0), start_s + 7, start_s + 9, score=0.5)]
    assert count_animals_and_scenery(simulate_detections(make_times_s(120), *visits)[0]) == (10, 0)


def test_dropping_scenery_leaves_consecutive_ids():
    fish = [Animal((100, y), (40, 0), start_s) for y, start_s in [(100, 0), (900, 3)]]
    detections, animal_ids = simulate_detections(make_times_s(20), ROCK, *fish)
    assert group_animals_by_track(split_tracks(detections)[0], animal_ids) == [{1}, {2}]


def test_an_animal_that_the_camera_follows_is_no_scenery():
    times_s = make_times_s(30)
    detections, _ = simulate_detections(times_s, Animal(score=0.6))
    assert count_animals_and_scenery(apply_pan(detections, np.outer(times_s, [-120, 0]))) == (1, 0)


@pytest.mark.parametrize(
    ("changes", "expected"), [({}, (0, 1)), ({"velocity": (0, 30)}, (1, 0)), ({"stop_s": 12}, (1, 0))]
)
def test_scenery_passes_through_the_view_of_a_moving_camera(changes, expected):
    times_s = make_times_s(40)
    detections, _ = simulate_detections(times_s, replace(ROCK, origin=(3000, 300), **changes))
    assert count_animals_and_scenery(clip_to_frame(apply_pan(detections, np.outer(times_s, [-150, 0])))) == expected
