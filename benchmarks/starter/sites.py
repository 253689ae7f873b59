"""The labelled training images, grouped by site. docs/training.md lists the directories of DATA."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from benchmarks.starter_dataset import (
    AQUARIUM_FISH,
    DEEPFISH_IMAGE_ROWS,
    FIRST_SCENE_SEED,
    TEST_HABITATS,
    VALIDATION_HABITATS,
)
from fishray.formats.yolo import read_labels
from fishray.synthetic.scene import Scene

_MAX_CLASS_COUNT = 7
_SCENE_SEEDS = range(FIRST_SCENE_SEED, FIRST_SCENE_SEED + 120)
# Of all training tiles. A source's sites divide its fraction by the square root of their image counts.
_SOURCE_FRACTIONS = {
    "deepfish": 0.44,
    "aquarium": 0.28,
    "kelp": 0.08,
    "herring": 0.04,
    "reef-topdown": 0.04,
    "synthetic": 0.04,
    "photographs": 0.08,
}

type Pixels = NDArray[np.uint8]
type Corners = NDArray[np.float64]  # (boxes, 4): x1, y1, x2, y2 in pixels


@dataclass(frozen=True)
class SiteImage:
    source: str
    site: str
    name: str
    pixels: Pixels  # RGB
    fish_boxes: Corners
    other_animal_boxes: Corners


def list_deepfish_clips(data: Path, habitats: tuple[str, ...]) -> dict[str, list[Path]]:
    clips = sorted(clip for clip in data.glob("deepfish/images/*") if clip.name.startswith(habitats))
    return {clip.name: sorted(clip.glob("*.jpg")) for clip in clips}


def list_training_files(data: Path) -> list[Path]:
    """Consecutive frames are nearly equal, so videos are subsampled by frame number."""
    deepfish = [
        path
        for path in data.glob("deepfish/images/*/*.jpg")
        if not path.name.startswith(TEST_HABITATS + VALIDATION_HABITATS)
        and int(path.stem[-6:]) % (6 if "_NF" in path.name or "no_fish" in path.name else 2) == 0
    ]
    patterns = ("kelp/images/*[02468].jpg", "herring/images/*[02468].jpg", "reef-topdown/images/*.jpg")
    patterns += ("aquarium/train/images/*.jpg", "aquarium/valid/images/*.jpg")
    return sorted([*deepfish, *(path for pattern in patterns for path in data.glob(pattern))])


def read_images(data: Path, paths: Iterable[Path]) -> list[SiteImage]:
    with ThreadPoolExecutor() as threads:
        return list(threads.map(lambda path: _read_image(path, path.relative_to(data).parts[0]), paths))


def _read_image(path: Path, source: str) -> SiteImage:
    pixels, labels = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), read_labels(path, _MAX_CLASS_COUNT)
    centres, sizes = (labels.boxes[:, part] * pixels.shape[1::-1] for part in (np.s_[:2], np.s_[2:]))
    boxes, site = np.hstack([centres - sizes / 2, centres + sizes / 2]), source
    if source == "deepfish":
        pixels, site = pixels[DEEPFISH_IMAGE_ROWS].copy(), path.name[:4]
        boxes[:, 1::2] -= DEEPFISH_IMAGE_ROWS.start
    boxes = boxes.clip(0, pixels.shape[1::-1] * 2)
    is_fish = np.isin(labels.class_ids, AQUARIUM_FISH) | (source != "aquarium")
    return SiteImage(source, site, f"{source}_{path.stem}", pixels, boxes[is_fish], boxes[~is_fish])


def draw_synthetic_images() -> list[SiteImage]:
    with ThreadPoolExecutor() as threads:
        return [image for images in threads.map(_draw_scene_images, _SCENE_SEEDS) for image in images]


def _draw_scene_images(seed: int) -> list[SiteImage]:
    scene, images = Scene(seed, fish_count=seed % 10, duration_s=8), []
    for time_s in (1, 4, 7):
        frame = scene.render_frame(time_s)
        boxes = np.reshape(list(frame.boxes.values()), (-1, 4))
        images.append(SiteImage("synthetic", "synthetic", f"synthetic_{seed}_{time_s}", frame.pixels, boxes, boxes[:0]))
    return images


def compute_sampling_probabilities(images: list[SiteImage]) -> NDArray[np.float64]:
    _, site_indices, site_sizes = np.unique([image.site for image in images], return_inverse=True, return_counts=True)
    weights, sources = site_sizes[site_indices] ** -0.5, np.array([image.source for image in images])
    for source in np.unique(sources):
        weights[sources == source] *= _SOURCE_FRACTIONS[source] / weights[sources == source].sum()
    return weights / weights.sum()


def compute_intersections(box: NDArray, boxes: Corners) -> NDArray[np.float64]:
    return (np.minimum(box[2:], boxes[:, 2:]) - np.maximum(box[:2], boxes[:, :2])).clip(0).prod(1)


def compute_areas(boxes: NDArray) -> NDArray[np.float64]:
    return (boxes[..., 2:] - boxes[..., :2]).prod(-1)
