from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import fishray
from fishray.detector.architectures.builder import build_architecture_config, build_network
from fishray.detector.architectures.dinov2 import find_backbone
from fishray.detector.training.datasets import sample_window
from fishray.detector.training.initialization import initialize_network
from fishray.detector.training.muon import Muon
from fishray.detector.training.resampling import resample_positives
from fishray.errors import FishrayError, UsageError
from fishray.formats.yolo import LabelledImage, read_dataset
from fishray.settings.loading import load_settings
from fishray.storage.location import Location

JOBS = Path(__file__).parents[2] / "jobs"
STARTER_ARCHITECTURE = "fishdet-xr-mobile"
SHORT = {"train.image_size": 96, "train.epochs": 2, "train.batch_size": 2, "train.threads": 1}


@pytest.fixture
def data(tmp_path):
    """A data set of white bars on black, with one class per orientation."""
    for name in ("images", "labels"):
        (tmp_path / "data" / name).mkdir(parents=True)
    for index in range(4):
        width, height = [(40, 16), (16, 40)][index % 2]
        image = np.zeros((96, 128, 3), np.uint8)
        image[20 : 20 + height, 30 : 30 + width] = 255
        cv2.imwrite(str(tmp_path / f"data/images/{index}.png"), image)
        box = f"{(30 + width / 2) / 128} {(20 + height / 2) / 96} {width / 128} {height / 96}"
        (tmp_path / f"data/labels/{index}.txt").write_text(f"{index % 2} {box}")
    (tmp_path / "data/data.yaml").write_text("train: images\nval: images\nnames: [eel, seahorse]")
    return tmp_path / "data/data.yaml"


def test_positive_prior_sampling_gives_the_papers_table_2():
    images = [LabelledImage(Path(str(n)), np.zeros(0), np.zeros((int(n < 5340), 4))) for n in range(5340 + 7791)]

    entries = resample_positives(images, ratio=2, seed=0)

    assert len(entries) == 23_373
    assert Counter(Counter(image.path for image in entries).values()) == {1: 7791, 2: 438, 3: 4902}
    assert len(resample_positives(images, ratio=0, seed=0)) == len(images)


def test_a_windows_boxes_stay_on_their_objects(data, monkeypatch):
    monkeypatch.setattr("fishray.detector.training.datasets._perturb_colours", lambda tile, rng: tile)
    images, rng, checked = read_dataset(data).train, np.random.default_rng(0), 0
    for _ in range(40):
        window, boxes, _ = sample_window(images, 128, 128, rng)
        for x1, y1, x2, y2 in boxes.round().astype(int):
            if min(x2 - x1, y2 - y1) > 8:
                assert window[y1 + 3 : y2 - 3, x1 + 3 : x2 - 3].mean(2).min() > 200
                checked += 1

    assert checked > 50


def test_muon_fits_a_convolution():
    torch.manual_seed(0)
    student, teacher = (torch.nn.Conv2d(8, 16, 1) for _ in range(2))
    optimizer, features = Muon(student, 0.02, 0.9), torch.randn(4, 8, 6, 6)
    losses = []
    for _ in range(150):
        optimizer.zero_grad()
        losses.append((student(features) - teacher(features).detach()).square().mean())
        losses[-1].backward()
        optimizer.step()

    assert losses[-1] < 0.02 * losses[0]


def test_muon_orthogonalizes_in_float32():
    layer = torch.nn.Conv2d(8, 8, 1, bias=False)
    layer.weight.data.zero_()
    layer.weight.grad = torch.randn_like(layer.weight)

    Muon(layer, learning_rate=1, momentum=0.9).step()

    assert not torch.equal(layer.weight, layer.weight.bfloat16().float())


