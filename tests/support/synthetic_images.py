"""A small YOLO data set of synthetic images."""

import functools
import json

import numpy as np
from PIL import Image

from fishray.synthetic.scene import Scene

FAST_OVERRIDES = {"detect.image_size": 224, "detect.backend": "openvino"}


@functools.cache
def render_image(seed, size=(224, 128), fish_count=4):
    return Scene(seed=seed, fish_count=fish_count, duration_s=2, size=size).render_frame(1.0)


def to_label_rows(rendered, class_count=1):
    corners = np.array(list(rendered.boxes.values())).reshape(-1, 2, 2) / rendered.pixels.shape[1::-1]
    return [(index % class_count, *(start + stop) / 2, *stop - start) for index, (start, stop) in enumerate(corners)]


def write_labelled_image(directory, name, pixels, rows, **options):
    for subdirectory in ("images", "labels"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(image := directory / "images" / name, **options)
    (directory / "labels" / f"{image.stem}.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))


def write_data_yaml(directory, names, **splits):
    (directory / "data.yaml").write_text(json.dumps({"train": "images", "val": "images", "names": names} | splits))
    return directory / "data.yaml"


def write_synthetic_dataset(directory, names=("fish",), count=4):
    for seed in range(count):
        write_labelled_image(
            directory, f"{seed}.png", render_image(seed).pixels, to_label_rows(render_image(seed), len(names))
        )
    return write_data_yaml(directory, names)
