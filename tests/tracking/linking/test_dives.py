from dataclasses import replace

import numpy as np
import pytest

from fishray.settings.loading import load_settings
from tests.tracking.linking.pods import JOB_FILE, PodScenario, compute_group_size_errors
from tests.tracking.linking.swimmers import (
    Animal,
    count_identities,
    group_animals_by_track,
    make_times_s,
    run_linker,
    select_rows,
    simulate_detections,
)


def simulate_formation(animals, duration_s=120, seed=0):
    """Each animal is visible for 4 s at a time, and dives for 5 to 30 s."""
    detections, animal_ids = simulate_detections(make_times_s(duration_s, fps=5), *animals)
    cycles_s = np.random.default_rng(seed).uniform(9, 34, (len(animals), 20))
    elapsed_s = detections.times_s[detections.steps, None] - (cycles_s.cumsum(axis=1) - 20)[animal_ids]
    is_visible = ((elapsed_s >= 0) & (elapsed_s < 4)).any(axis=1)
    return select_rows(detections, is_visible), animal_ids[is_visible]


def list_tracked_animals(detections, animal_ids, **settings):
    return sorted(map(sorted, group_animals_by_track(run_linker(detections, **settings), animal_ids)))


@pytest.mark.parametrize("camera", ["measured", "unknown", "fixed"])
def test_the_drone_survey_job_estimates_the_size_of_50_simulated_pods(camera):
    errors = compute_group_size_errors(range(50), PodScenario(camera=camera), load_settings(JOB_FILE))
    assert np.abs(errors[:, 0]).mean() <= 0.5


def test_each_animal_of_a_formation_keeps_one_track_and_has_no_boxes_while_submerged():
    detections, animal_ids = simulate_formation([Animal((200, 200 * lane), (12, 0)) for lane in range(1, 5)])
    assert count_identities(run_linker(detections)) > 15
    assert list_tracked_animals(detections, animal_ids, max_dive_s=60) == [[0], [1], [2], [3]]
    assert (run_linker(detections, max_dive_s=60).detection_rows >= 0).all()


def test_an_animal_that_joins_is_not_linked_to_one_that_left():
    resident, leaving = Animal((200, 500), (12, 0)), Animal((200, 200), (12, 0), stop_s=60)
    joining = Animal((920, 900), (12, 0), start_s=60)
    assert list_tracked_animals(*simulate_formation([resident, leaving, joining]), max_dive_s=60) == [[0], [1], [2]]


def test_a_track_that_jumps_to_a_surfacing_neighbour_is_split():
    diving, surfacing = Animal(velocity=(12, 0), stop_s=4), Animal((355, 700), (12, 0), start_s=4.6, stop_s=9)
    detections, animal_ids = simulate_detections(make_times_s(30, fps=5), diving, surfacing)
    assert list_tracked_animals(detections, animal_ids, link_bias=10) == [[0, 1]]
    assert list_tracked_animals(detections, animal_ids, link_bias=10, max_dive_s=60) == [[0], [1]]


def test_no_dive_exceeds_max_dive_s():
    detections, _ = simulate_detections(make_times_s(40, fps=5), Animal(velocity=(12, 0), missed_s=(5, 35)))
    assert count_identities(run_linker(detections, max_dive_s=31)) == 1
    assert count_identities(run_linker(detections, max_dive_s=29)) == 2
    assert count_identities(run_linker(detections, max_dive_s=31, dive_link_bias=-10)) == 2


def test_a_formation_is_followed_while_the_camera_rotates():
    detections, animal_ids = simulate_formation(
        [Animal((800, 120 * lane), (3, 0), size=(60, 60)) for lane in range(2, 8)]
    )
    centre, turn = complex(960, 540), np.exp(0.02j)  # a quarter turn in 16 s
    points = (detections.boxes[:, :2] + 30).astype(np.float64).view(np.complex128)
    points = ((points - centre) * turn ** detections.steps[:, None] + centre).view(np.float64)
    shift = centre * (1 - turn)
    warp = [[turn.real, -turn.imag, shift.real], [turn.imag, turn.real, shift.imag]]
    rotated = replace(
        detections, boxes=np.hstack([points - 30, points + 30]), camera_motion=[warp] * len(detections.times_s)
    )
    assert list_tracked_animals(rotated, animal_ids, max_dive_s=60) == [[index] for index in range(6)]
