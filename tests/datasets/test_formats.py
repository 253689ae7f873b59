import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

import fishray
from fishray.errors import FishrayError, UsageError
from tests.datasets.sources import (
    NORMALIZED_BOX,
    format_mot_row,
    format_voc_xml,
    list_stems,
    make_names,
    read_boxes,
    read_frame_rows,
    write_coco,
    write_file,
    write_image,
    write_mot,
    write_voc,
    write_yolo,
)

HYPOTHESIS_SETTINGS = settings(
    derandomize=True, deadline=None, max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def write_coco_source(directory, names):
    for name in names:
        write_image(directory / f"images/{name}.jpg")
    write_coco(directory / "annotations/instances.json", [f"C:\\old\\{name}.jpg" for name in names])


@pytest.mark.parametrize(
    ("kind", "write_source"),
    [
        ("Pascal VOC", write_voc),
        ("YOLO", write_yolo),
        ("COCO", write_coco_source),
        ("MOTChallenge", lambda directory, _: write_mot(directory, 10, map(format_mot_row, range(1, 11)), info="")),
    ],
)
def test_each_format_is_recognised_and_gives_the_same_boxes(source, out, kind, write_source):
    write_source(source, make_names(10))

    summary = fishray.dataset(source, out)

    assert summary.sources[0]["kind"] == kind
    assert list(read_boxes(out).values()) == [[[0, *NORMALIZED_BOX]]] * 10
    assert [row["split"] for row in read_frame_rows(out)] == ["train"] * 7 + ["val"] * 3
    first = read_frame_rows(out)[0]
    assert (out / first["image"]).read_bytes() == (source / first["path"]).read_bytes()


def test_brackishmots_layout_keeps_its_split_and_merges_two_classes(source, out):
    overhanging, outside, inverted = "48,16,32,32", "70,0,5,5", "9,9,-4,4"
    rows = [
        format_mot_row(1),
        format_mot_row(2, 5, overhanging),
        format_mot_row(3, 2),
        format_mot_row(4, 5, outside),
        format_mot_row(4, 1, inverted),
    ]
    write_mot(source / "train/a", 6, rows)
    write_mot(source / "test/b", 3, [format_mot_row(2, 5, "0,0,2,2")])
    write_mot(source / "test/withheld", 2, None)

    summary = fishray.dataset(source, out, classes={"fish": [1, 5]}, positive_ratio=2)

    train, test = summary.splits["train"], summary.splits["test"]
    assert (train.frames, train.frames_with_animals, train.frames_without_animals, train.boxes) == (6, 2, 4, 2)
    assert (test.frames, test.boxes_by_size["small"], summary.splits["total"].small_and_medium_share) == (3, 1, 1 / 3)
    assert read_boxes(out)["train_a_000002"] == [[0, 0.875, 0.75, 0.25, 0.5]]
    changes = {"boxes_clipped": 1, "boxes_invalid": 2, "boxes_of_other_classes": 1, "frames_unlabelled": 2}
    assert {key: count for key, count in summary.changes.items() if count} == changes
    assert (out / "train.txt").read_text().count("\n") == summary.sampling.entries == 12
    assert (out / "data.yaml").read_text() == "train: train.txt\nval: images/test\ntest: images/test\nnames:\n- fish\n"
    assert "no validation split" in summary.warnings[0]


def test_a_mot_frame_without_its_image_is_named(source, out):
    (write_mot(source, 5, [format_mot_row(1)]) / "img1/000003.jpg").unlink()

    with pytest.raises(FishrayError, match="img1: the image of frame 3 is missing"):
        fishray.dataset(source, out)


@pytest.mark.parametrize(("ignored", "expected"), [("skip", None), ("keep", 1), ("background", 0)])
def test_an_ignored_box_of_a_kept_class_is_not_silently_background(source, out, ignored, expected):
    write_mot(
        source, 4, [format_mot_row(1, used=0), format_mot_row(2), format_mot_row(2, 8, used=0), format_mot_row(4)]
    )
    write_file(source / "gt/labels.txt", "cod\n")

    fishray.dataset(source, out, classes={"fish": "Cod"}, ignored=ignored)

    counts = {stem: len(rows) for stem, rows in read_boxes(out).items()}
    assert (counts.get("source_000001"), counts["source_000002"]) == (expected, 1)


@pytest.mark.parametrize(
    ("has_empty_file", "unlabelled", "is_kept"),
    [(False, "auto", True), (True, "auto", False), (False, "skip", False), (True, "empty", True)],
)
def test_a_yolo_image_without_a_file_is_empty_only_if_the_set_has_no_empty_files(
    source, out, has_empty_file, unlabelled, is_kept
):
    write_yolo(write_yolo(source, ["2", "3", "4"]), ["0"], text=None)
    write_yolo(source, ["1"] * has_empty_file, text="")

    summary = fishray.dataset(source, out, unlabelled=unlabelled)

    assert ("0" in read_boxes(out)) == is_kept
    assert summary.changes["frames_taken_as_empty" if is_kept else "frames_unlabelled"] == 1


def test_a_yaml_that_validates_on_its_training_images_is_split_again(source, out):
    write_file(write_yolo(source, make_names(10)) / "data.yaml", "train: images\nval: images\nnames: [fish, ray]")

    summary = fishray.dataset(source / "data.yaml", out)

    assert (summary.class_names, list_stems(out, "val")) == (["fish", "ray"], ["7", "8", "9"])


def test_class_names_are_read_from_a_labelimg_directory(source, out):
    for name in make_names(4):
        write_image(source / f"{name}.jpg")
        write_file(source / f"{name}.TXT", "1 .95 .5 .2 .2")
    write_file(source / "classes.txt", "ray\r\nsea bass\r\n")

    summary = fishray.dataset(source, out)

    assert (summary.class_names, summary.changes["boxes_clipped"]) == (["ray", "sea bass"], 4)
    assert read_boxes(out)["0"] == [[1, 0.925, 0.5, 0.15, 0.2]]


def test_the_standard_voc_layout_keeps_its_splits_and_skips_unlabelled_images(source, out):
    for name in "abcde":
        write_image(source / f"JPEGImages/{name}.jpg")
    for name, text in {
        "a": format_voc_xml(size=(0, 0)),
        "b": format_voc_xml(),
        "c": format_voc_xml(extra="<difficult>1</difficult>"),
    }.items():
        write_file(source / f"Annotations/{name}.xml", text)
    write_file(source / "Annotations/d.xml", "<annotation/>")
    write_file(source / "ImageSets/Main/train.txt", "b\nc\nd\ne\n")
    write_file(source / "ImageSets/Main/val.txt", "a\n")

    summary = fishray.dataset(source, out)

    assert read_boxes(out) == {"a": [[0, *NORMALIZED_BOX]], "b": [[0, *NORMALIZED_BOX]], "d": []}
    assert (list_stems(out, "val"), summary.changes["frames_unlabelled"]) == (["a"], 1)


def test_equal_file_names_in_different_videos_get_separate_labels(source, out):
    for video in ("cod", "ray"):
        for name in make_names(3):
            write_image(source / f"{video}/JPEGImages/{name}.jpg")
            write_file(source / f"{video}/Annotations/{name}.xml", format_voc_xml(video))

    fishray.dataset(source, out)

    assert {stem[:3]: rows[0][0] for stem, rows in read_boxes(out).items()} == {"cod": 0, "ray": 1}


def test_a_missing_image_is_not_resolved_to_another_videos_file(source, out):
    write_voc(source, ["a/1", "a/2", "b/1"])
    (source / "a/2.jpg").rename(source / "b/2.jpg")

    with pytest.raises(FishrayError, match=r"a/2\.xml: its image, 2, is missing"):
        fishray.dataset(source, out)


def test_boxes_are_valid_for_a_resized_image_but_not_a_rotated_one(source, out):
    write_image(write_voc(source, make_names(4)) / "0.jpg", (128, 64))
    fishray.dataset(source, out)
    assert read_boxes(out)["0"] == [[0, *NORMALIZED_BOX]]

    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    write_image(source / "0.jpg", exif=exif)
    with pytest.raises(FishrayError, match=r"0\.jpg: is 32 × 64 as displayed, but its boxes were drawn on 64 × 32"):
        fishray.dataset(source, out, replace=True)


def test_the_standard_coco_layout_keeps_its_split(source, out):
    for split in ("train", "val"):
        write_image(source / f"{split}2017/1.jpg")
        write_coco(source / f"annotations/instances_{split}2017.json", ["1.jpg"])

    summary = fishray.dataset(source, out)

    assert summary.class_names == ["fish"]
    assert [(row["split"], row["path"].split("/")[-2]) for row in read_frame_rows(out)] == [
        ("train", "train2017"),
        ("val", "val2017"),
    ]


def test_an_empty_coco_split_file_is_an_error(source, out):
    write_coco_source(source, make_names(4))
    write_file(source / "annotations/val.json", "")

    with pytest.raises(FishrayError, match=r"val\.json: not COCO"):
        fishray.dataset(source, out)


def test_cocos_frame_numbers_give_the_order(source, out):
    images = [{"id": n, "file_name": f"{name}.jpg", "video_id": 1, "frame_id": n} for n, name in enumerate("zyx")]
    for name in "xyz":
        write_image(source / f"{name}.jpg")

    fishray.dataset(write_coco(source / "a.json", "zyx", images=images, videos=[{"id": 1, "name": "reef"}]), out)

    assert list_stems(out, "val") == ["reef_x"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"images": [{"id": 0, "file_name": "gone.jpg"}]}, "the image gone.jpg is missing"),
        ({"annotations": [{"image_id": 9, "category_id": 7, "bbox": [1] * 4}]}, "image 9, which is not listed"),
        ({"annotations": [{"image_id": 0, "category_id": 9, "bbox": [1] * 4}]}, "category 9, which is not listed"),
        ({"annotations": [{"image_id": 0, "category_id": 7, "bbox": [1, 1, "x", 1]}]}, r"annotations\[0\].bbox\[2\]"),
    ],
)
def test_an_error_in_a_coco_file_is_reported(source, out, changes, cause):
    write_image(source / "0.jpg")
    write_coco(source / "a.json", ["0.jpg"], **changes)

    with pytest.raises(FishrayError, match=rf"a\.json: .*{cause}"):
        fishray.dataset(source, out)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (format_voc_xml(box=("1,5", 1, 9, 9)), "xmin of object 1 must be a number.*with a point"),
        (format_voc_xml()[:-9], "not valid XML"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><annotation>&b;</annotation>', "entities"),
    ],
)
def test_an_error_in_a_voc_file_is_reported(source, out, text, cause):
    write_file(write_voc(source, make_names(4)) / "2.xml", text)

    with pytest.raises(FishrayError, match=rf"2\.xml: .*{cause}"):
        fishray.dataset(source, out)


