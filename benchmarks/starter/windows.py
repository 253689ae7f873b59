"""Training windows: tiles of any scale and orientation, with pasted fish and distractors, in varied water."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from benchmarks.starter.cutouts import Cutout, Pose, darken_cutout, paste_cutout, read_cutouts, recolour_cutout
from benchmarks.starter.distractors import draw_distractor, draw_noise
from benchmarks.starter.photographs import read_photographs, read_stamps
from benchmarks.starter.sites import Corners, Pixels, SiteImage, compute_areas, compute_sampling_probabilities

WEIGHT_STRIDE = 8
_PADDING_GREY = (114, 114, 114)
_MIN_VISIBLE_FRACTION, _MIN_SIDE_PX = 0.3, 3
_BACKGROUND_WEIGHTS = {"kelp": 0.3, "aquarium": 0.7}  # these sources have unlabelled fish
_MAX_ENLARGEMENT = 4
_SMALL_WINDOW_PX = 256  # only larger windows can show a large fish whole, so they have more close-ups
_MIN_PIXEL_STD, _MAX_PIXEL_STD = 16, 60
_DRAWN_DISTRACTOR_COUNT, _RECOLOURED_FISH_COUNT = 500, 250
_FISH_STAMP_COPIES = 4  # they are few, and the sharpest fish
_MAX_RECOLOURED_PIXELS = 200 * 200


@dataclass
class Window:
    pixels: Pixels  # RGB
    boxes: Corners
    background_weights: NDArray[np.float32]  # of the loss at anchors without a fish, per WEIGHT_STRIDE pixels


def draw_log_uniform(low: float, high: float, rng: np.random.Generator) -> float:
    return low * (high / low) ** rng.random()


class WindowSampler:
    def __init__(self, images: list[SiteImage], mask_directory: Path) -> None:
        rng, images = np.random.default_rng(0), images + read_photographs(mask_directory)
        self._images, self._cumulative_probabilities = images, compute_sampling_probabilities(images).cumsum()
        fish, animals, scenery = (read_cutouts(mask_directory / kind, images) for kind in ("fish", "animal", "scenery"))
        stamps = read_stamps(mask_directory / "fish-stamps") * _FISH_STAMP_COPIES
        small_fish = [cutout for cutout in fish if cutout.pixels[..., 0].size <= _MAX_RECOLOURED_PIXELS]
        recoloured = [recolour_cutout(_choose_item(small_fish, rng), rng) for _ in range(_RECOLOURED_FISH_COUNT)]
        recoloured += [recolour_cutout(cutout, rng) for cutout in stamps]
        self._fish = sorted(fish + stamps + recoloured, key=lambda cutout: max(cutout.pixels.shape))
        self._fish_lengths = [max(cutout.pixels.shape) for cutout in self._fish]
        # Distractors are recoloured too, or bright colours alone would mean a fish.
        objects = read_stamps(mask_directory / "object-stamps")
        objects += [darken_cutout(cutout, rng) for cutout in objects + animals + scenery]
        distractors = [*animals, *scenery, *objects, *(draw_distractor(rng) for _ in range(_DRAWN_DISTRACTOR_COUNT))]
        small_distractors = [cutout for cutout in distractors if cutout.pixels[..., 0].size <= _MAX_RECOLOURED_PIXELS]
        self._distractors = distractors + [recolour_cutout(cutout, rng) for cutout in small_distractors[::3]]
        self._textures = [draw_noise(384, rng) for _ in range(24)]
        self._sensor_noise = rng.normal(128, 16, (1024, 1024, 3)).clip(0, 255).astype(np.uint8)

    def draw_window(self, size: tuple[int, int], image_size: int, rng: np.random.Generator) -> Window:
        """`size` is the window's width and height. `image_size` is the long side of a frame at inference."""
        pixels = np.empty((*size[::-1], 3), np.uint8)
        weights, boxes = np.empty(np.array(size[::-1]) // WEIGHT_STRIDE, np.float32), []
        is_split = max(size) > _SMALL_WINDOW_PX and rng.random() < 0.2
        for (left, right), (top, bottom) in itertools.product(*(_split_axis(side, is_split, rng) for side in size)):
            tile = self._draw_tile(np.array([right - left, bottom - top]), image_size, rng)
            pixels[top:bottom, left:right] = tile.pixels
            weights[_get_cells(left, top, right, bottom)] = tile.background_weights
            boxes.append(tile.boxes + np.array([left, top, left, top]))
        return Window(pixels, np.concatenate(boxes), weights)

    def _draw_tile(self, size: NDArray, image_size: int, rng: np.random.Generator) -> Window:
        image = self._images[np.searchsorted(self._cumulative_probabilities[:-1], rng.random())]
        if is_drawn := rng.random() < 0.05:
            tile = self._draw_seabed(size, rng)
        else:
            tile = _cut_tile(image, size, image_size, rng)
        if is_drawn or (not len(tile.boxes) and rng.random() < 0.35):  # a littered seabed
            self._paste_distractors(tile, rng.integers(4, 20), image_size, rng)
        elif rng.random() < 0.45:
            self._paste_distractors(tile, rng.geometric(0.3), image_size, rng)
        if rng.random() < (0.3 if len(tile.boxes) else 0.45):
            self._paste_fish(tile, image_size, rng)
        if rng.random() < 0.8:
            tile.pixels = _change_water(tile.pixels, 0.6 if image.source == "photographs" else 0.17, rng)
        tile.pixels = self._degrade_image(tile.pixels, rng)
        return tile

    def _draw_seabed(self, size: NDArray, rng: np.random.Generator) -> Window:
        sides = rng.integers(100, 384, 2)
        fields = np.dstack([_choose_item(self._textures, rng)[: sides[1], : sides[0]] for _ in range(3)])
        fields[..., 2] = np.tanh(4 * fields[..., 2] - rng.uniform(0, 5))  # patches with sharp borders
        mixing = rng.uniform(3, 22, (1, 3)) * rng.uniform(0.6, 1.4, (3, 3)) * rng.choice([-1, 1])
        colours = cv2.transform(fields, np.column_stack([mixing, rng.uniform(50, 170) * rng.uniform(0.6, 1.3, 3)]))
        pixels = cv2.resize(cv2.convertScaleAbs(colours), size.tolist())
        return Window(pixels, np.empty((0, 4)), np.ones(size[::-1] // WEIGHT_STRIDE, np.float32))

    def _paste_distractors(self, tile: Window, count: int, image_size: int, rng: np.random.Generator) -> None:
        size = np.array(tile.pixels.shape[1::-1])
        for _ in range(count):
            length_px = min(image_size * draw_log_uniform(0.04, 0.5 if count < 3 else 0.2, rng), size.max())
            pose = Pose(length_px, rng.uniform(0, 2 * np.pi), draw_log_uniform(0.6, 1.3, rng), rng.random() < 0.5)
            paste_cutout(tile.pixels, _choose_item(self._distractors, rng), pose, rng.random(2) * size, tile.boxes, rng)

    def _paste_fish(self, tile: Window, image_size: int, rng: np.random.Generator) -> None:
        size = np.array(tile.pixels.shape[1::-1])
        if rng.random() < 0.14 * (size.max() / _SMALL_WINDOW_PX) ** 2:  # a close-up
            pose = _draw_pose(rng.uniform(0.4, 1.05) * min(size[0], 1.5 * size[1]), rng)
            placements = [(self._choose_fish(pose, rng), pose, rng.uniform(0.35, 0.65, 2) * size)]
        elif rng.random() < 0.17:  # a school
            pose = _draw_pose(image_size * draw_log_uniform(0.025, 0.17, rng), rng)
            cutout, centre = self._choose_fish(pose, rng), rng.random(2) * size
            placements = [
                (
                    cutout,
                    Pose(
                        pose.length_px * rng.uniform(0.6, 1.3), rng.normal(pose.angle, 0.2), pose.stretch, pose.mirrored
                    ),
                    rng.normal(centre, 1.6 * pose.length_px),
                )
                for _ in range(rng.integers(4, 20))
            ]
        else:
            lengths = [image_size * draw_log_uniform(0.025, 0.35, rng) for _ in range(rng.geometric(0.35))]
            poses = [_draw_pose(min(length, size.max()), rng) for length in lengths]
            placements = [(self._choose_fish(pose, rng), pose, rng.random(2) * size) for pose in poses]
        for cutout, pose, centre in placements:
            if (box := paste_cutout(tile.pixels, cutout, pose, centre, tile.boxes, rng)) is not None:
                tile.boxes = np.vstack([tile.boxes, box])

    def _choose_fish(self, pose: Pose, rng: np.random.Generator) -> Cutout:
        """One with enough pixels for its pasted size."""
        first = np.searchsorted(self._fish_lengths, pose.length_px / 2.5)
        return self._fish[rng.integers(min(first, int(0.9 * len(self._fish))), len(self._fish))]

    def _degrade_image(self, pixels: Pixels, rng: np.random.Generator) -> Pixels:
        height, width = pixels.shape[:2]
        if (choice := rng.random()) < 0.12:
            pixels = cv2.GaussianBlur(pixels, (7, 7), rng.uniform(0.5, 1.6), sigmaY=rng.uniform(0.5, 1.2))
        elif choice < 0.27:  # most of the labelled frames are softer than a modern camera's
            amount = rng.uniform(0.5, 2)
            pixels = cv2.addWeighted(pixels, 1 + amount, cv2.blur(pixels, (5, 5)), -amount, 0)
        if rng.random() < 0.2:
            top, left = rng.integers(1024 - height), rng.integers(1024 - width)
            noise, gain = self._sensor_noise[top : top + height, left : left + width], rng.uniform(0.05, 0.4)
            pixels = cv2.addWeighted(pixels, 1, noise, gain, -128 * gain)
        if rng.random() < 0.12:
            _, encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(25, 80))])
            pixels = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
        return pixels


