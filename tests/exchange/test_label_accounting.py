"""Importers use or report every row and file, reject contradictions, and read their own exports back from DIVE."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError
from fishray.formats.cvat import read_cvat
from fishray.results.store import Results
from fishray.results.videos import Video
from tests.exchange.test_labels import BOXES, format_viame_text, read_ranges, write_label_file
from tests.formats.annotation_files import format_box, format_document, format_task, format_track
from tests.support.mot_files import format_mot_rows, write_files, write_sequence
from tests.support.tracked_results import EMPTY, make_track_rows, query_rows, recount_results, store_survey

NTSC_FPS = 30000 / 1001
MAX_N = "SELECT max_n, track_count FROM counts"


def write_sampled_results(directory, frames, video_fps=NTSC_FPS, frame_count=750):
    """Store one video, analysed in `frames`, with two cod that are absent from its first and last frames."""
    video = Video(EMPTY, str(directory / EMPTY), "sand", status="ok", model="by-hand", fps=video_fps)
    video.width, video.height, video.frames_expected = 1280, 720, frame_count
    video.duration_s, times_s = frame_count / video_fps, np.arange(frame_count) / video_fps
    rows = make_track_rows(EMPTY, 1, "cod", frames[5:-5], 0) + make_track_rows(EMPTY, 2, "cod", frames[9:20], 1)
    store_survey(Results(directory / "results"), [video], rows, times_s, 1, ["cod"], np.array(frames))
    return directory / "results"


def select_nearest_frames(video_fps, fps, frame_count=750):
    return np.unique(np.floor((np.arange(frame_count) + 0.45) / video_fps * fps), return_index=True)[1].tolist()


def save_as_dive(file, declared_fps=None):
    """Drop the comments, and repeat each track's attributes on all its rows."""
    rows = [row for row in csv.reader(Path(file).read_text().splitlines()) if not row[0].startswith("#")]
    attributes = {row[0]: row.pop() for row in rows if row[-1].startswith("(trk-atr)")}
    header = f"# metadata,fps: {declared_fps}\n" if declared_fps else ""
    Path(file).write_text(header + "".join(",".join([*row, attributes[row[0]]]) + "\n" for row in rows))


def format_timed_rows(rows, fps=None):
    header = f"# metadata,fps: {fps}\n" if fps else ""
    return header + "".join(f"{n},{time},{frame},{n},1,19,9,1,-1,cod,1\n" for n, (frame, time) in enumerate(rows))


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    return write_sampled_results(tmp_path_factory.mktemp("survey"), list(range(750)), 30)


@pytest.fixture
def results(survey, tmp_path):
    return shutil.copytree(survey, tmp_path / "results")


@pytest.mark.parametrize(
    ("video_fps", "frames", "file_fps"),
    [
        (NTSC_FPS, select_nearest_frames(NTSC_FPS, 5), 5),
        (24000 / 1001, select_nearest_frames(24000 / 1001, 10), 10),
        (NTSC_FPS, list(range(750)), NTSC_FPS),
        (NTSC_FPS, [frame for frame in range(750) if frame % 30 == 0 or frame % 70 < 9], NTSC_FPS),
    ],
    ids=["29.97-at-5", "23.976-at-10", "every-frame", "adaptive"],
)
def test_round_trip_through_dive_keeps_labels_and_mean_count(tmp_path, video_fps, frames, file_fps):
    results, mean_count = write_sampled_results(tmp_path, frames, video_fps), "SELECT mean_count FROM counts"
    expected = query_rows(results, mean_count)
    (file,) = fishray.export_viame(results, tmp_path / "dive")
    assert f"# metadata,fps: {file_fps:.9g}\n" in Path(file).read_text()

    for declared_fps in (None, round(file_fps, 2)):
        save_as_dive(file, declared_fps)
        (imported,) = fishray.import_viame(file, results)
        assert (imported.labelled_frames, imported.warnings) == (len(frames), ())
    assert [frame for start, stop in read_ranges(results) for frame in range(start, stop)] == frames
    assert query_rows(results, BOXES.format("", "labels")) == query_rows(results, BOXES.format("", "tracks"))
    ((label_mean,),) = query_rows(recount_results(results, source="labels"), mean_count)
    assert label_mean == pytest.approx(imported.boxes / len(frames))
    assert label_mean == pytest.approx(expected[0][0], rel=0.01)  # the tracks' mean weights each frame by its duration


