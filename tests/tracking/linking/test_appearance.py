from dataclasses import replace

import numpy as np
import pytest

from fishray.tracking.linking.appearance import CosineCalibration, fit_calibration
from fishray.tracking.settings import LinkerSettings, TrackerSettings
from fishray.tracking.tracker import track_sequence
from tests.support.reid_videos import make_uninformative_embeddings
from tests.support.tracking_sets import load_sequences
from tests.tracking.embeddings import attach_embeddings, attach_identity_embeddings
from tests.tracking.linking.swimmers import (
    Animal,
    group_animals_by_track,
    make_times_s,
    run_linker,
    simulate_detections,
)
from tests.tracking.online.scenes import make_random_school


def link_with_appearance(detections, **settings):
    return track_sequence(detections, TrackerSettings(with_reid=True, linker=LinkerSettings(**settings)))


def simulate_lane_swap():
    """Two fish swim side by side, are undetected for a second, and reappear in each other's lane."""
    segments = [Animal((300, y), (40, 0), stop_s=12) for y in (500, 560)]
    segments += [Animal((300 + 13 * 40, y), (40, 0), start_s=13) for y in (560, 500)]
    detections, segment_ids = simulate_detections(make_times_s(25), *segments)
    return detections, segment_ids % 2


def assert_same_links(first, second):
    np.testing.assert_array_equal(first.detection_rows, second.detection_rows)
    np.testing.assert_array_equal(first.track_ids, second.track_ids)


def test_appearance_undoes_a_swap():
    detections, animal_ids = simulate_lane_swap()

    assert group_animals_by_track(run_linker(detections), animal_ids) == [{0, 1}, {0, 1}]
    assert group_animals_by_track(
        link_with_appearance(attach_identity_embeddings(detections, animal_ids)), animal_ids
    ) == [{0}, {1}]
    assert_same_links(
        link_with_appearance(attach_identity_embeddings(detections, animal_ids), appearance_weight=0),
        run_linker(detections),
    )


def test_endpoints_without_embeddings_are_linked_by_motion():
    detections, animal_ids = simulate_lane_swap()
    has_embedding = np.abs(detections.times_s[detections.steps] - 12.5) > 1.5
    partial = attach_embeddings(
        detections, attach_identity_embeddings(detections, animal_ids).embeddings * has_embedding[:, None]
    )

    assert_same_links(link_with_appearance(partial), run_linker(detections))


def test_a_lone_animal_is_linked_by_motion_however_it_changes():
    detections, _ = simulate_detections(make_times_s(12), Animal(missed_s=(5, 6)))
    changed = attach_identity_embeddings(detections, (detections.steps > 80).astype(int))

    assert_same_links(link_with_appearance(changed), run_linker(detections))


@pytest.mark.parametrize("seed", range(4))
def test_uninformative_embeddings_change_no_link(seed):
    school = make_random_school(seed, animals=12, steps=300)
    vectors = make_uninformative_embeddings(school)

    for kind in ("constant", "random"):
        assert_same_links(link_with_appearance(attach_embeddings(school, vectors[kind])), run_linker(school))


@pytest.mark.parametrize("kind", ["constant", "random", "place only"])
def test_useless_embeddings_change_no_link_of_real_fish(test_data, kind):
    for detections, _ in load_sequences(test_data / "zebrafish-15fps"):
        assert_same_links(
            link_with_appearance(attach_embeddings(detections, make_uninformative_embeddings(detections)[kind])),
            run_linker(detections),
        )


@pytest.mark.parametrize("seed", range(3))
def test_links_are_invariant_to_a_time_offset(seed):
    detections, animal_ids = simulate_lane_swap()
    late = replace(
        attach_identity_embeddings(detections, animal_ids, seed=seed), times_s=detections.times_s + 3600 * seed
    )

    assert group_animals_by_track(link_with_appearance(late), animal_ids) == [{0}, {1}]


@pytest.mark.parametrize("seed", range(5))
def test_calibration_is_the_likelihood_ratio_of_two_gaussians(seed):
    rng = np.random.default_rng(seed)
    other, gap, deviation = rng.uniform(-0.2, 0.4), rng.uniform(0.15, 0.4), 0.2

    calibration = fit_calibration(rng.normal(other + gap, deviation, 4000), rng.normal(other, deviation, 4000))

    assert calibration.slope == pytest.approx(gap / deviation**2, rel=0.1)
    assert -calibration.offset / calibration.slope == pytest.approx(other + gap / 2, abs=0.02)


def test_calibration_is_flat_without_significance_and_finite_for_separable_data():
    rng = np.random.default_rng(0)

    assert all(fit_calibration(*rng.normal(0, 0.2, (2, 300))) == CosineCalibration() for _ in range(200))
    assert (
        fit_calibration(np.ones(10), np.zeros(10)) == fit_calibration(np.empty(0), np.empty(0)) == CosineCalibration()
    )
    assert 5 < fit_calibration(np.ones(500), np.zeros(500)).slope < 100
