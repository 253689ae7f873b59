"""Tiled detection, for animals that are too small once a whole frame is scaled to the network's input."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fishray.detector.backends.base import DetectorBackend
from fishray.detector.postprocess import Boxes, Letterbox, Size
from fishray.formats.images import resize_image

_MIN_LENGTH_PX = 12  # at the network's scale; the finest anchors are 8 pixels apart
_MAX_SMALL_FRACTION = 0.25
_MIN_OVERLAP = 0.2  # fraction of a tile's side
_EDGE_MARGIN = 0.01  # a box this near to a tile's edge, as a fraction of the tile's side, counts as truncated
_SAME_ANIMAL_IOU, _CONTAINED_FRACTION, _TRUNCATED_PRIORITY = 0.5, 0.8, 0.5

type DetectFunction = Callable[[NDArray[np.uint8], Letterbox], list[Boxes]]


def plan_views(frame_size: Size, tile_px: int) -> NDArray[np.int64]:
    """Return x1, y1, x2, y2 of the whole frame, then of equal overlapping tiles if the frame exceeds `tile_px`."""
    spans = []
    for length in frame_size:
        side = min(tile_px, length)
        count = 1 + math.ceil((length - side) / (side * (1 - _MIN_OVERLAP)))
        spans.append([(start, start + side) for start in np.linspace(0, length - side, count).round().astype(int)])
    tiles = [(left, top, right, bottom) for (left, right), (top, bottom) in itertools.product(*spans)]
    return np.array([(0, 0, *frame_size), *(tiles if len(tiles) > 1 else [])])


def compute_network_scale(frame_size: Size, image_size: int, tile_px: int | None) -> float:
    """Return the network's pixels per frame pixel."""
    return image_size / min(max(frame_size), tile_px or math.inf)


def count_small_boxes(box_sizes: NDArray, frame_size: Size, image_size: int, tile_px: int | None) -> NDArray[np.int64]:
    """Return how many boxes are too short to detect reliably, and their total. `box_sizes` is in frame pixels."""
    lengths = box_sizes.max(1) * compute_network_scale(frame_size, image_size, tile_px)
    return np.array([(lengths < _MIN_LENGTH_PX).sum(), len(lengths)])


def iter_small_box_warnings(counts: Iterable[ArrayLike], subject: str, section: str) -> Iterator[str]:
    """Yield a warning if many boxes are small. `counts` holds results of `count_small_boxes`."""
    small_count, box_count = np.sum([(0, 0), *counts], 0)
    if small_count > _MAX_SMALL_FRACTION * box_count:
        yield (
            f"{small_count / box_count:.0%} of the {subject} are under {_MIN_LENGTH_PX} pixels long at the network's "
            f"scale, where many animals are missed; set {section}.tile_px, or lower it, to enlarge them"
        )


@dataclass(frozen=True)
class Tiler:
    tile_px: int
    image_size: int
    stride: int
    batch_size: int

    def detect_frame(self, pixels: NDArray[np.uint8], detect: DetectFunction, max_boxes: int | None = None) -> Boxes:
        """Run `detect` on every tile, and on the whole frame for animals larger than a tile. Merge their boxes."""
        views = plan_views((pixels.shape[1], pixels.shape[0]), self.tile_px)
        crops = [pixels[top:bottom, left:right] for left, top, right, bottom in views]
        whole, tile = (
            Letterbox.from_frame_size((crop.shape[1], crop.shape[0]), self.image_size, self.stride)
            for crop in (crops[0], crops[-1])
        )
        # One input size for both, because each size costs a compiled network or a CUDA graph.
        whole = Letterbox(whole.frame_size, whole.scaled_size, tile.input_size)
        batches = [(whole, crops[:1])]
        batches += [(tile, crops[first : first + self.batch_size]) for first in range(1, len(crops), self.batch_size)]
        view_boxes: list[Boxes] = []
        for letterbox, batch in batches:
            scaled = [resize_image(crop, letterbox.scaled_size) for crop in batch]
            view_boxes += detect(letterbox.pad_images(scaled), letterbox)
        return merge_view_boxes(views, view_boxes, max_boxes) if len(views) > 1 else view_boxes[0]


