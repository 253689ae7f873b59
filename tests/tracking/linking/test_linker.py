from dataclasses import replace

import numpy as np
import pytest

from fishray.tracking.columns import SequenceDetections, Tracks, make_unknown_camera_motion
from fishray.tracking.linking.linker import link_tracks
from fishray.tracking.settings import LinkerSettings
from tests.tracking.linking.swimmers import (
    Animal,
    apply_pan,
    clip_to_frame,
    count_identities,
    group_animals_by_track,
    make_false_positives,
    make_times_s,
    run_linker,
    select_rows,
    simulate_detections,
)

FRAME_RATES = [5, 15, 30, 60]


def add_score_noise(detections):
    noise = np.random.default_rng(0).uniform(-0.2, 0.2, len(detections.steps))
    return replace(detections, scores=detections.scores + noise)


@pytest.mark.parametrize("times_s", [[], [0.0], make_times_s(2)])
def test_no_detections_give_no_tracks(times_s):
    assert len(run_linker(SequenceDetections.make_empty(times_s)).steps) == 0


def test_a_single_frame_keeps_its_good_boxes():
    detections, animal_ids = simulate_detections(
        np.zeros(1), Animal(), Animal((900, 300)), Animal((1400, 700), score=0.15)
    )
    assert group_animals_by_track(run_linker(detections), animal_ids) == [{0}, {1}]


def test_a_track_begins_at_its_first_box():
    detections, _ = simulate_detections(make_times_s(4), Animal(start_s=1))
    assert run_linker(detections).detection_rows.tolist() == list(range(45))


def test_the_weak_boxes_of_a_fading_animal_are_kept():
    detections, _ = simulate_detections(make_times_s(4), Animal())
    scores = np.where((detections.steps < 10) | (detections.steps >= 50), 0.12, 0.85)
    assert run_linker(replace(detections, scores=scores)).detection_rows.tolist() == list(range(60))


@pytest.mark.parametrize("fps", FRAME_RATES)
def test_a_gap_is_bridged_and_filled(fps):
    animal, times_s = Animal(missed_s=(3, 4.6)), make_times_s(8, fps)
    tracks = run_linker(simulate_detections(times_s, animal)[0])
    assert count_identities(tracks) == 1
    assert tracks.steps[tracks.detection_rows >= 0].tolist() == animal.get_detected_steps(times_s).tolist()
    np.testing.assert_allclose(tracks.boxes, animal.get_boxes(times_s), atol=10)


def test_settings_decide_how_readily_a_gap_is_bridged():
    detections, _ = simulate_detections(make_times_s(10), Animal(missed_s=(3, 5.5)))
    assert count_identities(run_linker(detections)) == 2
    assert count_identities(run_linker(detections, max_gap_s=3)) == 1
    assert count_identities(run_linker(detections, max_gap_s=3, link_bias=-10)) == 2


def test_a_weak_box_in_a_gap_is_used_instead_of_an_interpolated_one():
    weak_detection = Animal((300 + 120 * 2.4, 500), start_s=2.4, stop_s=2.45, score=0.12)
    detections, animal_ids = simulate_detections(make_times_s(5), Animal(missed_s=(2, 3)), weak_detection)
    assert group_animals_by_track(run_linker(detections), animal_ids) == [{0, 1}]
    assert group_animals_by_track(run_linker(detections, min_box_score=0.15), animal_ids) == [{0}]


def test_boxes_that_never_overlap_their_successors_are_linked_without_the_online_tracker():
    fast_animals = [Animal((100, y), (500, 0), size=(30, 20)) for y in (300, 600)]
    detections, animal_ids = simulate_detections(make_times_s(3, fps=5), *fast_animals)
    tracks = link_tracks(detections, Tracks.make_empty(), LinkerSettings())
    assert sorted(map(list, group_animals_by_track(tracks, animal_ids))) == [[0], [1]]
    assert len(tracks.steps) == len(animal_ids)


@pytest.mark.parametrize("fps", FRAME_RATES)
def test_animals_that_cross_unseen_keep_their_identities(fps):
    crossing = [
        Animal((600, 440), (100, 20), missed_s=(2.6, 3.4)),
        Animal((1200, 440), (-100, 20), missed_s=(2.6, 3.4)),
    ]
    detections, animal_ids = simulate_detections(make_times_s(6, fps), *crossing)
    assert group_animals_by_track(run_linker(detections), animal_ids) == [{0}, {1}]


