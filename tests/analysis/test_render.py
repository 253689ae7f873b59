import av
import numpy as np
import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError, UsageError
from fishray.results.run_records import RunRecord, write_run
from fishray.results.store import Results
from tests.support.clips import read_frame_number
from tests.support.tracked_results import BROKEN, EMPTY, FIRST, recount_results, write_survey


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return write_survey(tmp_path_factory.mktemp("survey"), step=6)


def decode_frames(path):
    with av.open(path) as container:
        return [(frame.time, frame.to_ndarray(format="rgb24")) for frame in container.decode(video=0)]


def find_coloured_columns(image):
    """The clips are grey, so colour is overlay. Rows 39 and 40 cross track 1's box, but not its label or trajectory."""
    return np.flatnonzero(np.ptp(image[39:41].astype(int), axis=2).max(0) > 30)


def read_frame_number_above_labels(image):
    return read_frame_number(np.roll(image, 12, axis=0))


def test_time_range_is_rendered_with_interpolated_boxes(results, tmp_path):
    arguments = [
        "render",
        results,
        "--video",
        "GX010001",
        "--start",
        "0:00.5",
        "--end",
        "1",
        "--out",
        tmp_path / "a.mp4",
    ]
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    frames = decode_frames(tmp_path / "a.mp4")

    assert [read_frame_number_above_labels(image) for _, image in frames] == list(range(15, 30))
    for number, (_, image) in enumerate(frames, 15):
        assert find_coloured_columns(image)[[0, -1]] == pytest.approx([number + 10, number + 30], abs=2)


def test_frames_keep_their_times_at_a_variable_rate(tmp_path):
    timestamps = [*range(30), *range(30, 120, 3)]
    frames = decode_frames(fishray.render(write_survey(tmp_path, timestamps=timestamps), video=EMPTY))
    assert [time_s for time_s, _ in frames] == pytest.approx(np.array(timestamps) / 30, abs=1e-4)
    assert not any(len(find_coloured_columns(image)) for _, image in frames)


def test_detections_and_ignore_regions_are_drawn(tmp_path):
    results = recount_results(write_survey(tmp_path), ignore_regions="90 34 120 44")
    frames = decode_frames(fishray.render(results, video=EMPTY, table="detections", end_s=0.3))
    assert [number for number, (_, image) in enumerate(frames) if len(find_coloured_columns(image))] == [3, 6]
    assert frames[0][1][39, 105].mean() < 80 < 120 < frames[0][1][39, 80].mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "holds several videos"),
        ({"video": BROKEN}, "none of these videos has tracks"),
        ({"video": EMPTY, "start_s": 2}, "lasts 0:02.0"),
        ({"video": EMPTY, "start_s": 1, "end_s": 0.5}, "no frame lies between"),
        ({"video": EMPTY, "table": "counts"}, "--table must be"),
    ],
)
def test_invalid_arguments(results, options, message):
    with pytest.raises(FishrayError, match=message):
        fishray.render(results, **options)


def test_output_inside_the_archive_is_rejected(tmp_path):
    results, video_file = write_survey(tmp_path), tmp_path / "videos" / FIRST
    before = video_file.read_bytes()
    with pytest.raises(UsageError, match="add --replace"):
        fishray.render(results, video_file, video=FIRST)
    with pytest.raises(UsageError, match="inside the archive"):
        fishray.render(results, video_file, video=FIRST, replace=True)
    write_run(Results(results), RunRecord(str(tmp_path / "videos"), "by-hand", {}, outcome="finished"))
    with pytest.raises(UsageError, match="inside the archive"):
        fishray.render(results, tmp_path / "videos" / "new.mp4", video=FIRST)
    assert video_file.read_bytes() == before
