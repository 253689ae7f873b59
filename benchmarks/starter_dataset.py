"""Assemble the starter model's data set: python -m benchmarks.starter_dataset DATA OUT

DATA holds the deepfish, kelp and aquarium directories that the model card credits. Training chooses its checkpoint on
`val`: two habitats and the aquarium's own test images. `test` is DeepFish's four test habitats, which it never reads.
"""

import itertools
import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from fishray.formats.yolo import read_labels
from fishray.synthetic.scene import Scene

TEST_HABITATS = ("7463", "7482", "9866", "9908")
VALIDATION_HABITATS = ("7490", "9892")
DEEPFISH_IMAGE_ROWS = slice(79, 281)  # the rest is black bars
AQUARIUM_FISH = (0, 4, 6)  # fish, shark, stingray; jellyfish, birds and starfish stay as hard negatives
FIRST_SCENE_SEED = 1000  # the demo's own scenes have lower seeds

Sample = tuple[str, str, np.ndarray, np.ndarray]  # split, name, BGR pixels, boxes as YOLO has them


def iter_deepfish(data: Path) -> Iterator[Sample]:
    for index, path in enumerate(sorted(data.glob("deepfish/images/*/*.jpg"))):
        full_frame, boxes = cv2.imread(str(path)), read_labels(path, 1).boxes
        image = full_frame[DEEPFISH_IMAGE_ROWS]
        boxes[:, 1] -= DEEPFISH_IMAGE_ROWS.start / len(full_frame)
        boxes[:, [1, 3]] *= len(full_frame) / len(image)
        if not path.name.startswith(VALIDATION_HABITATS):
            yield "test" if path.name.startswith(TEST_HABITATS) else "train", path.stem, image, boxes
        elif index % 2:  # neighbouring frames are nearly the same
            yield "val", path.stem, image, boxes


def iter_kelp(data: Path) -> Iterator[Sample]:
    # One camera, and some fish have no label, so it gets half the weight.
    for path in sorted(data.glob("kelp/images/*.jpg"))[::2]:
        yield "train", f"kelp_{path.stem}", cv2.imread(str(path)), read_labels(path, 7).boxes


def iter_aquarium(data: Path) -> Iterator[Sample]:
    # Few images, but no two alike, so each is trained on three times as often.
    paths = {part: sorted(data.glob(f"aquarium/{part}/images/*.jpg")) for part in ("train", "valid", "test")}
    for index, path in enumerate(3 * (paths["train"] + paths["valid"]) + paths["test"]):
        labels = read_labels(path, 7)
        fish = labels.boxes[np.isin(labels.class_ids, AQUARIUM_FISH)]
        yield "val" if path in paths["test"] else "train", f"aquarium_{index}", cv2.imread(str(path)), fish


def iter_synthetic() -> Iterator[Sample]:
    for seed in range(FIRST_SCENE_SEED, FIRST_SCENE_SEED + 120):
        scene = Scene(seed, fish_count=seed % 10, duration_s=8)
        for time_s in (1, 4, 7):
            shot = scene.render_frame(time_s)
            corners = np.reshape(list(shot.boxes.values()), (-1, 2, 2)) / (scene.width, scene.height)
            boxes = np.hstack([corners.mean(1), corners[:, 1] - corners[:, 0]])
            yield "train", f"drawn_{seed}_{time_s}", shot.pixels[..., ::-1], boxes


def main(data: Path, out: Path) -> None:
    for kind, split in itertools.product(("images", "labels"), ("train", "val", "test")):
        (out / kind / split).mkdir(parents=True, exist_ok=True)
    for source in (iter_deepfish(data), iter_kelp(data), iter_aquarium(data), iter_synthetic()):
        for split, name, pixels, boxes in source:
            cv2.imwrite(str(out / "images" / split / f"{name}.jpg"), pixels)
            rows = np.column_stack([np.zeros(len(boxes)), boxes.clip(0, 1)])
            np.savetxt(out / "labels" / split / f"{name}.txt", rows, fmt="%g")
    (out / "data.yaml").write_text("train: images/train\nval: images/val\ntest: images/test\nnames: [fish]\n")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
