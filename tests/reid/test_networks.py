import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from safetensors.torch import load_file

from fishray.detector.loading import STARTER_PATH, ModelFile
from fishray.errors import FishrayError
from fishray.reid import networks as model_file
from fishray.reid.embedder import Embedder, ReidNetworkConfig, fetch_reid_model, load_embedder, prepare_embedder
from fishray.reid.networks import PRETRAINED_NAME, ReidNetwork, load_reid_network, serialise_network
from fishray.reid.trainer import LabelledEmbeddings, compute_triplet_loss, score_retrieval
from fishray.synthetic.scene import Scene

BOXES = np.array([[100, 80, 180, 120], [-30, -30, 40, 20], [630, 350, 900, 900], [700, 9, 800, 9]], np.float32)


def build_reid_network(architecture, pretrained=False, width=1.0):
    config = ReidNetworkConfig(
        architecture=architecture, osnet_width=width, embedding_size=None, input_size=(64, 32), padding=0
    )
    return ReidNetwork(config, pretrained).eval()


@pytest.mark.parametrize(("architecture", "millions", "size"), [("osnet", 2.2, 512), ("resnet50-mid", 27.7, 3072)])
def test_the_architectures_have_their_sizes(architecture, millions, size):
    network = build_reid_network(architecture)

    assert sum(parameter.numel() for parameter in network.parameters()) / 1e6 == pytest.approx(millions, abs=0.05)
    assert network.embed_crops(np.zeros((2, 32, 64, 3), np.uint8)).shape == (2, size)


def test_resnet_starts_from_timms_weights():
    if not isinstance(file := try_to_load_from_cache(f"timm/{PRETRAINED_NAME}", "model.safetensors"), str):
        pytest.skip(f"timm/{PRETRAINED_NAME} is not in Hugging Face's cache; `make models` downloads it")
    backbone, reference = build_reid_network("resnet50-mid", pretrained=True).backbone, load_file(file)

    assert torch.equal(backbone.stages[0][0].weight, reference["conv1.weight"])
    assert torch.equal(backbone.last_blocks[2].conv3.weight, reference["layer4.2.conv3.weight"])


@pytest.mark.parametrize("seed", range(5))
def test_the_triplet_loss_uses_each_crops_hardest_triplet(seed):
    points = np.random.default_rng(seed).normal(size=(12, 5))
    points[1], identities = points[0], np.arange(12) // 3  # a crop may be sampled twice
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    hardest = [
        max(
            max(row[p] - row[n] + 0.3, 0)
            for p in np.flatnonzero(identities == identity)
            for n in np.flatnonzero(identities != identity)
        )
        for row, identity in zip(distances, identities, strict=True)
    ]
    embeddings = torch.tensor(points, requires_grad=True)

    loss = compute_triplet_loss(embeddings, torch.tensor(identities), 0.3)
    loss.backward()

    assert loss.item() == pytest.approx(np.mean(hardest))
    assert embeddings.grad.isfinite().all()


def test_ranking_of_a_known_order():
    query, one_group = LabelledEmbeddings(np.ones((1, 1)), np.array([0])), np.zeros(3, int)
    gallery = LabelledEmbeddings(np.array([[0.9], [0.8], [0.7], [0.6], [0.5]]), np.array([1, 0, 2, 2, 0]))

    assert score_retrieval(query, gallery, one_group) == {"mAP": pytest.approx((1 / 2 + 2 / 5) / 2), "rank1": 0}
    assert score_retrieval(query, gallery, np.array([0, 1, 0])) == {"mAP": pytest.approx((1 + 2 / 4) / 2), "rank1": 1}
    assert score_retrieval(query, gallery, np.arange(3)) == {"mAP": None, "rank1": None}
    assert score_retrieval(query, LabelledEmbeddings(np.ones((2, 1)), np.arange(2)), one_group)["rank1"] == 0


def test_an_embedding_is_a_unit_vector_independent_of_the_batch(trained):
    prepared, pixels = (
        pickle.loads(pickle.dumps(prepare_embedder(trained["model"]))),
        Scene(0, 3, 2).render_frame(1).pixels,
    )
    embedder, in_batches = (
        load_embedder(prepared, False, 1),
        Embedder(load_reid_network(prepared.file).embed_crops, prepared.config.input_size, 3, prepared.config.padding),
    )

    embeddings = embedder(pixels, BOXES)

    assert embeddings.dtype == np.float16
    np.testing.assert_allclose(np.linalg.norm(embeddings.astype(float), axis=1), 1, atol=2e-3)
    np.testing.assert_allclose(embeddings, in_batches(pixels, BOXES), atol=2e-3)
    np.testing.assert_array_equal(embeddings[::-1], [embedder(pixels, box[None])[0] for box in BOXES[::-1]])
    assert len(np.unique(embeddings, axis=0)) == len(BOXES)
    assert embedder(pixels, BOXES[:0]).shape == (0, 16)


def test_the_embedder_is_imported_without_torch():
    program = "import sys, fishray.reid.embedder; sys.exit('torch' in sys.modules or 'openvino' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", program], timeout=120).returncode == 0


def test_other_files_are_rejected_by_name(trained, monkeypatch):
    content = Path(trained["model"]).read_bytes()
    with monkeypatch.context() as later:
        later.setattr(model_file, "FORMAT_VERSION", 99)
        newer_format = serialise_network(build_reid_network("osnet", width=0.1))
    causes = {STARTER_PATH.read_bytes(): "not written by `fishray reid train`", content[:-9]: "not a ReID model"}

    for bad, cause in (causes | {newer_format: "upgrade"}).items():
        with pytest.raises(FishrayError, match=f"mine: .*{cause}"):
            load_reid_network(ModelFile("mine", ".safetensors", bad))
    for name, cause in {
        "starter": "a ReID model is",
        "osnet.pt": "a ReID model is",
        "x.safetensors": "no such",
    }.items():
        with pytest.raises(FishrayError, match=f"{name}: {cause}"):
            fetch_reid_model(name)
