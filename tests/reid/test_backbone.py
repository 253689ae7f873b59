import json

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from transformers import ResNetConfig, ResNetModel

from fishray.errors import FishrayError
from fishray.reid.backbone import convert_backbone, fetch_backbone, load_backbone
from fishray.reid.backbone_network import load_backbone_network
from fishray.reid.embedder import extract_crop
from fishray.synthetic.scene import SPECIES, Scene


def draw_crop(seed, species, padding):
    frame = Scene(seed, 1, 0, species=[species]).render_frame(1)
    return extract_crop(frame.pixels, np.array(frame.boxes[1]), padding)


def test_converted_dinov2_equals_torch_and_matches_species_however_tight_the_crop(dinov2_path):
    backbone = convert_backbone(fetch_backbone("facebook/dinov2-small", 224))
    embedder = load_backbone(backbone, on_gpu=False, threads=1)
    scenes = [(seed, species, padding) for seed, padding in ((1, 0), (2, 0.5)) for species in SPECIES[:2]]
    crops = [embedder.prepare_crop(draw_crop(*scene)) for scene in scenes]
    embeddings = embedder.embed_crops(crops).astype(float)
    expected = load_backbone_network(backbone.file).embed_crops(np.array(crops[:2]))
    assert embeddings[:2] == pytest.approx(expected, abs=0.02)
    assert (embeddings[0] - embeddings[1]) @ (embeddings[2] - embeddings[3]) > 0


def test_directory_of_a_timm_or_a_convolutional_transformers_model(tmp_path):
    model = timm.create_model("test_vit", num_classes=3).eval()
    (tmp_path / "timm").mkdir()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "timm/model.safetensors")
    config = {"architecture": "test_vit", "num_classes": 3, "pretrained_cfg": {"mean": [0] * 3, "std": [1] * 3}}
    (tmp_path / "timm/config.json").write_text(json.dumps(config))
    crops = np.random.default_rng(0).integers(0, 256, (2, 160, 160, 3), np.uint8)
    with torch.no_grad():
        features = model.forward_features(torch.from_numpy(crops).permute(0, 3, 1, 2) / 255)
        expected = model.forward_head(features, pre_logits=True).numpy()
    network = load_backbone_network(fetch_backbone(str(tmp_path / "timm"), 160).file)
    assert network.embed_crops(crops) == pytest.approx(expected, abs=1e-4)

    ResNetModel(ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1])).save_pretrained(tmp_path / "resnet")
    assert load_backbone_network(fetch_backbone(str(tmp_path / "resnet"), 160).file).embed_crops(crops).shape == (2, 8)


def test_incomplete_or_foreign_directory_is_named_in_the_error(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FishrayError, match=r"directory needs model\.safetensors"):
        fetch_backbone(str(tmp_path), 224)
    (tmp_path / "model.safetensors").write_bytes(b"text")
    with pytest.raises(FishrayError, match=f"{tmp_path}: not a transformers or timm image model"):
        load_backbone_network(fetch_backbone(str(tmp_path), 224).file)
