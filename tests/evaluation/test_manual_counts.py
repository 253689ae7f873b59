import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError, UsageError
from fishray.results.videos import read_videos, write_videos
from tests.support.detection_results import DetectionFixture, SyntheticFish, make_shoal
from tests.support.mot_files import write_files
from tests.support.printing import assert_fits_a4
from tests.support.species_results import read_max_ns

MARKUP = "<img src=x onerror=alert(1)>"
EXPECTED = [("A", "fish", 5, 3), ("A", "ray", 1, 1), ("B", "fish", 0, 1), ("B", "ray", 0, 0)]
POINTS = """OpCode,Filename,Frame,Time,ImageCol,ImageRow,Family,Genus,Species,Number
S1,A.mp4,60,0.1,5,6,Labridae,Coris,auricularis,2
S1,A.mp4,60,0.1,7,8,Labridae,Coris,auricularis,2
S1,A.mp4,60,0.1,7,8,Dasyatidae,Bathytoshia,lata,1
S1,A.mp4,90,0.15,5,6,Labridae,Coris,auricularis,3
S2,B.mp4,30,0.05,5,6,Dasyatidae,Bathytoshia,lata,2
"""
MOVIES = "OpCode,Camera,Filename,Frames,Rate\nS1,0,A.mp4,100,10\nS2,0,B.mp4,100,10\n"
PERIODS = "OpCode,Period,FilenameStart,FrameStart,TimeStart,FilenameEnd,FrameEnd,TimeEnd,HasEnd\n"
PERIODS += "S1,1,A.mp4,0,0,A.mp4,99,0.165,1\nS2,1,B.mp4,0,0,B.mp4,99,0.165,1\n"


def create_survey(directory, fish="fish", ray="ray"):
    animals = [*make_shoal(3, class_name=fish), SyntheticFish(4, class_name=ray)]
    survey = DetectionFixture(directory)
    survey.add_videos({"A.mp4": animals, "B.mp4": make_shoal(1, class_name=fish), "failed.mp4": None})
    write_videos(survey.results, [replace(video, class_names=[fish, ray]) for video in read_videos(survey.results)], {})
    survey.count_fish()
    return survey


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    return create_survey(tmp_path_factory.mktemp("survey"))


def evaluate_sheet(survey, text, **options):
    return fishray.evaluate(survey.results_directory, counts=survey.write_file("maxn.csv", text), **options)


def list_pairs(evaluation):
    return [(pair.deployment, pair.class_name, pair.manual_max_n, pair.max_n) for pair in evaluation.max_n.pairs]


def import_points(survey):
    files = {"c_Points.txt": POINTS, "c_MovieSeq.txt": MOVIES, "c_Period.txt": PERIODS}
    files = {name: text.replace(",", "\t") for name, text in files.items()}
    fishray.import_eventmeasure(write_files(survey.directory / "campaign", files), survey.results_directory)


@pytest.mark.parametrize(
    "text",
    [
        "deployment,class,max_n\nA,fish,5\nA,ray,1\nB,,0\n",
        "Survey 2026\n\nOpCode;Family;Species;MaxN\na;Unknown;FISH;5\nA;Unknown;Ray;1\nb;Unknown;ray;0\n",
        "file,Ray,Fish\nA.mp4,1,5\nB.MP4,0,0\n",
    ],
)
def test_each_layout_gives_the_same_errors(survey, text):
    evaluation = evaluate_sheet(survey, text)

    assert (list_pairs(evaluation), evaluation.warnings, evaluation.trackers) == (EXPECTED, [], [])
    scores = evaluation.max_n
    assert [scores.pooled[key] for key in ("pairs", "mae", "bias", "exact")] == [4, 0.75, -0.25, 0.5]
    assert (scores.pooled_nonzero["mae"], scores.classes["fish"]["bias"]) == (1, -0.5)


def test_everything_that_is_left_out_is_reported(survey):
    evaluation = evaluate_sheet(survey, "sample,taxon,count\nA,fish,5\nA,eel,1\nB,fish,\nfailed,fish,9\nAA,fish,2\n")

    assert list_pairs(evaluation) == [("A", "fish", 5, 3)]
    for text in ("eel", "ray", "maxn.csv, row 4", "failed", "AA (the nearest is A)"):
        assert sum(warning.endswith(text) for warning in evaluation.warnings) == 1, text


