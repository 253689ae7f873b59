"""Parity of fishray's decoding, scaling, inference and box decoding with ultralytics, in float32."""

import pickle

import cv2
import numpy as np
import pytest
import torch

from fishray.detector.architectures.builder import build_network
from fishray.detector.backends.base import load_network
from fishray.detector.loading import STARTER_PATH, fetch_model, prepare_model
from fishray.detector.postprocess import Letterbox, decode_boxes
from fishray.detector.serialization import load_model
from fishray.errors import FishrayError
from fishray.synthetic.api import record_scene
from fishray.synthetic.scene import Scene
from fishray.video.decode import decode_range
from fishray.video.scaling import FrameScaler
from tests.support.clips import decode_clip, index_clip


def save_checkpoint(network, path, image_size):
    torch.save({"model": network, "train_args": {"imgsz": image_size, "task": "detect"}}, path)
    return path


def iter_fishray_boxes(model, video, backend, frames):
    index, network = index_clip(video), load_network(model, backend, "auto", threads=1, min_score=0.05)
    letterbox = Letterbox.from_frame_size((index.width, index.height), model.image_size, model.stride)
    scale = FrameScaler(index, letterbox.scaled_size)
    with video.open("rb") as file:
        for _, frame in decode_range(file, index, 0, frames):
            (boxes,) = network.detect_boxes(letterbox.pad_images([scale(frame)]), letterbox, 0.7)
            yield np.column_stack([boxes.corners, boxes.scores, boxes.class_ids])


def assert_equal_results(model, checkpoint, video, backend, frames):
    """99% of boxes scoring 0.25 or more match within 1 px at the network's scale and 0.02 in score, both ways."""
    from ultralytics import YOLO

    references = YOLO(checkpoint).predict(video, conf=0.05, iou=0.7, max_det=9999, stream=True, verbose=False)
    torch.set_num_threads(1)
    matched = []
    for predicted, result in zip(iter_fishray_boxes(model, video, backend, frames), references, strict=False):
        tolerance = [max(result.orig_shape) / model.image_size] * 4 + [0.02, 0]
        for left, right in [(predicted, result.boxes.data.numpy()), (result.boxes.data.numpy(), predicted)]:
            matched += [(np.abs(right - box) <= tolerance).all(1).any() for box in left[left[:, 4] >= 0.25]]
    assert len(matched) >= 40
    assert np.mean(matched) >= 0.99


@pytest.fixture(scope="module")
def starter_checkpoint(tmp_path_factory, starter):
    network = load_model(STARTER_PATH, "starter").network
    return save_checkpoint(network, tmp_path_factory.mktemp("pt") / "starter.pt", starter.image_size)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "fish.mp4"
    record_scene(Scene(seed=1, fish_count=8, duration_s=2, size=(1000, 420)), [path], 10, 5)
    return path


@pytest.mark.parametrize("backend", ["openvino", "torch"])
def test_the_starter_equals_ultralytics(starter, starter_checkpoint, video, backend):
    assert_equal_results(starter, starter_checkpoint, video, backend, 10)


@pytest.mark.parametrize("clip", ["reef_7463_F6.mp4", "tank.mp4"])
def test_the_starter_equals_ultralytics_on_real_video(starter, starter_checkpoint, test_data, clip):
    assert_equal_results(starter, starter_checkpoint, test_data / "clips" / clip, "openvino", 30)


@pytest.mark.parametrize(("precision", "expected"), [("auto", "bf16"), ("half", "bf16"), ("float32", "f32")])
def test_bfloat16_is_the_default_on_a_cpu_that_has_it(starter, monkeypatch, precision, expected):
    assert load_network(starter, "openvino", precision, 1, 0.05).name == "openvino f32"
    monkeypatch.setenv("FISHRAY_BFLOAT16", "1")
    assert load_network(starter, "openvino", precision, 1, 0.05).name == f"openvino {expected}"


