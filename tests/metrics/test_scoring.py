from collections import defaultdict

import numpy as np
import pytest
from trackeval.datasets import MotChallenge2DBox
from trackeval.metrics import CLEAR, HOTA, Identity

from fishray.metrics.scoring import Truth, build_mot17_truth, pool, score_sequence
from fishray.metrics.trajectories import Trajectories

STEPS = 25
ORACLES = {
    HOTA(): ("HOTA", "DetA", "AssA", "LocA"),
    CLEAR({"PRINT_CONFIG": False}): ("MOTA", "IDSW", "Frag"),
    Identity({"PRINT_CONFIG": False}): ("IDF1",),
}


def make_random_case(seed):
    """Return crowded truth, and tracks with jitter, misses, duplicates and swaps. Both have some empty steps."""
    rng = np.random.default_rng(seed)
    animal_count = rng.integers(1, 16)
    corners = rng.uniform(0, rng.choice([15, 60, 200]), (animal_count, 2))
    corners = corners + rng.normal(0, 2, (STEPS, animal_count, 2)).cumsum(axis=0)
    boxes = np.concatenate([corners, corners + rng.uniform(15, 40, (animal_count, 2))], axis=2)

    def sample_boxes(boxes, ids, fraction):
        present = (rng.random(ids.shape) < fraction) & (rng.random((STEPS, 1)) < 0.85)
        return Trajectories(np.nonzero(present)[0], ids[present], boxes[present])

    ids = np.tile(np.arange(2 * animal_count), (STEPS, 1))
    truth = sample_boxes(boxes, ids[:, :animal_count], 0.9)
    for step in rng.integers(0, STEPS, 6):
        ids[step:] = np.where(rng.random(2 * animal_count) < 0.2, ids[step:] + 100, ids[step:])
        swapped = rng.choice(2 * animal_count, 2, replace=False)
        ids[step:, swapped] = ids[step:, swapped[::-1]]
    tracked_boxes = np.tile(boxes, (1, 2, 1)) + rng.normal(0, rng.choice([0.5, 3]), (STEPS, 2 * animal_count, 4))
    return truth, sample_boxes(tracked_boxes, ids, np.repeat([0.8, 0.15], animal_count))


def to_trackeval_data(labels, tracks, ignored=False, classes=1):
    """Apply TrackEval's MOT17 preprocessing and IoU."""
    dataset = object.__new__(MotChallenge2DBox)
    dataset.benchmark, dataset.do_preproc, dataset.valid_class_numbers = "MOT17", True, range(1, 14)
    names = {"pedestrian": 1, "person_on_vehicle": 2, "static_person": 7, "distractor": 8, "reflection": 12}
    dataset.class_name_to_class_id = names
    ignored, classes = np.broadcast_to(ignored, len(labels)), np.broadcast_to(classes, len(labels))
    raw = defaultdict(list, num_timesteps=STEPS, seq="random")
    for step in range(STEPS):
        true, tracked = labels.steps == step, tracks.steps == step
        frame = {
            "gt_ids": labels.track_ids[true],
            "gt_dets": labels.boxes[true],
            "gt_classes": classes[true],
            "gt_extras": {"zero_marked": ~ignored[true]},
            "tracker_ids": tracks.track_ids[tracked],
            "tracker_dets": tracks.boxes[tracked],
            "tracker_classes": np.ones(tracked.sum()),
            "tracker_confidences": np.ones(tracked.sum()),
            "similarity_scores": dataset._calculate_box_ious(labels.boxes[true], tracks.boxes[tracked], "x0y0x1y1"),
        }
        for key, value in frame.items():
            raw[key].append(value)
    return dataset.get_preprocessed_seq_data(raw, "pedestrian")


