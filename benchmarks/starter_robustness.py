"""mAP50 on test images that are made murky, dark, large or close: python -m benchmarks.starter_robustness DATA [MODEL]

DATA is what `benchmarks.starter_dataset` wrote. The changes are simulated.
"""

import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np

import fishray
from fishray.formats.yolo import read_labels

EVERY, CLOSE_UP_FRACTION, MIN_VISIBLE_FRACTION = 4, 0.6, 0.5
SILT_BGR = (95, 125, 105)

Sample = tuple[np.ndarray, np.ndarray]  # BGR pixels, and boxes as YOLO has them


def add_haze(pixels: np.ndarray, boxes: np.ndarray) -> Sample:
    return 0.4 * cv2.GaussianBlur(pixels, (0, 0), 0.8) + 0.6 * np.array(SILT_BGR), boxes


def reduce_light(pixels: np.ndarray, boxes: np.ndarray) -> Sample:
    return 0.25 * pixels + np.random.default_rng(0).normal(0, 2, pixels.shape), boxes


def scale_to_1080p(pixels: np.ndarray, boxes: np.ndarray) -> Sample:
    return cv2.resize(pixels, (1920, 1080), interpolation=cv2.INTER_CUBIC), boxes


def crop_close_up(pixels: np.ndarray, boxes: np.ndarray) -> Sample | None:
    """Zoomed until the largest fish spans most of the frame, if that is at most sixfold."""
    if not len(boxes) or (fraction := boxes[:, 2:].max() / CLOSE_UP_FRACTION) < 1 / 6:
        return None
    fraction, size = min(fraction, 1), np.array(pixels.shape[1::-1])
    corner = np.clip(boxes[boxes[:, 2:].max(1).argmax(), :2] - fraction / 2, 0, 1 - fraction)
    (left, top), (right, bottom) = np.round([corner * size, (corner + fraction) * size]).astype(int)
    starts, ends = (np.clip((boxes[:, :2] + sign * boxes[:, 2:] / 2 - corner) / fraction, 0, 1) for sign in (-1, 1))
    in_view = (ends - starts).prod(1) * fraction**2 >= MIN_VISIBLE_FRACTION * boxes[:, 2:].prod(1)
    zoomed = cv2.resize(pixels[top:bottom, left:right], size.tolist(), interpolation=cv2.INTER_CUBIC)
    return zoomed, np.hstack([(starts + ends) / 2, ends - starts])[in_view]


CHANGES = {
    "As they are": lambda *sample: sample,
    "Murky": add_haze,
    "Dark": reduce_light,
    "1080p": scale_to_1080p,
    "Close": crop_close_up,
}


def main(data: Path, models: list[str]) -> None:
    paths = sorted(data.glob("images/test/*.jpg"))[::EVERY]
    for name, change in CHANGES.items():
        with tempfile.TemporaryDirectory() as temporary:
            (directory := Path(temporary, "val")).mkdir()
            for path in paths:
                if sample := change(cv2.imread(str(path)), read_labels(path, 1).boxes):
                    cv2.imwrite(str(directory / path.name), sample[0].clip(0, 255).astype(np.uint8))
                    np.savetxt(directory / f"{path.stem}.txt", np.insert(sample[1], 0, 0, axis=1), fmt="%g")
            (description := directory.with_name("data.yaml")).write_text("{train: val, val: val, names: [fish]}")
            scores = (f"{fishray.diagnose(description, model).overall.map50:.3f}" for model in models)
            print(f"| {name} | {len(list(directory.glob('*.jpg')))} |", " | ".join(scores), "|", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or ["starter"])