@pytest.mark.parametrize("name", ["yolov8n.yaml", "yolov9t.yaml", "yolo26n.yaml", "yolov6n.yaml"])  # v6 uses ReLU
def test_other_checkpoints_with_several_classes_equal_ultralytics(video, tmp_path, monkeypatch, name):
    from ultralytics.nn.tasks import yaml_model_load

    monkeypatch.setenv("FISHRAY_CACHE", str(tmp_path))
    torch.manual_seed(0)
    network = build_network(yaml_model_load(name), ["cod", "eel", "ray"])
    for module in network.modules():  # random weights that respond to the input, with scores on both sides of 0.25
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum, module.weight.data[:] = 1.0, 0.3
    # Batch norm statistics from noise would saturate every score at 1, and NMS would then depend on tie-breaking.
    letterbox = Letterbox.from_frame_size((1000, 420), 160, 32)
    images = [cv2.resize(image, letterbox.scaled_size) for image in decode_clip(video, index_clip(video)).values()]
    network(torch.from_numpy(letterbox.pad_images(images)).permute(0, 3, 1, 2) / 255)
    for branch in network.model[-1].cv3:
        branch[-1].bias.data[:], branch[-1].weight.data = -1.3, 3 * branch[-1].weight.data
    checkpoint = save_checkpoint(network, tmp_path / "other.pt", 160)

    model = prepare_model(fetch_model(str(checkpoint)))

    assert (model.class_names, model.image_size) == (["cod", "eel", "ray"], 160)
    assert_equal_results(model, checkpoint, video, "openvino", 3)


def test_a_batch_that_runs_out_of_memory_is_halved_and_gives_the_same_boxes(starter, video, monkeypatch):
    def forward_at_most_two(images):
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return forward(images)

    index, network = index_clip(video), load_network(starter, "torch", "auto", threads=1, min_score=0.05)
    letterbox, forward = Letterbox.from_frame_size((index.width, index.height), 288, 32), network._run_heads
    images = letterbox.pad_images(
        [cv2.resize(p, letterbox.scaled_size) for p in decode_clip(video, index, 0, 3).values()]
    )
    unbatched = network.detect_boxes(images, letterbox, 0.7)
    network.batch_size = 8
    monkeypatch.setattr(network, "_run_heads", forward_at_most_two)

    batched = network.detect_boxes(images, letterbox, 0.7)

    assert network.batch_size == 2
    assert all(len(boxes.scores) for boxes in unbatched)
    for left, right in zip(unbatched, batched, strict=True):
        np.testing.assert_allclose(left.corners, right.corners, atol=0.01)


def test_openvino_returns_separate_boxes_for_each_image_of_a_batch(starter, video):
    index, network = index_clip(video), load_network(starter, "openvino", "auto", threads=1, min_score=0.05)
    letterbox = Letterbox.from_frame_size((index.width, index.height), 288, 32)
    images = letterbox.pad_images(
        [cv2.resize(p, letterbox.scaled_size) for p in decode_clip(video, index, 0, 3).values()]
    )

    batched = [boxes.corners.tolist() for boxes in network.detect_boxes(images, letterbox, 0.7)]

    assert batched == [network.detect_boxes(image[None], letterbox, 0.7)[0].corners.tolist() for image in images]
    assert batched[0] != batched[1] != batched[2]


def test_a_checkpoint_cannot_execute_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": Touch()}, tmp_path / "zipped.pt")
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(Touch(), protocol=2))

    with pytest.raises(FishrayError, match=r"zipped\.pt: not a model that can be loaded safely"):
        prepare_model(fetch_model(str(tmp_path / "zipped.pt")))
    with pytest.raises(FishrayError, match="loaded safely"):
        load_model(tmp_path / "bare.pt", "bare.pt")
    assert not (tmp_path / "ran").exists()


def test_box_count_is_unlimited_and_nan_scores_raise():
    letterbox = Letterbox.from_frame_size((256, 256), 256, 8)
    edges, logits = np.full((4, 1024), 0.5, np.float32), np.ones((1, 1024), np.float32)

    assert len(decode_boxes(edges, logits, (8,), letterbox, 0.05, 0.7).scores) == 1024
    with pytest.raises(FloatingPointError):
        decode_boxes(edges, logits * np.nan, (8,), letterbox, 0.05, 0.7)


def test_the_starter_is_small():
    assert STARTER_PATH.stat().st_size < 8e6