class TiledNetwork:
    """Wraps a backend, and takes frames at their full size."""

    batch_size = 1

    def __init__(self, network: DetectorBackend, tile_px: int, image_size: int, stride: int) -> None:
        self.name, self._network = network.name, network
        self._tiler = Tiler(tile_px, image_size, stride, network.batch_size)

    def detect_boxes(self, images: NDArray[np.uint8], letterbox: Letterbox, nms_iou: float) -> list[Boxes]:
        def detect(tiles: NDArray[np.uint8], tile_letterbox: Letterbox) -> list[Boxes]:
            return self._network.detect_boxes(tiles, tile_letterbox, nms_iou)

        return [self._tiler.detect_frame(image, detect) for image in images]


def merge_view_boxes(views: NDArray[np.int64], view_boxes: list[Boxes], max_boxes: int | None = None) -> Boxes:
    """Return one box per animal, in frame pixels. Each of `view_boxes` is in the pixels of its row of `views`.

    Boxes of one class from two views are one animal if they coincide within the area that both views cover. A whole
    box replaces such matches. A box that a tile's edge truncates grows to their union.
    """
    view_ids = np.repeat(np.arange(len(views)), [len(boxes.scores) for boxes in view_boxes])
    corners = np.vstack([boxes.corners for boxes in view_boxes]) + np.tile(views[view_ids, :2], 2)
    scores = np.concatenate([boxes.scores for boxes in view_boxes])
    class_ids = np.concatenate([boxes.class_ids for boxes in view_boxes])
    is_inside = _find_enclosing_views(corners, views)
    is_truncated = ~is_inside[np.arange(len(scores)), view_ids]
    is_pending = ~(is_truncated & is_inside[:, 1:].any(1))  # otherwise another tile sees all that this one does
    kept: list[int] = []
    for seed in np.argsort(-scores * np.where(is_truncated, _TRUNCATED_PRIORITY, 1), kind="stable"):
        if not is_pending[seed] or len(kept) == max_boxes:
            continue
        members, is_pending[seed] = [seed], False
        for member in members if is_truncated[seed] else [seed]:
            others = np.flatnonzero(is_pending & (class_ids == class_ids[seed]) & (view_ids != view_ids[member]))
            shared = _compute_area(_intersect(corners[others], corners[member]))
            others, shared = others[shared > 0], shared[shared > 0]
            union = _compute_area(_intersect(corners[others], views[view_ids[member]])) - shared
            union += _compute_area(_intersect(views[view_ids[others]], corners[member]))
            is_part = is_truncated[others] & (shared >= _CONTAINED_FRACTION * _compute_area(corners[others]))
            matches = others[(shared >= _SAME_ANIMAL_IOU * union) | is_part]
            is_pending[matches] = False
            members.extend(matches)
        if is_truncated[seed]:
            corners[seed] = *corners[members, :2].min(0), *corners[members, 2:].max(0)
        scores[seed] = scores[members].max()
        kept.append(seed)
    order = np.array(kept, np.int64)[np.argsort(-scores[kept], kind="stable")]
    return Boxes(corners[order].astype(np.float32), scores[order], class_ids[order])


def _find_enclosing_views(corners: NDArray, views: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return (boxes, views): whether the box is clear of every edge of the view that is not an edge of the frame."""
    margin = _EDGE_MARGIN * (views[-1, 2:] - views[-1, :2]).max()
    limits = views + np.where(views == views[0], -1, margin) * np.array([1, 1, -1, -1])
    return (corners[:, None, :2] >= limits[:, :2]).all(2) & (corners[:, None, 2:] <= limits[:, 2:]).all(2)


def _intersect(boxes: NDArray, box: NDArray) -> NDArray:
    return np.hstack([np.maximum(boxes[:, :2], box[:2]), np.minimum(boxes[:, 2:], box[2:])])


def _compute_area(boxes: NDArray) -> NDArray:
    return (boxes[:, 2:] - boxes[:, :2]).clip(0).prod(1)