@HYPOTHESIS_SETTINGS
@given(st.lists(st.sampled_from([0, 9, 40, 64, 99, -5, 1e308, "", "nan", None]), min_size=4, max_size=4), st.booleans())
def test_any_numbers_give_boxes_inside_the_image_or_an_error(tmp_path_factory, numbers, is_voc):
    source = tmp_path_factory.mktemp("any")
    write_voc(source, make_names(3))
    file = write_file(source / "0.xml", format_voc_xml(box=numbers))
    if not is_voc:
        content = json.loads((file := write_coco(source / "0.json", ["0.jpg", "1.jpg", "2.jpg"])).read_text())
        content["annotations"][0]["bbox"] = numbers
        write_file(file, json.dumps(content))
    try:
        fishray.dataset(source, out := tmp_path_factory.mktemp("out"))
    except FishrayError as error:
        assert file.name in str(error)
    else:
        for _, x, y, width, height in read_boxes(out)["0"]:
            assert min(width, height) > 0
            assert max(abs(x - 0.5) + width / 2, abs(y - 0.5) + height / 2) <= 0.5001


def test_classes_merge_across_sources_whatever_their_case(tmp_path, out):
    sources = [
        write_voc(tmp_path / name, make_names(4), name=name.split("-")[0]) for name in ("Fish-1", "fish-2", "crab-3")
    ]

    assert fishray.dataset(sources, out).splits["total"].boxes_by_class == {"Fish": 8, "crab": 4}
    merged = fishray.dataset(sources, out, classes={"a": "crab", "b": "fish-2:*"}, replace=True)
    assert merged.splits["total"].boxes_by_class == {"a": 4, "b": 4}
    with pytest.raises(UsageError, match="no source has a class 'crba'; they have Fish, fish, crab"):
        fishray.dataset(sources, out, classes={"a": ["fish", "crba"]}, replace=True)
    with pytest.raises(UsageError, match="'crab' is given to both"):
        fishray.dataset(sources, out, classes={"a": "*", "b": "crab"}, replace=True)


def test_a_real_voc_directory_needs_no_options(test_data, out):
    summary = fishray.dataset(test_data / "tank-voc", out)

    assert (summary.splits["total"].boxes, list_stems(out, "val")) == (
        276,
        [f"{number:06}" for number in range(36, 51)],
    )
