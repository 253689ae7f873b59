"""RISE saliency for detectors: random masks, the importance estimate, and its heatmap."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from fishray.detector.backends.base import NetworkPool
from fishray.detector.postprocess import Letterbox, decode_anchor_corners, find_scoring_anchors, to_scores
from fishray.diagnostics.target_detection import TargetDetection
from fishray.formats.images import resize_image
from fishray.geometry import compute_ious
from fishray.video.decode import Pixels
from fishray.video.drawing import BoxOverlay, Canvas, ZoomedCrop

MIN_SCORE = 0.005  # boxes with lower scores are not decoded and count as absent
_KEEP_PROBABILITY = 0.5
_MIN_CELL_PX = 4
_SIGNIFICANCE_STANDARD_ERRORS = 3

_PANEL_SIZE, _MAX_FRAME_HEIGHT, _GAP_PX = (636, 440), 720, 8
_WIDTH = 2 * _PANEL_SIZE[0] + _GAP_PX
_WHITE = (255, 255, 255)
_MAX_OPACITY, _FULL_OPACITY_IMPORTANCE = 0.62, 0.2  # the image stays visible; low importance fades out


@dataclass(frozen=True)
class RandomMasks:
    """Coarse binary grids, upsampled bilinearly and shifted. A mask depends only on `seed` and its index."""

    size: tuple[int, int]
    cell_px: int
    seed: int

    @classmethod
    def from_box(cls, box: NDArray, size: tuple[int, int], cells: int, seed: int) -> Self:
        """Size the cells by the normalized `box`: in a fixed grid, one cell could cover a small fish."""
        return cls(size, max(_MIN_CELL_PX, round(_compute_side_px(box, size) / cells)), seed)

    def __getitem__(self, index: int) -> NDArray[np.float32]:
        """Return a (height, width) mask: 0 hides a pixel and 1 keeps it."""
        rng, (width, height), cell = np.random.default_rng([self.seed, index]), self.size, self.cell_px
        is_kept = rng.random((height // cell + 3, width // cell + 3)) < _KEEP_PROBABILITY
        left, top = cell // 2 + rng.integers(cell, size=2)  # crops the outer half cell, which is constant
        smooth = cv2.resize(is_kept.astype(np.float32), None, fx=cell, fy=cell, interpolation=cv2.INTER_LINEAR)
        return np.ascontiguousarray(smooth[top : top + height, left : left + width], np.float32)


@dataclass(frozen=True)
class MaskScorer:
    """Computes the model's response for one box in masked images: the maximum IoU × score, as in D-RISE."""

    pool: NetworkPool
    strides: tuple[int, ...]
    letterbox: Letterbox
    image: NDArray[np.uint8]  # resized to `letterbox.scaled_size`
    box: NDArray[np.float64]  # normalized corners
    class_id: int | None  # None matches any class

    def score_unmasked(self) -> float:
        return self._score_images([self.image])[0]

    def score_masked(self, masks: Sequence[NDArray[np.float32]]) -> list[float]:
        return self._score_images([cv2.blendLinear(self.image, self._blurred, mask, 1 - mask) for mask in masks])

    @cached_property
    def _blurred(self) -> NDArray:
        """The fill for masked pixels. A constant fill, such as RISE's black, itself changes a detector's output."""
        size = self.letterbox.scaled_size
        # The blur radius is about the side of the box. Downscaling first makes it cheap.
        coarse_size = np.ceil(np.divide(size, _compute_side_px(self.box, size) / 2)).clip(1, size).astype(int).tolist()
        coarse = cv2.GaussianBlur(cv2.resize(self.image, coarse_size, interpolation=cv2.INTER_AREA), (0, 0), 2)
        return cv2.resize(coarse, size, interpolation=cv2.INTER_LINEAR)

    def _score_images(self, images: list[NDArray]) -> list[float]:
        return [self._score_output(edges, logits) for edges, logits in self.pool(self.letterbox.pad_images(images))]

    def _score_output(self, edges: NDArray, logits: NDArray) -> float:
        logits = logits if self.class_id is None else logits[[self.class_id]]
        anchors = np.flatnonzero(find_scoring_anchors(logits, MIN_SCORE))
        corners = decode_anchor_corners(edges, anchors, self.strides, self.letterbox.input_size)
        ious = compute_ious(self.letterbox.to_normalized(corners).clip(0, 1), self.box)
        return float((ious * to_scores(logits[:, anchors].max(0))).max(initial=0))


