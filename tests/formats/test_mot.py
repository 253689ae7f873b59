import numpy as np
import pytest

from fishray.errors import FishrayError
from fishray.formats.mot import format_rows, read_detections, read_labels, read_tracks

CLEAN = "2,7,10.5,20,30,40,0.5,3,-1,-1\n1,0,1,2,3,4,0.25,-1,-1,-1\n"


@pytest.fixture
def save_file(tmp_path):
    def write_content(text, encoding="utf-8"):
        (tmp_path / "rows [1].txt").write_bytes(text.encode(encoding))
        return str(tmp_path / "rows [1].txt")

    return write_content


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        *(CLEAN.replace(",", separator) for separator in (";", "\t", " ", ", ")),
        CLEAN.replace("\n", ",,\n\n,,,\n"),
        "# a comment\n" + CLEAN.replace("2,7,", '2.0,"7e0",').strip(),
    ],
)
def test_formatting_variants(save_file, text):
    rows = read_tracks(save_file(text))
    assert (rows.frames.tolist(), rows.ids.tolist(), rows.classes.tolist()) == ([0, 1], [0, 7], [-1, 3])
    assert rows.boxes.tolist() == [[1, 2, 4, 6], [10.5, 20, 40.5, 60]]
    assert rows.confidences.tolist() == [0.25, 0.5]


@pytest.mark.parametrize("tail", ["", ",-1", ",1,-1", ",1,-1,0.3", ",1,4.48,5.5,0"])
def test_six_to_ten_columns(save_file, tail):
    rows = read_detections(save_file(f"1,-1,1,2,3,4{tail}"))
    assert (rows.confidences.tolist(), rows.classes.tolist()) == ([1], [-1])


def test_huge_ids_stay_distinct(save_file):
    ids = [2**53, 2**53 + 1, 2**63 - 1]
    assert read_labels(save_file("".join(f"1,{identity},1,2,3,4\n" for identity in ids))).ids.tolist() == ids


def test_empty_file_has_no_boxes(save_file):
    assert read_tracks(save_file("\n")).boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("read", "line", "cause"),
    [
        (read_tracks, "2,1,1,2,3", "expected 6 to 10 columns, not 5"),
        (read_tracks, "2,1,1,2,3,4", "expected 7 columns, as in the first row"),
        (read_tracks, "2,1,1,x,3,4,1", "'x' is not a number"),
        (read_tracks, "2,1,1,nan,3,4,1", "finite"),
        (read_tracks, "2,1,1,1e39,3,4,1", "within 10,000,000 pixels"),
        (read_tracks, "0,1,1,2,3,4,1", "frames count from 1"),
        (read_tracks, "1.5,1,1,2,3,4,1", "the frame must be an integer"),
        (read_tracks, "11,1,1,2,3,4,1", "only 10 frames"),
        (read_tracks, "1e12,1,1,2,3,4,1", "10,000,000 frames at most"),
        (read_tracks, "2,1e30,1,2,3,4,1", r"below 2\^63"),
        (read_tracks, "1,1,5,6,7,8,1", "occurs twice"),
        (read_labels, "2,-1,1,2,3,4,1", "needs an identity"),
        (read_labels, "2,1,1,2,-3,4,1", "width and height"),
        (read_detections, "2,-1,1,2,3,4,87", "from 0 to 1"),
    ],
)
def test_error_names_the_invalid_line(save_file, read, line, cause):
    with pytest.raises(FishrayError, match=rf"rows \[1\].txt, line 3: .*{cause}"):
        read(save_file(f"1,1,1,2,3,4,1\n\n{line}\n"), frame_count=10)


@pytest.mark.parametrize(
    ("text", "encoding", "cause"),
    [
        ("frame,id,x,y,w,h\n" + CLEAN, "utf-8", "line 1: .*remove any header"),
        ("1;1;10,5;20;30;40\n", "utf-8", "line 1: .*write decimals with a point"),
        (CLEAN, "utf-16", "save it as UTF-8"),
    ],
)
def test_error_suggests_a_fix_for_an_ambiguous_file(save_file, text, encoding, cause):
    with pytest.raises(FishrayError, match=cause):
        read_tracks(save_file(text, encoding))


def test_rows_round_trip(save_file):
    rows = read_tracks(save_file(CLEAN))
    text = format_rows(rows)
    assert text.splitlines()[1] == "2,7,10.500,20.000,30.000,40.000,0.5,-1,-1,-1"
    np.testing.assert_array_equal(read_tracks(save_file(text)).boxes, rows.boxes)
