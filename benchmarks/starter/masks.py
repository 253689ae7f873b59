"""Segment fish, other animals and scenery for copy-paste: python -m benchmarks.starter.masks DATA OUT

SAM 2.1 (Ravi et al. 2024) is prompted with a labelled box, or with a random point of an image without fish.
The masks are model-labelled. Each is written as OUT/KIND/IMAGE@LEFT@TOP.png.
"""

import argparse
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from transformers import Sam2Config, Sam2Model

from benchmarks.starter.sites import (
    Pixels,
    SiteImage,
    compute_areas,
    compute_intersections,
    list_training_files,
    read_images,
)
from fishray.detector.postprocess import IMAGENET_MEAN, IMAGENET_STD

_INPUT_SIZE, _MASK_SIZE, _BATCH_SIZE = 256, 512, 4  # the crops are small, and SAM's own 1024 px cost 16 times more
_MIN_LENGTH_PX, _MAX_OVERLAP, _MIN_BOX_IOU, _MIN_QUALITY = 30, 0.15, 0.68, 0.75
_PROMPTS_PER_SITE = {"aquarium": 400, "kelp": 40, "herring": 20}
_DEFAULT_PROMPTS_PER_SITE, _OTHER_ANIMAL_PROMPTS, _SCENERY_PROMPTS = 22, 150, 250


@dataclass(frozen=True)
class Prompt:
    image: SiteImage
    region: NDArray[np.int64]  # x1, y1, x2, y2 of the crop that SAM sees
    box: NDArray[np.float64] | None  # None prompts with the crop's centre

    @property
    def crop(self) -> Pixels:
        left, top, right, bottom = self.region
        return self.image.pixels[top:bottom, left:right]


def iter_box_prompts(image: SiteImage, boxes: NDArray) -> Iterator[Prompt]:
    """Only animals that are whole: not cut by the image's border, and not overlapped by another."""
    size, all_boxes = np.array(image.pixels.shape[1::-1]), np.vstack([image.fish_boxes, image.other_animal_boxes])
    for box in boxes:
        length, overlap = (box[2:] - box[:2]).max(), compute_intersections(box, all_boxes).sum() / compute_areas(box)
        if length >= _MIN_LENGTH_PX and overlap <= 1 + _MAX_OVERLAP and min(*box[:2], *(size - box[2:])) > 3:
            centre = (box[:2] + box[2:]) / 2
            yield Prompt(image, np.clip([centre - length, centre + length], 0, size).ravel().astype(int), box)


def select_prompts(images: list[SiteImage], rng: np.random.Generator) -> dict[str, list[Prompt]]:
    def sample_prompts(prompts: list[Prompt], count: int) -> list[Prompt]:
        return [prompts[index] for index in rng.permutation(len(prompts))[:count]]

    fish, scenery = [], []
    for site, site_images in itertools.groupby(images, lambda image: image.site):
        prompts = [prompt for image in site_images for prompt in iter_box_prompts(image, image.fish_boxes)]
        fish += sample_prompts(prompts, _PROMPTS_PER_SITE.get(site, _DEFAULT_PROMPTS_PER_SITE))
    others = [prompt for image in images for prompt in iter_box_prompts(image, image.other_animal_boxes)]
    # Kelp is left out, because some of its fish have no label.
    backgrounds = [image for image in images if image.source in ("aquarium", "reef-topdown", "deepfish")]
    weights = np.array([{"reef-topdown": 25, "aquarium": 4}.get(image.source, 1) for image in backgrounds])
    while len(scenery) < _SCENERY_PROMPTS:
        image = backgrounds[rng.choice(len(backgrounds), p=weights / weights.sum())]
        size = np.array(image.pixels.shape[1::-1])
        side = int(size.min() * rng.uniform(0.25, 0.7))
        region = np.tile(rng.integers(size - side), 2) + np.array([0, 0, side, side])
        has_unlabelled_fish = image.source == "aquarium" and len(image.fish_boxes)
        if not has_unlabelled_fish and not compute_intersections(region, image.fish_boxes).any():
            scenery.append(Prompt(image, region, None))
    return {"fish": fish, "animal": sample_prompts(others, _OTHER_ANIMAL_PROMPTS), "scenery": scenery}


