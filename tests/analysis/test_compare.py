"""`fishray compare`, and its page in Chromium."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

import fishray
from fishray.errors import FishrayError, UsageError
from fishray.results.store import Results
from fishray.results.videos import read_videos
from tests.analysis.test_query import invoke_cli
from tests.analysis.test_report import MARKUP, read_figure_frame_number, set_video_model
from tests.support.tracked_results import (
    BROKEN,
    EMPTY,
    FIRST,
    FRAMES,
    REEF,
    SECOND,
    make_track_rows,
    recount_results,
    store_survey,
    write_survey,
)


def write_trial(old, directory, boxes, video_ids, classes=("cod", "ray"), failed_ids=()):
    """Store other tracks for some of the videos of `old`."""
    videos = [video for video in read_videos(Results(old)) if video.video_id in video_ids]
    for video in videos:
        video.model, video.status = "retrained", "failed" if video.video_id in failed_ids else video.status
    store_survey(Results(directory), videos, boxes, np.arange(FRAMES) / 30, 1, classes)
    return directory


def make_cod_tracks(video_id, track_count, frames, class_name="cod"):
    return [row for lane in range(track_count) for row in make_track_rows(video_id, lane + 1, class_name, frames, lane)]


def summarise_changes(comparison):
    return [(c.deployment, c.class_name, *c.get_values("max_n"), c.max_n_change) for c in comparison.changes]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """MaxN is 2 cod and 1 ray in `REEF`, 0 in `sand`, and NULL in `broken`."""
    return write_survey(tmp_path_factory.mktemp("old"))


@pytest.fixture(scope="module")
def new(old, tmp_path_factory):
    boxes = [*make_cod_tracks(FIRST, 3, [7, 8]), *make_track_rows(FIRST, 4, "ray", [36, 37], 2)]
    boxes += make_cod_tracks(EMPTY, 2, [5])
    return write_trial(old, tmp_path_factory.mktemp("new") / "results", boxes, (FIRST, SECOND, EMPTY))


def test_largest_change_is_first_and_unmatched_deployments_are_separate(old, new):
    comparison = fishray.compare(old, new)
    assert summarise_changes(comparison) == [("sand", "cod", 0, 2, 2), (REEF, "cod", 2, 3, 1), (REEF, "ray", 1, 1, 0)]
    assert comparison.changes[2].columns == ["mean_count"]
    assert (comparison.only_in_old, comparison.only_in_new) == (["broken"], [])
    assert comparison.page == str(new / "comparison.html")

    reverse = fishray.compare(new, old, pictures=0)
    assert ([change.max_n_change for change in reverse.changes], reverse.only_in_new) == ([-2, -1, 0], ["broken"])


def test_identical_directories_have_no_changes(open_page, old, tmp_path):
    comparison = fishray.compare(old, old, tmp_path / "same.html")
    assert (comparison.changes, comparison.settings, len(comparison.compared_deployments)) == ([], [], 3)
    assert "No count differs" in open_page(comparison.page).inner_text("#changes")


def test_null_is_never_zero(open_page, old, tmp_path):
    boxes = make_cod_tracks(FIRST, 3, [7], "bream") + make_track_rows(FIRST, 4, "cod", [9], 0)
    video_ids = (FIRST, SECOND, EMPTY, BROKEN)
    comparison = fishray.compare(old, write_trial(old, tmp_path, boxes, video_ids, ("cod", "bream"), [EMPTY]))

    assert summarise_changes(comparison) == [
        (REEF, "cod", 2, 1, -1),
        (REEF, "bream", None, 3, None),
        (REEF, "ray", 1, None, None),
        ("sand", "cod", 0, None, None),
        ("sand", "ray", 0, None, None),
    ]
    assert [change.notes for change in comparison.changes[1:4]] == [
        ["old: no such class"], ["new: no such class"], ["new: not analysed"],
    ]  # fmt: skip
    page = open_page(comparison.page)
    assert page.locator("#changes tbody tr").nth(3).locator("td").all_inner_texts()[2:4] == ["0 → –", "–"]
    assert page.locator(".no-frame").all_inner_texts() == ["MaxN is unknown."] * 2


def test_sample_with_the_campaign_sheet_compares_only_its_own_videos(old, tmp_path):
    sheet = f"deployment,file\nA,reef\nB,{EMPTY}\n"
    campaign = recount_results(shutil.copytree(old, tmp_path / "campaign"), sheet)
    sample = recount_results(write_trial(old, tmp_path / "sample", make_cod_tracks(FIRST, 3, [7]), [FIRST]), sheet)
    comparison = fishray.compare(campaign, sample)
    assert (comparison.compared_deployments, comparison.only_in_old) == (["A"], ["B", "broken"])
    assert "effort: 4 s → 2 s" in comparison.changes[0].notes


def test_differing_models_and_settings_are_listed(old, tmp_path):
    changed = recount_results(shutil.copytree(old, tmp_path / "changed"), line="vertical")
    set_video_model(changed, EMPTY, "retrained", "other-key", {"fps": 5})
    comparison = fishray.compare(old, changed)

    assert list(map(dataclasses.astuple, comparison.settings)) == [
        ("model", "by-hand", ["by-hand", "retrained"]),
        ("count.line", None, "vertical"),
        ("detect.fps", None, [None, 5]),
    ]
    assert [(group.model, group.deployments) for group in comparison.new_models] == [
        ("by-hand", [REEF]), ("retrained", ["sand"]),
    ]  # fmt: skip
    assert {tuple(change.columns) for change in comparison.changes} == {("crossings_forward", "crossings_backward")}


def test_command_prints_a_table_or_json(old, new, tmp_path):
    lines = [" ".join(line.split()) for line in invoke_cli("compare", old, new).stdout.splitlines()]
    assert "model: by-hand → retrained" in lines
    assert "sand cod 0 → 2 0.00 → 0.03 0 → 2" in lines
    assert lines[-3:-1] == [
        "MaxN differs in 2 of the 2 deployment(s) that both directories hold.",
        "Not compared: 1 only in OLD, 0 only in NEW.",
    ]
    output = json.loads(invoke_cli("compare", old, new, "--json", "--out", tmp_path / "page.html").stdout)
    assert [(change["old"]["max_n"], change["new"]["max_n"]) for change in output["changes"]] == [
        (0, 2),
        (2, 3),
        (1, 1),
    ]
    assert output["page"] == str(tmp_path / "page.html")


def test_invalid_arguments(old, tmp_path):
    with pytest.raises(FishrayError, match="not a results directory"):
        fishray.compare(old, tmp_path)
    with pytest.raises(UsageError, match=r"must end in \.html"):
        fishray.compare(old, old, old / "counts" / "counts.parquet")


def test_page_shows_both_frames_side_by_side(open_page, old, new):
    page = open_page(fishray.compare(old, new).page)
    sand, reef = page.locator(".frame-pair").all()
    left, right = reef.locator("figure").all()

    assert "MaxN 0" in sand.locator(".old").inner_text()
    assert [read_figure_frame_number(figure) for figure in (left, right, sand.locator(".new figure"))] == [18, 7, 5]
    assert [figure.locator(".box").count() for figure in (left, right)] == [2, 3]
    assert left.bounding_box()["y"] == right.bounding_box()["y"]
    assert left.bounding_box()["x"] < right.bounding_box()["x"]
    right.click()
    assert page.locator("dialog .box").count() == 3
    page.keyboard.press("Escape")
    page.uncheck("#boxes")
    assert not left.locator(".box").first.is_visible()


def test_image_budget_keeps_the_largest_changes(open_page, old, new):
    page = open_page(fishray.compare(old, new, pictures=3).page)
    assert page.locator(".frame-pair h3").all_inner_texts() == ["sand · cod · MaxN 0 → 2"]
    assert "frames of 1 change are omitted" in page.inner_text("#frames")


def test_unreadable_video_gives_a_note_and_names_are_escaped(open_page, tmp_path):
    old = write_survey(tmp_path, classes=(MARKUP, "ray"))
    new = write_trial(old, tmp_path / "new", make_cod_tracks(FIRST, 3, [7], MARKUP), (FIRST, SECOND), (MARKUP, "ray"))
    set_video_model(new, FIRST, MARKUP, "key", {})
    (tmp_path / "videos" / SECOND).unlink()
    page = open_page(fishray.compare(old, new).page)
    pair = page.locator(".frame-pair").first

    assert pair.locator("h3").inner_text() == f"{REEF} · {MARKUP} · MaxN 2 → 3"
    assert MARKUP in page.inner_text("#settings")
    assert "No image." in pair.locator(".old").inner_text()
    assert [pair.locator(selector).count() for selector in (".old img", ".old .box", ".new img")] == [0, 2, 1]
