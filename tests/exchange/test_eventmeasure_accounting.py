"""Each row and file of an EventMeasure export is used or reported, and the archive exports list what they lack."""

import random
import re

import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError
from fishray.formats.eventmeasure import read_campaign
from fishray.results.videos import read_videos, write_videos
from tests.exchange.test_eventmeasure import EXPECTED, FILES, JACK, MEASURES, WRASSE, import_campaign, read_csv
from tests.support.detection_results import DetectionFixture, make_shoal
from tests.support.mot_files import write_files

COD = "Gadidae Gadus morhua"
POINTS, PERIODS, MOVIES = (FILES[f"c_{name}.txt"] for name in ("Points", "Period", "MovieSeq"))
POINTS_HEADER = POINTS.partition("\n")[0] + "\n"
STEREO_HEADER = "OpCode,ImagePtPair,FilenameLeft,FrameLeft,FilenameRight,FrameRight,Time,Family,Genus,Species,Number\n"
COD_ROW = "S1,0,L1.MP4,60,R1.MP4,62,0.1,Gadidae,Gadus,morhua,4\n"
TRANSECTS = PERIODS + "S1,02,L1.MP4,0,0,L1.MP4,20,0.0333,1\n"
OBIS_REQUIRED_TERMS = (
    *("eventDate", "decimalLongitude", "decimalLatitude", "scientificName", "scientificNameID"),
    *("occurrenceStatus", "basisOfRecord"),
)


@pytest.fixture
def survey(tmp_path):
    return DetectionFixture(tmp_path)


def read_max_n(survey, deployment):
    return dict(survey.read_rows("counts", "class_name", "max_n", deployment=deployment))


def assert_reported(messages, pattern):
    assert any(re.search(pattern, message) for message in messages), messages


@pytest.mark.parametrize("points", [POINTS_HEADER, None])
@pytest.mark.parametrize("movies", [MOVIES, None])
@pytest.mark.parametrize("name", ["c_3DPoints.txt", "c_Lengths.txt"])
def test_measurements_are_counted_without_points(survey, name, points, movies):
    changes = {"c_3DPoints.txt": None, name: STEREO_HEADER + COD_ROW, "c_Points.txt": points, "c_MovieSeq.txt": movies}

    imported = import_campaign(survey, changes)

    assert survey.read_rows("counts", "class_name", "max_n", "complete", deployment="S1") == [(COD, 4, True)]
    assert_reported(imported.warnings, "counted from 3DPoints or Lengths.*: S1")


def test_lengths_and_3d_points_are_summed_but_not_added_to_points(survey):
    lengths = STEREO_HEADER + COD_ROW + "S1,1,L2.MP4,30,R1.MP4,9,0.216667,Labridae,Coris,auricularis,1\n"
    points_3d = STEREO_HEADER + COD_ROW.replace("S1,0", "S1,2")

    imported = import_campaign(survey, {"c_Lengths.txt": lengths, "c_3DPoints.txt": points_3d})

    assert read_max_n(survey, "S1") == {COD: 8, WRASSE: 3, JACK: 1}
    assert imported.left_out["are measurements of a taxon that Points counts"] == 1
    assert imported.points + sum(imported.left_out.values()) == 6 + 3


