"""Cut a data set into the tiles of `detect.tile_px`, so that training sees animals at the scale of tiled detection."""

import functools
import os
from pathlib import Path

import cv2
import numpy as np

from fishray.detector.tiling import compute_network_scale, plan_views
from fishray.detector.training.datasets import clip_boxes
from fishray.formats.images import decode_image_file, resize_image
from fishray.formats.yolo import LabelledImage, YoloDataset
from fishray.storage.files import map_in_threads
from fishray.storage.location import Location


def write_tiles(dataset: YoloDataset, tile_px: int, image_size: int, directory: Path) -> YoloDataset:
    """Return `dataset` with each image replaced by the views that tiled detection takes of it."""
    splits = []
    for name, images in (("train", dataset.train), ("val", dataset.val)):
        (directory / name).mkdir(parents=True)
        write = functools.partial(_write_views, tile_px, image_size, directory / name)
        views_by_image = map_in_threads(write, list(enumerate(images)), os.cpu_count() or 1)
        splits.append([view for views in views_by_image for view in views])
    return YoloDataset(dataset.class_names, *splits)


def _write_views(
    tile_px: int, image_size: int, directory: Path, item: tuple[int, LabelledImage]
) -> list[LabelledImage]:
    image_index, image = item
    pixels = decode_image_file(Location(image.path.as_posix()))
    frame_size = pixels.shape[1], pixels.shape[0]
    centres, half_sizes = image.boxes[:, :2] * frame_size, image.boxes[:, 2:] * frame_size / 2
    labelled, empty = list[tuple](), list[tuple]()
    for view_index, view in enumerate(plan_views(frame_size, tile_px)):
        size = view[2:] - view[:2]
        scale = compute_network_scale(size.tolist(), image_size, None)
        corners, is_kept = clip_boxes((centres - view[:2]) * scale, half_sizes * scale, size * scale)
        boxes = corners[is_kept].reshape(-1, 2, 2) / (size * scale)
        boxes = np.hstack([boxes.mean(1), boxes[:, 1] - boxes[:, 0]]).astype(np.float32)
        labels = LabelledImage(directory / f"{image_index}-{view_index}.jpg", image.class_ids[is_kept], boxes)
        (labelled if len(boxes) else empty).append((labels, view, np.maximum(size * scale, 1).round().astype(int)))
    # Most tiles are empty water. A sample keeps the epochs short, and the directory small.
    sample = np.random.default_rng(image_index).permutation(len(empty))[: max(1, len(labelled))]
    selected = labelled + [empty[index] for index in sample]
    for labels, (left, top, right, bottom), scaled_size in selected:
        cv2.imwrite(str(labels.path), resize_image(pixels[top:bottom, left:right], scaled_size.tolist())[..., ::-1])
    return [labels for labels, _, _ in selected]
