import random
import shutil

import pytest

import fishray
from fishray.errors import FishrayError
from fishray.formats.annotations import Box
from fishray.formats.box_csv import read_boxes
from tests.reviewing.faulty_results import ReviewClient, read_class_counts, write_faulty_survey
from tests.support.archives import read_result_table
from tests.support.tracked_results import FIRST, REEF, query_rows

BOXES = "SELECT video_id, frame, track_id, x1, y1, x2, y2, class_name, interpolated FROM {} ORDER BY ALL"


@pytest.fixture
def results(tmp_path):
    return write_faulty_survey(tmp_path, step=3)


def test_reviewed_labels_round_trip_with_their_ranges(results, tmp_path):
    other, tab = shutil.copytree(results, tmp_path / "other"), ReviewClient(results)
    tab.apply_edit("set_class", tracks=[tab.add_missed_animal(2, 12, 3)], class_name="=eel")
    tab.apply_edit("review", start=4, stop=14)
    fishray.export_csv(results, tmp_path / "csv")
    fishray.import_csv(tmp_path / "csv/labels.csv", other)
    for sql in (BOXES.format("labels"), "FROM label_ranges ORDER BY ALL"):
        assert query_rows(other, sql) == query_rows(results, sql) != []
    (tmp_path / "csv/label_ranges.csv").unlink()
    with pytest.raises(FishrayError, match=r"needs the label_ranges\.csv"):
        fishray.import_csv(tmp_path / "csv/labels.csv", other)


def test_predictions_round_trip_until_the_next_tracking(results, tmp_path):
    (file,) = fishray.export_csv(results, tmp_path, tables=["tracks"])
    before = query_rows(results, BOXES.format("tracks"))
    rows = [
        f"{FIRST},{frame},7,{name},1,2,10,20,0.5" for frame, name in enumerate(["cod", "", "", "ray", "", "", "ray"])
    ]
    (tmp_path / "external.csv").write_text("\n".join(["Video,Frame,ID,Class,Left,Top,W,H,Conf", *rows]))
    (imported,) = fishray.import_csv(tmp_path / "external.csv", results, table="tracks")
    assert (imported.boxes, imported.tracks, imported.left_out) == (3, 1, 4)
    assert (read_class_counts(results)["max_n"], read_class_counts(results, "ray")["max_n_track_ids"]) == (0, [7])
    fishray.import_csv(file, results, table="tracks")
    assert query_rows(results, BOXES.format("tracks")) == before
    fishray.track(results)
    assert read_result_table(results, "tracks")["detection_index"].null_count == 0


def test_a_class_in_another_letter_case_is_the_same_class(results, tmp_path):
    rows = [f"0,{track},{name},{9 * track},1,{9 * track + 5},9" for track, name in enumerate(["Cod", "Eel", "EEL"], 1)]
    (file := tmp_path / "GX010001.csv").write_text("\n".join(["frame,id,class,x1,y1,x2,y2", *rows]))
    counted = f"SELECT class_name, max_n FROM counts WHERE deployment = '{REEF}' AND max_n > 0 ORDER BY 1"
    fishray.import_csv(file, results, table="tracks")
    assert query_rows(results, counted) == [("Eel", 2), ("cod", 1)]
    ReviewClient(results).apply_edit("set_class", tracks=[1], class_name="eel")
    assert query_rows(results, counted) == [("Eel", 3)]


def test_frames_without_rows_are_unlabelled_unless_declared(results, tmp_path):
    (file := tmp_path / "GX010001.csv").write_text("frame,x1,y1,x2,y2\n3,1,1,9,9\n9,1,1,9,9\n")
    fishray.import_csv(file, results)
    assert query_rows(results, "FROM label_ranges") == [(FIRST, 3, 4), (FIRST, 9, 10)]
    fishray.import_csv(file, results, frames="all", replace=True)
    assert query_rows(results, "FROM label_ranges") == [(FIRST, 0, 30)]


@pytest.mark.parametrize("seed", range(5))
def test_any_order_of_columns_and_separator_gives_the_same_boxes(tmp_path, seed):
    rng = random.Random(seed)
    boxes = [Box(n, rng.choice([None, 4]), n / 4, 2.5, n + 9.0, 30.0, rng.choice([None, "cod"])) for n in range(20)]
    fields = rng.sample(Box._fields[:7], 7)
    separator, mark = rng.choice([",.", ";,", "\t."])
    rows = [
        [str("" if (cell := getattr(box, name)) is None else cell).replace(".", mark) for name in fields]
        for box in boxes
    ]
    (tmp_path / "a.csv").write_text("\r\n".join(map(separator.join, [fields, *rows])), "utf-8-sig")
    assert read_boxes(str(tmp_path / "a.csv"))[0].boxes == boxes


@pytest.mark.parametrize(
    ("text", "kind", "cause"),
    [
        ("frame,x,y,w,h\n0,5,5,9,9", "labels", "corner or its centre"),
        ("frame,x1,y1,x2,y2\n0,0.1,0.1,0.3,0.4", "labels", "in pixels"),
        ("frame,x1,y1,x2,y2\n0,50,50,9,9", "labels", "row 2: a box must be its left"),
        ("frame,x1,y1,x2,y2\n0,1,1,,9", "labels", "cell D2"),
        ("frame,x1,y1,x2,y2\n30,1,1,9,9", "labels", "ends at frame 29"),
        ("frame,id,x1,y1,x2,y2\n0,1,1,1,9,9\n0,1,2,2,9,9", "labels", "two boxes in frame 0"),
        ("0,1,1,9,9", "labels", "no header"),
        ("frame,x1,y1,x2,y2\n0,1,1,9,9", "tracks", "need a track_id"),
        ("frame,id,x1,y1,x2,y2\n1,1,1,1,9,9", "tracks", "that was analysed"),
        ("frame,id,x1,y1,x2,y2", "tracks", "holds no boxes"),
    ],
)
def test_invalid_sheet_is_reported_and_changes_nothing(results, tmp_path, text, kind, cause):
    (tmp_path / "bad.csv").write_text(text)
    tracks = read_result_table(results, "tracks")
    with pytest.raises(FishrayError, match=rf"bad\.csv.*{cause}"):
        fishray.import_csv(tmp_path / "bad.csv", results, table=kind, video=FIRST)
    assert (read_result_table(results, "tracks"), list(results.glob("label*/*"))) == (tracks, [])