def _choose_item[Item](items: list[Item], rng: np.random.Generator) -> Item:
    return items[rng.integers(len(items))]


def _get_cells(left: float, top: float, right: float, bottom: float) -> tuple[slice, slice]:
    rows, columns = (
        slice(*(round(edge / WEIGHT_STRIDE) for edge in edges)) for edges in ((top, bottom), (left, right))
    )
    return rows, columns


def _split_axis(length: int, is_split: bool, rng: np.random.Generator) -> list[tuple[int, int]]:
    cut = int(length * rng.uniform(0.35, 0.65)) // WEIGHT_STRIDE * WEIGHT_STRIDE
    return [(0, cut), (cut, length)] if is_split and rng.random() < 0.8 else [(0, length)]


def _draw_pose(length_px: float, rng: np.random.Generator) -> Pose:
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.3 else rng.normal(0, 0.3)
    return Pose(length_px, angle, draw_log_uniform(0.8, 1.4, rng), rng.random() < 0.5)


def _cut_tile(image: SiteImage, size: NDArray, image_size: int, rng: np.random.Generator) -> Window:
    source_size, boxes = np.array(image.pixels.shape[1::-1]), image.fish_boxes
    zoom, focus = image_size / source_size.max() * draw_log_uniform(0.45, 1.8, rng), rng.random(2) * source_size
    angle = (rng.integers(4) * np.pi / 2 if rng.random() < 0.2 else 0) + (rng.random() < 0.25) * rng.normal(0, 0.1)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    offset = rng.uniform(0.15, 0.85, 2)
    animals = np.vstack([boxes, image.other_animal_boxes])
    if len(animals) and rng.random() < 0.7:
        lengths = (animals[:, 2:] - animals[:, :2]).max(1) + 1
        probability = 0.3 if image.source == "aquarium" else 0.08  # its photographs are sharpest
        is_close_up = rng.random() < probability * (size.max() / _SMALL_WINDOW_PX) ** 1.5
        animal = animals[rng.choice(len(animals), p=lengths**2 / (lengths**2).sum() if is_close_up else None)]
        focus, extent = (animal[:2] + animal[2:]) / 2, np.abs(rotation) @ (animal[2:] - animal[:2] + 1)
        if is_close_up and (close_zoom := rng.uniform(0.4, 1) * (size / extent).min()) < _MAX_ENLARGEMENT:
            zoom, offset = close_zoom, rng.uniform(0.42, 0.58, 2)
    if rng.random() < 0.7:  # otherwise a small image is padded, as letterboxing does
        zoom = max(zoom, (size / (np.abs(rotation) @ source_size)).max())
    pixels, scale = image.pixels, zoom * np.exp(rng.uniform(-0.15, 0.15, 2))
    linear = rotation * scale * (rng.choice([-1, 1]), 1)
    half_extent = np.abs(linear) @ source_size / 2
    limits = np.sort([half_extent, size - half_extent], 0)
    centre = np.clip(offset * size + linear @ (source_size / 2 - focus), *limits)
    shift = centre - linear @ source_size / 2
    if zoom < 0.6:  # warpAffine alone would alias
        pixels = cv2.GaussianBlur(pixels, (3, 3), 0.35 / zoom)
    matrix = np.column_stack([linear, shift + linear.sum(1) / 2 - 0.5])  # OpenCV's coordinates are pixel centres
    pixels = cv2.warpAffine(pixels, matrix, size.tolist(), borderValue=_PADDING_GREY)
    centres, halves = (boxes[:, :2] + boxes[:, 2:]) / 2 @ linear.T + shift, (boxes[:, 2:] - boxes[:, :2]) / 2
    halves = np.sqrt(halves**2 @ linear.T**2)  # the box of the inscribed ellipse, which rotation does not inflate
    boxes = np.hstack([centres - halves, centres + halves]).clip(0, np.tile(size, 2))
    is_kept = compute_areas(boxes) >= _MIN_VISIBLE_FRACTION * 4 * halves.prod(1)
    is_kept &= (boxes[:, 2:] - boxes[:, :2]).min(1) >= _MIN_SIDE_PX
    weights = np.full(size[::-1] // WEIGHT_STRIDE, _BACKGROUND_WEIGHTS.get(image.source, 1), np.float32)
    for box in boxes[~is_kept]:  # a sliver of a fish is neither a fish nor background
        weights[_get_cells(*box)] = 0
    return Window(pixels, boxes[is_kept], weights)


def _change_water(pixels: Pixels, murk_probability: float, rng: np.random.Generator) -> Pixels:
    """Another tint, exposure and haze: what differs most between sites."""
    mean, std = (values.ravel() for values in cv2.meanStdDev(pixels[::8, ::8]))
    saturation = 0 if rng.random() < 0.06 else rng.uniform(0.4, 1.5)
    mixing = saturation * np.eye(3) + (1 - saturation) / 3
    if rng.random() < 0.2:
        mixing = rng.permutation(mixing)
    mixing *= np.exp(rng.uniform(-0.35, 0.25) + bool(saturation) * rng.uniform(-0.2, 0.2, (3, 1)))
    contrast, new_mean = draw_log_uniform(0.65, 1.8, rng), mixing @ mean
    if rng.random() < murk_probability:  # murky green or blue water
        contrast *= rng.uniform(0.45, 0.8)
        new_mean += rng.uniform(0.3, 1) * (rng.uniform((20, 100, 50), (120, 190, 180)) - new_mean)
    elif (choice := rng.random()) < 0.12:  # dusk
        exposure = rng.uniform(0.25, 0.6)
        contrast, new_mean = contrast * exposure, new_mean * exposure
    elif choice < 0.29:  # white-balanced
        new_mean = np.full(3, rng.uniform(80, 150))
    # Faint fish must not vanish, and dark ones must not be clipped to black.
    contrast = np.clip(
        contrast, min(1.1, _MIN_PIXEL_STD / (std.mean() + 1)), max(0.9, _MAX_PIXEL_STD / (std.mean() + 1))
    )
    return cv2.transform(pixels, np.column_stack([contrast * mixing, new_mean - contrast * mixing @ mean]))
