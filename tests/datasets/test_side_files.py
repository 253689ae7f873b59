"""Files that come with published data sets but hold no boxes, for `dataset` and `diagnose`."""

import json

import numpy as np
import pytest

import fishray
from fishray.diagnostics.labelled_images import read_labelled_split
from fishray.errors import FishrayError
from tests.datasets.sources import (
    NORMALIZED_BOX,
    format_mot_row,
    format_voc_xml,
    make_names,
    read_boxes,
    write_coco,
    write_file,
    write_image,
    write_mot,
    write_voc,
    write_yolo,
)

NAMES = make_names(4, "f")
FILE_NAMES = [f"{name}.jpg" for name in NAMES]


def write_standard_voc(directory):
    for name in NAMES:
        write_image(directory / f"JPEGImages/{name}.jpg")
        write_file(directory / f"Annotations/{name}.xml", format_voc_xml())
    return directory


def write_standard_coco(directory):
    for name in FILE_NAMES:
        write_image(directory / "images" / name)
    write_coco(directory / "annotations/instances_all.json", FILE_NAMES)
    return directory


def write_captions(directory):
    content = {"images": [{"id": 0, "file_name": "f0.jpg"}], "annotations": [{"image_id": 0, "caption": "a cod"}]}
    write_file(directory / "annotations/captions_all.json", json.dumps(content))


def write_masks(directory):
    for name in NAMES:
        write_image(directory / f"{name}.png")


@pytest.mark.parametrize(
    ("write_source", "write_side_files", "warning"),
    [
        (write_standard_coco, write_captions, "captions_all.json was not read"),
        (
            write_standard_coco,
            lambda source: write_coco(source / "annotations/person_keypoints_all.json", FILE_NAMES),
            "instances_all.json has the boxes",
        ),
        (write_standard_voc, lambda source: write_masks(source / "SegmentationClass"), "SegmentationClass were not"),
        (write_standard_voc, lambda source: write_file(source / "stats.json", '{"images": 4}'), "stats.json was not"),
        (write_standard_voc, lambda source: write_file(source / "camera.xml", "<camera/>"), "not read: camera.xml"),
        (lambda source: write_yolo(source, NAMES), lambda source: write_masks(source / "masks"), "masks were not"),
    ],
)
def test_side_files_are_skipped_with_a_warning(tmp_path, write_source, write_side_files, warning):
    write_side_files(write_source(tmp_path / "source"))

    summary = fishray.dataset(tmp_path / "source", tmp_path / "out")

    assert list(read_boxes(tmp_path / "out").values()) == [[[0, *NORMALIZED_BOX]]] * 4
    assert any(warning in text for text in summary.warnings)
    assert any(warning in text for text in read_labelled_split(tmp_path / "source", "val").warnings)


def test_mask_is_not_used_for_a_missing_image(tmp_path):
    write_masks(write_standard_voc(tmp_path) / "SegmentationObject")
    (tmp_path / "JPEGImages/f2.jpg").unlink()

    with pytest.raises(FishrayError, match="its image, f2, is missing"):
        read_labelled_split(tmp_path, "val")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_voc_xml(box=(0.1, 0.1, 0.5, 0.5)), "normalized"),
        (format_voc_xml().replace("object>", "item>"), "not in an <object>"),
        (format_voc_xml(size=(32, 64)), "drawn on 32 × 64"),
    ],
)
def test_voc_boxes_that_would_be_misread_are_rejected(tmp_path, text, message):
    write_file(write_voc(tmp_path, ["0"]) / "0.xml", text)

    with pytest.raises(FishrayError, match=message):
        read_labelled_split(tmp_path, "val")


@pytest.mark.parametrize(
    "write_source",
    [
        write_standard_voc,
        write_standard_coco,
        lambda source: write_standard_coco(source) / "annotations/instances_all.json",
        lambda source: write_yolo(source, NAMES),
        lambda source: write_file(write_yolo(source, NAMES) / "data.yaml", "val: images\nnames: [fish]").parent,
        lambda source: write_mot(source, 4, map(format_mot_row, range(1, 5)), info=""),
    ],
)
def test_diagnose_reads_the_same_boxes_from_every_format(tmp_path, write_source):
    class_names, images, warnings = read_labelled_split(write_source(tmp_path / "source"), "val")

    assert (len(class_names), warnings) == (1, [])
    assert [np.column_stack([image.class_ids, image.boxes]).tolist() for image in images] == [
        [[0, *NORMALIZED_BOX]]
    ] * 4


def test_diagnose_selects_the_split_and_reports_excluded_images(tmp_path):
    write_file(write_standard_voc(tmp_path) / "Annotations/f1.xml", format_voc_xml(extra="<difficult>1</difficult>"))
    write_file(tmp_path / "ImageSets/Main/val.txt", "f0\nf1\nf2\n")
    (tmp_path / "Annotations/f2.xml").unlink()

    _, images, warnings = read_labelled_split(tmp_path, "val")

    assert ([image.path.name for image in images], len(warnings)) == (["f0.jpg"], 2)
    with pytest.raises(FishrayError, match="has no 'test' images"):
        read_labelled_split(tmp_path, "test")
