import numpy as np
import pytest

from fishray.counting.questions import CountEvidence, plan_questions, weight_detections

FRAME_COUNT, FPS = 3000, 5


def build_evidence(counts, confirmed=(), weak_scores=0.0, gap_counts=0):
    counts, steps = np.asarray(counts, np.int64), np.arange(len(counts))
    is_confirmed = np.isin(steps, confirmed)
    detector_scores = 0.9 * np.where(is_confirmed, np.roll(counts, 1), counts) + weak_scores
    summed_scores = np.where(is_confirmed, counts, detector_scores)
    return CountEvidence(steps / FPS, counts, summed_scores, detector_scores, gap_counts + 0 * counts, is_confirmed)


def list_open_steps(evidence):
    return [question.step for question in plan_questions(evidence) if question.is_open]


def test_each_separate_peak_is_asked_before_a_neighbour_of_one():
    counts = np.zeros(FRAME_COUNT)
    counts[500:505] = counts[2000:2005] = 6
    assert sorted(step // 100 for step in list_open_steps(build_evidence(counts))[:2]) == [5, 20]


def test_a_count_above_the_confirmed_one_stays_open_however_many_frames_are_confirmed():
    counts = np.ones(FRAME_COUNT)
    counts[1001] = 2
    assert list_open_steps(build_evidence(counts, np.arange(0, FRAME_COUNT, 4))) == [1001]


def test_weak_detections_and_gaps_are_asked_although_their_count_is_lower():
    counts, extra = np.zeros(FRAME_COUNT), np.zeros(FRAME_COUNT, np.int64)
    counts[99:102], counts[[900, 2500]], extra[2500] = 4, 3, 2
    for hidden in ({"weak_scores": extra}, {"gap_counts": extra}):
        assert list_open_steps(build_evidence(counts, [100], **hidden))[0] == 2500


def test_an_answer_far_above_the_evidence_opens_more_questions():
    counts = np.zeros(FRAME_COUNT)
    expected_count = len(list_open_steps(build_evidence(counts, [100])))
    counts[100] = 6
    assert len(list_open_steps(build_evidence(counts, [100]))) > expected_count


def test_nothing_is_asked_once_every_frame_is_confirmed():
    assert plan_questions(build_evidence([1, 2, 1], [0, 1, 2])) == []
    assert list_open_steps(build_evidence([0])) == [0]


def test_a_box_within_a_stronger_one_of_its_frame_is_no_evidence():
    boxes = np.array([[0, 0, 10, 10], [5, 0, 15, 10], [1, 1, 4, 4], [1, 1, 4, 4]], np.float32)
    weights = weight_detections(np.array([0, 0, 0, 1]), boxes, np.array([0.81, 0.25, 0.16, 0.16]))
    assert weights == pytest.approx([0.9, 0.5 * 0.75, 0, 0.4])
