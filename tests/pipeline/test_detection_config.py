"""`detect_key` is stored, so a change in its value would repeat detection for every existing video."""

import itertools
from types import SimpleNamespace

import pytest

from fishray.detector.loading import fetch_model, prepare_model
from fishray.pipeline.detection_config import DetectionConfig
from fishray.settings import DetectSettings
from fishray.storage.files import compute_digest

MODEL = SimpleNamespace(file=SimpleNamespace(sha256="model"), image_size=640, nms_iou=0.7)
REID_MODEL = SimpleNamespace(sha256="reid")
OPTIONS = {
    "fps": 5,
    "scan_fps": 1,
    "scan_trigger": 0.5,
    "image_size": 320,
    "min_score": 0.2,
    "nms_iou": 1,
    "camera_motion": False,
    "reid_model": "reid.safetensors",
    "reid_min_score": 0,
    "backend": "torch",
    "precision": "half",
}


def make_config(**options):
    return DetectionConfig.from_settings(
        MODEL, DetectSettings(**options), REID_MODEL if "reid_model" in options else None
    )


def test_the_options_cover_every_detection_setting():
    assert OPTIONS.keys() | {"tile_px"} == DetectSettings.model_fields.keys()


def test_the_tile_size_is_part_of_the_key():
    assert len({make_config().key, make_config(tile_px=448).key, make_config(tile_px=640).key}) == 3


def test_the_key_of_every_combination_of_options_is_the_released_one():
    subsets = (subset for size in range(len(OPTIONS) + 1) for subset in itertools.combinations(OPTIONS.items(), size))

    assert make_config().key == "194955b1b9282882"
    assert compute_digest([make_config(**dict(subset)).key for subset in subsets]) == "676ce7dee6e1e99d"


@pytest.mark.parametrize(
    ("stored_options", "changes"),
    [
        ({"backend": "torch", "scan_trigger": 0.5, "reid_min_score": 0}, []),
        ({"fps": 5}, ["detect.fps was 5.0"]),
        ({"scan_fps": 1}, ["detect.scan_fps was 1.0", "detect.scan_trigger was 0.3"]),
        ({"reid_model": "reid.safetensors"}, ["detect.reid_model differs", "detect.reid_min_score was 0.1"]),
    ],
)
def test_only_options_that_affect_detections_are_changes(stored_options, changes):
    assert sorted(make_config().describe_changes(make_config(**stored_options).settings)) == sorted(changes)


def test_an_unset_nms_threshold_is_the_models():
    starter = prepare_model(fetch_model("starter"))
    unset, explicit = (DetectionConfig.from_settings(starter, DetectSettings(nms_iou=value)) for value in (None, 0.7))

    assert (unset.settings["nms_iou"], explicit.settings["nms_iou"]) == (0.5, 0.7)
    assert unset.describe_changes(explicit.settings) == ["detect.nms_iou was 0.7"]
