"""Letterboxing, box decoding and non-maximum suppression, for prediction and for validation.

The `validation` functions reproduce ultralytics' validator, whose padding and box selection differ from prediction's.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

NAN_SCORES_MESSAGE = "the model's scores are not numbers; try detect.precision=float32"
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_PADDING_GREY = 114

# Defaults of ultralytics' validator.
MIN_SCORE, MAX_BOXES = 0.001, 300
_MAX_CANDIDATES = 30_000
_IMAGES_PER_SHAPE = 16  # its batch size
_MIN_STRIDE = 32

Size = tuple[int, int]  # width, height


@dataclass(frozen=True)
class Letterbox:
    frame_size: Size
    scaled_size: Size
    input_size: Size

    @classmethod
    def from_frame_size(cls, frame_size: Size, long_side: int, stride: int) -> "Letterbox":
        width, height = (max(1, round(side * long_side / max(frame_size))) for side in frame_size)
        return cls(frame_size, (width, height), (width + -width % stride, height + -height % stride))

    @property
    def _offset(self) -> NDArray[np.int64]:
        return np.subtract(self.input_size, self.scaled_size) // 2

    def pad_images(self, scaled_images: list[NDArray[np.uint8]]) -> NDArray[np.uint8]:
        batch = np.full((len(scaled_images), *self.input_size[::-1], 3), _PADDING_GREY, np.uint8)
        (left, top), (width, height) = self._offset, self.scaled_size
        for padded, image in zip(batch, scaled_images, strict=True):
            padded[top : top + height, left : left + width] = image
        return batch

    def to_frame(self, boxes: NDArray[np.float32]) -> NDArray[np.float32]:
        corners = (boxes.reshape(-1, 2) - self._offset) * np.divide(self.frame_size, self.scaled_size)
        return corners.clip(0, self.frame_size).reshape(-1, 4).astype(np.float32)

    def to_normalized(self, boxes: NDArray[np.float32]) -> NDArray[np.float64]:
        """Convert `boxes` from input pixels to normalized frame coordinates, without clipping."""
        return ((boxes.reshape(-1, 2) - self._offset) / self.scaled_size).reshape(-1, 4)


@dataclass(frozen=True)
class Boxes:
    """One frame's detections, in descending order of score."""

    corners: NDArray[np.float32]  # x1, y1, x2, y2 in frame pixels
    scores: NDArray[np.float32]
    class_ids: NDArray[np.int64]


def decode_boxes(
    edges: NDArray, logits: NDArray, strides: tuple[int, ...], letterbox: Letterbox, min_score: float, nms_iou: float
) -> Boxes:
    """Return the detections of one image from `edges` (4 × bins, anchors) and `logits` (classes, anchors)."""
    anchors = np.flatnonzero(find_scoring_anchors(logits, min_score))
    candidates = logits[:, anchors]
    scores, class_ids = to_scores(candidates.max(0)), candidates.argmax(0)
    corners = decode_anchor_corners(edges, anchors, strides, letterbox.input_size)
    kept = suppress_overlaps(corners, scores, class_ids, nms_iou)
    return map_boxes_to_frame(corners[kept], scores[kept], class_ids[kept], letterbox)


def map_boxes_to_frame(corners: NDArray, scores: NDArray, class_ids: NDArray, letterbox: Letterbox) -> Boxes:
    corners = letterbox.to_frame(corners)
    has_area = (corners[:, 2:] > corners[:, :2]).all(1)  # false for a box entirely in the padding
    return Boxes(corners[has_area], scores[has_area], class_ids[has_area])


def find_scoring_anchors(logits: NDArray, min_score: float) -> NDArray[np.bool_]:
    """Return a mask of the anchors whose best class exceeds `min_score`. Raise `FloatingPointError` on NaN."""
    max_logits = logits.max(0).astype(np.float32)
    if np.isnan(max_logits).any():
        raise FloatingPointError(NAN_SCORES_MESSAGE)
    return max_logits > to_logit(min_score)


def to_logit[Score: (float, NDArray)](score: Score) -> Score:
    return np.log(score / (1 - score))


def to_scores(logits: NDArray) -> NDArray[np.float32]:
    return 1 / (1 + np.exp(-logits.astype(np.float32)))


def decode_anchor_corners(
    edges: NDArray, anchors: NDArray[np.int64], strides: tuple[int, ...], input_size: Size
) -> NDArray[np.float32]:
    """Return x1, y1, x2, y2 in input pixels for the anchor indices `anchors`. Without `strides`, `edges` has them."""
    if not strides:
        return edges[:, anchors].T
    centres, cell_sizes = (values[anchors] for values in build_anchor_grid(input_size, strides))
    distances = _decode_edge_distances(edges[:, anchors].astype(np.float32)) * cell_sizes
    return np.hstack([centres - distances[:, :2], centres + distances[:, 2:]])