def test_ntsc_export_keeps_its_frames_without_the_video(tmp_path):
    results = write_sampled_results(tmp_path, select_nearest_frames(NTSC_FPS, 5))
    fishray.import_viame(fishray.export_viame(results, tmp_path / "dive")[0], tmp_path / "new")
    assert query_rows(tmp_path / "new", BOXES.format("", "labels")) == query_rows(results, BOXES.format("", "tracks"))


def test_export_from_other_irregular_frames_needs_the_frames_option(results, tmp_path):
    other = write_sampled_results(tmp_path / "other", [frame for frame in range(750) if frame % 70 < 9], 30)
    (file,) = fishray.export_viame(other, tmp_path / "dive")
    save_as_dive(file)
    with pytest.raises(FishrayError, match="give --frames"):
        fishray.import_viame(file, results)
    assert fishray.import_viame(file, results, frames="0-8")[0].labelled_frames == 9
    save_as_dive(file, declared_fps=10)
    with pytest.raises(FishrayError, match="declares 10 fps, but its tracks were exported at 30"):
        fishray.import_viame(file, results, frames="all")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (format_timed_rows([(1, "00:00:00.200000"), (100, "00:00:20.000000")], 30), "30 fps.*100 is at 3.33 s.*00:20"),
        (format_timed_rows([(100, "0:00:20")], 30), "30 fps.*100 is at 3.33 s"),
        (format_timed_rows([(1, "10:15:00.200000")] * 2), "time of day"),
        (format_timed_rows([(1, "10:15:00.200000"), (2, "10:15:00.400000")]), "none puts frame 1 at 10:15:00.2"),
        (format_timed_rows([(5, "00:00:01.000000"), (5, "00:00:09.000000")], 5), "the time 00:00:09"),
        (format_timed_rows([(1, "a.mp4"), (2, "b.mp4")], 5), r"several videos \(a.mp4, b.mp4\)"),
        (format_timed_rows([(1, "a.png"), (1, "b.png")]), "line 2: frame 1 is both 'a.png' and 'b.png'"),
        ("# metadata,fps: 5\n1,,1,0.1,0.1,0.3,0.4,1,-1\n", "normalized"),
        ("# metadata,fps: 5\n1,,1,2000,100,2100,200,1,-1\n", "outside the 1280×720 frame"),
        ("# fishray video rate: 60\n" + format_viame_text(1), "at 60 fps .* has 30 fps"),
    ],
)
def test_contradictory_viame_file_is_rejected(results, text, message):
    with pytest.raises(FishrayError, match=rf"sand\.csv.*{message}"):
        fishray.import_viame(write_label_file(results, "sand.csv", text), results)
    assert not (results / "labels").exists()


@pytest.mark.parametrize(
    ("times", "declared_fps", "fps", "warning"),
    [
        (("00:00:00.200000", "00:00:20.000000"), 30, 5, ""),
        (("00:00:00.400000", "00:00:20.233333"), 5, None, ""),
        (("10:15:00.200000", "10:15:20.000000"), 5, None, "start at 36,900.0 s"),
        (("", ""), 30, 5, "--fps 5 was used instead of the file's 30"),
    ],
)
def test_viame_rate_is_resolved(results, times, declared_fps, fps, warning):
    file = write_label_file(results, "sand.csv", format_timed_rows(zip((1, 100), times, strict=True), declared_fps))
    (imported,) = fishray.import_viame(file, results, fps=fps)
    assert query_rows(results, "SELECT frame FROM labels") == [(6,), (600,)]
    assert [warning in text for text in imported.warnings] == [True] * bool(warning)


@pytest.mark.parametrize("table", ["labels", "tracks"])
@pytest.mark.parametrize(
    "row", [",Total,3,3,20,20,90,90", "Total,,3,3,20,20,90,90", ",cod Total,,,,,,", ",,Sum:,,,,,9"]
)
def test_total_row_is_reported_and_is_not_a_box(results, table, row):
    file = write_label_file(results, "sand.csv", f"note,class,frame,id,x1,y1,x2,y2\naverage,cod,1,1,1,1,9,9\n{row}\n")
    (imported,) = fishray.import_csv(file, results, table=table)
    assert (imported.boxes, imported.warnings) == (1, ("totals are not boxes, so row(s) 3 were left out",))


def test_sheet_with_only_totals_is_not_an_empty_video(results):
    file = write_label_file(results, "sand.csv", "class,frame,x1,y1,x2,y2\nTotal,3,2,2,9,9\n")
    with pytest.raises(FishrayError, match="totals but no boxes"):
        fishray.import_csv(file, results, frames="all")


