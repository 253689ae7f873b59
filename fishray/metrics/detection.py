"""Box matching, size classes, and precision, recall and AP as ultralytics' validator defines them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fishray.jit import Floats, Indices, Mask, Records
from fishray.metrics.trajectories import Trajectories, find_overlapping_boxes

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10) - 1e-9  # an IoU of exactly 0.6 must pass despite rounding error
UNMATCHED = -1
MIN_OVERLAP_IOU = 0.1  # pairs with a lower IoU are ignored

SIZE_NAMES = ("small", "medium", "large")
_MIN_MEDIUM_AREA, _MAX_MEDIUM_AREA = 0.0025, 0.0225
_TOLERANCE = 1e-6  # so that 0.05 × 0.05 is on the limit in either precision

SCORE_GRID = np.linspace(0, 1, 1000)
_RECALL_GRID = np.linspace(0, 1, 101)
_SMOOTHING_RADIUS = 50  # in elements of SCORE_GRID


@dataclass(frozen=True)
class ImageBoxes:
    """The boxes of many images, sorted by image and then by descending score. Labels have a score of 1."""

    image_indices: Indices
    corners: Floats  # normalized x1, y1, x2, y2; normalization preserves IoU
    class_ids: Indices
    scores: Floats

    @classmethod
    def from_images(cls, by_image: Sequence[tuple[NDArray, NDArray, NDArray]]) -> Self:
        """Concatenate each image's corners, class ids and scores."""
        corners, class_ids, scores = (np.concatenate(column) for column in zip(*by_image, strict=True))
        image_indices = np.repeat(np.arange(len(by_image)), [len(boxes[0]) for boxes in by_image])
        return cls(image_indices, corners.astype(np.float64), class_ids.astype(np.int64), scores.astype(np.float64))

    def __len__(self) -> int:
        return len(self.image_indices)

    @cached_property
    def area_fractions(self) -> Floats:
        """Each box's area, clipped to the image, as a fraction of the image's area."""
        x1, y1, x2, y2 = self.corners.clip(0, 1).T
        return (x2 - x1) * (y2 - y1)

    def get_rows(self, image_index: int) -> range:
        return range(*np.searchsorted(self.image_indices, [image_index, image_index + 1]).tolist())


@dataclass(frozen=True)
class Matching:
    predictions: ImageBoxes
    labels: ImageBoxes
    overlaps: Records  # EDGE: row in `predictions`, column in `labels`, IoU as weight; by row, then descending IoU
    matched_labels: NDArray[np.int32]  # (IoU thresholds, predictions): the label's row, or UNMATCHED

    @classmethod
    def from_boxes(cls, predictions: ImageBoxes, labels: ImageBoxes) -> Self:
        """Match each prediction, by descending score, to the unmatched label of its class with the highest IoU."""
        overlaps = find_overlapping_boxes(_to_trajectories(predictions), _to_trajectories(labels))
        overlaps = overlaps[overlaps["weight"] >= MIN_OVERLAP_IOU]
        overlaps = overlaps[np.lexsort((overlaps["column"], -overlaps["weight"], overlaps["row"]))]
        same_class = overlaps[predictions.class_ids[overlaps["row"]] == labels.class_ids[overlaps["column"]]]
        matches = [_match_greedily(same_class[same_class["weight"] >= iou], len(predictions)) for iou in IOU_THRESHOLDS]
        return cls(predictions, labels, overlaps, np.stack(matches))


@dataclass(frozen=True)
class Ranking:
    """One class's predictions, by descending score."""

    scores: Floats
    is_true_positive: Mask  # (IoU thresholds, boxes)
    is_counted: Mask  # the same shape; False where a box belongs to another size class
    label_count: int

    @cached_property
    def average_precisions(self) -> Floats:
        """The AP at each IoU threshold."""
        by_threshold = zip(self.is_true_positive, self.is_counted, strict=True)
        return np.array([compute_average_precision(flags[mask], self.label_count) for flags, mask in by_threshold])

    @cached_property
    def curves(self) -> Floats:
        """Precision, recall and F1 at IoU 0.5, for each score threshold in SCORE_GRID."""
        scores, is_true_positive = self.scores[self.is_counted[0]], self.is_true_positive[0, self.is_counted[0]]
        if not len(scores):
            return np.zeros((3, len(SCORE_GRID)))
        precision, recall = _compute_precision_recall(is_true_positive, self.label_count)
        precision = np.interp(-SCORE_GRID, -scores, precision, left=1)
        recall = np.interp(-SCORE_GRID, -scores, recall, left=0)
        return np.stack([precision, recall, 2 * precision * recall / np.maximum(precision + recall, 1e-16)])


