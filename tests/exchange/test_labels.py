import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError, UsageError
from fishray.results.lease import acquire_lease
from fishray.results.store import Results
from tests.formats.annotation_files import format_box, format_document, format_task, format_track
from tests.support.clips import read_frame_number
from tests.support.mot_files import write_files
from tests.support.tracked_results import EMPTY, FIRST, REEF, SECOND, query_rows, recount_results, write_survey

BOXES = "SELECT video_id, frame, track_id, class_name, x1, y1, x2, y2, interpolated{} FROM {} ORDER BY ALL"
UNEVEN_TICKS = [*range(30), *range(30, 120, 3)]
parametrize_tools = pytest.mark.parametrize("tool", ["viame", "cvat"])


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    return write_survey(tmp_path_factory.mktemp("survey"))


@pytest.fixture
def results(survey, tmp_path):
    return shutil.copytree(survey, tmp_path / "results")


def export_labels(tool, *arguments, **options):
    return getattr(fishray, f"export_{tool}")(*arguments, **options)


def import_labels(tool, *arguments, **options):
    return getattr(fishray, f"import_{tool}")(*arguments, **options)


def format_viame_text(*frames, fps=30, track_id=0):
    return (f"# metadata,fps: {fps}\n" if fps else "") + "".join(
        f"{track_id},,{n},1,2,3,4,1,-1,cod,1\n" for n in frames
    )


def write_label_file(results, name, text):
    return write_files(results.parent / "external", {name: text}) / name


def read_ranges(results):
    return query_rows(results, "SELECT start_frame, stop_frame FROM label_ranges ORDER BY ALL")


@parametrize_tools
@pytest.mark.parametrize(("step", "ticks"), [(1, None), (3, None), (2, UNEVEN_TICKS)])
def test_exported_tracks_round_trip_as_labels(tmp_path, tool, step, ticks):
    results = write_survey(tmp_path, step, ("=cod <b>", "Raie, bouclée"), ticks)
    files = export_labels(tool, results, tmp_path / "out")
    import_labels(tool, tmp_path / "out", results)

    assert len(files) == 3  # the empty video has a file, and the failed one has none
    times = ", time_s, sequence_time_s"
    assert query_rows(results, BOXES.format(times, "labels")) == query_rows(results, BOXES.format(times, "tracks"))
    assert query_rows(results, "SELECT min(frame), max(frame) FROM labels") == [(0, 60 - step)]
    labelled = query_rows(
        results, "SELECT video_id, unnest(range(start_frame, stop_frame)) FROM label_ranges ORDER BY ALL"
    )
    assert labelled == query_rows(results, "SELECT video_id, frame FROM frames ORDER BY ALL")
    assert fishray.evaluate(results).trackers[0].pooled["HOTA"] == pytest.approx(100)


@parametrize_tools
def test_exported_tracks_round_trip_without_videos(tmp_path, tool):
    results = write_survey(tmp_path, step=3)
    export_labels(tool, results, tmp_path / "out")
    import_labels(tool, tmp_path / "out", tmp_path / "fresh")

    assert query_rows(tmp_path / "fresh", BOXES.format("", "labels")) == query_rows(results, BOXES.format("", "tracks"))
    counts = "SELECT deployment, max_n, source FROM counts WHERE class_name = 'cod' ORDER BY 1"
    assert query_rows(tmp_path / "fresh", counts) == [(FIRST, 1, "labels"), (SECOND, 2, "labels"), (EMPTY, 0, "labels")]


def test_a_real_cvat_export_round_trips_through_both_formats(test_data, tmp_path):
    with pytest.raises(UsageError, match="give --fps"):
        fishray.import_cvat(test_data / "formats/cvat-video.xml", tmp_path / "0")
    (imported,) = fishray.import_cvat(test_data / "formats/cvat-video.xml", tmp_path / "0", fps=30)
    assert (imported.boxes, imported.tracks, imported.labelled_frames) == (51, 2, 360)
    for tool in ("viame", "cvat"):
        import_labels(tool, export_labels(tool, tmp_path / "0", tmp_path / "out", table="labels")[0], tmp_path / tool)
        assert query_rows(tmp_path / tool, BOXES.format("", "labels")) == query_rows(
            tmp_path / "0", BOXES.format("", "labels")
        )
        assert query_rows(tmp_path / tool, "SELECT class_name, max_n, track_count FROM counts") == [("Chinook", 1, 2)]