@pytest.mark.parametrize("points", [POINTS_HEADER, re.sub(r"(?m),\d$", ",", POINTS)])
def test_an_export_without_countable_rows_is_an_error(survey, points):
    with pytest.raises(FishrayError, match="no row of Points, 3DPoints or Lengths has a Number"):
        import_campaign(survey, {"c_Points.txt": points})
    assert not survey.results_directory.exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"c_Points.txt": POINTS + "S2,L1.MP4,6,0.01,5,6,Gadidae,Gadus,morhua,\n"}, "no point with a Number"),
        (
            {
                "c_Points.txt": POINTS + "S2,R1.MP4,6,0.01,5,6,Gadidae,Gadus,morhua,2\n",
                "c_MovieSeq.txt": MOVIES + "S2,1,R1.MP4,100,10\n",
            },
            "counted camera",
        ),
        (
            {
                "c_Points.txt": POINTS + "S2,L1.MP4,6,0.01,5,6,Gadidae,Gadus,morhua,2\n",
                "c_Period.txt": PERIODS.partition("S2")[0],
            },
            "no period",
        ),
        ({"c_Metadata.csv": "opcode,successful_count\nS2,No\n"}, "successful_count is No"),
    ],
)
def test_a_sample_without_usable_annotations_is_not_zero(survey, changes, cause):
    imported = import_campaign(survey, changes)

    assert set(read_max_n(survey, "S2").values()) == {None}
    assert read_max_n(survey, "S1")[WRASSE] == 3
    assert_reported(imported.warnings, f"{cause}.*counts are NULL: S2")


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({}, r"c_3DPoints\.txt is not used: it is empty"),
        ({}, "period without points, and count as 0.*: S2"),
        ({}, "have no Metadata row: S2"),
        ({"c_ImagePtPair.txt": "x", "S1.EMObs": "x"}, r"2 file\(s\) are not used.*: S1.EMObs, c_ImagePtPair.txt"),
        ({"d_Period.txt": PERIODS}, r"d_Period\.txt is not used: its name has a different prefix"),
        ({"c_Period.tsv": PERIODS}, r"c_Period\.txt is not used: c_Period\.tsv is read"),
        ({"c_MovieSeq.txt": MOVIES + "S3,0,L1.MP4,100,10\n"}, "'S3' is not imported"),
        ({"c_Period.txt": PERIODS.partition("S1")[0]}, "has no rows, so all of the video is counted"),
        ({"c_Period.txt": PERIODS.replace("0.165,1", "0.165,0")}, "row 3: the period has no end"),
        ({"c_Metadata.csv": "sample,site\nS1,a\nS9,b\n"}, r"Metadata\.csv, row 3 is not used: 'S9' matches no sample"),
        ({"c_Metadata.csv": "sample,End time\nS1,7\n"}, "Metadata column.* not used.*: end_time"),
        ({"c_Points.txt": POINTS + "S1,L1.MP4,60,0.1,5,6,Gadidae,Gadus,morhua,\n"}, f"are 0 although.*{COD} in S1"),
    ],
)
def test_unused_input_is_reported(survey, changes, warning):
    assert_reported(import_campaign(survey, changes).warnings, warning)


def test_the_command_prints_the_warnings_and_ignores_hidden_files(survey):
    directory = write_files(survey.directory / "campaign", FILES | {"._c_Points.txt": "\0"})

    result = CliRunner().invoke(app, ["import", "eventmeasure", str(directory), "--out", str(survey.results_directory)])

    assert result.exit_code == 0
    assert "warning: c_3DPoints.txt is not used" in result.stderr


def test_concatenated_exports_and_opcode_case_do_not_change_counts(survey):
    header, *rows = POINTS.replace("S1", "s1").splitlines()
    indexed = [f"{index},{row}" for index, row in enumerate(rows)]

    imported = import_campaign(survey, {"c_Points.txt": "\n".join([f"PointIndex,{header}", *indexed] * 2)})

    assert read_max_n(survey, "s1") == {WRASSE: 3, JACK: 1}
    assert imported.left_out["repeat an earlier row"] == 6


def test_missing_metadata_values_are_null(survey):
    import_campaign(survey, {"c_Metadata.csv": "Sample,Site,Depth,Status\nS1,NA,NA,N/A\nS2,Bay,7,Fished\n"})
    assert survey.read_rows("deployments", "site", "depth_m", "status") == [(None, None, None), ("Bay", 7, "Fished")]


