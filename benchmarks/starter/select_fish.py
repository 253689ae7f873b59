"""Keep the fish masks that look like a fish: python -m benchmarks.starter.select_fish DATA MASKS

Out of its context, a faint or head-on fish is a blob, and pasting it would teach the network that blobs are fish.
The masks whose DINOv2 features are most like the fish stamps', and least like the other stamps', stay in MASKS/fish.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.starter.cutouts import Cutout, Pose, read_cutouts, warp_cutout
from benchmarks.starter.photographs import read_stamps
from benchmarks.starter.sites import Pixels, list_training_files, read_images
from fishray.detector.architectures.dinov2 import WIDTH, Dinov2Features
from fishray.detector.pretrained import read_dinov2_weights

_IMAGE_PX, _KEPT_FRACTION = 112, 0.45


def draw_on_water(cutout: Cutout) -> Pixels:
    patch, image = (
        warp_cutout(cutout, Pose(0.9 * _IMAGE_PX, 0, 1, False)),
        np.empty((_IMAGE_PX, _IMAGE_PX, 3), np.uint8),
    )
    image[:] = cutout.water_colour
    (height, width), alpha = patch.shape[:2], patch[..., 3:] / 255
    region = image[(_IMAGE_PX - height) // 2 :, (_IMAGE_PX - width) // 2 :][:height, :width]
    region[:] = alpha * patch[..., :3] + (1 - alpha) * region
    return image


@torch.inference_mode()
def embed_cutouts(backbone: Dinov2Features, cutouts: list[Cutout]) -> Tensor:
    images = torch.from_numpy(np.stack([draw_on_water(cutout) for cutout in cutouts])).permute(0, 3, 1, 2) / 255
    tokens = torch.cat([backbone(batch)[:, -WIDTH:, 2:-2, 1:-1].mean((2, 3)) for batch in images.split(32)])
    return functional.normalize(tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("mask_directory", type=Path)
    arguments = parser.parse_args()
    directory, backbone = arguments.mask_directory, Dinov2Features().eval()
    backbone.load_pretrained(read_dinov2_weights())
    (directory / "rejected-fish").mkdir()  # fails on a second run, which would reject more
    images = read_images(arguments.data, list_training_files(arguments.data))
    features = embed_cutouts(backbone, read_cutouts(directory / "fish", images))
    fish, others = (embed_cutouts(backbone, read_stamps(directory / f"{kind}-stamps")) for kind in ("fish", "object"))
    scores = (features @ fish.T).topk(2).values.mean(1) - 0.5 * (features @ others.T).topk(3).values.mean(1)
    for path, score in zip(sorted(directory.glob("fish/*.png")), scores, strict=True):
        if score < scores.quantile(1 - _KEPT_FRACTION):
            path.rename(directory / "rejected-fish" / path.name)


if __name__ == "__main__":
    main()
