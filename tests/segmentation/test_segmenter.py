"""SAM 2.1's published weights on drawn frames."""

import threading

import cv2
import numpy as np
import pytest
from huggingface_hub import try_to_load_from_cache

from fishray.errors import FishrayError, UsageError
from fishray.geometry import compute_ious
from fishray.segmentation.following import follow_box
from fishray.segmentation.network import SAM_REPOSITORY
from fishray.segmentation.segmenter import Segmenter

WATER = cv2.GaussianBlur(np.random.default_rng(0).normal((20, 90, 130), 25, (360, 640, 3)), None, 3).astype(np.uint8)


@pytest.fixture(scope="module")
def segmenter():
    if not isinstance(try_to_load_from_cache(SAM_REPOSITORY, "model.safetensors"), str):
        pytest.skip(f"{SAM_REPOSITORY} is not in Hugging Face's cache; `make models` downloads it")
    return Segmenter()


def draw_animal(x, y, length=60):
    """Return the frame and the animal's box."""
    half_size = np.array([length // 2, length // 5])
    frame = cv2.ellipse(WATER.copy(), (x, y), half_size.tolist(), 0, 0, 360, (230, 200, 120), cv2.FILLED, cv2.LINE_AA)
    return frame, np.add((x, y, x, y), np.r_[-half_size, half_size]).astype(float)


@pytest.mark.parametrize(("x", "y", "length"), [(620, 20, 30), (300, 200, 300)])
def test_click_gives_the_box_of_a_small_or_a_large_animal(segmenter, x, y, length):
    frame, expected = draw_animal(x, y, length)
    assert compute_ious(segmenter.segment_point(frame, (x + length / 8, y)), [expected]) > 0.7


def test_animal_is_followed_across_a_gap_until_it_is_lost(segmenter):
    drawn = {number: draw_animal(100 + 30 * number, 100 + 8 * number) for number in (0, 1, 2, 4, 5)}
    frames = ((number, drawn[number][0] if number in drawn else WATER) for number in range(1, 100))

    boxes = dict(follow_box(segmenter, *drawn[0], frames))

    assert list(boxes) == [1, 2, 4, 5]
    assert all(compute_ious(box, [drawn[number][1]]) > 0.7 for number, box in boxes.items())
    assert next(frames)[0] == 11


def test_following_can_be_cancelled(segmenter):
    frame, box = draw_animal(100, 100)
    boxes = follow_box(segmenter, frame, box, ((number, frame) for number in range(100)), cancel := threading.Event())
    assert next(boxes)[0] == 0
    cancel.set()
    assert list(boxes) == []


def test_prompt_outside_the_frame_is_rejected(segmenter):
    for point in ((641, 5), (5, float("nan"))):
        with pytest.raises(UsageError, match="not inside the frame of 640 × 360"):
            segmenter.segment_point(WATER, point)
    with pytest.raises(UsageError, match="no area inside the frame"):
        next(follow_box(segmenter, WATER, (700, 0, 800, 50), []))


def test_missing_or_damaged_model_files_are_named(tmp_path, monkeypatch):
    monkeypatch.setenv("FISHRAY_SAM_DIR", str(tmp_path))
    with pytest.raises(FishrayError, match=r"has no config\.json"):
        Segmenter()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("{")
    with pytest.raises(FishrayError, match="cannot be read as a SAM 2 model"):
        Segmenter()