@pytest.mark.parametrize(
    "metadata",
    [
        "opcode,period,site\nS1,02,a\nS1,1,b\nS2,1,c\n",
        "opcode,period,site\nS1,2,a\nS1,1,b\nS2,Seabed,c\n",
        "sample,period,site\nS1,02,a\nS1,1,b\nS2,1,c\n",
        "sample,site\nS1-02,a\nS1-1,b\nS2-1,c\n",
        "sample,site\nS1_02,a\ns1.1,b\ns02,c\n",
        "sample,opcode,period,site\nx,S1,02,a\ny,S1,1,b\nz,S2,NA,c\n",
    ],
)
def test_metadata_is_matched_by_the_keys_that_campaigns_use(survey, metadata):
    import_campaign(survey, {"c_Period.txt": TRANSECTS, "c_Metadata.csv": metadata})
    assert set(survey.read_rows("deployments", "deployment", "site")) == {("S1_02", "a"), ("S1_1", "b"), ("S2", "c")}


def test_an_inexact_or_unknown_key_does_not_replace_another_row(survey):
    metadata = "opcode,period,site\nS1,9,wrong\nS1,1,a\nS02,,wrong\nS2,,b\n"

    imported = import_campaign(survey, {"c_Period.txt": TRANSECTS, "c_Metadata.csv": metadata})

    assert set(survey.read_rows("deployments", "deployment", "site")) == {("S1_02", None), ("S1_1", "a"), ("S2", "b")}
    assert_reported(imported.warnings, "row 2 is not used: 'S1_9'")
    assert_reported(imported.warnings, "row 4 is not used: 'S02'")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"c_MovieSeq.txt": MOVIES.replace(",10\n", ",25\n")}, r"at 25 fps, frame 10 .*Period\.txt, row 2"),
        ({"c_MovieSeq.txt": MOVIES + "S1,0,L1.MP4,90,10\n"}, "an earlier row gives it 100 frames"),
        ({"c_Metadata.csv": "sample,depth\nS1,4\nS1,5\n"}, r"(?=.*\b2\b)(?=.*\b3\b).*Metadata\.csv"),
        (
            {"c_Period.txt": TRANSECTS.replace("S2", "S1_1"), "c_MovieSeq.txt": MOVIES.replace("S2", "S1_1")},
            "both give the deployment 'S1_1'",
        ),
    ],
)
def test_contradictory_rows_are_an_error(survey, changes, cause):
    with pytest.raises(FishrayError, match=cause):
        import_campaign(survey, changes)
    assert not list(survey.directory.rglob("*.parquet"))


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [("fps", 25, "has 25 fps, but"), ("frames_expected", 20, "has only 20 frames"), ("width", 4, "is outside the 4 x")],
)
def test_a_video_that_contradicts_the_export_is_an_error(survey, attribute, value, cause):
    (video,) = read_videos(survey.add_videos({"S1/L1.MP4": make_shoal(1)}).results)
    setattr(video, attribute, value)
    write_videos(survey.results, [video], {})
    with pytest.raises(FishrayError, match=cause):
        import_campaign(survey)


def test_mutated_tables_are_accounted_for_or_rejected(tmp_path):
    generator = random.Random(0)
    values = ["", "NA", "0", "-1", "1e308", "1e-308", "999999999", "0.5", "x", '"', "S2", "R1.MP4", "L2.MP4", "\0", "é"]
    files = FILES | {"c_3DPoints.txt": STEREO_HEADER + COD_ROW}
    accepted_count = 0
    for index in range(300):
        tables = {name: [line.split(",") for line in text.splitlines()] for name, text in files.items()}
        if generator.random() < 0.5:
            del tables["c_MovieSeq.txt"]
        for _ in range(generator.randint(1, 3)):
            row = generator.choice(generator.choice(list(tables.values())))
            if generator.random() < 0.1:
                del row[generator.randint(1, len(row)) :]
            else:
                row[generator.randrange(len(row))] = generator.choice(values)
        texts = {name: "\n".join(map("\t".join, rows)) for name, rows in tables.items()}
        directory = write_files(tmp_path / str(index), texts)
        try:
            campaign = read_campaign(str(directory))
        except FishrayError as error:
            assert str(directory) in str(error)
            continue
        accepted_count += 1
        assert sum(len(sample.points) for sample in campaign.samples.values()) + campaign.left_out.total() == 7
    assert 30 < accepted_count < 270


