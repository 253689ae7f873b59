import json
import shutil

import pytest
from typer.testing import CliRunner

import fishray
from fishray.auditing.sample import list_audit_frames, skip_audit_frame
from fishray.cli.main import app
from fishray.errors import FishrayError, UsageError
from fishray.results.labels import PEAKS_ONLY
from fishray.results.manifest import invalidate_sequences
from fishray.results.store import Results
from tests.reviewing.faulty_results import ReviewClient
from tests.support.audits import group_frames, write_labels
from tests.support.species_results import SNAPPER
from tests.support.tracked_results import EMPTY, FIRST, FRAMES, REEF, SECOND, query_rows, recount_results, write_survey

MODEL_MEAN = (2 * FRAMES + 17 + 1) / (3 * FRAMES)  # without the interpolated box


@pytest.fixture(scope="module")
def stored_survey(tmp_path_factory):
    return write_survey(tmp_path_factory.mktemp("survey"))


@pytest.fixture
def survey(stored_survey, tmp_path):
    return shutil.copytree(stored_survey, tmp_path / "results")


def list_frames(survey):
    return list_audit_frames(Results(survey))


def test_sample_is_seeded_stored_and_enlarged_without_losing_frames(survey):
    assert list_frames(survey) == []
    audit, frames = fishray.audit(survey, 40), list_frames(survey)
    assert (audit.sampled_frame_count, audit.answered_frame_count, audit.estimates) == (40, 0, [])
    assert {item.video_id for item in frames} == {FIRST, SECOND, EMPTY}
    assert fishray.audit(survey) == fishray.audit(survey, 40) == audit
    assert not fishray.audit(survey, 60).warnings
    assert list_frames(survey)[:40] == frames != list_frames(survey)
    assert "replaced" in fishray.audit(survey, 40, seed=1).warnings[0]
    assert list_frames(survey) != frames
    fishray.audit(survey, seed=0)
    assert list_frames(survey) == frames


def test_census_gives_the_exact_means_and_bias(survey):
    write_labels(survey, ["cod", "Cod", "eel"])
    total, cod, eel, ray = fishray.audit(survey, 1000).estimates
    assert (total.class_name, total.frame_count) == ("all animals", 3 * FRAMES)
    assert (total.mean_count_low, total.mean_count, total.mean_count_high) == pytest.approx((3, 3, 3))
    assert (total.model_mean_count, total.bias) == pytest.approx((MODEL_MEAN, MODEL_MEAN - 3))
    assert [(item.class_name, item.mean_count) for item in (cod, eel, ray)] == [("cod", 2), ("eel", 1), ("ray", 0)]
    assert eel.bias is None  # the model has no such class


def test_frames_labelled_for_other_reasons_never_enter_the_estimate(survey):
    fishray.audit(survey, 60)
    frames = list_frames(survey)
    write_labels(survey, ["cod"], group_frames(frames[:30]))
    expected = fishray.audit(survey).estimates
    assert expected[0].frame_count == 30
    all_but_next = {name: set(range(FRAMES)) for name in (FIRST, SECOND, EMPTY)}
    all_but_next[frames[30].video_id].remove(frames[30].frame)
    write_labels(survey, ["cod"], {name: list(numbers) for name, numbers in all_but_next.items()})
    audit = fishray.audit(survey)
    assert (audit.estimates, audit.answered_frame_count) == (expected, 59)
    assert "29 labelled frame(s)" in audit.warnings[0]


def test_skipped_frame_does_not_block_the_later_ones(survey):
    fishray.audit(survey, 40)
    first, *others = list_frames(survey)
    write_labels(survey, ["cod"], group_frames(others))
    assert fishray.audit(survey).estimates == []
    skip_audit_frame(Results(survey), first.video_id, first.frame)
    audit = fishray.audit(survey)
    assert (audit.estimates[0].frame_count, audit.remaining_frame_count) == (39, 0)
    assert [item.is_skipped for item in list_frames(survey)] == [True] + [False] * 39
    skip_audit_frame(Results(survey), first.video_id, first.frame, is_skipped=False)
    assert fishray.audit(survey).remaining_frame_count == 1
    with pytest.raises(UsageError, match="not in the audit's sample"):
        skip_audit_frame(Results(survey), FIRST, 1000)


