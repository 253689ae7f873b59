import numpy as np
import pytest

from fishray.evaluation.trackeval_adapter import MAX_IDENTITIES, score_with_trackeval
from fishray.metrics.scoring import Truth, build_mot17_truth, pool, score_sequence
from fishray.metrics.trajectories import Trajectories
from tests.metrics.test_scoring import make_random_case


def test_trackeval_agrees_with_the_scorer_under_both_rules_and_with_empty_sequences():
    (labels, tracks), (other_labels, other_tracks) = make_random_case(1), make_random_case(2)
    empty = labels.select_rows(np.zeros(len(labels), bool))
    with_distractors = build_mot17_truth(labels, np.zeros(len(labels), bool), np.where(labels.track_ids % 2, 7, 1))
    sequences = [(with_distractors, tracks), (Truth(other_labels), other_tracks), (Truth(labels), empty)]
    sequences += [(Truth(empty), tracks), (Truth(empty), empty)]

    reference = score_with_trackeval(sequences)

    actual = pool(score_sequence(*sequence) for sequence in sequences).metrics()
    assert len(reference) == 8
    assert reference == pytest.approx({name: actual[name] for name in reference})


def test_trackeval_is_skipped_above_max_identities():
    rows = np.arange(MAX_IDENTITIES)
    single_box_tracks = Trajectories(rows, rows, np.tile([0, 0, 9, 9], (len(rows), 1)))

    assert score_with_trackeval([(Truth(single_box_tracks), single_box_tracks)]) is None