@torch.inference_mode()
def segment_prompts(model: Sam2Model, prompts: tuple[Prompt, ...]) -> Iterator[tuple[NDArray[np.float32], float]]:
    """Each prompt's mask logits and SAM's estimate of their IoU. The prompts are all boxes, or all points."""
    crops = [torch.tensor(prompt.crop).to(model.device).permute(2, 0, 1)[None] / 255 for prompt in prompts]
    pixels = torch.cat([functional.interpolate(crop, _INPUT_SIZE, mode="bicubic") for crop in crops])
    mean, std = pixels.new_tensor([IMAGENET_MEAN, IMAGENET_STD])[..., None, None]
    if prompts[0].box is None:
        points = pixels.new_full((len(prompts), 1, 1, 2), _INPUT_SIZE / 2)
        inputs = {"input_points": points, "input_labels": torch.ones_like(points[..., 0]).int()}
    else:
        boxes = [(p.box - np.tile(p.region[:2], 2)) / (p.crop.shape[1::-1] * 2) for p in prompts]
        inputs = {"input_boxes": pixels.new_tensor(np.array(boxes) * _INPUT_SIZE)[:, None]}
    with torch.autocast("cuda", torch.bfloat16, enabled=pixels.is_cuda):
        outputs = model(pixel_values=(pixels - mean) / std, multimask_output=False, **inputs)
    logits, qualities = outputs.pred_masks[:, 0, 0].float().cpu().numpy(), outputs.iou_scores.flatten().tolist()
    return zip(logits, qualities, strict=True)


def clean_mask(prompt: Prompt, logits: NDArray[np.float32]) -> Pixels | None:
    """The largest component at the crop's size, or None if it does not fit the prompt."""
    size = prompt.crop.shape[1::-1]
    binary = (cv2.resize(logits, (_MASK_SIZE, _MASK_SIZE)) > 0).astype(np.uint8)
    contours, _ = cv2.findContours(binary, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return None
    contour = max(contours, key=cv2.contourArea)
    left, top, width, height = cv2.boundingRect(contour)
    if prompt.box is None:
        is_valid = max(width, height) > 0.15 * _MASK_SIZE and cv2.contourArea(contour) < 0.5 * _MASK_SIZE**2
    else:
        box = np.array([left, top, left + width, top + height]) / _MASK_SIZE * (size * 2)
        box += np.tile(prompt.region[:2], 2)
        (intersection,) = compute_intersections(prompt.box, box[None])
        is_valid = intersection >= _MIN_BOX_IOU * (compute_areas(box) + compute_areas(prompt.box) - intersection)
    mask = cv2.drawContours(np.zeros_like(binary), [contour], 0, 255, cv2.FILLED)
    return cv2.resize(mask, size, interpolation=cv2.INTER_AREA) if is_valid else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--model", default="facebook/sam2.1-hiera-tiny")
    arguments = parser.parse_args()
    config = Sam2Config.from_pretrained(arguments.model)
    config.prompt_encoder_config.image_size = _INPUT_SIZE
    config.vision_config.backbone_feature_sizes = [[_INPUT_SIZE // stride] * 2 for stride in (4, 8, 16)]
    model = Sam2Model.from_pretrained(arguments.model, config=config, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    images = read_images(arguments.data, list_training_files(arguments.data))
    for kind, prompts in select_prompts(images, np.random.default_rng(0)).items():
        (directory := arguments.output_directory / kind).mkdir(parents=True)
        for batch in itertools.batched(prompts, _BATCH_SIZE):
            for prompt, (logits, quality) in zip(batch, segment_prompts(model, batch), strict=True):
                if (quality >= _MIN_QUALITY or kind == "scenery") and (mask := clean_mask(prompt, logits)) is not None:
                    cv2.imwrite(str(directory / "{}@{}@{}.png".format(prompt.image.name, *prompt.region[:2])), mask)
        print(f"{kind}: {len(list(directory.iterdir()))} masks of {len(prompts)} prompts", flush=True)


if __name__ == "__main__":
    main()
