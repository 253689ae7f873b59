import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fishray.errors import FishrayError
from fishray.formats.yolo import read_dataset


def make_dataset(directory, labels, description="train: images\nval: images\nnames: [fish, ray]"):
    for name in ("images", "labels"):
        (directory / name).mkdir(exist_ok=True)
    (directory / "images/a.JPG").touch()
    (directory / "images/empty.png").touch()
    (directory / "labels/a.txt").write_bytes(labels.encode())
    (directory / "data.yaml").write_text(description)
    return read_dataset(directory / "data.yaml")


@pytest.mark.parametrize(
    "labels", ["1 .5 .25 .5 .5", "\ufeff1.0\t0.5\t0.25\t0.5\t0.5 \r\n\r\n", "1, 0.5, 0.25, 0.5, 0.5"]
)
def test_label_formatting_variants(tmp_path, labels):
    labelled, empty = make_dataset(tmp_path, labels).train

    assert (labelled.class_ids.tolist(), labelled.boxes.tolist()) == ([1], [[0.5, 0.25, 0.5, 0.5]])
    assert empty.boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("line", "cause"),
    [("2 .5 .5 .1 .1", "class 2"), ("0 320 200 40 20", "from 0 to 1"), ("0 0,5 0,5 0,1 0,1", "expected 'class x y")],
)
def test_error_names_the_invalid_line(tmp_path, line, cause):
    with pytest.raises(FishrayError, match=rf"a\.txt, line 2: .*{cause}"):
        make_dataset(tmp_path, f"0 .5 .5 .1 .1\n{line}")


def test_label_file_with_an_upper_case_suffix_is_read(tmp_path):
    make_dataset(tmp_path, "0 .5 .5 .1 .1")
    (tmp_path / "labels/a.txt").rename(tmp_path / "labels/a.TXT")

    assert len(read_dataset(tmp_path / "data.yaml").train[0].boxes) == 1


def test_roboflows_layout_is_read_and_its_download_key_is_not_run(tmp_path):
    description = f"train: ../images\nval: ../images\nnames: {{0: fish}}\ndownload: bash -c 'touch {tmp_path}/ran'"

    assert make_dataset(tmp_path, "0 .5 .5 .1 .1", description).class_names == ["fish"]
    assert not (tmp_path / "ran").exists()


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from(["0", "1", ".5", "-1", "nan", "inf", "x", "\n", "1e99"]), max_size=12))
def test_any_text_gives_valid_boxes_or_an_error(tmp_path, words):
    try:
        boxes = make_dataset(tmp_path, " ".join(words) + "\n0 .5 .5 .1 .1").train[0].boxes
    except FishrayError as error:
        assert "a.txt, line" in str(error)
    else:
        assert ((boxes >= 0) & (boxes <= 1)).all()


def test_the_test_split_is_read_and_may_be_absent(tmp_path):
    yaml_text = "train: images\nval: images\nnames: [fish]\n"

    assert len(make_dataset(tmp_path, "0 .5 .5 .1 .1", yaml_text + "test: images").test) == 2
    assert make_dataset(tmp_path, "0 .5 .5 .1 .1", yaml_text + "test: ../test/images").test == []
    assert make_dataset(tmp_path, "0 .5 .5 .1 .1", yaml_text).test == []


def test_error_names_a_missing_listed_image(tmp_path):
    (tmp_path / "train.txt").write_text("./images/a.JPG\n./images/gone.jpg\n")

    with pytest.raises(FishrayError, match=r"train\.txt, line 2: .*gone\.jpg is missing"):
        make_dataset(tmp_path, "0 .5 .5 .1 .1", "train: train.txt\nval: images\nnames: [fish]")


def test_orphan_label_file_is_rejected_but_a_class_list_is_not(tmp_path):
    make_dataset(tmp_path, "0 .5 .5 .1 .1")
    (tmp_path / "labels/classes.txt").write_text("fish\nray\n")
    (tmp_path / "labels/gone.txt").write_text("0 .5 .5 .1 .1")

    with pytest.raises(FishrayError, match=r"gone\.txt: its image is missing"):
        read_dataset(tmp_path / "data.yaml")


def test_class_names_are_ordered_by_number(tmp_path):
    names = ", ".join(f"'{number}': c{number}" for number in range(11))
    yaml_text = "train: images\nval: images\nnames: "

    assert make_dataset(tmp_path, "0 .5 .5 .1 .1", f"{yaml_text}{{{names}}}").class_names[2] == "c2"
    with pytest.raises(FishrayError, match="without a gap"):
        make_dataset(tmp_path, "0 .5 .5 .1 .1", yaml_text + "{0: fish, 2: ray}")
    with pytest.raises(FishrayError, match="class 1 has no name"):
        make_dataset(tmp_path, "0 .5 .5 .1 .1", yaml_text + "{0: fish, 1: }")


def test_a_polygon_becomes_its_bounding_box(tmp_path):
    assert make_dataset(tmp_path, "0 .25 .5 .75 .5 .5 1").train[0].boxes.tolist() == [[0.5, 0.75, 0.5, 0.5]]
