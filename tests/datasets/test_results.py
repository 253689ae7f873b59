import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

import fishray
from fishray.errors import FishrayError, UsageError
from fishray.results.store import Results
from fishray.results.videos import Video, write_videos
from fishray.schemas import SCHEMAS
from fishray.storage.identity import compute_content_hash
from fishray.storage.location import Location
from tests.datasets.sources import NORMALIZED_BOX, format_mot_row, read_boxes, read_frame_rows, write_mot
from tests.support.clips import HEIGHT, WIDTH, read_frame_number, write_clip

FISH = {"x1": 32, "y1": 16, "x2": 96, "y2": 32, "class_name": "fish", "count": 1, "ignore": False}


def write_rows(results, table, video_id, rows):
    results.write_table(
        table, video_id, pa.Table.from_pylist([{"video_id": video_id} | row for row in rows], SCHEMAS[table]), {}
    )


def write_labelled_results(directory, labels, ranges, names=("a",)):
    """Write results for clips of at least 60 frames, of which every third was analysed."""
    results, videos = Results(directory / "results"), []
    for number, name in enumerate(names):
        clip = write_clip(directory / f"videos/{name}.mp4", 60 + number)
        video = Video(clip.name, str(clip), name, status="ok", width=WIDTH, height=HEIGHT, fps=30, frames_analysed=20)
        video.content_hash, video.size_bytes = compute_content_hash(Location.from_path(clip)), clip.stat().st_size
        write_rows(results, "frames", clip.name, [{"frame": frame} for frame in range(0, 60, 3)])
        write_rows(results, "labels", clip.name, [FISH | label for label in labels])
        write_rows(results, "label_ranges", clip.name, [{"start_frame": a, "stop_frame": b} for a, b in ranges])
        videos.append(video)
    write_videos(results, videos, {})
    return directory / "results"


def read_frame_numbers(out):
    return [int(row["frame"]) for row in read_frame_rows(out)]


def test_only_fully_labelled_frames_are_used_each_with_the_matching_image(tmp_path):
    labels = [{"frame": frame} for frame in (4, 20, 52, 53)]
    labels += [{"frame": 6, "x2": 32, "y2": 16}, {"frame": 7, "count": 30}, {"frame": 8, "ignore": True}]

    summary = fishray.dataset(write_labelled_results(tmp_path, labels, [(3, 9), (51, 54)]), out := tmp_path / "out")

    assert read_frame_numbers(out) == [3, 4, 5, 51, 52, 53]
    assert [
        read_frame_number(np.asarray(Image.open(out / row["image"]))) for row in read_frame_rows(out)
    ] == read_frame_numbers(out)
    assert (read_boxes(out)["a_000004"], read_boxes(out)["a_000005"]) == ([[0, *NORMALIZED_BOX]], [])
    changes = {"frames_unlabelled": 1, "frames_with_ignored": 1, "frames_with_points": 2}
    assert {key: count for key, count in summary.changes.items() if count} == changes


def test_unanalysed_frames_are_negatives_only_in_densely_labelled_ranges(tmp_path):
    results = write_labelled_results(
        tmp_path, [{"frame": frame} for frame in (0, 3, 9, 42, 43)], [(0, 10), (20, 21), (42, 45)]
    )

    summary = fishray.dataset(results, out := tmp_path / "out")

    assert (read_frame_numbers(out), summary.changes["frames_not_analysed"]) == ([0, 3, 6, 9, 20, 42, 43, 44], 6)


def test_a_deployments_cameras_and_a_sites_deployments_stay_together(tmp_path):
    results = write_labelled_results(tmp_path, [{"frame": 0}], [(0, 1)], names="abcd")
    rows = zip("abcd", "1123", ("north", "north", "north", "south"), strict=True)
    sheet = [dict(zip(("sequence_id", "deployment", "site"), row, strict=True)) for row in rows]
    for table, table_rows in {"deployments": sheet, "counts": [], "crossings": [], "groups": []}.items():
        Results(results).write_rows(table, table_rows, {})

    for options, expected in [({"val": "a"}, "ab"), ({"val": "a", "group_column": "site"}, "abc")]:
        fishray.dataset(results, out := tmp_path / expected, **options)
        assert "".join(row["video"] for row in read_frame_rows(out, "val")) == expected


def test_unusable_videos_are_rejected_before_anything_is_written(tmp_path):
    results, duplicate = (
        write_labelled_results(tmp_path / name, [{"frame": 0}, {"frame": 3}], [(0, 4)]) for name in "xy"
    )

    with pytest.raises(UsageError, match="overlaps the source"):
        fishray.dataset(results, results / "training")
    with pytest.raises(FishrayError, match="is the same video as"):
        fishray.dataset([results, duplicate], tmp_path / "out")
    write_clip(tmp_path / "x/videos/a.mp4", 30)
    with pytest.raises(FishrayError, match="not the video that these results were made from"):
        fishray.dataset(results, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_imported_mot_sequences_use_their_original_images(tmp_path):
    write_mot(tmp_path / "reef", 4, [format_mot_row(1), format_mot_row(4)], info="frameRate=5")
    fishray.import_mot(tmp_path / "reef", tmp_path / "results")

    fishray.dataset(tmp_path / "results", out := tmp_path / "out")

    assert read_boxes(out)["reef_000003"] == [[0, *NORMALIZED_BOX]]
    assert (out / "images/val/reef_000003.jpg").read_bytes() == (tmp_path / "reef/img1/000004.jpg").read_bytes()