def test_deployment_with_only_empty_counts_is_not_taken_for_zero(survey):
    assert list_pairs(evaluate_sheet(survey, "deployment,class,n\nA,fish,5\nB,,NA\n")) == [("A", "fish", 5, 3)]


def test_sheet_without_taxa_counts_all_animals(survey):
    assert list_pairs(evaluate_sheet(survey, "deployment,MaxN\nA,6\n")) == [("A", "all animals", 6, 4)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("deployment,class,n\nA,fish,5\nA,Fish,2\n", r"row 3: gives another count for Fish in 'A' than .*row 2"),
        ("deployment,class,n\nA,fish,2.5\n", r"cell C2 \(n\) is '2.5'"),
        ("deployment,depth\nA,5\n", "needs a column 'max_n' or 'count'"),
        ("deployment,n\n", "has no counts"),
        ("deployment,n\nZ,1\n", "no deployment has both .* match no deployment: Z"),
        ("deployment,n\nfailed,1\n", "not completely analysed"),
    ],
)
def test_unusable_sheet_is_an_error_that_names_the_cause(survey, text, cause):
    with pytest.raises(FishrayError, match=cause):
        evaluate_sheet(survey, text)


def test_options_that_do_not_apply_are_rejected(survey):
    with pytest.raises(UsageError, match="--counts scores the stored tracks"):
        evaluate_sheet(survey, "deployment,n\nA,1\n", trackers=["sort"])
    with pytest.raises(UsageError, match="needs --counts or EventMeasure labels"):
        fishray.evaluate(survey.results_directory, out="page.html")


def test_eventmeasure_taxa_match_scientific_names(tmp_path):
    survey = create_survey(tmp_path, "Coris auricularis", "Bathytoshia lata")
    import_points(survey)

    assert list_pairs(fishray.evaluate(survey.results_directory)) == [
        ("S1", "Bathytoshia lata", 1, 1),
        ("S1", "Coris auricularis", 4, 3),
        ("S2", "Bathytoshia lata", 2, 0),
        ("S2", "Coris auricularis", 0, 1),
    ]


def test_eventmeasure_taxa_are_pooled_by_frame_if_the_model_has_none(tmp_path):
    import_points(survey := create_survey(tmp_path))
    survey.count_fish(source="labels")

    evaluation = fishray.evaluate(survey.results_directory)

    assert list_pairs(evaluation) == [("S1", "all animals", 5, 4), ("S2", "all animals", 2, 1)]
    assert "none of the 2 manual taxa" in evaluation.warnings[0]


def test_command_prints_a_table_and_writes_the_scatter_plot(survey, browser, tmp_path):
    sheet = survey.write_file("maxn.csv", f"deployment,fish,ray,{MARKUP}\nA,500,1,\nB,1,0,\n")
    arguments = ["evaluate", str(survey.results_directory), "--counts", sheet, "--out", str(tmp_path / "page.html")]

    table, as_json = (CliRunner().invoke(app, arguments + more, catch_exceptions=False) for more in ([], ["--json"]))

    assert "Pooled, with animals" in table.stdout
    assert json.loads(as_json.stdout)["max_n"]["pairs"][0]["manual_max_n"] == 500
    (page := browser.new_page()).goto((tmp_path / "page.html").as_uri())
    assert page.locator(".dot title").all_text_contents() == [
        "500, 3: A (fish)",
        "1, 1: A (ray), B (fish)",
        "0, 0: B (ray)",
    ]
    assert MARKUP in page.inner_text("#warnings") and not page.locator("img").count()
    assert_fits_a4(page)


def test_classified_species_are_scored(species_campaign, embedded_results, tmp_path):
    fishray.classify(embedded_results, examples=species_campaign.directory / "examples")
    rows = [f"{name},{species},{max_n}" for (name, species), max_n in species_campaign.compute_max_ns().items()]
    (tmp_path / "maxn.csv").write_text("\n".join(["sample,species,MaxN", *rows]))

    evaluation = fishray.evaluate(embedded_results, counts=tmp_path / "maxn.csv")

    counted, truth = read_max_ns(embedded_results), species_campaign.compute_max_ns()
    assert sorted(list_pairs(evaluation)) == sorted((*key, truth[key], counted[key] or 0) for key in truth)
