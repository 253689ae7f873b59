"""A detector's false negatives and false positives with their causes, and the agreement of two detectors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fishray.jit import Floats, Indices, Mask, Records
from fishray.metrics.detection import IOU_THRESHOLDS, UNMATCHED, ImageBoxes, Matching

MIN_COMPARED_SCORE = 0.25
_TOLERANCE_PX, _SCORE_TOLERANCE = 1, 0.02

FrameBoxes = tuple[NDArray, NDArray, NDArray]  # corners in input pixels, class ids, descending scores

# If several causes apply, the last one is reported.
FALSE_NEGATIVE_CAUSES = ("unseen", "low score", "poor box", "shared box", "wrong class")
FALSE_POSITIVE_CAUSES = ("background", "poor box", "duplicate", "wrong class")


@dataclass(frozen=True)
class Agreement:
    """Fractions of both detectors' boxes that score at least MIN_COMPARED_SCORE; None if there is no such box."""

    box_count: int
    equal_fraction: float | None  # the other detector has the box within 1 pixel and 0.02 in score
    matched_fraction: float | None  # the other detector has a box of that class with an IoU of at least 0.5
    same_count_fraction: float  # of the frames


@dataclass(frozen=True)
class DetectionErrors:
    """False negatives or false positives, most severe first."""

    boxes: ImageBoxes
    rows: Indices  # in `boxes`
    causes: NDArray[np.str_]
    scores: Floats  # for a false negative, the score of its match below the threshold, or 0


def measure_agreement(left: Sequence[FrameBoxes], right: Sequence[FrameBoxes]) -> Agreement:
    sides = ImageBoxes.from_images(left), ImageBoxes.from_images(right)
    is_equal, is_matched = np.hstack([_compare_boxes(*sides), _compare_boxes(*sides[::-1])])
    counts = [np.bincount(side.image_indices[side.scores >= MIN_COMPARED_SCORE], minlength=len(left)) for side in sides]
    equal_fraction, matched_fraction = (float(flags.mean()) if len(flags) else None for flags in (is_equal, is_matched))
    return Agreement(len(is_equal), equal_fraction, matched_fraction, float(np.mean(counts[0] == counts[1])))


def find_false_negatives(matching: Matching, threshold: float) -> DetectionErrors:
    """Return false negatives by ascending score, rounded to two decimals, and then by descending area."""
    labels, is_matched = matching.labels, matching.matched_labels[0] != UNMATCHED
    scores = np.zeros(len(labels))
    scores[matching.matched_labels[0, is_matched]] = matching.predictions.scores[is_matched]
    poor, shared, wrong_class = (edges["column"] for edges in _classify_overlaps(matching, threshold))
    causes = _assign_causes(len(labels), [np.flatnonzero(scores), poor, shared, wrong_class])
    rows = np.flatnonzero(scores < threshold)
    rows = rows[np.lexsort((-labels.area_fractions[rows], scores[rows].round(2)))]
    return DetectionErrors(labels, rows, np.array(FALSE_NEGATIVE_CAUSES)[causes[rows]], scores[rows])


def find_false_positives(matching: Matching, threshold: float) -> DetectionErrors:
    """Return false positives by descending score."""
    predictions = matching.predictions
    causes = _assign_causes(len(predictions), [edges["row"] for edges in _classify_overlaps(matching, threshold)])
    rows = np.flatnonzero((predictions.scores >= threshold) & (matching.matched_labels[0] == UNMATCHED))
    rows = rows[np.argsort(-predictions.scores[rows], kind="stable")]
    return DetectionErrors(predictions, rows, np.array(FALSE_POSITIVE_CAUSES)[causes[rows]], predictions.scores[rows])


def _compare_boxes(left: ImageBoxes, right: ImageBoxes) -> Mask:
    matching = Matching.from_boxes(left, right)
    rows, columns = matching.overlaps["row"], matching.overlaps["column"]
    is_close = np.abs(left.corners[rows] - right.corners[columns]).max(1, initial=0) <= _TOLERANCE_PX
    is_close &= np.abs(left.scores[rows] - right.scores[columns]) <= _SCORE_TOLERANCE
    is_close &= left.class_ids[rows] == right.class_ids[columns]
    flags = np.stack([np.isin(np.arange(len(left)), rows[is_close]), matching.matched_labels[0] != UNMATCHED])
    return flags[:, left.scores >= MIN_COMPARED_SCORE]


def _classify_overlaps(matching: Matching, threshold: float) -> tuple[Records, Records, Records]:
    """Split the edges of predictions that reach `threshold`: IoU too low, same class, and wrong class."""
    edges = matching.overlaps[matching.predictions.scores[matching.overlaps["row"]] >= threshold]
    same_class = matching.predictions.class_ids[edges["row"]] == matching.labels.class_ids[edges["column"]]
    is_close, is_unmatched = edges["weight"] >= IOU_THRESHOLDS[0], matching.matched_labels[0, edges["row"]] == UNMATCHED
    is_low_iou, is_wrong_class = same_class & ~is_close & is_unmatched, ~same_class & is_close & is_unmatched
    return edges[is_low_iou], edges[same_class & is_close], edges[is_wrong_class]


def _assign_causes(box_count: int, rows_by_cause: list[NDArray]) -> NDArray[np.int8]:
    """Return each box's last applicable cause, numbered from 1, or 0 if none applies."""
    causes = np.zeros(box_count, np.int8)
    for cause, rows in enumerate(rows_by_cause, 1):
        causes[rows] = cause
    return causes
