"""A synthetic underwater scene with ground-truth boxes, deterministic for a given seed."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

_SKIN_WIDTH, _SKIN_HEIGHT = 160, 96
_FLANK_COLOURS = np.array(
    [(214, 222, 226), (236, 200, 72), (226, 128, 72), (96, 118, 140), (186, 170, 132)], np.float32
)

FloatImage = NDArray[np.float32]  # RGB from 0 to 255

_WATER_COLOURS = np.array([(38, 142, 178), (30, 150, 150), (52, 128, 184), (62, 156, 140)], np.float32)
_SAND_COLOUR = np.array((206, 196, 156), np.float32)
_WEED_COLOUR = np.array((44, 96, 52), np.float32)

_MARGIN_FRACTION = 0.06  # maximum camera offset, as a fraction of the width
_MIN_VISIBLE_FRACTION = 0.3  # a fish with less of its box inside the frame is not labelled


@dataclass(frozen=True)
class Species:
    name: str
    taxon: tuple[str, str, str]  # the family, genus and species that the drawing loosely resembles
    flank_index: int  # into `_FLANK_COLOURS`
    bar_contrast: float
    girth: float


SPECIES = (
    Species("Anthias", ("Serranidae", "Pseudanthias", "squamipinnis"), 2, 0, 0.16),
    Species("Sergeant", ("Pomacentridae", "Abudefduf", "vaigiensis"), 0, 0.45, 0.19),
    Species("Snapper", ("Lutjanidae", "Lutjanus", "kasmira"), 1, 0, 0.14),
)


@dataclass(frozen=True)
class Fish:
    skin: NDArray[np.float32]  # RGB and opacity, head to the right
    length_px: float
    midway_s: float  # time at which it passes `midway`
    midway: tuple[float, float]
    velocity_px_s: tuple[float, float]
    phase: float
    fade: float  # peak loss of opacity, from 0 to 1

    def compute_position(self, time_s: float) -> NDArray[np.float64]:
        deviation = self.length_px * np.array([0.15, 0.22]) * np.sin(np.array([1.9, 1.1]) * time_s + self.phase)
        return np.array(self.midway) + np.array(self.velocity_px_s) * (time_s - self.midway_s) + deviation

    def compute_opacity(self, time_s: float) -> float:
        return float(1 - self.fade * np.exp(-(((time_s - self.midway_s) / 0.7) ** 2)))

    def render_patch(self, time_s: float, centre: NDArray[np.float64]) -> tuple[int, int, NDArray[np.float32]]:
        """Return the left, top and RGBA pixels of a patch around `centre` that shows the fish at `time_s`."""
        radius = int(0.6 * self.length_px) + 2
        left, top = np.floor(centre).astype(int) - radius
        rows, columns = np.mgrid[: 2 * radius, : 2 * radius].astype(np.float32)
        x, y = columns + (left - centre[0]), rows + (top - centre[1])
        heading = self.compute_position(time_s + 0.1) - self.compute_position(time_s - 0.1)
        cos, sin = heading / np.hypot(*heading) / self.length_px
        forward, down = x * cos + y * sin, (y * cos - x * sin) * np.sign(self.velocity_px_s[0])
        down += 0.16 * np.minimum(forward - 0.1, 0) ** 2 * np.sin(11 * time_s + self.phase + 5 * forward)
        scale = min(1.0, 1.5 * self.length_px / _SKIN_WIDTH)  # `cv2.remap` alone would alias
        skin = cv2.resize(self.skin, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        height, width = skin.shape[:2]
        skin_x, skin_y = (forward + 0.5) * width, down * width + height / 2
        patch = cv2.remap(skin, skin_x.astype(np.float32), skin_y.astype(np.float32), cv2.INTER_LINEAR)
        return left, top, patch.astype(np.float32)


@dataclass(frozen=True)
class RenderedFrame:
    pixels: NDArray[np.uint8]  # RGB
    boxes: dict[int, tuple[float, float, float, float]]  # x1, y1, x2, y2 by track id, which starts at 1


class Scene:
    def __init__(
        self,
        seed: int,
        fish_count: int,
        duration_s: float,
        size: tuple[int, int] = (640, 360),
        moving_camera: bool = True,
        species: Sequence[Species] = (),
    ) -> None:
        """The fish take the `species` in turn. Without any, each has a random appearance."""
        rng = np.random.default_rng(seed)
        self.width, self.height = size
        self._margin = int(_MARGIN_FRACTION * self.width)
        self._sway = self._margin if moving_camera else 0
        self._water = _sample_water_colour(rng)
        self._seabed = _draw_seabed(self.width + 2 * self._margin, self.height + 2 * self._margin, self._water, rng)
        self._specks = rng.uniform(size=(70, 2)) * size
        self.species = [species[index % len(species)] if species else None for index in range(fish_count)]
        self._fish = [_sample_fish(*size, duration_s, rng, each) for each in self.species]

    def get_camera_offset(self, time_s: float) -> NDArray[np.float64]:
        """Return the camera's offset in pixels. The seabed moves by its negative in the image."""
        return self._sway * np.array([0.95 * np.sin(0.55 * time_s), 0.3 * np.sin(0.9 * time_s)])

    def render_frame(self, time_s: float) -> RenderedFrame:
        offset = self.get_camera_offset(time_s)
        shift = np.column_stack([np.eye(2), -offset - self._margin])
        image = np.asarray(cv2.warpAffine(self._seabed, shift, (self.width, self.height)), np.float32)
        far_to_near = sorted(enumerate(self._fish, 1), key=lambda entry: entry[1].length_px)
        drawn = {track_id: self._draw_fish(image, fish, time_s) for track_id, fish in far_to_near}
        specks = (self._specks - offset + time_s * np.array([5, 2])) % (self.width - 1, self.height - 1)
        image[specks[:, 1].astype(int), specks[:, 0].astype(int)] += 28
        pixels = np.asarray(cv2.convertScaleAbs(image), np.uint8)
        return RenderedFrame(pixels, {track_id: box for track_id, box in sorted(drawn.items()) if box})

    def _draw_fish(self, image: FloatImage, fish: Fish, time_s: float) -> tuple[float, float, float, float] | None:
        centre = fish.compute_position(time_s) - self.get_camera_offset(time_s)
        half_size = np.array([self.width, self.height]) / 2
        if (np.abs(centre - half_size) > half_size + fish.length_px).any():
            return None
        left, top, patch = fish.render_patch(time_s, centre)
        colour = 0.78 * patch[..., :3] + 0.22 * self._water
        _draw_patch(image, left, top, colour, patch[..., 3] * fish.compute_opacity(time_s))
        x, y, width, height = cv2.boundingRect((patch[..., 3] > 0.3).astype(np.uint8))
        unclipped = np.array([left + x, top + y, left + x + width, top + y + height], float)
        x1, y1, x2, y2 = np.clip(unclipped, 0, [self.width, self.height] * 2).tolist()
        return (x1, y1, x2, y2) if (x2 - x1) * (y2 - y1) >= _MIN_VISIBLE_FRACTION * width * height else None