def test_command_prints_unread_files_and_doubtful_boxes(results):
    text = format_viame_text(1, 50) + format_viame_text(1, track_id=1) + "2,,1,2000,2,2100,4,1,-1\n"
    directory = write_files(results.parent / "in", {"sand.csv": text, "b.json": "{}", "sand.mp4": "", "~$sand.csv": ""})
    arguments = ["import", "viame", str(directory), "--out", str(results), "--frames", "0-9"]
    warnings = CliRunner().invoke(app, arguments, catch_exceptions=False).stderr.splitlines()
    expected = ["not read: b.json", "1 of 4 box(es) lie outside", "1 box(es) are outside the fully", "1 box(es) repeat"]
    assert [part in line for part, line in zip(expected, warnings, strict=True)] == [True] * 4


def format_overlapping_jobs(shift, segments="", label="cod"):
    first = format_track(format_box(0, 10) + format_box(9, 10), 0)
    second = format_track(format_box(7, 10 + shift) + format_box(20, 10 + shift), 1, label)
    return format_document(format_task().replace("</task>", f"{segments}</task>"), first + second)


SEGMENTS = "<segments>{}</segments>".format(
    "".join(f"<segment><start>{start}</start><stop>{stop}</stop></segment>" for start, stop in ((0, 9), (7, 59)))
)


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        (format_overlapping_jobs(0), (1, 1)),
        (format_overlapping_jobs(1, SEGMENTS), (1, 1)),
        (format_overlapping_jobs(1), (2, 2)),
        (format_overlapping_jobs(12, SEGMENTS), (2, 2)),
    ],
    ids=["identical", "similar-in-overlap", "similar-in-one-job", "distinct-in-overlap"],
)
def test_overlapping_cvat_jobs_count_an_animal_once(tmp_path, document, expected):
    (imported,) = fishray.import_cvat(write_files(tmp_path, {"a.xml": document}) / "a.xml", tmp_path / "out", fps=30)
    assert query_rows(tmp_path / "out", MAX_N) == [expected]
    assert imported.warnings == ("3 duplicate box(es) were left out",) * (expected == (1, 1))


def test_cvat_tracks_of_different_classes_are_not_merged(tmp_path):
    write_files(tmp_path, {"a.xml": format_overlapping_jobs(0, SEGMENTS, "ray")})
    assert len(read_cvat(str(tmp_path / "a.xml"))[0].boxes) == 24


def test_cvat_without_tracks_is_reported(tmp_path):
    file = write_files(tmp_path, {"a.xml": format_document(format_task(), format_box(1, 5))}) / "a.xml"
    with pytest.raises(FishrayError, match="<box> cannot be imported"):
        fishray.import_cvat(file, tmp_path / "out", fps=30)
    file.write_text(format_document(format_task(), ""))
    assert "60 frame(s) count as having no" in fishray.import_cvat(file, tmp_path / "out", fps=30)[0].warnings[0]


@pytest.mark.parametrize("name", ["det/det.txt", "gt/gt.txt"])
@pytest.mark.parametrize(("box", "message"), [("0.4,0.5,0.1,0.2", "normalized"), ("900,20,40,40", "outside the 640×")])
def test_mot_boxes_in_other_units_are_rejected(tmp_path, name, box, message):
    with pytest.raises(FishrayError, match=f"{name}: .*{message}"):
        fishray.import_mot(write_sequence(tmp_path / "reef", {name: f"1,1,{box},1\n"}), tmp_path / "out")


def test_mot_class_names_apply_to_every_table(tmp_path):
    sequence, out = write_sequence(tmp_path / "reef"), tmp_path / "out"
    fishray.import_mot(sequence, out)
    fishray.import_mot(write_files(sequence, {"gt/labels.txt": "cod\r\n"}), out)
    assert query_rows(out, "SELECT DISTINCT class_name FROM labels ORDER BY 1") == [("2",), ("cod",)]
    fishray.import_mot(sequence, out, tracks=write_files(tmp_path / "tracks", {"reef.txt": format_mot_rows()}))
    for table in ("detections", "tracks", "counts"):
        assert query_rows(out, f"SELECT DISTINCT class_name FROM {table} ORDER BY 1") == [("2",), ("cod",)]


def test_mot_import_lists_unread_paths(tmp_path):
    write_sequence(tmp_path / "set/a", {"det/det_yolo.txt": "", "gt/labels.txt": "cod"})
    write_files(tmp_path / "set/b", {"det.txt": format_mot_rows()})
    unread = fishray.import_mot(tmp_path / "set", tmp_path / "out").unread_paths
    assert unread == [str(tmp_path / "set/b"), str(tmp_path / "set/a/det/det_yolo.txt")]
