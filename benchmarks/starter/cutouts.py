"""Objects with an alpha mask, and pasting them. Fish and distractors are pasted alike, so that edges tell nothing."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from benchmarks.starter.sites import Corners, Pixels, SiteImage, compute_areas, compute_intersections

NEUTRAL_WATER_COLOUR = np.full(3, 110.0)  # for an object that was not photographed under water
_MAX_OCCLUSION = 0.45
_MIN_VISIBLE_FRACTION = 0.35
_MIN_CONTRAST = 7  # mean absolute difference from the background, of 255


@dataclass(frozen=True)
class Cutout:
    pixels: Pixels  # RGBA
    water_colour: NDArray[np.float64]  # mean RGB around the object


@dataclass(frozen=True)
class Pose:
    length_px: float
    angle: float  # radians
    stretch: float  # of the height
    mirrored: bool


def read_cutouts(directory: Path, images: list[SiteImage]) -> list[Cutout]:
    images_by_name, cutouts = {image.name: image for image in images}, []
    for path in sorted(directory.glob("*.png")):
        name, left, top = path.stem.split("@")
        mask = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        crop = images_by_name[name].pixels[int(top) :, int(left) :][: mask.shape[0], : mask.shape[1]]
        cutouts.append(make_cutout(crop, mask, np.array(cv2.mean(crop, (mask == 0).view(np.uint8))[:3])))
    return cutouts


def make_cutout(pixels: Pixels, mask: Pixels, water_colour: NDArray[np.float64]) -> Cutout:
    left, top, width, height = cv2.boundingRect(mask)
    region = np.s_[max(top - 2, 0) : top + height + 2, max(left - 2, 0) : left + width + 2]
    return Cutout(np.dstack([pixels[region], mask[region]]), water_colour)


def recolour_cutout(cutout: Cutout, rng: np.random.Generator) -> Cutout:
    """Reef fish have brighter colours and bolder patterns than most of the labelled ones."""
    rgb, (height, width) = cutout.pixels[..., :3].astype(np.float32), cutout.pixels.shape[:2]
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    shading = (grey / (cv2.mean(grey, cutout.pixels[..., 3])[0] + 1))[..., None] ** np.float32(rng.uniform(1, 2))
    grid_shape = [(1, rng.integers(3, 16)), (rng.integers(3, 12), 1), (3, 4), (20, 30), (1, 1)][rng.integers(5)]
    field = cv2.resize(rng.standard_normal(grid_shape, np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
    pattern = (0.5 + rng.uniform(0.5, 4) * field).clip(0, 1)[..., None]
    first, second = 15 + 215 * rng.beta(0.6, 0.6, (2, 3)).astype(np.float32)
    rgb += np.float32(rng.uniform(0.4, 1)) * (shading * (first + pattern * (second - first)) - rgb)
    return Cutout(np.dstack([rgb.clip(0, 255).astype(np.uint8), cutout.pixels[..., 3]]), NEUTRAL_WATER_COLOUR)


def darken_cutout(cutout: Cutout, rng: np.random.Generator) -> Cutout:
    """A dark shape against bright water or sand is not always a fish."""
    gains = np.append(rng.uniform(0.08, 0.6) * np.exp(rng.normal(0, 0.12, 3)), 1)
    return Cutout(cv2.transform(cutout.pixels, np.diag(gains)), cutout.water_colour)


def warp_cutout(cutout: Cutout, pose: Pose) -> Pixels:
    """RGBA, with a transparent margin."""
    size = np.array(cutout.pixels.shape[1::-1]) * (1, pose.stretch)
    size = np.maximum(size * pose.length_px / size.max(), 3).astype(int)
    interpolation = cv2.INTER_AREA if size[0] < 0.6 * cutout.pixels.shape[1] else cv2.INTER_LINEAR
    scaled = cv2.resize(cutout.pixels, size.tolist(), interpolation=interpolation)
    cos, sin = np.cos(pose.angle), np.sin(pose.angle)
    linear = np.array([[cos, -sin], [sin, cos]]) * (-1 if pose.mirrored else 1, 1)
    extent = (np.abs(linear) @ size).astype(int) + 4
    return cv2.warpAffine(scaled, np.column_stack([linear, (extent - linear @ size) / 2]), extent.tolist())


def paste_cutout(
    tile: Pixels, cutout: Cutout, pose: Pose, centre: NDArray, fish_boxes: Corners, rng: np.random.Generator
) -> NDArray[np.float64] | None:
    """Returns the pasted object's box. Pastes nothing if the object would hide a fish, or be invisible."""
    patch, tile_size = warp_cutout(cutout, pose), np.array(tile.shape[1::-1])
    size = np.array(patch.shape[1::-1])
    corner = (centre - size / 2).astype(int)
    (left, top), (right, bottom) = start, end = np.maximum(corner, 0), np.minimum(corner + size, tile_size)
    if (end - start).min() < 3:
        return None
    full_area = cv2.sumElems(patch)[3]
    patch = patch[top - corner[1] : bottom - corner[1], left - corner[0] : right - corner[0]]
    alpha = cv2.extractChannel(patch, 3)
    x, y, width, height = cv2.boundingRect((alpha > 100).view(np.uint8))
    box = np.array([x, y, x + width, y + height], float) + np.tile(start, 2)
    is_occluding = (compute_intersections(box, fish_boxes) > _MAX_OCCLUSION * compute_areas(fish_boxes)).any()
    if min(width, height) < 3 or cv2.sumElems(alpha)[0] < _MIN_VISIBLE_FRACTION * full_area or is_occluding:
        return None
    background = tile[top:bottom, left:right]
    water_colour, haze = np.array(cv2.mean(background)[:3]), 0.6 * rng.random() ** 2
    gain = ((water_colour + 25) / (cutout.water_colour + 25)) ** rng.uniform(0.3, 1) * rng.uniform(0.7, 1.25)
    colour = cv2.transform(
        cv2.cvtColor(patch, cv2.COLOR_RGBA2RGB), np.column_stack([np.diag((1 - haze) * gain), haze * water_colour])
    )
    if np.mean(cv2.mean(cv2.absdiff(colour, background), alpha)[:3]) < _MIN_CONTRAST:
        return None
    weights = cv2.GaussianBlur(alpha, (5, 5), rng.uniform(0.4, 1.3)) * np.float32(1 / 255)
    background[:] = cv2.blendLinear(colour, background, weights, 1 - weights)
    return box