@pytest.mark.parametrize(
    ("fps", "frames"), [(30, [1, 2, 7]), (30.2, [1, 2, 7]), (5, [6, 12, 42]), (4, [8, 15, 53]), (12.5, [3, 5, 17])]
)
def test_viame_frames_are_at_the_annotation_rate(results, fps, frames):
    fishray.import_viame(write_label_file(results, "sand.csv", format_viame_text(1, 2, 7, fps=fps)), results)
    assert query_rows(results, "SELECT frame, time_s FROM labels") == [pytest.approx((n, n / 30)) for n in frames]
    assert sum(stop - start for start, stop in read_ranges(results)) == 7


def test_lower_annotation_rate_uses_the_timestamps_of_a_variable_rate_video(tmp_path):
    results = write_survey(tmp_path, timestamps=UNEVEN_TICKS)
    fishray.import_viame(write_label_file(results, "sand.csv", format_viame_text(2, 4, 8, fps=4)), results)
    assert query_rows(results, "SELECT frame, time_s FROM labels") == [
        pytest.approx(row) for row in [(15, 0.5), (30, 1), (40, 2)]
    ]


@pytest.mark.parametrize(
    ("frames", "expected"), [(None, [(10, 21)]), ("all", [(0, 60)]), ("0-14,40-49", [(0, 15), (40, 50)])]
)
def test_frames_option_sets_the_labelled_ranges(results, frames, expected):
    fishray.import_viame(write_label_file(results, "sand.csv", format_viame_text(10, 20)), results, frames=frames)
    assert read_ranges(results) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("sand.csv", format_viame_text(1, fps=None), "give --fps .*--fps 30"),
        ("sand.csv", format_viame_text(1, fps=60), "more than the video's 30"),
        ("sand.csv", format_viame_text(60), "frame 60, but sand.mp4 ends at frame 59"),
        ("sand.csv", format_viame_text(), "--frames all"),
        ("sandy.csv", format_viame_text(1), "no video is called 'sandy' .the nearest is 'sand.mp4'"),
        ("reef.csv", format_viame_text(1), f"may be any of {FIRST}, {SECOND}"),
        ("broken.csv", format_viame_text(1), "could not be read"),
        ("GX010001.MP4.csv", format_viame_text(1), "both hold labels"),
        ("a.xml", format_document(format_task("sand.mp4", size=(64, 128)), ""), "64×128, but sand.mp4 is 128×64"),
        ("a.xml", format_document(format_task("sand.mp4", stop=900), ""), "runs to frame 900"),
    ],
)
def test_one_invalid_file_aborts_the_import(results, name, text, message):
    write_label_file(results, "GX010001.csv", format_viame_text(1))
    with pytest.raises(FishrayError, match=message) as raised:
        import_labels(
            "viame" if name.endswith("csv") else "cvat", write_label_file(results, name, text).parent, results
        )
    assert name in str(raised.value)
    assert not (results / "labels").exists()


def test_labels_on_a_smaller_transcoded_copy_are_scaled(results):
    file = write_label_file(
        results,
        "annotations.xml",
        format_document(format_task("GX020001.webm", size=(64, 32)), format_track(format_box(3, 5))),
    )
    fishray.import_cvat(file, results)
    assert query_rows(results, "SELECT video_id, sequence_time_s, x1, y2 FROM labels") == [(SECOND, 2.1, 10, 40)]


def test_other_labels_are_replaced_only_on_request(results):
    for _ in range(2):
        fishray.import_viame(write_label_file(results, "sand.csv", format_viame_text(1, 2)), results)
    other = write_label_file(results, "other.csv", format_viame_text(5))
    with pytest.raises(UsageError, match=r"sand\.mp4 has other labels already; add --replace"):
        fishray.import_viame(other, results, video="sand")
    assert read_ranges(results) == [(1, 3)]
    arguments = ["import", "viame", str(other), "--out", str(results), "--video", "sand", "--replace"]
    assert "1 frame(s) from 5 to 5" in CliRunner().invoke(app, arguments, catch_exceptions=False).stdout
    assert read_ranges(results) == [(5, 6)]


