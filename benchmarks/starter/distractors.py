"""Drawn hard negatives: the things that lie on a seabed or hang from a camera rig, which no labelled source has."""

import cv2
import numpy as np
from numpy.typing import NDArray

from benchmarks.starter.cutouts import NEUTRAL_WATER_COLOUR, Cutout, make_cutout
from benchmarks.starter.sites import Pixels

_SIZE = 192
_RADIUS = _SIZE / 2 - 4


def draw_distractor(rng: np.random.Generator) -> Cutout:
    shapes = (_draw_urchin, _draw_urchin, _draw_starfish, _draw_crab, _draw_rope, _draw_stone, _draw_sea_cucumber)
    mask = np.zeros((_SIZE, _SIZE), np.uint8)
    brightness, pattern = shapes[rng.integers(len(shapes))](mask, rng)
    relief = cv2.GaussianBlur(mask.astype(np.float32) / 255, (0, 0), rng.uniform(2, 9))
    lighting = 1 + rng.uniform(0, 14) * np.gradient(relief, axis=0)
    texture = 1 + rng.uniform(0.05, 0.35) * draw_noise(_SIZE, rng)
    colour = brightness * np.exp(rng.normal(0, 0.3, 3))
    pixels = (lighting * texture * pattern)[..., None] * colour
    return make_cutout(pixels.clip(0, 255).astype(np.uint8), mask, NEUTRAL_WATER_COLOUR)


def draw_noise(size: int, rng: np.random.Generator) -> NDArray[np.float32]:
    """Fractal noise with a standard deviation of 1."""
    exponent = rng.uniform(-0.2, 0.7)
    octaves = [
        cell**exponent * cv2.resize(rng.standard_normal((size // cell + 2,) * 2, np.float32), (size, size))
        for cell in (1, 2, 4, 8, 16, 32)
    ]
    noise = np.sum(octaves, 0)
    return noise / noise.std()


def _convert_polar(angles: NDArray, radii: NDArray | float) -> NDArray[np.int32]:
    """`radii` are fractions of the largest radius that fits."""
    return (_SIZE / 2 + _RADIUS * (radii * np.stack([np.cos(angles), np.sin(angles)])).T).astype(np.int32)


def _draw_urchin(mask: Pixels, rng: np.random.Generator) -> tuple[float, NDArray | float]:
    body_radius, spine_count = rng.uniform(0.35, 0.8), rng.integers(60, 260)
    cv2.circle(mask, (_SIZE // 2, _SIZE // 2), int(body_radius * _RADIUS), 255, cv2.FILLED, cv2.LINE_AA)
    angles, pattern = rng.uniform(0, 2 * np.pi, spine_count), np.full_like(mask, 100)
    roots = _convert_polar(angles, rng.uniform(0, body_radius, spine_count))
    tips = _convert_polar(angles + rng.normal(0, 0.15, spine_count), rng.uniform(body_radius, 1, spine_count))
    spines = list(np.stack([roots, tips], 1))
    cv2.polylines(mask, spines, False, 255, int(rng.integers(1, 3)), cv2.LINE_AA)
    cv2.polylines(pattern, spines[::2], False, int(rng.integers(100, 220)), 1, cv2.LINE_AA)
    return rng.uniform(8, 55), pattern / 100


def _draw_starfish(mask: Pixels, rng: np.random.Generator) -> tuple[float, NDArray | float]:
    arm_count, body_radius = rng.choice([5, 5, 5, 6]), rng.uniform(0.2, 0.6)
    angles = np.linspace(0, 2 * np.pi, 2 * arm_count, endpoint=False) + rng.normal(0, 0.12, 2 * arm_count)
    radii = np.tile([1, body_radius], arm_count) * rng.uniform(0.7, 0.95, 2 * arm_count)
    cv2.fillPoly(mask, [_convert_polar(angles, radii)], 255, cv2.LINE_AA)
    cv2.polylines(mask, [_convert_polar(angles, radii)], True, 255, int(rng.integers(3, 12)), cv2.LINE_AA)
    return rng.uniform(50, 190), 1 + rng.uniform(-0.5, 0.8) * (draw_noise(_SIZE, rng) > 0.7)


def _draw_crab(mask: Pixels, rng: np.random.Generator) -> tuple[float, NDArray | float]:
    axes = (_RADIUS * rng.uniform((0.35, 0.25), (0.55, 0.4))).astype(int).tolist()
    cv2.ellipse(mask, (_SIZE // 2, _SIZE // 2), axes, 0, 0, 360, 255, cv2.FILLED, cv2.LINE_AA)
    for index, angle in enumerate(np.linspace(-0.9, 0.8, 5)):
        for side in (0, 1):
            joints = angle + np.array([0, rng.normal(-0.1, 0.1), rng.normal(0.3 if index else -0.5, 0.15)])
            leg = _convert_polar(np.pi - joints if side else joints, np.array([0.2, 0.72, rng.uniform(0.75, 0.98)]))
            cv2.polylines(mask, [leg], False, 255, int(rng.integers(4, 8) * (1 if index else 2)), cv2.LINE_AA)
    return rng.uniform(40, 170), 1.0


def _draw_curve(mask: Pixels, thickness: int, rng: np.random.Generator) -> None:
    along = np.linspace(0, 1, 40)
    across = rng.uniform(0, 0.2) * np.sin(rng.uniform(1, 7) * along + rng.uniform(0, 7))
    points = _SIZE / 2 + (_SIZE - thickness - 6) * np.column_stack([along - 0.5, across])
    cv2.polylines(mask, [points.astype(np.int32)], False, 255, thickness, cv2.LINE_AA)


def _draw_rope(mask: Pixels, rng: np.random.Generator) -> tuple[float, NDArray | float]:
    _draw_curve(mask, thickness := int(rng.integers(3, 15)), rng)
    twist = np.sin(np.indices(mask.shape).sum(0) * rng.uniform(4, 8) / thickness)
    return rng.uniform(40, 220), 1 + rng.uniform(0, 0.45) * twist


def _draw_sea_cucumber(mask: Pixels, rng: np.random.Generator) -> tuple[float, NDArray | float]:
    _draw_curve(mask, int(rng.integers(28, 50)), rng)
    pattern, (rows, columns) = np.full_like(mask, 100), np.nonzero(mask)
    for index in rng.integers(len(rows), size=70):
        for layer, value in ((mask, 255), (pattern, 190)):
            cv2.circle(layer, (int(columns[index]), int(rows[index])), 3, value, cv2.FILLED, cv2.LINE_AA)
    return rng.uniform(25, 110), pattern / 100


def _draw_stone(mask: Pixels, rng: np.random.Generator) -> tuple[float, NDArray | float]:
    corner_count = rng.integers(7, 24)
    angles = np.sort(rng.uniform(0, 2 * np.pi, corner_count)) / 2 + np.linspace(0, np.pi, corner_count)
    cv2.fillPoly(mask, [_convert_polar(angles, rng.uniform(0.7, 1, corner_count))], 255, cv2.LINE_AA)
    return rng.uniform(25, 220), 1.0
