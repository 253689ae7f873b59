"""The CUDA paths against float32 on the CPU."""

import numpy as np
import pytest
import torch

from fishray.detector.backends.base import load_network
from fishray.detector.postprocess import Letterbox
from fishray.metrics.detection_errors import measure_agreement
from fishray.reid.embedder import Embedder, ReidNetworkConfig, load_embedder, prepare_embedder
from fishray.reid.networks import ReidNetwork, serialise_network
from fishray.synthetic.scene import Scene

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="torch can use no GPU")]

SIZE = (448, 256)


@pytest.fixture(scope="module")
def images():
    """More images than one batch holds, so the CUDA graph is replayed on new input and on a padded batch."""
    scene = Scene(seed=1, fish_count=8, duration_s=4, size=SIZE)
    return np.stack([scene.render_frame(index / 5).pixels for index in range(20)])


def test_cuda_finds_the_boxes_of_the_cpu(images, starter):
    def detect(backend, precision):
        network = load_network(starter, backend, precision, threads=2, min_score=0.05)
        frames = network.detect_boxes(images, Letterbox.from_frame_size(SIZE, SIZE[0], 32), 0.7)
        return [(boxes.corners, boxes.class_ids, boxes.scores) for boxes in frames]

    expected = detect("torch", "float32")

    for precision in ("float32", "half"):
        agreement = measure_agreement(detect("cuda", precision), expected)
        assert agreement.box_count > 100
        assert agreement.equal_fraction >= 0.97


def test_cuda_gives_the_embeddings_of_the_cpu(images, tmp_path):
    config = ReidNetworkConfig(
        architecture="osnet", osnet_width=0.5, embedding_size=None, input_size=(64, 32), padding=0
    )
    network, corners = ReidNetwork(config), np.arange(0, 200, 10)[:, None] + np.array([0, 0, 64, 32])
    crops = torch.from_numpy(np.stack([images[0, y1:y2, x1:x2] for x1, y1, x2, y2 in corners]))
    torch.optim.swa_utils.update_bn([crops], network)  # otherwise every crop has nearly the same embedding
    (path := tmp_path / "model.safetensors").write_bytes(serialise_network(network.eval()))

    actual = load_embedder(prepare_embedder(str(path)), on_gpu=True, threads=1)(images[0], corners)

    similarities = (
        actual.astype(float)
        @ Embedder(network.embed_crops, config.input_size, 1, config.padding)(images[0], corners).astype(float).T
    )
    assert similarities.diagonal().min() > 0.99
    assert similarities.mean() < 0.9