def test_import_fails_while_the_directory_is_leased(results):
    with acquire_lease(Results(results)), pytest.raises(FishrayError, match="in use"):
        fishray.import_viame(write_label_file(results, "sand.csv", format_viame_text(1)), results)


def test_id_spans_two_chapters_only_if_the_track_crosses_the_boundary(results):
    write_label_file(results, "GX010001.csv", format_viame_text(0, 1) + format_viame_text(58, 59, track_id=1))
    fishray.import_viame(
        write_label_file(
            results, "GX020001.csv", format_viame_text(40, 41) + format_viame_text(0, 1, track_id=1)
        ).parent,
        results,
    )
    assert query_rows(results, "SELECT track_id, count(*) FROM labels GROUP BY 1 ORDER BY 1") == [
        (0, 2),
        (1, 4),
        (2, 2),
    ]


def test_import_updates_counts_only_if_their_source_is_labels(results):
    max_n = "SELECT max_n, source FROM counts WHERE deployment = 'sand' AND class_name = 'cod'"
    fishray.import_viame(write_label_file(results, "sand.csv", format_viame_text(1)), results)
    assert query_rows(results, max_n) == [(0, "tracks")]
    recount_results(results, source="labels")
    fishray.import_viame(
        write_label_file(results, "sand.csv", format_viame_text(1) + format_viame_text(1, track_id=1)),
        results,
        replace=True,
    )
    assert query_rows(results, max_n) == [(2, "labels")]


@parametrize_tools
def test_an_export_keeps_a_corrected_file(survey, tmp_path, tool):
    file = Path(export_labels(tool, survey, tmp_path, deployments=["sand"])[0])
    export_labels(tool, survey, tmp_path)
    file.write_text("corrected")
    with pytest.raises(UsageError, match="--replace"):
        export_labels(tool, survey, tmp_path)
    assert file.read_text() == "corrected"
    export_labels(tool, survey, tmp_path, replace=True)
    assert file.read_text() != "corrected"


def test_imported_video_name_cannot_escape_the_output_directory(tmp_path):
    file = write_label_file(
        tmp_path / "results", "a.xml", format_document(format_task("../../away.mp4"), format_track(format_box(3, 5)))
    )
    fishray.import_cvat(file, tmp_path / "results", fps=30)
    (written,) = fishray.export_viame(tmp_path / "results", tmp_path / "a" / "out", table="labels")
    assert Path(written).resolve().is_relative_to(tmp_path / "a" / "out")


def test_coco_has_every_analysed_frame_with_the_matching_image(tmp_path):
    from pycocotools.coco import COCO

    results = write_survey(tmp_path, step=6)
    coco = COCO(fishray.export_coco(results, tmp_path / "coco", images=True))

    assert (len(coco.imgs), len(coco.anns)) == (30, 24)
    for image in coco.imgs.values():
        assert (
            read_frame_number(np.asarray(Image.open(tmp_path / "coco/images" / image["file_name"])))
            == image["frame_index"]
        )
    (ray,) = coco.loadAnns(coco.getAnnIds(catIds=coco.getCatIds(["ray"])))
    assert (ray["bbox"], ray["score"]) == ([46.25, 50, 19.85, 6.5], 0.9)
    assert coco.imgs[ray["image_id"]]["file_name"] == f"{FIRST}/000036.jpg"
    assert len({entry["track_id"] for entry in coco.anns.values()}) == 3


def test_coco_omits_frames_that_are_not_fully_labelled(results, tmp_path):
    with pytest.raises(FishrayError, match="none of these videos has labels"):
        fishray.export_coco(results, tmp_path, table="labels")
    fishray.import_viame(write_label_file(results, "GX010001.csv", format_viame_text(1, 2, 30)), results, frames="0-4")
    coco = json.loads(Path(fishray.export_coco(results, tmp_path, table="labels", deployments=[REEF])).read_text())
    assert (len(coco["images"]), len(coco["annotations"])) == (5, 2)