@dataclass(frozen=True)
class ImportanceMap:
    values: NDArray[np.float32]  # per pixel: the mean response when the pixel is kept, minus the overall mean
    standard_error: float  # of a value

    @classmethod
    def from_responses(cls, masks: RandomMasks, responses: Sequence[float]) -> Self:
        """Compute RISE's weighted mean of `masks`, with centred `responses`: their mean adds only offset and noise."""
        weights = (np.array(responses) - np.mean(responses)) / (len(responses) * _KEEP_PROBABILITY)
        values, variance = np.zeros(masks.size[::-1], np.float32), 0.0
        for index, weight in enumerate(weights.tolist()):
            mask = masks[index]  # regenerated, so that memory is independent of the mask count
            values += weight * mask
            variance += (weight * cv2.meanStdDev(mask)[1].item()) ** 2
        return cls(values, math.sqrt(variance))

    @property
    def significant_values(self) -> NDArray[np.float32]:
        """The excess of `values` over the sampling noise."""
        return np.maximum(self.values - _SIGNIFICANCE_STANDARD_ERRORS * self.standard_error, 0)

    @property
    def peak_to_noise(self) -> float:
        return float(self.values.max()) / self.standard_error if self.standard_error else 0.0

    def compute_fraction_inside(self, box: NDArray[np.float64]) -> float | None:
        """Return the fraction of `significant_values` inside the normalized `box`; None if they are all zero."""
        values = self.significant_values
        x1, y1, x2, y2 = (box * np.tile(values.shape[::-1], 2)).round().astype(int)
        return float(values[y1:y2, x1:x2].sum() / values.sum()) if values.any() else None


def draw_importance(pixels: Pixels, importance: NDArray[np.float32], target: TargetDetection, caption: str) -> Pixels:
    """Draw a zoomed crop without and with the heatmap, above the full frame. `importance` may have any scale."""
    frame_size = pixels.shape[1], pixels.shape[0]
    heat = resize_image((255 * importance / (importance.max() or 1)).astype(np.uint8), frame_size)
    view = ZoomedCrop.from_box(target.corners, frame_size, _PANEL_SIZE)
    crop = view.crop_image(pixels)
    gap = np.full((len(crop), _GAP_PX, 3), 255, np.uint8)
    top = Canvas(np.hstack([crop, gap, _apply_heatmap(crop, view.crop_image(heat))]))
    top.draw_boxes([BoxOverlay(view.transform_box(target.corners), target.tag, _WHITE)])
    full_frame = ZoomedCrop.from_full_frame(frame_size, _WIDTH, _MAX_FRAME_HEIGHT)
    bottom = Canvas(_apply_heatmap(full_frame.crop_image(pixels), full_frame.crop_image(heat)))
    bottom.draw_boxes([BoxOverlay(full_frame.transform_box(target.corners), target.tag, _WHITE, is_faint=True)])
    bottom.draw_caption(caption, "importance: blue is low, red is high")
    return np.vstack([top.pixels, np.full((_GAP_PX, _WIDTH, 3), 255, np.uint8), bottom.pixels])


def _compute_side_px(box: NDArray, size: tuple[int, int]) -> float:
    """Return the side of a square with the area of `box`."""
    return math.sqrt(((box[2:] - box[:2]) * size).prod())


def _apply_heatmap(pixels: Pixels, heat: NDArray[np.uint8]) -> Pixels:
    """Blend `heat` over `pixels`, which are desaturated so that their colours are not confused with the heatmap's."""
    desaturated = 0.25 * pixels + 0.65 * cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)[..., None]
    colours = cv2.applyColorMap(heat, cv2.COLORMAP_TURBO)[..., ::-1]
    opacity = _MAX_OPACITY * np.minimum(heat / (255 * _FULL_OPACITY_IMPORTANCE), 1)[..., None]
    return (desaturated + opacity * (colours - desaturated)).astype(np.uint8)