def test_muon_restores_its_state_and_ignores_that_of_earlier_releases():
    layer = torch.nn.Conv2d(8, 8, 1)
    layer(torch.ones(1, 8, 1, 1)).sum().backward()
    trained, resumed = Muon(layer, 0.02, 0.9), Muon(layer, 0.02, 0.9)
    trained.step()
    groups = [{"params": [index], "lr": 0.02, "momentum": 0.9, "orthogonal": index == 0} for index in range(2)]

    resumed.load_state_dict({"state": {0: {"mean": layer.weight.grad}}, "param_groups": groups})
    assert not resumed.state
    resumed.step()

    resumed.load_state_dict(trained.state_dict())
    torch.testing.assert_close(resumed.state_dict()["state"], trained.state_dict()["state"])


@pytest.mark.parametrize("variant", [{}, {"train.window_px": 64, "train.optimizer": "muon", "train.keep": "best"}])
def test_an_interrupted_training_resumes_and_writes_a_model(data, tmp_path, variant):
    def stop_after_one_epoch(activity, unit, done, total):
        if done == 1:
            raise KeyboardInterrupt

    out, epochs, files = tmp_path / "model", [], set(data.parent.rglob("*"))
    with pytest.raises(KeyboardInterrupt):
        fishray.train(data, out, "starter", overrides=SHORT | variant, progress=stop_after_one_epoch)
    with pytest.raises(UsageError, match="other settings"):
        fishray.train(data, out, "starter", overrides=SHORT | variant | {"train.seed": 1})

    description = data.read_text()
    data.write_text(description.replace("eel", "cod"))
    with pytest.raises(UsageError, match=r"classes was \['eel', 'seahorse'\]"):
        fishray.train(data, out, "starter", overrides=SHORT | variant)
    data.write_text(description)

    result = fishray.train(data, out, "starter", overrides=SHORT | variant, progress=lambda *at: epochs.append(at[2]))

    info = fishray.model(result["model"])
    assert epochs == [0, 2]
    assert (info["architecture"], info["classes"], info["image_size"]) == (
        STARTER_ARCHITECTURE,
        ["eel", "seahorse"],
        96,
    )
    assert set(data.parent.rglob("*")) == files
    with pytest.raises(UsageError, match="already holds a trained model"):
        fishray.train(data, out, "starter", overrides=SHORT | variant)


def test_a_second_training_in_the_same_output_directory_is_rejected(data, tmp_path):
    out, rejected_epochs = tmp_path / "model", []

    def start_second_training(activity, unit, done, total):
        recipe = (out / "_work/recipe.json").read_bytes()
        with pytest.raises(FishrayError, match="in use by process"):
            fishray.train(data, out, "starter", overrides=SHORT | {"train.seed": 1})
        assert (out / "_work/recipe.json").read_bytes() == recipe
        rejected_epochs.append(done)

    fishray.train(data, out, "starter", overrides=SHORT | {"train.epochs": 1}, progress=start_second_training)

    assert rejected_epochs == [0, 1]
    assert {path.name for path in out.iterdir()} == {"model.safetensors", "scores.json"}


def test_training_changes_dinov2s_low_rank_updates_and_keeps_its_published_weights(data, tmp_path, dinov2_path):
    overrides = SHORT | {"train.window_px": 64, "train.optimizer": "muon", "train.min_epoch_steps": 2}
    initial = initialize_network("fishdet-xr-dinov2", None, ["fish"], seed=0).network

    result = fishray.train(data, tmp_path / "model", "fishdet-xr-dinov2", overrides=overrides)

    trained = initialize_network(result["model"], None, ["fish"], seed=1).network
    before, after = (find_backbone(network).blocks[5].qkv for network in (initial, trained))
    assert before.weight.any()
    assert torch.equal(after.weight, before.weight)
    assert not torch.equal(after.up, before.up)
    info = fishray.model(result["model"])
    assert (info["architecture"], info["classes"]) == ("fishdet-xr-dinov2", ["eel", "seahorse"])
    assert info["parameters"] > 22e6
    assert info["gflops"] == pytest.approx(124, rel=0.03)  # by torch's FlopCounterMode


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """A YOLO11n with 80 classes, as for COCO, and distinct values in every tensor."""
    network = build_network(build_architecture_config("yolo11n"), [f"thing {index}" for index in range(80)])
    for parameter in network.parameters():
        parameter.data += 0.01 * torch.randn_like(parameter) * parameter.requires_grad
    path = tmp_path_factory.mktemp("pretrained") / "yolo11n.pt"
    torch.save({"model": network}, path)
    return network, str(path)


