"""EventMeasure import, and GlobalArchive and Darwin Core export."""

import csv
from pathlib import Path

import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError
from tests.support.archives import get_file_mtimes
from tests.support.detection_results import DetectionFixture, make_shoal
from tests.support.mot_files import write_files

WRASSE, JACK = "Labridae Coris auricularis", "Carangidae ? sp1"
FILES = {
    "c_Points.txt": """OpCode,Filename,Frame,Time,ImageCol,ImageRow,Family,Genus,Species,Number
S1,L1.MP4,10,0.016667,5,6,Labridae,Coris,auricularis,9
S1,L1.MP4,60,0.1,5,6,Labridae,Coris,auricularis,2
S1,L2.MP4,30,0.216667,5,6,Labridae,Coris,auricularis,1
S1,L2.MP4,30,0.216667,7,8,LABRIDAE,coris,auricularis,2
S1,L2.MP4,49,0.248333,5,6,Carangidae,,sp1,1
S1,L2.MP4,49,0.248333,5,6,Carangidae,,sp1,
""",
    "c_Period.txt": """OpCode,Period,FilenameStart,FrameStart,TimeStart,FilenameEnd,FrameEnd,TimeEnd,HasEnd
S1,1,L1.MP4,50,0.083333,L2.MP4,49,0.248333,1
S2,1,L1.MP4,0,0,L1.MP4,99,0.165,1
""",
    "c_MovieSeq.txt": "OpCode,Camera,Filename,Frames,Rate\n"
    + "".join(f"{row},100,10\n" for row in ("S1,0,L1.MP4", "S1,0,L2.MP4", "S1,1,R1.MP4", "S2,0,L1.MP4")),
    "c_Metadata.csv": "sample,latitude_dd,longitude_dd,date_time,depth,status\nS1,-34.5,115,14/03/2026 9:30,40,Open\n",
    "c_3DPoints.txt": "",
}
MEASURES = ("deployment", "class_name", "max_n", "max_n_time_s", "first_seen_s", "effort_s")
EXPECTED = [("S1", JACK, 1, 9.9, 9.9, 10), ("S1", WRASSE, 3, 8, 1, 10)]
EXPECTED += [("S2", name, 0, None, None, 10) for name in (JACK, WRASSE)]


@pytest.fixture
def survey(tmp_path):
    return DetectionFixture(tmp_path)


def import_campaign(survey, changes=None):
    files = {name: text and text.replace(",", "\t") for name, text in (FILES | (changes or {})).items()}
    return fishray.import_eventmeasure(write_files(survey.directory / "campaign", files), survey.results_directory)


def read_csv(path, *columns):
    with Path(path).open() as file:
        return [tuple(row[column] for column in columns) for row in csv.DictReader(file)]


def test_the_published_campaign(test_data, survey):
    fishray.import_eventmeasure(test_data / "eventmeasure", survey.results_directory)

    max_ns = [max_n for (max_n,) in survey.read_rows("counts", "max_n", complete=True)]
    assert (len(max_ns), sum(map(bool, max_ns)), sum(max_ns)) == (32 * 92, 462, 5217)
    exported = read_csv(fishray.export_globalarchive(survey.results_directory, survey.directory).files[0], "Count")
    assert (len(exported), sum(int(count) for (count,) in exported)) == (462, 5217)


@pytest.mark.parametrize("changes", [{}, {"c_MovieSeq.txt": None}])
def test_points_are_counted_within_their_period_across_files(survey, changes):
    imported = import_campaign(survey, changes)

    assert survey.read_rows("counts", *MEASURES) == [pytest.approx(row, abs=1e-3) for row in EXPECTED]
    assert set(survey.read_rows("counts", "mean_count", "track_count", "reviewed", "complete")) == {
        (None, None, True, True)
    }
    assert (imported.points, imported.left_out) == (4, {"lie outside every period": 1, "have no Number": 1})
    assert len(survey.read_rows("labels")) == 6


def test_a_later_run_and_sheet_keep_the_labels_and_windows(survey):
    import_campaign(survey)
    labels = get_file_mtimes(survey.results_directory / "labels")

    survey.count_fish("sample,site\nS2,Bay")

    assert survey.read_rows("counts", *MEASURES) == EXPECTED
    assert survey.read_rows("deployments", "site", "depth_m") == [(None, 40), ("Bay", None)]
    assert get_file_mtimes(survey.results_directory / "labels") == labels
    with pytest.raises(FishrayError, match="holds no tracks"):
        fishray.export_mot(survey.results_directory, survey.directory)


