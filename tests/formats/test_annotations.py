"""The VIAME and CVAT readers and writers, without a results directory."""

import contextlib
import unicodedata
import zipfile
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fishray.errors import FishrayError
from fishray.formats import annotations
from fishray.formats.annotations import Annotations, Box, format_frames, parse_frames
from fishray.formats.cvat import format_cvat, read_cvat
from fishray.formats.viame import format_viame, read_viame
from tests.formats.annotation_files import format_box, format_document, format_task, format_track

FAST_SETTINGS = settings(max_examples=60, derandomize=True, deadline=None, database=None)
FORMATS = {"viame": (format_viame, read_viame), "cvat": (lambda content: format_cvat(content, 40), read_cvat)}
VIAME = """# 1: Detection or Track-id,2: Video or Image Identifier,3: Unique Frame Identifier
# metadata,fps: 5,"exported_by: ""dive"" "
0,00:00:00.200000,1,10,20,30.5,40,0.9,-1,ray,0.2,"cod, young",0.7,(atr) note a b,(kp) head 11 21
0,00:00:00.400000,2,11,20,31.5,40,0.9,-1
7,list.txt,2,1,2,3,4,1,0,(poly) 1 2 3 4 1 4
"""
VIAME_BOXES = [
    Box(1, 0, 10, 20, 30.5, 40, "cod, young"),
    Box(2, 0, 11, 20, 31.5, 40, "cod, young"),
    Box(2, 7, 1, 2, 3, 4),
]

texts = st.text(st.characters(exclude_categories=["C", "Z"]), min_size=1)
names = texts.map(lambda text: unicodedata.normalize("NFC", text)) | st.sampled_from(["=1+1", "a <b>", "#", "-x"])
edges = st.lists(st.floats(-100, 8000, width=32), min_size=2, max_size=2).map(sorted)


@st.composite
def draw_annotations(draw):
    classes = draw(st.dictionaries(st.integers(0, 2**53) | st.none(), names | st.none(), min_size=1, max_size=3))
    keys = draw(st.lists(st.tuples(st.integers(0, 39), st.sampled_from(list(classes))), unique=True, max_size=12))
    boxes = []
    for frame, track_id in keys:
        (x1, x2), (y1, y2), flags = draw(edges), draw(edges), draw(st.tuples(st.booleans(), st.booleans()))
        boxes.append(Box(frame, track_id, x1, y1, x2, y2, classes[track_id], None, *flags, draw(st.integers(0, 3))))
    covered_frames = np.array(sorted(draw(st.sets(st.integers(0, 39)))), np.int64)
    return Annotations(boxes, covered_frames, (draw(names),), fps=29.97, video_fps=29.97)


@pytest.fixture(scope="module")
def save_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("annotations")

    def write_content(content):
        (directory / "file").write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(directory / "file")

    return write_content


def count_stored_boxes(boxes):
    return Counter((box.frame, box.track_id, *np.float32(box.corners).tolist(), *box[6:]) for box in boxes)


@pytest.mark.parametrize("name", FORMATS)
@FAST_SETTINGS
@given(draw_annotations())
def test_annotations_round_trip(save_file, name, content):
    write, read = FORMATS[name]
    (restored,) = read(save_file(write(content)))
    assert count_stored_boxes(restored.boxes) == count_stored_boxes(content.boxes)
    assert restored.covered_frames.tolist() == content.covered_frames.tolist()
    assert (restored.video_names[0], restored.video_fps) == (content.video_names[0], 29.97)


@pytest.mark.parametrize("name", FORMATS)
@FAST_SETTINGS
@given(st.integers(0, 2000), st.integers(0, 8), st.binary(max_size=4) | st.sampled_from([b"nan", b"1e99", b"-", b'"']))
def test_corrupt_file_gives_valid_boxes_or_an_error(save_file, name, offset, length, junk):
    write, read = FORMATS[name]
    original = write(Annotations(VIAME_BOXES, np.arange(5), ("a.mp4",), (640, 480), fps=5, video_fps=5))
    path = save_file(original[: offset % len(original)] + junk + original[offset % len(original) + length :])
    with contextlib.suppress(FishrayError):
        assert all(np.isfinite(box.corners).all() and box.frame >= 0 for box in read(path)[0].boxes)


@FAST_SETTINGS
@given(st.sets(st.integers(0, 60)))
def test_frame_ranges_round_trip(frames):
    assert parse_frames(" ".join(format_frames(np.array(sorted(frames), np.int64)))).tolist() == sorted(frames)


@pytest.mark.parametrize(
    "text",
    [
        VIAME,
        "\ufeff" + VIAME.replace("\n", ",,,\r\n,,,\r\n"),
        VIAME.replace(",", ";").replace("cod; young", "cod, young"),
        VIAME.replace(",", "\t").replace("cod\t young", "cod, young"),
        VIAME.replace("\n0,", "\n0.0, "),
        VIAME.replace("fps: 5", ""),
        "sep=,\n" + VIAME,
        VIAME.replace(", young", ",\N{NO-BREAK SPACE}young"),
    ],
)
def test_viame_formatting_variants(save_file, text):
    (content,) = read_viame(save_file(text))
    assert (content.boxes, content.fps, content.covered_frames) == (VIAME_BOXES, 5, None)


