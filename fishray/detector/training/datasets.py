"""ultralytics data sets over labels that fishray has parsed, and random mosaic windows.

ultralytics' reader is bypassed: it unpickles a `.cache` file from the data set and rewrites corrupt JPEGs in place.
"""

import itertools
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from ultralytics.data.dataset import YOLODataset
from ultralytics.utils.ops import xyxy2xywh

from fishray.errors import FishrayError
from fishray.formats.images import read_image
from fishray.formats.yolo import LabelledImage
from fishray.storage.location import Location

IMAGES_PER_WINDOW = 3  # approximate mean
_SPLIT_PROBABILITY = 0.7  # for each axis
_OBJECT_CENTRED_PROBABILITY = 0.8
_ZOOM_RANGE = (0.55, 1.7)
_CLOSE_UP_PROBABILITY = 0.25  # among object-centred tiles that need less than `_MAX_UPSCALE`
_CLOSE_UP_TILE_FRACTION = (0.5, 1.2)
_MAX_UPSCALE = 4
_LOW_CONTRAST_PROBABILITY = _LOW_LIGHT_PROBABILITY = 0.15
_MIN_VISIBLE_FRACTION = 0.25
_MIN_SIDE_PX = 3

Pixels = NDArray[np.uint8]


def sample_window(
    images: list[LabelledImage], image_size: int, window_px: int, rng: np.random.Generator
) -> tuple[Pixels, NDArray[np.float64], NDArray[np.int64]]:
    """Return an RGB mosaic of up to four random tiles, its boxes as x1, y1, x2, y2, and their class ids."""
    window = np.empty((window_px, window_px, 3), np.uint8)
    boxes, class_ids = [], []
    for (left, right), (top, bottom) in itertools.product(_sample_spans(window_px, rng), _sample_spans(window_px, rng)):
        image = images[rng.integers(len(images))]
        tile, tile_boxes, kept = _sample_tile(image, image_size, np.array([right - left, bottom - top]), rng)
        window[top:bottom, left:right] = _perturb_colours(tile, rng)
        boxes.append(tile_boxes[kept] + (left, top, left, top))
        class_ids.append(image.class_ids[kept])
    return window, np.concatenate(boxes), np.concatenate(class_ids)


class ImageDataset(YOLODataset):
    def __init__(self, images: list[LabelledImage], **options: Any) -> None:
        self.images = images
        super().__init__(img_path="", **options)

    def get_img_files(self, img_path: str | list[str]) -> list[str]:
        return [str(image.path) for image in self.images]

    def get_labels(self) -> list[dict]:
        return [_to_ultralytics_label(image) for image in self.images]