def test_sample_survives_a_sheet_and_is_estimated_by_its_columns(survey):
    write_labels(survey, ["cod"])
    expected = fishray.audit(survey, 90).estimates
    recount_results(survey, f"deployment,path,Habitat\nA,{REEF},reef\nB,{EMPTY},\n")
    audit = fishray.audit(survey, by="habitat")
    reef, unknown = (item for item in audit.group_estimates if item.class_name == "cod")
    assert (audit.estimates, audit.warnings) == (expected, [])
    assert (reef.group, unknown.group, reef.frame_count + unknown.frame_count) == ("reef", None, 90)
    assert (unknown.mean_count, unknown.model_mean_count, unknown.bias) == (1, 0, -1)
    assert reef.mean_count_low <= 1 <= reef.mean_count_high
    with pytest.raises(UsageError, match="have no 'zone'; they have deployment"):
        fishray.audit(survey, by="zone")


def test_changed_window_leaves_the_estimate_until_a_new_sample_is_drawn(survey):
    write_labels(survey, ["cod"])
    fishray.audit(survey, 90)
    recount_results(survey, f"deployment,path,start_s,end_s\nB,{EMPTY},0,1\n")
    audit = fishray.audit(survey)
    assert "1 deployment(s) were added or changed" in audit.warnings[0]
    assert audit.estimates[0].model_mean_count == pytest.approx(1.5 * MODEL_MEAN)
    assert fishray.audit(survey, 90).sampled_frame_count == 90
    assert max(item.frame for item in list_frames(survey) if item.video_id == EMPTY) < 30


def test_labels_in_an_ignore_region_are_not_counted(survey):
    write_labels(survey, ["cod", "cod"])
    recount_results(survey, ignore_regions="0 0 12 12")
    assert fishray.audit(survey, 1000).estimates[0].mean_count == 1


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([None, "Fish"], [("fish", 2, False)]),
        (["fish", "bream"], [("all animals", 2, False), ("bream", 1, True)]),
        (["bream", "bream"], [("all animals", 2, False), ("bream", 2, False)]),
    ],
)
def test_species_of_a_single_class_detector_are_lower_bounds_while_animals_are_unnamed(tmp_path, labels, expected):
    survey = write_survey(tmp_path, classes=("fish", "fish"))
    write_labels(survey, labels)
    estimates = fishray.audit(survey, 1000).estimates
    assert [(item.class_name, item.mean_count, item.is_lower_bound) for item in estimates] == expected


@pytest.mark.parametrize("has_peak_labels", [False, True])
def test_answers_from_review_enter_the_estimate_and_do_not_hide_the_bias(survey, has_peak_labels):
    if has_peak_labels:
        write_labels(survey, ["eel"], settings={PEAKS_ONLY: True})
    assert fishray.audit(survey, 10).answered_frame_count == 0
    for item in list_frames(survey):  # Every answer is that the frame has no animal.
        step = item.frame + FRAMES * (item.video_id == SECOND)
        ReviewClient(survey, item.sequence_id).apply_edit("confirm_frame", step=step, kept=[])

    total = fishray.audit(survey).estimates[0]

    assert total.frame_count == 10 and total.mean_count < 0.15
    assert total.model_mean_count == pytest.approx(MODEL_MEAN)


def test_invalid_input_is_named(survey):
    with pytest.raises(UsageError, match="at least 10, not 3"):
        fishray.audit(survey, 3)
    fishray.audit(survey)
    (survey / "audit/sample.json").write_text("{")
    with pytest.raises(FishrayError, match=r"sample\.json: cannot be read"):
        fishray.audit(survey)
    (survey / "audit/sample.json").unlink()
    invalidate_sequences(Results(survey), [REEF, "sand"])
    with pytest.raises(FishrayError, match="no tracked video to audit"):
        fishray.audit(survey)


def test_command_prints_progress_a_table_and_json(survey):
    def run(*arguments):
        return CliRunner().invoke(app, ["audit", str(survey), *arguments], catch_exceptions=False).stdout

    assert "0 of 150 sampled frames" in run()
    write_labels(survey, ["cod"])
    assert "95% interval" in run("--by", "deployment")
    estimate = json.loads(run("--json"))["estimates"][1]
    assert (estimate["class_name"], estimate["frame_count"]) == ("cod", 150)
    assert estimate["mean_count_low"] <= estimate["mean_count"] <= estimate["mean_count_high"]


def test_classified_species_have_their_own_bias(species_campaign, embedded_results):
    fishray.classify(embedded_results, examples=species_campaign.directory / "examples")
    write_labels(embedded_results, [SNAPPER])
    model_means = dict(query_rows(embedded_results, "SELECT class_name, avg(mean_count) FROM counts GROUP BY 1"))

    total, *species = fishray.audit(embedded_results, 1000).estimates

    assert total.mean_count == pytest.approx(1) and len(species) == 3
    for item in species:
        assert item.bias == pytest.approx(model_means[item.class_name] - (item.class_name == SNAPPER))