@pytest.mark.parametrize(("name", "added"), [("yolo11n", 0), ("fishdet-xr-n", 3), ("yolo11n-p2", 6)])
def test_pretrained_weights_reach_the_neck_and_the_head(pretrained, name, added):
    source, path = pretrained

    initial = initialize_network(path, name, ["fish"], seed=0)

    layers, (head, source_head) = initial.network.model, (initial.network.model[-1], source.model[-1])
    pairs = [(layers[n + added * (n > 16)], source.model[n]) for n in range(23)]
    for actual, reference in [*pairs, *zip(head.cv2[-3:], source_head.cv2, strict=True)]:
        torch.testing.assert_close(actual.state_dict(), reference.state_dict())
    assert [level[-1].out_channels for level in head.cv3] == [1] * len(head.cv3)
    assert 0.85 < initial.pretrained_fraction < 1


def test_weights_of_another_scale_are_rejected(pretrained):
    with pytest.raises(UsageError, match=r"yolo11n\.pt: its weights fit only \d% of fishdet-xr-s"):
        initialize_network(pretrained[1], "fishdet-xr-s", ["fish"], seed=0)


def test_the_mobile_backbone_computes_what_timms_does(tmp_path):
    import safetensors.torch
    import timm

    reference, images = timm.create_model("mobilenetv4_conv_small"), torch.rand(2, 3, 64, 64)
    mean, std = (torch.tensor(reference.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    reference.conv_stem.padding = (0, 0)  # zero padding differs after normalization
    for _ in range(30):
        reference(torch.randn(2, 3, 64, 64))
    safetensors.torch.save_file(reference.eval().state_dict(), tmp_path / "timm.safetensors")

    actual = initialize_network(str(tmp_path / "timm.safetensors"), "fishdet-xr-mobile", ["fish"], 0).network.eval()

    actual.model[0].conv.padding = (0, 0)
    expected = reference.blocks[:4](reference.bn1(reference.conv_stem((images - mean) / std)))
    torch.testing.assert_close(actual.model[:9](images), expected, atol=0.002, rtol=0.002)


def test_a_job_file_trains_from_pretrained_weights_on_s3(data, pretrained, s3_bucket):
    for file in filter(Path.is_file, data.parent.rglob("*")):
        Location(f"{s3_bucket}/data/{file.relative_to(data.parent)}").write(file.read_bytes())
    overrides = SHORT | {"train.architecture": "fishdet-xr-n", "train.epochs": 1}

    result = fishray.train(
        f"{s3_bucket}/data/data.yaml",
        f"{s3_bucket}/model",
        pretrained[1],
        config=JOBS / "train-dolphin.yaml",
        overrides=overrides,
    )

    assert fishray.model(result["model"])["architecture"] == "fishdet-xr-n"
    assert {file.name for file, _ in Location(f"{s3_bucket}/model").iter_children()} >= {
        "model.safetensors",
        "scores.json",
    }


@pytest.mark.parametrize("job_file", sorted(JOBS.rglob("train-*.yaml")), ids=lambda path: path.stem)
def test_each_job_file_names_an_existing_architecture(job_file):
    name = load_settings(job_file).train.architecture

    assert job_file.stem == "train-fine-tune" or build_architecture_config(name)["yaml_file"] == f"{name}.yaml"


def test_a_missing_image_is_an_error_before_training_starts(data, tmp_path):
    (data.parent / "images/2.png").unlink()

    with pytest.raises(FishrayError, match=r"2\.txt: its image is missing"):
        fishray.train(data, tmp_path / "model", "starter")
    assert not (tmp_path / "model").exists()
