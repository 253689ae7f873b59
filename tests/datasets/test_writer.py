import json
import shutil

import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError, UsageError
from fishray.formats.yolo import read_dataset
from tests.datasets.sources import (
    list_stems,
    make_names,
    read_boxes,
    read_frame_rows,
    write_file,
    write_image,
    write_voc,
    write_yolo,
)
from tests.support import s3


@pytest.fixture
def source(tmp_path):
    return write_yolo(write_yolo(tmp_path / "source", make_names(3), text=""), make_names(10)[3:])


def read_tree(directory):
    return {str(file.relative_to(directory)): file.read_bytes() for file in directory.rglob("*") if file.is_file()}


def test_fishray_and_ultralytics_read_a_moved_data_set_identically(source, tmp_path):
    from ultralytics.data.dataset import YOLODataset
    from ultralytics.data.utils import check_det_dataset

    fishray.dataset(source, tmp_path / "out", classes={"no": 0}, positive_ratio=2)
    moved = (tmp_path / "out").rename(tmp_path / "images é") / "data.yaml"
    shutil.rmtree(source)

    dataset, description = read_dataset(moved), check_det_dataset(str(moved), autodownload=False)

    assert list(description["names"].values()) == dataset.class_names == ["no"]
    for split, images, count in (("train", dataset.train, 9), ("val", dataset.val, 3)):
        reference = YOLODataset(description[split], data=description, augment=False).labels
        expected = sorted((str(image.path), image.boxes.tolist()) for image in images)
        assert sorted((label["im_file"], label["bboxes"].tolist()) for label in reference) == expected
        assert len(expected) == count


def test_rebuilding_is_deterministic_and_keeps_unrelated_files(source, tmp_path):
    before, out = read_tree(source), tmp_path / "out [1]"
    fishray.dataset(source, out)
    write_file(out / "model/weights", "mine")
    first = read_tree(out)

    with pytest.raises(UsageError, match="add --replace"):
        fishray.dataset(source, out)
    fishray.dataset(source, out, test_share=0.2, positive_ratio=2, replace=True)
    fishray.dataset(source, out, replace=True)

    assert (read_tree(out), read_tree(source)) == (first, before)


def test_source_and_unrelated_directories_are_never_written_to(source, tmp_path):
    write_file(tmp_path / "mine/images/holiday.jpg", "mine")
    write_file(tmp_path / "mine/dataset.json", "{}")
    description = write_file(tmp_path / "job/data.yaml", "train: ../source/images\nnames: [fish]")
    before = read_tree(tmp_path)

    for given, out in [(source, "mine"), (source, "source/new"), (source, "."), (description, "source/images/new")]:
        with pytest.raises(UsageError, match="choose another --out"):
            fishray.dataset(given, tmp_path / out, replace=True)

    assert read_tree(tmp_path) == before


def test_an_interrupted_build_is_no_data_set_and_the_next_one_replaces_it(source, tmp_path):
    def raise_interrupt(activity, unit, done, total):
        if done == 5:
            raise KeyboardInterrupt

    fishray.dataset(source, out := tmp_path / "out")
    complete = read_tree(out)
    with pytest.raises(KeyboardInterrupt):
        fishray.dataset(source, out, val_share=0.5, replace=True, progress=raise_interrupt)

    assert not (out / "data.yaml").exists()
    with pytest.raises(FishrayError, match="interrupted"):
        fishray.dataset(out, tmp_path / "other")
    fishray.dataset(source, out)
    assert read_tree(out) == complete


@pytest.mark.parametrize("kept_bytes", [0, -3])
def test_a_damaged_image_is_named(source, tmp_path, kept_bytes):
    write_file(source / "images/4.jpg", (source / "images/4.jpg").read_bytes()[:kept_bytes])

    with pytest.raises(FishrayError, match=r"4\.jpg: not a"):
        fishray.dataset(source, tmp_path / "out")


def test_a_held_out_split_without_animals_is_rejected(tmp_path):
    source = write_yolo(write_yolo(tmp_path / "source", make_names(10), text=""), make_names(1))

    with pytest.raises(FishrayError, match="the val split would have 0 frames and no box"):
        fishray.dataset(source, tmp_path / "out")


def test_an_image_that_another_source_holds_out_is_not_trained_on(source, tmp_path):
    other = write_voc(tmp_path / "other", make_names(4), name="0")
    shutil.copy(source / "images/9.jpg", other / "0.jpg")
    shutil.copy(source / "images/8.jpg", source / "images/3.jpg")

    summary = fishray.dataset([source, other], out := tmp_path / "out")

    assert [stem for stem in list_stems(out, "train") if "other" in stem] == ["other_1", "other_2"]
    assert (summary.changes["frames_leaked"], len(read_boxes(out)), len(read_frame_rows(out))) == (1, 13, 13)
    assert "same as a held-out one: 1 (3)" in summary.warnings[-1]


def test_colliding_names_are_made_unique(tmp_path):
    source = write_yolo(tmp_path / "source", ["a b", "a_b", "A_b", "z"])
    write_image(source / "images/z.JPEG")

    fishray.dataset(source, tmp_path / "out")

    assert len({stem.casefold() for stem in read_boxes(tmp_path / "out")}) == 5


def test_a_built_data_set_is_a_source_that_keeps_its_split(source, tmp_path):
    first = fishray.dataset(source, tmp_path / "first", val_share=0, test_share=0.3, positive_ratio=3)

    assert fishray.dataset(tmp_path / "first", tmp_path / "second").splits == first.splits


def test_the_command_prints_the_tables_and_records_its_options(source, tmp_path):
    arguments = ["dataset", str(source), "--out", str(tmp_path / "out"), "--class", "fish=0", "--positive-ratio", "2"]

    output = " ".join(CliRunner().invoke(app, arguments).stdout.split())

    assert "train 1 7 4 3 4 0.0% val 1 3 3 0 3 0.0% total 1 10 7 3 7 0.0%" in output
    assert "original 7 4 3 1.333:1 positive prior 9 6 3 2.000:1" in output
    assert "2 once, 2 twice" in output
    assert json.loads((tmp_path / "out/dataset.json").read_text())["recipe"]["classes"] == {"fish": ["0"]}


def test_source_and_output_may_be_on_s3(tmp_path, s3_bucket):
    write_file(write_yolo(tmp_path / "bucket/source", "ab") / "data.yaml", "train: ../images\nnames: [fish]")
    write_file(tmp_path / "bucket/out/UNFINISHED", "fishray dataset")
    write_file(tmp_path / "bucket/out/images/test/stale.jpg", "stale")
    s3.upload_directory(tmp_path / "bucket", s3_bucket)
    fishray.dataset(tmp_path / "bucket/source", local := tmp_path / "local")

    fishray.dataset(f"{s3_bucket}/source", f"{s3_bucket}/out")

    s3.download_directory(f"{s3_bucket}/out", remote := tmp_path / "remote")
    assert read_tree(remote).keys() == read_tree(local).keys()
    assert all(read_tree(remote / name) == read_tree(local / name) for name in ("images", "labels"))
