import pyarrow.parquet as pq
import pytest

import fishray
from fishray.errors import FishrayError, UsageError
from fishray.results.store import Results
from fishray.results.videos import Video, write_videos
from tests.support.mot_files import format_mot_rows, write_files, write_sequence


@pytest.fixture
def out(tmp_path):
    return tmp_path / "results"


def read_rows(out, name):
    return pq.read_table(out / name).to_pylist()


def test_a_sequence_becomes_a_video(tmp_path, out):
    detections = "3,-1,1,2,3,4,0.25\n3,-1,5,6,7,8,0.75\n"
    changes = {"det/det.txt": detections, "gt/gt.txt": "1,0,1,2,3,4,0,7,1", "gmc.txt": "2\t1\t0\t5\t0\t1\t-3\t\n"}
    fishray.import_mot(write_sequence(tmp_path / "set" / "reef", changes).parent, out, fps=99)
    (video,), frames, (label,) = (read_rows(out, name) for name in ("videos", "frames", "labels"))
    assert (video["video_id"], video["fps"], video["width"], video["status"]) == ("reef", 10, 640, "ok")
    assert [(frame["motion_dx"], frame["motion_dy"]) for frame in frames[1:3]] == [(None, None), (5, -3)]
    assert len(frames) == 40
    columns = ("frame", "time_s", "detection_index", "x2", "score", "class_name")
    assert [[box[key] for key in columns] for box in read_rows(out, "detections")] == [
        [2, 0.2, 0, 12, 0.75, None],
        [2, 0.2, 1, 4, 0.25, None],
    ]
    assert (label["frame"], label["track_id"], label["ignore"], label["class_name"]) == (0, 0, True, "7")
    assert read_rows(out, "label_ranges") == [{"video_id": "reef", "start_frame": 0, "stop_frame": 40}]


def test_fps_supplies_a_missing_rate(tmp_path, out):
    directory = write_sequence(tmp_path / "reef", {"seqinfo.ini": None})
    with pytest.raises(UsageError, match="pass --fps"):
        fishray.import_mot(directory, out)
    with pytest.raises(UsageError, match="above 0"):
        fishray.import_mot(directory, out, fps=0)
    fishray.import_mot(directory, out, fps=15)
    assert read_rows(out, "videos")[0]["duration_s"] == 2


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("gt/gt.txt", "41,1,1,2,3,4", r"gt\.txt, line 1: the sequence has only 40 frames"),
        ("gmc.txt", "0 1 0 0 0 1", r"gmc\.txt, line 1: expected 7 columns"),
        ("seqinfo.ini", "[Sequence]\nframeRate=29,97", r"seqinfo\.ini: framerate.*29,97"),
        ("seqinfo.ini", "frameRate=30", r"seqinfo\.ini: .*no section"),
    ],
)
def test_one_invalid_file_aborts_the_import(tmp_path, out, name, text, cause):
    write_sequence(tmp_path / "set" / "a")
    write_sequence(tmp_path / "set" / "b", {name: text})
    with pytest.raises(FishrayError, match=cause):
        fishray.import_mot(tmp_path / "set", out)
    assert not out.exists()


def test_error_names_the_wrong_directory(tmp_path, out):
    with pytest.raises(FishrayError, match="no such directory"):
        fishray.import_mot(tmp_path / "gone", out)
    with pytest.raises(FishrayError, match="no sequence found"):
        fishray.import_mot(tmp_path, out)
    with pytest.raises(FishrayError, match=r"as reef\.txt would be"):
        fishray.import_mot(write_sequence(tmp_path / "reef"), out, tracks=tmp_path)


def test_no_detection_file_is_not_a_count_of_zero(tmp_path, out):
    write_sequence(tmp_path / "set" / "empty", {"det/det.txt": ""})
    write_sequence(tmp_path / "set" / "unseen", {"det/det.txt": None})
    assert fishray.import_mot(tmp_path / "set", out).without_detections == ["unseen"]
    counts = fishray.track(out, tracker="botsort").counts
    assert {row["deployment"]: row["max_n"] for row in counts} == {"empty": 0, "unseen": None}
    (exported,) = fishray.export_mot(out, tmp_path / "exported")
    assert exported.endswith("empty.txt")


@pytest.mark.parametrize("detections", [format_mot_rows((-1, -1), 0.9), None])
def test_another_trackers_output_is_renumbered_and_counted(tmp_path, out, detections):
    directory = write_sequence(tmp_path / "reef", {"det/det.txt": detections})
    tracks = write_files(tmp_path / "external", {"data/reef.txt": format_mot_rows((2**60, 0)), "data/other.txt": ""})
    assert len(fishray.import_mot(directory, out, tracks=tracks).unused_track_files) == 1
    assert [row["track_id"] for row in read_rows(out, "tracks")[:2]] == [1, 2]
    assert {row["class_name"]: row["track_count"] for row in read_rows(out, "counts")} == {"1": 1, "2": 1}


def test_importing_again_keeps_tracks_unless_the_files_changed(tmp_path, out):
    directory = write_sequence(tmp_path / "reef")
    fishray.import_mot(directory, out)
    counts = fishray.track(out, tracker="botsort").counts
    fishray.import_mot(directory, out)
    assert read_rows(out, "counts") == counts
    fishray.import_mot(write_sequence(directory, {"det/det.txt": format_mot_rows([-1], 0.9)}), out)
    assert read_rows(out, "counts") == []
    assert sum(row["track_count"] for row in fishray.track(out, tracker="botsort").counts) == 1


def test_other_results_are_never_overwritten(tmp_path, out):
    fishray.import_mot(write_sequence(tmp_path / "2025" / "reef"), out)
    with pytest.raises(UsageError, match=r"2026/reef would replace .*2025/reef"):
        fishray.import_mot(write_sequence(tmp_path / "2026" / "reef", {"gt/gt.txt": format_mot_rows([5])}), out)
    write_videos(Results(out), [Video("a.mp4", "a.mp4", detect_key="0123")], {})
    with pytest.raises(UsageError, match="a run on videos"):
        fishray.import_mot(tmp_path / "2025", out)
