"""The DINOv2 backbone: equality with transformers, its published weights, and every CPU backend."""

import dataclasses
import logging
import pickle

import huggingface_hub
import numpy as np
import pytest
import torch
from torch.nn import functional

from fishray.detector.architectures import dinov2
from fishray.detector.backends.base import load_network
from fishray.detector.loading import fetch_model, prepare_model
from fishray.detector.postprocess import Letterbox
from fishray.detector.pretrained import DINOV2_DIRECTORY_VARIABLE, DINOV2_REPOSITORY, read_dinov2_weights
from fishray.detector.serialization import DetectorModel, serialise_model
from fishray.detector.training.initialization import initialize_network
from fishray.errors import FishrayError
from fishray.synthetic.scene import Scene


@pytest.fixture(scope="module")
def network(dinov2_path):
    """A network with nonzero low-rank updates, and batch norms fitted so that its outputs depend on its input."""
    network = initialize_network("fishdet-xr-dinov2", None, ["fish"], seed=0).network
    for layer in network.modules():
        if isinstance(layer, dinov2.LowRankLinear):
            torch.nn.init.normal_(layer.up, std=0.1)
    torch.optim.swa_utils.update_bn([torch.rand(4, 3, 128, 128)], network)
    network.load_state_dict({name: tensor.half() for name, tensor in network.state_dict().items()})  # as stored
    return network.eval()


@pytest.fixture(scope="module")
def model_path(network, tmp_path_factory):
    path = tmp_path_factory.mktemp("dinov2") / "model.safetensors"
    path.write_bytes(serialise_model(DetectorModel(network, 128)))
    return path


@torch.no_grad()
def test_the_tokens_equal_those_of_transformers_on_an_image_scaled_by_14_16(dinov2_path):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    reference, backbone = Dinov2Model.from_pretrained(dinov2_path.parent, config=config), dinov2.Dinov2Features()
    backbone.load_pretrained(read_dinov2_weights())
    images = torch.rand(2, 3, 96, 160)
    mean, std = torch.tensor([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)])[..., None, None]

    expected = reference((functional.interpolate(images, (84, 140), mode="bilinear") - mean) / std).last_hidden_state

    torch.testing.assert_close(backbone(images)[:, -384:].flatten(2).mT, expected[:, 1:], atol=2e-3, rtol=0)


@pytest.mark.parametrize("backend", ["openvino", "torch"])
def test_a_worker_without_the_backbone_file_gives_the_training_networks_scores(
    network, model_path, backend, tmp_path, monkeypatch
):
    model = pickle.loads(pickle.dumps(prepare_model(fetch_model(str(model_path)))))
    monkeypatch.setenv(DINOV2_DIRECTORY_VARIABLE, str(tmp_path))
    loaded = load_network(model, backend, "float32", threads=1, min_score=0.05)

    for height, width in [(96, 160), (224, 64)]:
        images = np.random.default_rng(0).integers(256, size=(1, height, width, 3), dtype=np.uint8)
        with torch.no_grad():
            expected = network(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)[1]["scores"].numpy()
        np.testing.assert_allclose(loaded(images)[1], expected, atol=0.01)


def test_a_model_file_omits_the_published_weights(model_path):
    file = fetch_model(str(model_path))

    assert len(file.content) < 16 * 2**20 < len(file.backbone)
    assert file.sha256 == dataclasses.replace(file, backbone=b"").sha256
    assert fetch_model("starter").backbone == b""


def test_the_weights_come_from_the_named_directory(dinov2_path, tmp_path, monkeypatch):
    monkeypatch.setenv(DINOV2_DIRECTORY_VARIABLE, str(tmp_path))
    with pytest.raises(FishrayError, match=f"model.safetensors: No such file.*{DINOV2_DIRECTORY_VARIABLE}"):
        read_dinov2_weights()

    (tmp_path / "model.safetensors").write_bytes(dinov2_path.read_bytes()[:-1])
    with pytest.raises(FishrayError, match=r"model\.safetensors: its SHA-256 is"):
        read_dinov2_weights()

    (tmp_path / "model.safetensors").write_bytes(dinov2_path.read_bytes())
    assert read_dinov2_weights() == dinov2_path.read_bytes()


def test_only_a_download_is_announced_and_its_failure_names_the_alternative(dinov2_path, tmp_path, monkeypatch, caplog):
    monkeypatch.delenv(DINOV2_DIRECTORY_VARIABLE, raising=False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    read_dinov2_weights()
    assert not caplog.records

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(FishrayError, match=f"cannot be downloaded.*set {DINOV2_DIRECTORY_VARIABLE}"):
        read_dinov2_weights()

    ((logger, level, message),) = caplog.record_tuples
    assert (logger, level) == ("fishray", logging.WARNING)
    assert f"Downloading {DINOV2_REPOSITORY}" in message


def test_the_large_starter_finds_drawn_fish(dinov2_path):
    frame = Scene(seed=4, fish_count=3, duration_s=4, size=(384, 224)).render_frame(2)
    network = load_network(prepare_model(fetch_model("starter-large")), "openvino", "auto", threads=1, min_score=0.4)

    (boxes,) = network.detect_boxes(frame.pixels[None], Letterbox.from_frame_size((384, 224), 384, 32), 0.7)

    expected = np.array(list(frame.boxes.values()))
    assert len(boxes.corners) == len(expected) > 1
    assert np.abs(expected[:, None] - boxes.corners).max(2).min(1).max() < 8


def test_the_large_starter_stays_in_float32_by_default(dinov2_path, monkeypatch):
    monkeypatch.setenv("FISHRAY_BFLOAT16", "1")
    model = prepare_model(fetch_model("starter-large"))

    names = [load_network(model, "openvino", precision, 1, 0.05).name for precision in ("auto", "half")]

    assert names == ["openvino f32", "openvino bf16"]