def test_darwin_core_lists_the_required_terms_that_are_empty(survey):
    import_campaign(survey, {"c_Points.txt": POINTS + "S1,L1.MP4,60,0.1,5,6,SUS,SUS,SUS,1\n"})

    gaps = fishray.export_darwin_core(survey.results_directory, survey.directory).gaps

    assert_reported(gaps, r"^1 occurrence\(s\) have no scientificName,.*: SUS SUS SUS$")
    assert_reported(gaps, rf"^4 occurrence\(s\) have no scientificNameID,.* 3 class\(es\): .*{WRASSE}")
    assert_reported(gaps, "have no depth: S2")


def test_darwin_core_has_every_required_term_when_the_sheets_do(survey):
    metadata = "sample,latitude,longitude,date,depth\nS1,-34,115,2026-03-14,4\nS2,-35,115,2026-03-15,5\n"
    points = POINTS + "S1,L1.MP4,60,0.1,5,6,Carangidae,,sp2,1\n"
    import_campaign(survey, {"c_Metadata.csv": metadata, "c_Points.txt": points})
    rows = [f"{WRASSE},,urn:test:1", f"{JACK},Carangidae,urn:test:2", "Carangidae ? sp2,Carangidae,urn:test:2"]
    taxa = survey.write_file("taxa.csv", "\n".join(["class,scientific_name,scientific_name_id", *rows, "wrase,x,"]))

    exported = fishray.export_darwin_core(survey.results_directory, survey.directory, taxa=taxa)

    assert exported.gaps == ["1 row(s) of --taxa match no class: wrase"]
    assert all(map(all, read_csv(exported.files[1], *OBIS_REQUIRED_TERMS)))
    assert read_csv(exported.files[1], "family", "occurrenceStatus") == [
        *[("Carangidae", "present")] * 2,
        ("Labridae", "present"),
        ("Labridae", "absent"),
    ]


def test_an_unsuccessful_sample_states_no_absence(survey):
    import_campaign(survey)
    survey.count_fish("sample,successful_count\nS2,N")
    assert survey.read_rows("counts", *MEASURES) == EXPECTED

    occurrences = fishray.export_darwin_core(survey.results_directory, survey.directory).files[1]

    assert set(read_csv(occurrences, "occurrenceStatus")) == {("present",)}


def test_globalarchive_fills_what_is_known_and_lists_the_rest(survey):
    metadata = "sample,date_time,status,Observer,successful_length\nS1,2026-03-14T09:30:00+08:00,Fished,AB,yes\n"
    import_campaign(survey, {"c_Metadata.csv": metadata + "S2,2026-03-14 10:30,,,\n"})

    exported = fishray.export_globalarchive(survey.results_directory, survey.directory)

    assert read_csv(exported.files[1], "observer_count", "successful_length") == [("AB", "Yes"), ("", "No")]
    for gap in ("depth: S1, S2", "observer_length: S1", "status: S2", "observer_count: S2", "UTC offset: S2"):
        assert_reported(exported.gaps, f"have no .*{gap}$")


def test_globalarchive_names_the_model_as_the_observer_of_tracks(survey):
    survey.add_videos({"a.mp4": make_shoal(2)}).count_fish()
    metadata = fishray.export_globalarchive(survey.results_directory, survey.directory).files[1]
    assert read_csv(metadata, "observer_count") == [("fishray, model starter",)]


def test_globalarchive_transects_have_one_key_in_both_files(survey):
    import_campaign(survey, {"c_Period.txt": TRANSECTS})

    counts, metadata = fishray.export_globalarchive(survey.results_directory, survey.directory).files

    assert set(read_csv(counts, "Sample")) < set(read_csv(metadata, "sample"))
    with pytest.raises(KeyError, match="opcode"):
        read_csv(metadata, "opcode")