def assert_equals_trackeval(totals, *sequences):
    for oracle, names in ORACLES.items():
        results = dict(enumerate(map(oracle.eval_sequence, sequences)))
        expected = oracle.combine_sequences(results) if len(results) > 1 else results[0]
        for name in names:
            scale = 1 if name in ("IDSW", "Frag") else 100
            assert totals.metrics()[name] == pytest.approx(scale * np.mean(expected[name]), abs=1e-8), name


def make_empty_trajectories():
    return Trajectories([], [], [])


def make_stationary_trajectories(ids_by_step):
    """Give each id a distinct fixed position."""
    ids = np.array([identity for step in ids_by_step for identity in step])
    steps = np.repeat(np.arange(len(ids_by_step)), list(map(len, ids_by_step)))
    return Trajectories(steps, ids, 20 * ids[:, None] + [0, 0, 10, 10])


@pytest.mark.parametrize("seed", range(60))
def test_a_sequence_scores_as_in_trackeval(seed):
    truth, tracks = make_random_case(seed)
    assert_equals_trackeval(score_sequence(Truth(truth), tracks), to_trackeval_data(truth, tracks))


@pytest.mark.parametrize("seed", range(20))
def test_mot17_rules_score_as_in_trackeval(seed):
    labels, tracks = make_random_case(seed)
    rng = np.random.default_rng(seed)
    classes = rng.choice([1, 1, 1, 1, 2, 3, 7, 8, 9, 12], 16)[labels.track_ids]
    ignored = rng.random(len(labels)) < 0.1
    totals = score_sequence(build_mot17_truth(labels, ignored, classes), tracks)
    assert_equals_trackeval(totals, to_trackeval_data(labels, tracks, ignored, classes))


def test_sequences_pool_as_in_trackeval_even_empty_ones():
    truth, tracks = make_random_case(100)
    cases = [
        *map(make_random_case, range(3)),
        (truth, make_empty_trajectories()),
        (make_empty_trajectories(), tracks),
        (make_empty_trajectories(), make_empty_trajectories()),
    ]
    sequence_totals = [score_sequence(Truth(truth), tracks) for truth, tracks in cases]
    sequences = [to_trackeval_data(*case) for case in cases]
    for totals, sequence in zip(sequence_totals, sequences, strict=True):
        assert_equals_trackeval(totals, sequence)
    assert_equals_trackeval(pool(sequence_totals), *sequences)


@pytest.mark.parametrize("width", range(21))
def test_an_iou_exactly_on_a_threshold_scores_as_in_trackeval(width):
    truth, tracks = Trajectories([0], [1], [[0, 0, 20, 7]]), Trajectories([0], [1], [[0, 0, width, 7]])
    assert_equals_trackeval(score_sequence(Truth(truth), tracks), to_trackeval_data(truth, tracks))


def test_ids_may_be_any_integers():
    truth, tracks = make_random_case(1)
    huge = Trajectories(tracks.steps, 2**63 - 1 - tracks.track_ids * 2**40, tracks.boxes)
    assert score_sequence(Truth(truth), huge).metrics() == score_sequence(Truth(truth), tracks).metrics()


def test_count_errors_do_not_cancel_but_bias_does():
    too_many = score_sequence(
        Truth(make_stationary_trajectories([[1], [1]])), make_stationary_trajectories([[1, 2], [3, 4]])
    )  # 3 tracks, 1 of MaxN
    too_few = score_sequence(
        Truth(make_stationary_trajectories([[1, 2, 3]])), make_stationary_trajectories([[1], [2]])
    )  # −1 track, −2 of MaxN
    expected = {"identities": 6, "true_identities": 4, "track_count_mae": 2, "track_count_bias": 1}
    expected |= {"max_n_mae": 1.5, "max_n_bias": -0.5}
    assert pool([too_many, too_few]).metrics().items() >= expected.items()


def test_a_duplicate_id_in_one_step_is_rejected():
    with pytest.raises(ValueError, match="id 7 occurs twice in step 1"):
        make_stationary_trajectories([[7], [3, 7, 7]])