def test_a_swap_by_the_online_tracker_is_undone():
    detections, animal_ids = simulate_detections(
        make_times_s(6), Animal((600, 490), (100, 0)), Animal((1200, 510), (-100, 0))
    )
    ids = 1 + np.where(detections.steps > 45, 1 - animal_ids, animal_ids)
    online = Tracks(detections.steps, ids, np.arange(len(animal_ids)), detections.boxes, detections.class_ids)
    assert group_animals_by_track(link_tracks(detections, online, LinkerSettings()), animal_ids) == [{0}, {1}]


@pytest.mark.parametrize("fps", FRAME_RATES)
@pytest.mark.parametrize("wait_s", [0.3, 1.0])
@pytest.mark.parametrize("frame_size_known", [True, False])
def test_an_exiting_animal_is_not_linked_to_an_entering_one(fps, wait_s, frame_size_known):
    exiting, entering = Animal((1370, 500), (200, 0)), Animal((1970, 500), (-200, 0), start_s=3 + wait_s)
    detections = clip_to_frame(simulate_detections(make_times_s(7, fps), exiting, entering)[0])
    tracks = run_linker(detections if frame_size_known else replace(detections, frame_size=None), link_bias=10)
    assert count_identities(tracks) == 2
    assert (tracks.detection_rows >= 0).all()


def test_animals_in_succession_are_counted_separately():
    animals = [Animal((-50, 500), (1000, 0), start_s=2.1 * index, size=(300, 120)) for index in range(5)]
    assert count_identities(run_linker(clip_to_frame(simulate_detections(make_times_s(11, 30), *animals)[0]))) == 5


def test_an_animal_at_the_border_keeps_its_identity():
    assert (
        count_identities(
            run_linker(simulate_detections(make_times_s(6), Animal((1870, 200), (0, 60), missed_s=(2.5, 3.2)))[0])
        )
        == 1
    )


@pytest.mark.parametrize("fps", FRAME_RATES)
def test_an_animal_seen_well_for_a_second_is_kept(fps):
    brief = Animal((900, 800), start_s=2, stop_s=3, score=0.7)
    detections, animal_ids = simulate_detections(make_times_s(6, fps), Animal(score=0.9), brief)
    assert group_animals_by_track(run_linker(detections), animal_ids) == [{0}, {1}]


@pytest.mark.parametrize("fps", FRAME_RATES)
def test_a_brief_detection_is_dropped_despite_a_high_score(fps):
    flicker = Animal((900, 800), start_s=2, stop_s=2.2, score=0.95)
    detections, animal_ids = simulate_detections(make_times_s(6, fps), Animal(), flicker)
    assert group_animals_by_track(run_linker(detections), animal_ids) == [{0}]


@pytest.mark.parametrize("fps", FRAME_RATES)
def test_scattered_false_positives_give_no_tracks(fps):
    times_s = make_times_s(60, fps)
    assert count_identities(run_linker(make_false_positives(times_s, 2 * len(times_s), scores=(0.05, 0.35)))) == 0


def test_persistent_clutter_is_rejected_by_its_score():
    clutter, _ = simulate_detections(make_times_s(60), Animal(velocity=(0, 0), score=0.2))
    assert count_identities(run_linker(clutter)) == 0
    assert count_identities(run_linker(clutter, min_track_score=0.15)) == 1


@pytest.mark.parametrize("velocity", [(120, 0), (0, 0)])
def test_six_animals_at_a_medium_score_count_beside_three_at_a_high_score(velocity):
    animals = [Animal((300, 100 * (lane + 1)), velocity, score=0.97 if lane % 3 == 0 else 0.5) for lane in range(9)]
    detections, animal_ids = simulate_detections(make_times_s(8), *animals)
    assert sorted(map(list, group_animals_by_track(run_linker(detections), animal_ids))) == [[n] for n in range(9)]