def _sample_fish(width: int, height: int, duration_s: float, rng: np.random.Generator, species: Species | None) -> Fish:
    speed = width * rng.uniform(0.08, 0.17)
    return Fish(
        skin=_draw_skin(rng, species),
        length_px=width * rng.uniform(0.07, 0.15),
        midway_s=duration_s * rng.uniform(0.1, 0.9),
        midway=(width * rng.uniform(0.35, 0.65), height * rng.uniform(0.14, 0.78)),
        velocity_px_s=(speed * rng.choice([-1, 1]), speed * rng.uniform(-0.12, 0.12)),
        phase=rng.uniform(0, 2 * np.pi),
        fade=rng.uniform(0.45, 0.7) if rng.random() < 0.35 else 0.0,
    )


def _draw_skin(rng: np.random.Generator, species: Species | None) -> NDArray[np.float32]:
    """The random draws do not depend on `species`, so a seed gives the same paths with and without one."""
    girth, flank, brightness = rng.uniform(0.12, 0.2), rng.choice(_FLANK_COLOURS), rng.uniform(0.8, 1.05)
    bar_contrast = float(rng.choice([0, 0.45]))
    if species:
        girth, flank, bar_contrast = species.girth, _FLANK_COLOURS[species.flank_index], species.bar_contrast
    fins, body = _draw_silhouette(girth)
    x = np.linspace(0, 1, _SKIN_WIDTH)[None, :, None]
    belly = np.linspace(-0.5, 0.5, _SKIN_HEIGHT)[:, None, None] * _SKIN_HEIGHT / _SKIN_WIDTH / girth
    flank = flank * brightness
    bars = 1 - bar_contrast * (np.sin(x * rng.uniform(32, 50)) > 0.45) * (x < 0.78) * (belly < 0.6)
    gill = 1 - 0.3 * np.exp(-(((x - 0.78 - 0.04 * belly**2) / 0.008) ** 2))
    shade = np.interp(belly, [-1, -0.35, 0.4, 1], [0.35, 0.8, 1.05, 0.8])
    colour = np.ascontiguousarray(body * flank * shade * bars * gill + (1 - body) * flank * 0.5, np.float32)
    eye = (int(0.89 * _SKIN_WIDTH), _SKIN_HEIGHT // 2 - 4)
    cv2.circle(colour, eye, 5, (225, 225, 205), -1)
    cv2.circle(colour, eye, 3, (12, 14, 20), -1)
    return np.concatenate([colour, np.maximum(body, 0.85 * fins)], axis=2, dtype=np.float32)


def _draw_silhouette(girth: float) -> tuple[NDArray, NDArray]:
    """Return masks of the fins and the body. Coordinates are fractions of the fish's length, from the tail."""
    along = np.linspace(0, 1, 40)
    spine, side = 0.17 + 0.82 * along, girth * (np.sin(np.pi * along**1.35) ** 0.75 + 0.2 * (1 - along))
    body = [*zip(spine, -side, strict=True), *zip(spine[::-1], side[::-1], strict=True)]
    tail = [(0.24, 0), (0.01, -0.9 * girth), (0.09, 0), (0.01, 0.9 * girth)]
    dorsal = [(0.72, -0.8 * girth), (0.6, -1.35 * girth), (0.33, -0.95 * girth), (0.3, 0)]
    anal = [(0.52, 0.7 * girth), (0.38, 1.15 * girth), (0.32, 0)]
    return _fill_polygons([tail, dorsal, anal]), _fill_polygons([body])


def _fill_polygons(polygons: list[list]) -> NDArray:
    mask = np.zeros((_SKIN_HEIGHT, _SKIN_WIDTH), np.uint8)
    for polygon in polygons:
        corners = np.array(polygon) * _SKIN_WIDTH + (0, _SKIN_HEIGHT / 2)
        cv2.fillPoly(mask, [corners.round().astype(np.int32)], 255, cv2.LINE_AA)
    return mask[..., None] / 255


def _sample_water_colour(rng: np.random.Generator) -> FloatImage:
    return (rng.choice(_WATER_COLOURS) + rng.uniform(-10, 10, 3)).astype(np.float32)


def _draw_seabed(width: int, height: int, water: FloatImage, rng: np.random.Generator) -> FloatImage:
    depth = np.linspace(0, 1, height, dtype=np.float32)[:, None, None]
    shafts = cv2.resize(rng.normal(size=(2, 14)).astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
    image = water * (1.25 - 0.6 * depth) + 9 * shafts[..., None] * (1 - depth) ** 2
    horizon = rng.uniform(0.5, 0.62)
    nearness = np.clip((depth - horizon) / (1 - horizon), 0, 1)
    grain = 1 + 0.07 * _generate_noise(width, height, rng)
    image += (_SAND_COLOUR * grain * (0.6 + water / 600) - image) * 0.85 * nearness**0.7
    for distance in np.sort(rng.uniform(0.15, 1, 46)):  # draw from far to near
        base = np.array([rng.uniform(0, width), height * (horizon + (1 - horizon) * distance)])
        draw = _draw_rock if rng.random() < 0.5 else _draw_weed
        draw(image, base, height * (0.02 + 0.08 * distance), 0.2 + 0.65 * distance, rng)
    return image.astype(np.float32)


def _draw_patch(image: FloatImage, left: int, top: int, colour: FloatImage, opacity: NDArray[np.float32]) -> None:
    """Alpha-blend `colour` onto `image` at (`left`, `top`), clipped to the image."""
    x, y = max(left, 0), max(top, 0)
    region = image[y : max(top + opacity.shape[0], 0), x : max(left + opacity.shape[1], 0)]
    inside = np.s_[y - top : y - top + region.shape[0], x - left : x - left + region.shape[1]]
    region += (colour[inside] - region) * opacity[inside][..., None]


def _generate_noise(width: int, height: int, rng: np.random.Generator) -> NDArray[np.float32]:
    layers = [
        cv2.resize(rng.normal(size=(height // cell + 2, width // (2 * cell) + 2)), (width, height))
        for cell in (1, 3, 9, 27)
    ]
    return (sum(layers) / 2)[..., None].astype(np.float32)  # type: ignore[index]


def _draw_rock(image: FloatImage, base: NDArray, size: float, contrast: float, rng: np.random.Generator) -> None:
    half = int(size * rng.uniform(0.7, 1.5)) + 2
    angles = np.linspace(0, np.pi, 9)
    outline = np.stack([np.cos(angles), -0.9 * np.sin(angles)], 1) * rng.uniform(0.72, 1, (9, 1))
    mask = np.zeros((half + 4, 2 * half), np.uint8)
    cv2.fillPoly(mask, [(half + half * outline).astype(np.int32)], 255, cv2.LINE_AA)
    light = np.linspace(1.3, 0.5, half + 4, dtype=np.float32)[:, None, None]
    colour = rng.uniform(85, 120) * light * (1 + 0.16 * _generate_noise(2 * half, half + 4, rng)) * (0.8, 1, 1)
    opacity = cv2.GaussianBlur(mask, (0, 0), 1).astype(np.float32) * (contrast / 255)
    _draw_patch(image, int(base[0]) - half, int(base[1]) - half, colour.astype(np.float32), opacity)


def _draw_weed(image: FloatImage, base: NDArray, size: float, contrast: float, rng: np.random.Generator) -> None:
    side = int(size * rng.uniform(1.4, 2.6))
    mask = np.zeros((side, side), np.uint8)
    along = np.linspace(0, 1, 12)
    for _ in range(rng.integers(5, 11)):
        x = 0.5 + rng.uniform(-0.08, 0.08) + rng.uniform(-0.35, 0.35) * along**1.6 + 0.025 * np.sin(9 * along)
        blade = side * np.stack([x, 1 - along * rng.uniform(0.5, 1)], 1)
        cv2.polylines(mask, [blade.astype(np.int32)], False, 255, max(1, side // 45), cv2.LINE_AA)
    colour = np.broadcast_to(_WEED_COLOUR * np.float32(rng.uniform(0.7, 1.4)), (side, side, 3))
    _draw_patch(image, int(base[0]) - side // 2, int(base[1]) - side, colour, mask * np.float32(contrast / 255))