def test_each_named_period_is_a_deployment(survey):
    import_campaign(survey, {"c_Period.txt": FILES["c_Period.txt"] + "S1,early,L1.MP4,0,0,L1.MP4,20,0.0333,1\n"})
    assert survey.read_rows("counts", "deployment", "max_n", class_name=WRASSE) == [
        ("S1_1", 3),
        ("S1_early", 9),
        ("S2", 0),
    ]


def test_labels_are_attached_to_the_videos_of_a_run(survey):
    survey.add_videos(
        {"S1/L1.MP4": make_shoal(4, end_s=4), "S1/L2.MP4": make_shoal(2), "drop S2/L1.MP4": []}
    ).count_fish()

    assert import_campaign(survey).beside_tracks

    assert survey.read_rows("counts", "deployment", "max_n", class_name="fish") == [("S1", 2), ("S2", 0)]
    survey.count_fish(source="labels")
    assert survey.read_rows("counts", *MEASURES) == EXPECTED


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("c_Points.txt", "L2.MP4,49", "L2.MP4,100", r"Points\.txt, row 6: 'L2.MP4' has only 100 frames"),
        ("c_Points.txt", "L1.MP4,60", "L7.MP4,60", r"row 3: .*MovieSeq\.txt does not list 'L7.MP4'"),
        ("c_Points.txt", "auricularis,9", "auricularis,many", r"cell J2 \(Number\)"),
        ("c_Period.txt", "L2.MP4,49", "L1.MP4,9", "row 2: the period ends before it starts"),
        ("c_MovieSeq.txt", "L2.MP4,100", "L2.MP4,99999999", "the limit is"),
        ("c_Metadata.csv", "14/03", "04/03", "could be 2026-03-04 or 2026-04-03"),
    ],
)
def test_invalid_file_is_reported_and_nothing_is_written(survey, name, old, new, cause):
    with pytest.raises(FishrayError, match=cause):
        import_campaign(survey, {name: FILES[name].replace(old, new)})
    assert not list(survey.directory.rglob("*.parquet"))


def test_another_campaign_cannot_replace_a_sample(survey):
    import_campaign(survey)
    with pytest.raises(FishrayError, match="already has a sample 'S1' with other files"):
        import_campaign(survey, {name: text.replace("L2.", "L3.") for name, text in FILES.items()})


def test_exports_of_labels(survey):
    import_campaign(survey)

    counts, metadata = fishray.export_globalarchive(survey.results_directory, survey.directory, campaign="2026").files
    events, occurrences = fishray.export_darwin_core(survey.results_directory, survey.directory, campaign="2026").files

    assert read_csv(counts, "Sample", "Family", "Genus", "Species", "Count") == [
        ("S1", "Carangidae", "", "sp1", "1"),
        ("S1", "Labridae", "Coris", "auricularis", "3"),
    ]
    expected = [("-34.5", "2026-03-14T09:30:00"), ("", "")]
    assert (
        read_csv(metadata, "latitude_dd", "date_time") == expected == read_csv(events, "decimalLatitude", "eventDate")
    )
    assert read_csv(occurrences, "eventID", "scientificName", "occurrenceStatus", "organismQuantity") == [
        ("2026:S1", "Carangidae", "present", "1"),
        ("2026:S1", "Coris auricularis", "present", "3"),
        ("2026:S2", "Coris auricularis", "absent", "0"),
    ]


def test_exports_of_tracks_state_no_false_absence_and_keep_text(survey):
    survey.add_videos({"a.mp4": make_shoal(2), "b.mp4": None, "c.mp4": []}).count_fish(
        "deployment,path,site,end_s\n=A,a,@B,\nc,c,,60"
    )
    taxa = survey.write_file("taxa.csv", "class,scientific name\nray,Batoidea")

    result = CliRunner().invoke(
        app, ["export", "darwin-core", str(survey.results_directory), "--out", str(survey.directory), "--taxa", taxa]
    )

    assert read_csv(survey.directory / "event.csv", "eventID", "locality") == [("'=A", "'@B"), ("c", "")]
    columns = ("scientificName", "verbatimIdentification", "occurrenceStatus", "identificationVerificationStatus")
    assert read_csv(survey.directory / "occurrence.csv", *columns) == [
        ("", "fish", "present", "PredictedByMachine"),
        ("Batoidea", "ray", "absent", "PredictedByMachine"),
    ]
    assert "3 deployment(s) have no date" in result.stderr
    assert "1 class(es) have no taxon; --taxa gives them one: fish" in result.stderr
    metadata = fishray.export_globalarchive(survey.results_directory, survey.directory).files[1]
    assert read_csv(metadata, "successful_count") == [("Yes",), ("No",), ("No",)]