@pytest.mark.parametrize("seed", range(25))
def test_whether_a_track_is_kept_does_not_depend_on_the_scores_or_classes_of_other_tracks(seed):
    rng = np.random.default_rng(seed)
    starts_s, durations_s = rng.uniform(0, 5, 6), np.exp(rng.uniform(-1.5, 1.5, 6))
    subjects = [
        Animal(
            (150 + 700 * (lane % 3), 100 + 550 * (lane // 3)),
            (rng.uniform(0, 50), 0),
            start_s,
            start_s + duration_s,
            score=score,
        )
        for lane, (start_s, duration_s, score) in enumerate(
            zip(starts_s, durations_s, rng.uniform(0.2, 0.7, 6), strict=True)
        )
    ]
    others = [Animal((x, 1000), (20, 0)) for x in (300, 900, 1500)]
    detections, animal_ids = simulate_detections(make_times_s(10, rng.choice(FRAME_RATES)), *subjects, *others)
    scores, is_other = detections.scores + rng.normal(0, 0.02, len(animal_ids)), animal_ids >= len(subjects)

    def list_tracked_subjects(other_score, other_class_id):
        changed = replace(
            detections, scores=np.where(is_other, other_score, scores), class_ids=is_other * other_class_id
        )
        tracks = group_animals_by_track(run_linker(changed), animal_ids)
        return sorted(sorted(animals) for animals in tracks if min(animals) < len(subjects))

    expected = list_tracked_subjects(0.0, 0)  # the other animals are not detected
    assert expected
    for other_score, other_class_id in [(0.3, 0), (0.6, 1), (0.97, 0), (0.97, 1), (1.0, 0)]:
        assert list_tracked_subjects(other_score, other_class_id) == expected


def test_a_gap_is_not_bridged_to_a_tracklet_with_a_very_different_score():
    detections, _ = simulate_detections(make_times_s(8), Animal(missed_s=(3, 4)))
    detections = replace(detections, scores=np.where(detections.steps < 50, 0.95, 0.35))
    assert count_identities(run_linker(detections, score_odds_ratio=1, link_bias=-4)) == 2
    assert count_identities(run_linker(detections, score_odds_ratio=1000, link_bias=-4)) == 1


@pytest.mark.parametrize("fps", FRAME_RATES)
@pytest.mark.parametrize("offsets", [(0, 0), (0, 15), (0, 22), (0, 11, 22)])
def test_an_animal_that_is_detected_as_several_classes_counts_once(fps, offsets):
    """The boxes have an IoU of 0.64 or more, and the class with the highest score changes between frames."""
    boxes = [Animal((300 + offset, 500), score=0.7, class_id=index) for index, offset in enumerate(offsets)]
    detections, rng = simulate_detections(make_times_s(10, fps), *boxes)[0], np.random.default_rng(1)
    detections = add_score_noise(detections)
    assert count_identities(run_linker(select_rows(detections, rng.random(len(detections.steps)) > 0.1))) == 1


def test_animals_of_different_classes_stay_separate_when_they_cross_or_one_is_inside_the_other():
    large, small = Animal((600, 500), (100, 0)), Animal((600, 500), (100, 0), size=(40, 20), score=0.7, class_id=1)
    crossing = Animal((1200, 514), (-100, 0), score=0.7, class_id=2)
    detections, animal_ids = simulate_detections(make_times_s(6), large, small, crossing)
    tracks = run_linker(detections)
    assert sorted(map(list, group_animals_by_track(tracks, animal_ids))) == [[0], [1], [2]]
    assert sorted(tracks.detection_rows) == list(range(len(animal_ids)))


def test_a_motionless_animal_with_identical_boxes_is_one_track():
    detections, _ = simulate_detections(make_times_s(60), Animal(velocity=(0, 0), missed_s=(30, 31)), jitter=0)
    tracks = run_linker(detections)
    assert count_identities(tracks) == 1
    np.testing.assert_allclose(tracks.boxes, np.tile([250, 475, 350, 525], (900, 1)), atol=1e-3)


@pytest.mark.parametrize(
    "duplicate",
    [Animal(), Animal((315, 500), size=(70, 45), score=0.7), Animal((315, 500), class_id=1)],
    ids=["same box", "part of the body", "another class"],
)
def test_a_second_box_on_one_animal_is_dropped(duplicate):
    detections, _ = simulate_detections(make_times_s(5), Animal(), duplicate)
    score_noise = np.random.default_rng(0).normal(0, 0.01, len(detections.steps))
    tracks = run_linker(replace(detections, scores=detections.scores + score_noise))
    assert tracks.steps.tolist() == list(range(75))


def test_each_track_takes_the_class_with_the_highest_total_score():
    detections, animal_ids = simulate_detections(
        make_times_s(4), Animal(missed_s=(2, 2.5)), Animal((900, 800), class_id=7)
    )
    is_misclassified = (animal_ids == 0) & (detections.steps % 5 < 3)
    classes, scores = np.where(is_misclassified, 2, detections.class_ids + 3), np.where(is_misclassified, 0.5, 0.9)
    tracks = run_linker(replace(detections, class_ids=classes, scores=scores))
    assert set(zip(tracks.track_ids.tolist(), tracks.class_ids.tolist(), strict=True)) == {(1, 3), (2, 10)}


def test_smoothing_brings_noisy_boxes_nearer_the_truth():
    detections, _ = simulate_detections(make_times_s(10, 30), Animal(), jitter=4)
    truth = Animal().get_boxes(detections.times_s)
    assert np.abs(run_linker(detections).boxes - truth).mean() < 0.5 * np.abs(detections.boxes - truth).mean()


def test_camera_motion_prevents_a_swap_of_neighbours_during_a_pan():
    times_s = make_times_s(6)
    row = [Animal((x, 500), (0, 20), missed_s=(3, 3.5)) for x in (600, 800)]
    offsets = np.outer(np.interp(times_s, [3, 3.4], [0, 200]), [1, 0])
    unpanned, animal_ids = simulate_detections(times_s, *row)
    detections = apply_pan(unpanned, offsets)
    tracks = run_linker(detections)
    assert group_animals_by_track(tracks, animal_ids) == [{0}, {1}]
    np.testing.assert_allclose(
        tracks.boxes[tracks.track_ids == 1], row[0].get_boxes(times_s) + np.tile(offsets, 2), atol=4
    )
    uncompensated = replace(detections, camera_motion=make_unknown_camera_motion(len(times_s)))
    assert {0, 1} in group_animals_by_track(run_linker(uncompensated), animal_ids)


def test_no_box_is_interpolated_outside_the_frame():
    times_s = make_times_s(6)
    offsets = np.outer(np.interp(times_s, [2.5, 2.7, 3.3, 3.5], [0, -900, -900, 0]), [1, 0])
    tracks = run_linker(
        apply_pan(simulate_detections(times_s, Animal(velocity=(20, 0), missed_s=(2.5, 3.5)))[0], offsets)
    )
    assert count_identities(tracks) == 1
    assert 45 not in tracks.steps


def test_uneven_steps_are_measured_in_time():
    times_s = np.cumsum(np.random.default_rng(0).choice([1 / 30, 1 / 15, 0.3], 60))
    animal = Animal((100, 500), (200, 0), missed_s=(3, 4))
    tracks = run_linker(simulate_detections(times_s, animal)[0])
    assert count_identities(tracks) == 1
    np.testing.assert_allclose(tracks.boxes, animal.get_boxes(times_s), atol=6)


def test_nothing_is_linked_across_a_long_pause_in_the_recording():
    times_s = np.concatenate([make_times_s(3), 600 + make_times_s(3)])
    assert count_identities(run_linker(simulate_detections(times_s, Animal(velocity=(0, 0)))[0])) == 2


def test_a_time_lapse_is_linked_although_its_steps_exceed_the_longest_gap():
    assert count_identities(run_linker(simulate_detections(np.arange(20) * 10.0, Animal(velocity=(0.5, 0)))[0])) == 1


def test_a_school_of_500_keeps_every_identity():
    school = [Animal((100 + 60 * x, 50 + 50 * y), (80, 0), size=(40, 16)) for x in range(25) for y in range(20)]
    detections, animal_ids = simulate_detections(make_times_s(3), *school)
    is_detected = np.random.default_rng(0).random(len(animal_ids)) > 0.1
    tracks = run_linker(select_rows(detections, is_detected))
    assert sorted(map(list, group_animals_by_track(tracks, animal_ids[is_detected]))) == [
        [index] for index in range(500)
    ]
