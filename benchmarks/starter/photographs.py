"""Real hard negatives from Debian packages: python -m benchmarks.starter.photographs ROOT MASKS

ROOT is where the packages named in the model card were unpacked. In the labelled sources nearly every distinct object
is a fish, so a network that has seen no others takes any unfamiliar object for one.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

from benchmarks.starter.cutouts import NEUTRAL_WATER_COLOUR, Cutout, make_cutout
from benchmarks.starter.sites import Pixels, SiteImage

_PHOTOGRAPH_PATTERNS = ("tuxpaint/templates/*.jpg", "backgrounds/*.jpg", "backgrounds/mate/nature/*.jpg")
_OBJECT_GROUPS = ("animals", "clothes", "food", "hobbies", "household", "medical", "plants", "seasonal", "sports")
_FISH = ("bluegroper", "butterflyfish", "clownfish", "coraltrout", "dolphinfish", "lionfish", "moonwrasse")
_AMBIGUOUS_OBJECTS = ("stripedfish", "seahorse", "dolphin", "orca", "whale")
_PHOTOGRAPH_PX, _OBJECT_PX, _FISH_PX = 720, 200, 400


def read_photographs(directory: Path) -> list[SiteImage]:
    paths, no_boxes = sorted(directory.glob("photographs/*.jpg")), np.empty((0, 4))
    pixels = {path.stem: cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in paths}
    return [SiteImage("photographs", "photographs", *item, no_boxes, no_boxes) for item in pixels.items()]


def read_stamps(directory: Path) -> list[Cutout]:
    stamps = (cv2.imread(str(path), cv2.IMREAD_UNCHANGED) for path in sorted(directory.glob("*.png")))
    return [make_cutout(stamp[..., 2::-1], stamp[..., 3].copy(), NEUTRAL_WATER_COLOUR) for stamp in stamps]


def _write_downscaled(path: Path, pixels: Pixels, max_side_px: int) -> None:
    path.parent.mkdir(exist_ok=True)
    scale = min(1, max_side_px / max(pixels.shape))
    cv2.imwrite(str(path), cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path)
    parser.add_argument("mask_directory", type=Path)
    arguments = parser.parse_args()
    source, output_directory = arguments.root / "usr/share", arguments.mask_directory
    for path in (path for pattern in _PHOTOGRAPH_PATTERNS for path in source.glob(pattern) if not path.is_symlink()):
        _write_downscaled(output_directory / "photographs" / path.name, cv2.imread(str(path)), _PHOTOGRAPH_PX)
    for path in (path for group in _OBJECT_GROUPS for path in source.glob(f"tuxpaint/stamps/{group}/**/*.png")):
        pixels = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        is_photograph = "cartoon" not in path.parts and pixels.shape[2:] == (4,) and pixels.dtype == np.uint8
        if is_photograph and path.stem not in _AMBIGUOUS_OBJECTS:
            kind, side_px = ("fish-stamps", _FISH_PX) if path.stem in _FISH else ("object-stamps", _OBJECT_PX)
            _write_downscaled(output_directory / kind / f"{path.parent.name}-{path.name}", pixels, side_px)


if __name__ == "__main__":
    main()