class WindowDataset(ImageDataset):
    """Random windows. One epoch samples about as many tiles as there are images."""

    def __init__(self, images: list[LabelledImage], window_px: int, min_steps: int, **options: Any) -> None:
        self.window_px, self.min_steps = window_px, min_steps
        super().__init__(images, **options)

    def __len__(self) -> int:
        return max(len(self.images) // IMAGES_PER_WINDOW, self.min_steps * self.batch_size)

    def __getitem__(self, index: int) -> dict[str, Any]:
        rng = np.random.default_rng(np.random.randint(2**31))  # the trainer seeds `np.random` in each worker
        pixels, boxes, class_ids = sample_window(self.images, self.imgsz, self.window_px, rng)
        return {
            "img": torch.from_numpy(pixels).permute(2, 0, 1),
            "bboxes": xyxy2xywh(torch.from_numpy(boxes / self.window_px).float()),
            "cls": torch.from_numpy(class_ids[:, None]).float(),
            "batch_idx": torch.zeros(len(boxes)),
        }


def _sample_spans(length: int, rng: np.random.Generator) -> list[tuple[int, int]]:
    split = int(length * rng.uniform(0.35, 0.65))
    return [(0, split), (split, length)] if rng.random() < _SPLIT_PROBABILITY else [(0, length)]


def _sample_tile(
    image: LabelledImage, image_size: int, tile_size: NDArray, rng: np.random.Generator
) -> tuple[NDArray, NDArray[np.float64], NDArray[np.bool_]]:
    pixels = cv2.imread(str(image.path), cv2.IMREAD_COLOR_RGB)
    if pixels is None:
        raise FishrayError(f"{image.path}: not a readable image")
    size = np.array(pixels.shape[1::-1])
    zoom = image_size / size.max() * np.exp(rng.uniform(*np.log(_ZOOM_RANGE)) + rng.uniform(-0.12, 0.12, 2))
    centres, half_sizes = image.boxes[:, :2] * size, image.boxes[:, 2:] * size / 2
    focus = rng.uniform(size=2) * size
    if len(centres) and rng.random() < _OBJECT_CENTRED_PROBABILITY:
        index = rng.integers(len(centres))
        focus, zoom = centres[index], _sample_close_up_zoom(zoom, 2 * half_sizes[index], tile_size, rng)
    crop = tile_size / zoom
    crop = np.maximum(crop / max(1, (crop / size).max()), 1).astype(int)
    left, top = corner = np.clip(focus - crop * rng.uniform(0.15, 0.85, 2), 0, size - crop).astype(int)
    interpolation = cv2.INTER_AREA if zoom.max() < 0.5 else cv2.INTER_LINEAR
    tile = cv2.resize(
        pixels[top : top + crop[1], left : left + crop[0]], tile_size.tolist(), interpolation=interpolation
    )
    centres, half_sizes = (centres - corner) * tile_size / crop, half_sizes * tile_size / crop
    if rng.random() < 0.5:
        tile, centres[:, 0] = cv2.flip(tile, 1), tile_size[0] - centres[:, 0]
    return tile, *clip_boxes(centres, half_sizes, tile_size)


def _sample_close_up_zoom(zoom: NDArray, box_size: NDArray, tile_size: NDArray, rng: np.random.Generator) -> NDArray:
    """Sometimes zoom until the box fills the tile: close-ups are rare in labels, but common on baited cameras."""
    scale = rng.uniform(*_CLOSE_UP_TILE_FRACTION) * (tile_size / np.maximum(box_size, 1)).min()
    return zoom * scale / zoom.mean() if scale < _MAX_UPSCALE and rng.random() < _CLOSE_UP_PROBABILITY else zoom


def clip_boxes(centres: NDArray, half_sizes: NDArray, size: NDArray) -> tuple[NDArray, NDArray[np.bool_]]:
    starts, ends = np.clip(centres - half_sizes, 0, size), np.clip(centres + half_sizes, 0, size)
    sides = ends - starts
    kept = (sides.prod(1) >= _MIN_VISIBLE_FRACTION * 4 * half_sizes.prod(1)) & (sides.min(1) >= _MIN_SIDE_PX)
    return np.hstack([starts, ends]), kept


def _perturb_colours(tile: NDArray, rng: np.random.Generator) -> NDArray:
    """Randomize tint, brightness, contrast, blur and noise, which vary most between sites."""
    mean = np.array(cv2.mean(tile)[:3])
    saturation = rng.uniform(0.4, 1.3)
    mixing = saturation * np.eye(3) + (1 - saturation) / 3
    if rng.random() < 0.25:
        mixing = rng.permutation(mixing)
    mixing *= np.exp(rng.uniform(-0.35, 0.2) + rng.uniform(-0.18, 0.18, (3, 1)))
    contrast = np.exp(rng.uniform(-0.4, 0.5))
    if rng.random() < _LOW_CONTRAST_PROBABILITY:
        contrast *= rng.uniform(0.35, 0.7)
    if rng.random() < _LOW_LIGHT_PROBABILITY:
        mixing *= rng.uniform(0.25, 0.6)
    tile = cv2.transform(tile, np.column_stack([contrast * mixing, (1 - contrast) * mixing @ mean]))
    if rng.random() < 0.15:
        tile = cv2.GaussianBlur(tile, (0, 0), rng.uniform(0.5, 1.3))
    if rng.random() < 0.15:
        tile = cv2.add(tile, rng.normal(0, rng.uniform(1, 5), tile.shape).astype(np.float32), dtype=cv2.CV_8U)
    return tile


def _to_ultralytics_label(image: LabelledImage) -> dict[str, Any]:
    _, (width, height) = read_image(Location(image.path.as_posix()))
    return {
        "im_file": str(image.path),
        "shape": (height, width),
        "cls": image.class_ids[:, None].astype(np.float32),
        "bboxes": image.boxes,
        "normalized": True,
        "bbox_format": "xywh",
    }