@dataclass(frozen=True)
class DetectionCounts:
    """True positives (`hits`) and errors at one score threshold and IoU 0.5, pooled over classes."""

    hits: int
    false_alarms: int
    misses: int
    precision: float | None  # the fish paper's equation 17; None without boxes
    recall: float | None  # equation 18; None without labels

    @classmethod
    def from_rankings(cls, rankings: Sequence[Ranking], threshold: float) -> Self:
        flags = [item.is_true_positive[0, item.is_counted[0] & (item.scores >= threshold)] for item in rankings]
        hits, box_count = int(np.concatenate(flags).sum()), sum(map(len, flags))
        label_count = sum(ranking.label_count for ranking in rankings)
        precision, recall = (hits / count if count else None for count in (box_count, label_count))
        return cls(hits, box_count - hits, label_count - hits, precision, recall)


def classify_sizes(area_fractions: ArrayLike) -> Indices:
    """Return indices into `SIZE_NAMES`. Both limits belong to `medium`."""
    fractions = np.asarray(area_fractions, np.float64)
    is_large = fractions > _MAX_MEDIUM_AREA * (1 + _TOLERANCE)
    return (fractions >= _MIN_MEDIUM_AREA * (1 - _TOLERANCE)).astype(np.int64) + is_large


def rank_classes(matching: Matching, class_count: int, size: int | None = None) -> list[Ranking]:
    """Rank predictions, optionally of one `size`. True positives use their label's size, so size classes add up."""
    is_true_positive, scores = matching.matched_labels != UNMATCHED, matching.predictions.scores
    is_counted, label_mask = np.ones_like(is_true_positive), np.ones(len(matching.labels), bool)
    if size is not None:
        label_mask = classify_sizes(matching.labels.area_fractions) == size
        is_counted &= classify_sizes(matching.predictions.area_fractions) == size
        is_counted[is_true_positive] = label_mask[matching.matched_labels[is_true_positive]]
    label_counts = np.bincount(matching.labels.class_ids[label_mask], minlength=class_count).tolist()
    by_class = zip(_rank_rows_by_class(matching, class_count), label_counts, strict=True)
    return [Ranking(scores[rows], is_true_positive[:, rows], is_counted[:, rows], count) for rows, count in by_class]


def select_labelled_rankings(rankings: Sequence[Ranking]) -> list[Ranking]:
    """Return the classes that have labels; only those enter a mean over classes."""
    return [ranking for ranking in rankings if ranking.label_count]


def compute_mean_curves(rankings: Sequence[Ranking]) -> Floats:
    return np.mean([ranking.curves for ranking in select_labelled_rankings(rankings)], axis=0)


def find_best_f1_index(rankings: Sequence[Ranking]) -> int:
    """Return the SCORE_GRID index of the peak mean F1, smoothed so that a single box cannot decide it."""
    f1 = np.pad(compute_mean_curves(rankings)[2], _SMOOTHING_RADIUS, "edge")
    width = 2 * _SMOOTHING_RADIUS + 1
    return int(np.convolve(f1, np.full(width, 1 / width), "valid").argmax())


def compute_average_precision(is_true_positive: Mask, label_count: int) -> float:
    """Return COCO's AP: the mean of the precision envelope at 101 recall values, with 0 above the highest recall."""
    if not is_true_positive.any():
        return 0.0
    precision, recall = _compute_precision_recall(is_true_positive, label_count)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return float(np.append(envelope, 0)[np.searchsorted(recall, _RECALL_GRID)].mean())


def _to_trajectories(boxes: ImageBoxes) -> Trajectories:
    return Trajectories(boxes.image_indices, np.arange(len(boxes)), boxes.corners)


def _match_greedily(edges: Records, box_count: int) -> NDArray[np.int32]:
    label_of_box, used_labels = dict[int, int](), set[int]()
    for box, label in zip(edges["row"].tolist(), edges["column"].tolist(), strict=True):
        if box not in label_of_box and label not in used_labels:
            label_of_box[box] = label
            used_labels.add(label)
    matched_labels = np.full(box_count, UNMATCHED, np.int32)
    matched_labels[list(label_of_box)] = list(label_of_box.values())
    return matched_labels


def _compute_precision_recall(is_true_positive: Mask, label_count: int) -> tuple[Floats, Floats]:
    true_positive_counts = np.cumsum(is_true_positive)
    return true_positive_counts / np.arange(1, len(is_true_positive) + 1), true_positive_counts / label_count


def _rank_rows_by_class(matching: Matching, class_count: int) -> list[Indices]:
    order = np.lexsort((-matching.predictions.scores, matching.predictions.class_ids))
    return np.split(order, np.searchsorted(matching.predictions.class_ids[order], np.arange(1, class_count)))