@functools.lru_cache(maxsize=16)
def build_anchor_grid(input_size: Size, strides: tuple[int, ...]) -> tuple[NDArray, NDArray]:
    width, height = input_size
    levels = [np.mgrid[s / 2 : height : s, s / 2 : width : s].reshape(2, -1)[::-1].T for s in strides]
    cell_sizes = np.repeat(strides, [len(level) for level in levels])[:, None]
    return np.vstack(levels).astype(np.float32), cell_sizes.astype(np.float32)


def suppress_overlaps(corners: NDArray, scores: NDArray, class_ids: NDArray, iou: float) -> NDArray[np.int64]:
    """Return the indices that per-class NMS keeps. Their number is unlimited, because a limit would cap MaxN."""
    rectangles = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]]).tolist()
    return np.array(cv2.dnn.NMSBoxesBatched(rectangles, scores.tolist(), class_ids.tolist(), 0.0, iou), np.int64)


def plan_validation_letterboxes(frame_sizes: Sequence[Size], image_size: int, stride: int) -> dict[int, Letterbox]:
    """Return letterboxes by image index, from widest to tallest. Each batch of 16 shares one input size."""
    stride = max(stride, _MIN_STRIDE)
    long_side = image_size + -image_size % stride
    aspects = np.array([height / width for width, height in frame_sizes])
    order, letterboxes = aspects.argsort(), {}
    for batch in np.split(order, range(_IMAGES_PER_SHAPE, len(order), _IMAGES_PER_SHAPE)):
        input_size = _compute_batch_input_size(aspects[batch], long_side, stride)
        for index in batch.tolist():
            letterboxes[index] = Letterbox(frame_sizes[index], _scale_size(frame_sizes[index], long_side), input_size)
    return letterboxes


def decode_validation_boxes(
    edges: NDArray, logits: NDArray, strides: tuple[int, ...], input_size: Size, nms_iou: float, max_boxes: int
) -> Boxes:
    """Return unclipped boxes in input pixels. An anchor yields one box for every class above `MIN_SCORE`."""
    anchors = np.flatnonzero(find_scoring_anchors(logits, MIN_SCORE))
    all_scores = to_scores(logits[:, anchors].T)
    rows, class_ids = np.nonzero(all_scores > MIN_SCORE)
    order = np.argsort(-all_scores[rows, class_ids], kind="stable")[:_MAX_CANDIDATES]
    rows, class_ids = rows[order], class_ids[order]
    corners, scores = decode_anchor_corners(edges, anchors, strides, input_size)[rows], all_scores[rows, class_ids]
    kept = _select_top_boxes(corners, scores, class_ids, nms_iou, max_boxes)
    return Boxes(corners[kept], scores[kept], class_ids[kept])


def _decode_edge_distances(edges: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return each edge's distance in cells: the value itself for one bin, otherwise the softmax expectation."""
    bins = len(edges) // 4
    if bins == 1:
        return edges.T
    by_edge = edges.T.reshape(-1, 4, bins)
    weights = np.exp(by_edge - by_edge.max(2, keepdims=True))
    return (weights * np.arange(bins, dtype=np.float32)).sum(2) / weights.sum(2)


def _compute_batch_input_size(aspects: NDArray[np.float64], long_side: int, stride: int) -> Size:
    """Return the smallest size that fits all `aspects` (height / width) with half a stride of padding."""
    fractions = 1 / max(aspects.min(), 1), min(aspects.max(), 1)
    width, height = (math.ceil(fraction * long_side / stride + 0.5) * stride for fraction in fractions)
    return width, height


def _scale_size(frame_size: Size, long_side: int) -> Size:
    scale = long_side / max(frame_size)
    width, height = (min(math.ceil(side * scale), long_side) for side in frame_size)
    return width, height


def _select_top_boxes(
    corners: NDArray, scores: NDArray, class_ids: NDArray, iou: float, max_boxes: int
) -> NDArray[np.int64]:
    """Run NMS on growing prefixes until `max_boxes` remain. Exact, because `scores` is in descending order."""
    count = 4 * max_boxes
    while True:
        kept = suppress_overlaps(corners[:count], scores[:count], class_ids[:count], iou)
        if len(kept) >= max_boxes or count >= len(scores):
            return kept[:max_boxes]
        count *= 3
