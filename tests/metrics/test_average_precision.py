"""Matching, AP, size classes and error causes, against ultralytics' functions and cases with known results."""

from types import SimpleNamespace

import numpy as np
import pytest

from fishray.metrics.detection import (
    UNMATCHED,
    DetectionCounts,
    ImageBoxes,
    Matching,
    find_best_f1_index,
    rank_classes,
    select_labelled_rankings,
)
from fishray.metrics.detection_errors import find_false_negatives, find_false_positives

CLASSES, SEEDS = 4, range(12)


def make_random_matching(seed):
    """Crowded boxes of all sizes. The last class is never labelled, and some images are empty."""
    rng, labels, predictions = np.random.default_rng(seed), [], []
    for count in [5, *rng.integers(0, 9, 10)]:
        centres, sides = rng.uniform(0.4, 0.6, (count, 2)), np.exp(rng.uniform(-4, -1, (count, 1))) * np.ones(2)
        corners, class_ids = np.hstack([centres - sides / 2, centres + sides / 2]), rng.integers(0, CLASSES - 1, count)
        labels.append((corners, class_ids, np.ones(count)))
        detected = rng.integers(0, count, rng.integers(0, 3 * count)) if count else np.empty(0, int)
        jittered = corners[detected] + rng.uniform(-0.25, 0.25, (len(detected), 4)) * sides[detected, :1]
        predicted_classes = np.where(
            rng.random(len(detected)) < 0.8, class_ids[detected], rng.integers(0, CLASSES, len(detected))
        )
        predictions.append((jittered, predicted_classes, np.sort(rng.random(len(detected)))[::-1]))
    return Matching.from_boxes(ImageBoxes.from_images(predictions), ImageBoxes.from_images(labels))


def make_matching(labels, predictions):
    """Match one image. Each row is x, y, width and height in percent, the class, and for predictions the score."""

    def make_boxes(rows):
        table = np.array(rows, float).reshape(-1, 6)
        corners = np.hstack([table[:, :2], table[:, :2] + table[:, 2:4]]) / 100
        return ImageBoxes.from_images([(corners, table[:, 4], table[:, 5])])

    return Matching.from_boxes(make_boxes(predictions), make_boxes([(*row, 1) for row in labels]))


def match_with_ultralytics(predictions, labels, image):
    import torch
    from ultralytics.engine.validator import BaseValidator
    from ultralytics.utils.metrics import box_iou

    (predicted_ids, predicted_corners), (label_ids, label_corners) = (
        (
            torch.tensor(boxes.class_ids[boxes.image_indices == image]),
            torch.tensor(640 * boxes.corners[boxes.image_indices == image]),
        )
        for boxes in (predictions, labels)
    )
    validator = SimpleNamespace(iouv=torch.linspace(0.5, 0.95, 10))
    return BaseValidator.match_predictions(
        validator, predicted_ids, label_ids, box_iou(label_corners, predicted_corners)
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_matches_precision_recall_and_ap_equal_ultralytics(seed):
    from ultralytics.utils.metrics import ap_per_class

    matching = make_random_matching(seed)
    predictions, labels = matching.predictions, matching.labels
    hits = np.vstack(
        [match_with_ultralytics(predictions, labels, image) for image in np.unique(predictions.image_indices)]
    )
    _, _, precision, recall, _, ap, *_ = ap_per_class(hits, predictions.scores, predictions.class_ids, labels.class_ids)

    rankings = select_labelled_rankings(rank_classes(matching, CLASSES))

    assert hits[:, 0].any() and not hits[:, 0].all()
    np.testing.assert_array_equal(matching.matched_labels.T != UNMATCHED, hits)
    np.testing.assert_allclose([ranking.average_precisions for ranking in rankings], ap, atol=1e-12)
    at_best = np.array([ranking.curves[:2, find_best_f1_index(rankings)] for ranking in rankings])
    np.testing.assert_allclose(at_best.T, [precision, recall], atol=1e-12)


@pytest.mark.parametrize("seed", SEEDS)
def test_size_classes_and_error_lists_add_up_to_the_total(seed):
    matching = make_random_matching(seed)

    total, *sizes = (
        DetectionCounts.from_rankings(rank_classes(matching, CLASSES, size), 0.3) for size in (None, 0, 1, 2)
    )

    for count in ("hits", "false_alarms", "misses"):
        assert sum(getattr(size, count) for size in sizes) == getattr(total, count) > 0
    assert len(find_false_negatives(matching, 0.3).rows) == total.misses
    assert len(find_false_positives(matching, 0.3).rows) == total.false_alarms


def test_only_a_true_positive_uses_the_size_of_its_label():
    small, medium, large = (0, 0, 4.5, 5, 0), (20, 20, 10, 10, 0), (50, 50, 40, 40, 0)
    medium_box_on_small, small_false_positive = (0, 0, 5.5, 5, 0, 0.8), (95, 0, 2, 2, 0, 0.9)
    matching = make_matching([small, medium, large], [small_false_positive, medium_box_on_small, (*large, 0.7)])

    rankings = [rank_classes(matching, 1, size) for size in range(3)]

    assert [DetectionCounts.from_rankings(size_rankings, 0.25) for size_rankings in rankings] == [
        DetectionCounts(1, 1, 0, 0.5, 1.0),
        DetectionCounts(0, 0, 1, None, 0.0),
        DetectionCounts(1, 0, 0, 1.0, 1.0),
    ]
    # The small label's box has an IoU of 0.82.
    assert [size_rankings[0].average_precisions[0] for size_rankings in rankings] == pytest.approx([0.5, 0, 1])
    assert rankings[0][0].average_precisions[6:8] == pytest.approx([0.5, 0])


def test_errors_have_causes_and_are_sorted_by_severity():
    labels = {
        "hit": (0, 0, 10, 10, 0),
        "shared box": (1, 0, 10, 10, 0),
        "unseen": (0, 50, 30, 30, 0),
        "low score": (20, 0, 20, 20, 0),
        "poor box": (50, 0, 15, 15, 0),
        "wrong class": (80, 0, 12, 12, 0),
        "hit twice": (50, 50, 10, 10, 0),
    }
    predictions = [
        (*labels["hit"], 0.95),
        (*labels["hit twice"], 0.9),
        (80, 80, 10, 10, 0, 0.8),
        (51, 50, 10, 10, 0, 0.7),
        (50, 0, 15, 5, 0, 0.6),
        (80, 0, 12, 12, 1, 0.5),
        (*labels["low score"], 0.4),
    ]
    matching = make_matching(labels.values(), predictions)

    false_negatives, false_positives = find_false_negatives(matching, 0.5), find_false_positives(matching, 0.5)

    expected = ["unseen", "poor box", "wrong class", "shared box", "low score"]
    assert false_negatives.causes.tolist() == [list(labels)[row] for row in false_negatives.rows] == expected
    assert false_negatives.scores.tolist() == [0, 0, 0, 0, 0.4]
    assert false_positives.causes.tolist() == ["background", "duplicate", "poor box", "wrong class"]


def test_a_model_that_finds_nothing_scores_zero():
    matching = make_matching([(0, 0, 10, 10, 0)], [])

    [ranking] = rank_classes(matching, 1)

    assert not ranking.average_precisions.any() and not ranking.curves.any()
    assert find_false_negatives(matching, 0.25).causes.tolist() == ["unseen"]
