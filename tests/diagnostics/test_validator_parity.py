"""`diagnose` against ultralytics' real validator, on the same weights and images."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

import fishray
from fishray.detector.loading import DEFAULT_NMS_IOU, STARTER_PATH
from fishray.detector.serialization import load_model
from fishray.formats.yolo import read_labels
from tests.support.synthetic_images import render_image, to_label_rows, write_data_yaml, write_labelled_image
from tests.support.ultralytics_validator import run_validator

CLASSES = ["cod", "eel", "ray", "never labelled"]


def save_checkpoint(network, path):
    torch.save({"model": network, "train_args": {"task": "detect"}}, path)
    return path


def list_metrics(scores):
    return [scores.precision, scores.recall, scores.map50, scores.map50_95]


def test_real_images_of_many_shapes_score_as_in_the_validator(test_data, starter, tmp_path):
    for image in sorted((test_data / "aquarium/valid/images").iterdir())[::6]:
        labels = read_labels(image, 7)
        rows = [(0, *box) for box in labels.boxes[labels.class_ids == 0]]
        write_labelled_image(tmp_path, image.name, np.asarray(Image.open(image)), rows)
    data, network = write_data_yaml(tmp_path, ["Fish"]), load_model(STARTER_PATH, "starter").network

    diagnosis = fishray.diagnose(data, "starter", overrides={"detect.image_size": 224, "detect.backend": "openvino"})

    reference = run_validator(data, save_checkpoint(network, tmp_path / "starter.pt"), imgsz=224, iou=starter.nms_iou)
    assert 0.05 < reference.map50 < 0.95
    assert list_metrics(diagnosis.overall) == pytest.approx(reference.mean_results(), abs=1e-4)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """The starter with four classes, each a random perturbation of its fish class."""
    torch.manual_seed(0)
    network = load_model(STARTER_PATH, "starter").network
    head = network.model[-1]
    for branch in head.cv3:
        old, branch[-1] = branch[-1], torch.nn.Conv2d(branch[-1].in_channels, len(CLASSES), 1)
        branch[-1].weight.data = old.weight.data * (1 + 0.15 * torch.randn_like(branch[-1].weight))
        branch[-1].bias.data[:] = old.bias.data
    head.nc, network.names = len(CLASSES), dict(enumerate(CLASSES))
    return save_checkpoint(network, tmp_path_factory.mktemp("model") / "four.pt")


def write_edge_case_dataset(directory, names):
    """Write wide, square, tall, rotated and empty images, duplicate rows, and one image with over 300 labels."""
    ids = [names.index(name) for name in CLASSES]
    for seed in range(19):
        drawn = render_image(seed, [(200, 113), (150, 150), (121, 190), (224, 128), (224, 128)][seed % 5])
        rows = [(ids[class_id], *box) for class_id, *box in to_label_rows(drawn, 3)]
        write_labelled_image(directory, f"{seed}.png", drawn.pixels, rows + rows[:1] if seed else [])
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    crowd = [(ids[0], x, y, 0.06, 0.1) for x, y in np.random.default_rng(0).uniform(0.1, 0.9, (330, 2))]
    write_labelled_image(directory, "turned.jpg", np.rot90(render_image(3).pixels), crowd, exif=exif)
    return write_data_yaml(directory, names)


@pytest.mark.parametrize("any_class", [False, True])
def test_several_classes_score_as_in_the_validator(starter, checkpoint, tmp_path, monkeypatch, any_class):
    # The torch backend reads only the file, so the conversion can be skipped.
    unconverted = dataclasses.replace(starter, class_names=CLASSES, nms_iou=DEFAULT_NMS_IOU)
    monkeypatch.setattr(
        "fishray.diagnostics.diagnose.prepare_model", lambda file: dataclasses.replace(unconverted, file=file)
    )
    reordered = write_edge_case_dataset(tmp_path / "fishray", CLASSES[::-1])
    settings = {"detect.image_size": 150, "detect.backend": "torch"}  # not a multiple of the stride

    diagnosis = fishray.diagnose(reordered, checkpoint, any_class=any_class, overrides=settings)

    data = write_edge_case_dataset(tmp_path / "ultralytics", CLASSES)
    reference = run_validator(data, checkpoint, imgsz=150, single_cls=any_class)
    assert reference.map50 > 0.02
    assert list_metrics(diagnosis.overall) == pytest.approx(reference.mean_results(), abs=1e-4)
    assert list(diagnosis.classes) == (["any class"] if any_class else CLASSES)
    for number, scores in enumerate(list(diagnosis.classes.values())[:3]):
        assert list_metrics(scores) == pytest.approx(reference.class_result(number), abs=1e-4)
    if not any_class:
        assert list_metrics(diagnosis.classes["never labelled"]) == [None] * 4
        assert "never labelled" in diagnosis.warnings[-1]