@pytest.mark.parametrize("time_or_image", ["", "00:00.2", "0:00:01", "frame_0001.png"])
def test_viame_has_no_fps_without_precise_timestamps(save_file, time_or_image):
    assert read_viame(save_file(f"0,{time_or_image},6,1,2,3,4,1,-1\n"))[0].fps is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("Reef survey\n" + VIAME, "line 1: .*must begin with #"),
        ("id,image,frame,l,t,r,b,conf,length\n", "line 1: .*must begin with #"),
        (VIAME + "1;;3;1,5;2;3;4;1;-1\n", "line 6: expected 9 columns"),
        ("1;;3;1,5;2;3;4;1;-1\n", "line 1: .*write decimals with a point"),
        ("1,,-1,1,2,3,4,1,-1\n", "frame must be from 0"),
        ("1,,2.5,1,2,3,4,1,-1\n", "must be an integer"),
        ("1,,3,100,200,30,40,1,-1\n", "not a corner and a size"),
        ("1,,3,1,2,3,4,1,-1,cod\n", "needs a score"),
        ("1,,3,1,2,3,4,1,-1\n" * 2, "track 1 has two boxes in frame 3"),
        ("# metadata,fps: 0\n", "fps must be"),
        ('1,,3,1,2,3,4,1,-1,"cod\n', "line 1"),
    ],
)
def test_invalid_viame(save_file, text, message):
    with pytest.raises(FishrayError, match=f"file.*{message}"):
        read_viame(save_file(text))


def test_viame_composes_accents_in_class_names(save_file):
    assert read_viame(save_file("1,,3,1,2,3,4,1,-1,boucle\u0301e,1\n"))[0].boxes[0].class_name == "boucl\u00e9e"


def test_viame_escapes_formulas_in_class_names():
    assert b",'=1+1,1" in format_viame(Annotations([Box(0, 1, 1, 2, 3, 4, "=1+1")], None, ("a",), fps=5))


def test_cvat_interpolates_at_the_task_step_except_while_outside(save_file):
    shapes = format_box(10, 0) + format_box(20, 100) + format_box(25, 100, outside=1) + format_box(40, 7)
    (content,) = read_cvat(save_file(format_document(format_task(start=10, stop=49, step=5), format_track(shapes))))
    assert [(b.frame, b.x1, b.interpolated) for b in content.boxes] == [
        (10, 0, False), (15, 50, True), (20, 100, False), (40, 7, False),
    ]  # fmt: skip
    assert content.covered_frames.tolist() == list(range(10, 50, 5))


def test_cvat_export_ends_each_run_with_an_outside_box():
    boxes = [Box(frame, 1, 1, 2, 3, 4, "cod") for frame in (0, 2, 8)] + [Box(39, 2, 1, 2, 3, 4, "cod")]
    text = format_cvat(Annotations(boxes, np.arange(0, 40, 2), ("a",)), 40).decode()
    assert [line.split('"')[1] for line in text.splitlines() if 'outside="1"' in line] == ["3", "9"]


def test_cvat_project_numbers_frames_consecutively_across_tasks(save_file):
    tasks = format_task("a.mp4", stop=9, task_id=4) + format_task("b.mp4", stop=19, task_id=5)
    tracks = format_track(format_box(9, 0), task_id=4) + format_track(format_box(10, 0), task_id=5)
    first, second = read_cvat(save_file(format_document(f"<project><tasks>{tasks}</tasks></project>", tracks)))
    assert [(content.video_names[0], content.boxes[0].frame) for content in (first, second)] == [
        ("a.mp4", 9),
        ("b.mp4", 0),
    ]


def test_cvat_polygons_and_rotated_boxes_become_axis_aligned_boxes(save_file):
    shapes = '<polygon frame="0" points="5,9;20,3;11,30"/>' + format_box(1, 0).replace("<box", '<box rotation="90"')
    (content,) = read_cvat(save_file(format_document(format_task(), format_track(shapes))))
    assert [box.corners for box in content.boxes] == [(5, 3, 20, 30), pytest.approx((5, 5, 15, 25))]


def test_cvat_zip_is_read(tmp_path):
    with zipfile.ZipFile(tmp_path / "task.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("annotations.xml", format_document(format_task(), format_track(format_box(3, 0))))
    assert read_cvat(str(tmp_path / "task.zip"))[0].boxes == [Box(3, 0, 0, 10, 20, 20, "cod")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid XML"),
        (format_document(format_task(), format_track(format_box(3, 0)))[:-20], "not valid XML"),
        ("<annotation><object/></annotation>", "not a CVAT file"),
        (format_document(format_task(), '<image id="0"/>'), "CVAT for images"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><annotations>&b;</annotations>', "entities"),
        (
            format_document(format_task(), format_track('<points frame="3" points="1,2"/>')),
            "track 0: frame 3: <points> cannot be imported",
        ),
        (format_document(format_task(), format_track(format_box(3, 0).replace('"0"', '"0,5"'))), "track 0"),
        (format_document(format_task(), format_track(format_box(3, 0)) * 2), "two boxes in frame 3"),
        (format_document("", format_track(format_box(0, 0) + format_box(9_000_000, 0))), "more than the limit"),
    ],
)
def test_invalid_cvat(save_file, text, message):
    with pytest.raises(FishrayError, match=f"file: .*{message}"):
        read_cvat(save_file(text))


@pytest.mark.parametrize("read", [read_viame, read_cvat])
def test_file_above_the_size_limit_is_rejected(tmp_path, read):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(annotations.MAX_FILE_BYTES + 1)
    with pytest.raises(FishrayError, match="limit of 1 GiB"):
        read(str(tmp_path / "huge"))
