"""`fishray classify` on a drawn campaign, and what the other commands make of its classes."""

import csv
import json
import logging
import shutil
from pathlib import Path

import pyarrow as pa
import pytest
from typer.testing import CliRunner

import fishray
from fishray.classification.class_list import ClassList, add_class, rename_class
from fishray.cli.main import app
from fishray.errors import FishrayError, UsageError
from fishray.pipeline.refresh import refresh_counts
from fishray.results.labels import write_imported
from fishray.results.store import Results
from fishray.results.videos import read_videos
from fishray.reviewing.species_session import SpeciesSession
from fishray.schemas import SCHEMAS
from fishray.storage.location import Location
from tests.support.archives import get_file_mtimes, use_serial_executor
from tests.support.s3 import upload_directory
from tests.support.species_results import ANTHIAS, COLOUR, SERGEANT, SNAPPER, read_max_ns, read_track_classes
from tests.support.tracked_results import query_rows

NO_LIMITS = {"classify.min_familiarity": 0, "classify.min_probability": 0.4}  # The drawn campaign has few examples.


@pytest.fixture
def classified(species_campaign, embedded_results):
    directory = species_campaign.directory
    options = {"examples": directory / "examples", "classes": directory / "taxa.csv", "overrides": NO_LIMITS}
    fishray.classify(embedded_results, **options)
    return embedded_results


def test_embedding_alone_changes_no_count(species_campaign, embedded_results):
    sql = "FROM counts ORDER BY deployment"
    assert query_rows(embedded_results, sql) == query_rows(species_campaign.directory / "results", sql)
    summary = fishray.classify(embedded_results)
    assert (summary.is_trained, summary.embedded_crop_count, summary.unnamed_track_count) == (False, 0, 17)


def test_examples_give_every_table_and_export_its_species(species_campaign, classified, tmp_path):
    expected = species_campaign.compute_max_ns()
    assert read_max_ns(classified) == expected
    assert read_track_classes(classified, "north") == species_campaign.get_species("north")
    for table, measure in (("time_bins", "max_n"), ("frame_counts", "count"), ("groups", "max_n")):
        rows = query_rows(classified, f"SELECT deployment, class_name, max({measure}) FROM {table} GROUP BY ALL")
        assert {row[:2]: row[2] for row in rows if row[2]} == {key: value for key, value in expected.items() if value}
    boxes = query_rows(
        classified, "SELECT DISTINCT track_id, class_name FROM counted_tracks WHERE sequence_id = 'south'"
    )
    assert dict(boxes) == species_campaign.get_species("south")
    fishray.export_coco(classified, tmp_path / "coco", images=False)
    categories = json.loads(next((tmp_path / "coco").rglob("*.json")).read_text())["categories"]
    assert {category["name"] for category in categories} >= {ANTHIAS, SERGEANT, SNAPPER}
    fishray.export_darwin_core(classified, tmp_path / "archive")
    occurrences = csv.DictReader((tmp_path / "archive/occurrence.csv").read_text("utf-8-sig").splitlines())
    statuses = {(row["eventID"], row["scientificName"]): row["occurrenceStatus"] for row in occurrences}
    assert (statuses["north", "Lutjanus kasmira"], statuses["south", "Lutjanus kasmira"]) == ("present", "absent")


def test_total_equals_the_counts_without_species(species_campaign, classified):
    sql = "SELECT deployment, max_n, max_n_frame, mean_count, track_count FROM {} ORDER BY deployment"
    totals = query_rows(classified, sql.format("total_counts"))
    assert totals == query_rows(species_campaign.directory / "results", sql.format("counts"))


def test_a_sheets_generic_class_includes_the_named_tracks(classified, tmp_path):
    ((total,),) = query_rows(classified, "SELECT max_n FROM total_counts WHERE deployment = 'north'")
    (sheet := tmp_path / "groups.csv").write_text(
        f"deployment,start,end,class,count\nnorth,0:00:00,0:10:00,fish,{total}"
    )
    fishray.track(classified, overrides={"count.segments": str(sheet)})

    rows = query_rows(classified, "SELECT class_name, max_n FROM groups WHERE deployment = 'north'")
    assert total > 1
    assert rows == [("fish", total)]
    assert [group.max_n for group in fishray.evaluate(classified, groups=sheet).groups.groups] == [total]


def test_classification_on_s3_gives_the_same_counts(species_campaign, embedded_results, s3_bucket):
    directory, results = species_campaign.directory, upload_directory(embedded_results, f"{s3_bucket}/results")
    examples = upload_directory(directory / "examples", f"{s3_bucket}/examples")
    Location(results).delete_children([f"_species/crops/{name}" for name in list_crop_files(embedded_results)[:1]])

    summary = fishray.classify(results, examples=examples, classes=directory / "taxa.csv", overrides=NO_LIMITS)

    assert summary.embedded_crop_count > 0
    assert read_max_ns(results) == species_campaign.compute_max_ns()


def list_crop_files(results):
    return sorted(Location.from_path(results / "_species/crops").list_files_recursively())


def test_species_is_unknown_where_an_unnamed_track_could_be_it(species_campaign, embedded_results, tmp_path):
    species_campaign.name_tracks(embedded_results, "north", [1])
    sql = f"SELECT deployment, max_n, unnamed_track_count FROM counts WHERE class_name = '{ANTHIAS}' ORDER BY ALL"
    assert query_rows(embedded_results, sql) == [("north", 1, 8), ("sand", 0, 0), ("south", None, 8)]
    assert query_rows(embedded_results, sql.replace("counts", "time_bins")) == query_rows(embedded_results, sql)
    assert any("unnamed tracks" in gap for gap in fishray.export_globalarchive(embedded_results, tmp_path / "out").gaps)

    SpeciesSession(Results(embedded_results)).name_tracks([("south", track) for track in range(1, 9)], SERGEANT)
    assert query_rows(embedded_results, sql)[2] == ("south", 0, 0)


def test_track_named_to_genus_leaves_only_that_genus_unknown(embedded_results, tmp_path):
    (tmp_path / "taxa.csv").write_text(
        "family,genus,species\nLabridae,Coris,julis\nLabridae,Coris,\nSparidae,Boops,boops"
    )
    fishray.classify(embedded_results, classes=tmp_path / "taxa.csv")
    SpeciesSession(Results(embedded_results)).name_tracks([("south", track) for track in range(1, 9)], "coris")
    max_ns = read_max_ns(embedded_results)
    assert (max_ns["south", "Coris julis"], max_ns["south", "Boops boops"]) == (None, 0)
    assert max_ns["south", "Coris"] > 1


def test_a_persons_name_wins_and_survives_retracking_without_new_crops(species_campaign, classified):
    SpeciesSession(Results(classified)).name_tracks([("south", 1)], "snapper")
    sql = "SELECT class_name, probability FROM track_classes WHERE source = 'review'"
    assert query_rows(classified, sql) == [(SNAPPER, 1.0)]
    expected, crop_files = read_max_ns(classified), get_file_mtimes(classified / "_species/crops")
    assert expected["south", SNAPPER] == 1
    fishray.track(classified, tracker="linked")
    assert read_max_ns(classified) == expected
    assert query_rows(classified, sql) == [(SNAPPER, 1.0)]
    assert get_file_mtimes(classified / "_species/crops") == crop_files


def test_names_from_review_teach_and_are_validated_by_deployment(species_campaign, embedded_results):
    species_campaign.name_tracks(embedded_results, "north", range(1, 7))
    species_campaign.name_tracks(embedded_results, "south", range(1, 5))
    summary = fishray.classify(embedded_results, overrides=NO_LIMITS)
    assert read_max_ns(embedded_results) == species_campaign.compute_max_ns()
    assert summary.reviewed_track_counts == {ANTHIAS: 4, SERGEANT: 4, SNAPPER: 2}
    assert summary.split_by == "deployment"
    # No fold that tests the snappers of north can have learnt them, because south has none.
    assert [(score.deployment_count, score.recall > 0) for score in summary.scores] == [
        (2, True),
        (2, True),
        (1, False),
    ]
    assert {confusion.true_class for confusion in summary.confusions} >= {SNAPPER}


def test_imported_points_and_boxes_that_fall_on_one_track_teach(species_campaign, embedded_results):
    results, species = Results(embedded_results), species_campaign.get_species("north")
    fishray.classify(embedded_results, classes=species_campaign.directory / "taxa.csv")
    taxa, labels = ClassList.from_results(results).taxa, []
    for box in species_campaign.truth["north"][::7]:
        x1, y1, x2, y2 = box.corners
        corners = box.corners if box.track_id % 2 else ((x1 + x2) / 2, (y1 + y2) / 2) * 2
        labels.append(
            {"sequence_id": "north", "video_id": "north.mp4", "frame": box.frame, "sequence_time_s": box.frame / 5}
            | {"class_name": taxa[box.class_name].class_name, "count": 1, "ignore": False, "interpolated": False}
            | dict(zip(("x1", "y1", "x2", "y2"), corners, strict=True))
        )
    labels.append(labels[0] | {"class_name": "Gadidae Gadus morhua", "x1": 0, "y1": 0, "x2": 0, "y2": 0})
    write_imported(results, "north.mp4", pa.Table.from_pylist(labels, SCHEMAS["labels"]), None, {})
    summary = fishray.classify(embedded_results, overrides=NO_LIMITS)
    assert {score.class_name: score.example_count for score in summary.scores} == dict.fromkeys(species.values(), 3)
    assert summary.split_by == "track"
    assert read_track_classes(embedded_results, "north") == species


def test_deleted_tracks_teach_what_is_no_animal(species_campaign, embedded_results, tmp_path):
    """The snappers stand in for a false positive. The remaining one leaves the counts unless a reviewer accepts it."""
    examples = shutil.copytree(species_campaign.directory / "examples", tmp_path / "examples")
    (examples / SNAPPER).rename(examples / "not_an_animal")
    session = SpeciesSession(Results(embedded_results))
    session.name_tracks([("north", 3), ("north", 6)], None)
    summary = fishray.classify(embedded_results, examples=examples, overrides=NO_LIMITS)
    assert {score.class_name: score.example_count for score in summary.scores}["not an animal"] == 12
    assert read_track_classes(embedded_results, "north")[9] == "not an animal"
    sql = "SELECT track_count FROM total_counts WHERE deployment = 'north'"
    assert query_rows(embedded_results, sql) == [(6,)]
    assert query_rows(embedded_results, "FROM counted_tracks WHERE sequence_id = 'north' AND track_id = 9") == []

    SpeciesSession(Results(embedded_results)).name_tracks([("north", 9)], "fish")
    assert query_rows(embedded_results, sql) == [(7,)]
    assert read_track_classes(embedded_results, "north")[9] is None


def test_species_without_examples_stays_unnamed(species_campaign, embedded_results, tmp_path):
    examples = shutil.copytree(species_campaign.directory / "examples", tmp_path / "examples")
    shutil.rmtree(examples / SNAPPER)
    fishray.classify(embedded_results, examples=examples, classes=species_campaign.directory / "taxa.csv")
    classes = read_track_classes(embedded_results, "north")
    assert [classes[track] for track in (3, 6, 9)] == [None] * 3
    assert read_max_ns(embedded_results)["north", SNAPPER] is None


def test_rename_and_merge_reach_the_counts_without_training(species_campaign, classified):
    rename_class(Results(classified), "snapper", "Bluestripe")
    assert read_max_ns(classified)["north", "Bluestripe"] == species_campaign.compute_max_ns()["north", SNAPPER]
    rename_class(Results(classified), SERGEANT, "anthias")
    assert set(read_track_classes(classified, "south").values()) == {ANTHIAS}
    assert {name for _, name in read_max_ns(classified)} == {ANTHIAS, "Bluestripe"}
    add_class(Results(classified), "Typo")
    with pytest.raises(UsageError, match="'sergeant' has named tracks or examples"):
        fishray.classify(classified, remove=["sergeant"])
    summary = fishray.classify(classified, remove=["typo"])
    assert [(score.class_name, score.example_count) for score in summary.scores] == [(ANTHIAS, 20), ("Bluestripe", 10)]
    assert ClassList.from_results(Results(classified)).names == [ANTHIAS, "Bluestripe"]


def test_saved_classifier_names_another_campaign(species_campaign, classified, tmp_path):
    fishray.classify(classified, save=(file := tmp_path / "reef.safetensors"))
    other = shutil.copytree(species_campaign.directory / "results", tmp_path / "other")
    fishray.classify(other, classifier=file, overrides=NO_LIMITS)
    assert read_max_ns(other) == species_campaign.compute_max_ns()
    assert ClassList.from_results(Results(other)) == ClassList.from_results(Results(classified))
    assert not fishray.classify(other, classifier="").is_trained
    assert set(read_track_classes(other, "north").values()) == {None}
    file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with pytest.raises(FishrayError, match=r"reef\.safetensors: is damaged"):
        fishray.classify(other, classifier=file)


def test_repeated_call_rewrites_no_table_and_damage_is_repaired(classified):
    expected, mtimes = read_max_ns(classified), get_file_mtimes(classified)
    fishray.classify(classified)
    assert get_file_mtimes(classified) == mtimes
    Results(classified).get_file("track_classes", "north").delete()
    Results(classified).get_file("total_counts").write(b"damaged")
    assert len(read_track_classes(classified, "north")) == 9
    assert len(query_rows(classified, "FROM total_counts")) == 3
    next((classified / "_species/crops").rglob("*.parquet")).write_bytes(b"damaged")
    summary = fishray.classify(classified)
    assert (summary.embedded_crop_count > 0, summary.errors) == (True, [])
    assert read_max_ns(classified) == expected


def test_deleting_the_species_directory_restores_the_plain_counts(species_campaign, classified):
    shutil.rmtree(classified / "species")
    refresh_counts(Results(classified), read_videos(Results(classified)))
    for sql in ("FROM counts", "FROM total_counts", "FROM track_classes"):
        assert query_rows(classified, sql) == query_rows(species_campaign.directory / "results", sql)


def test_unreadable_video_leaves_its_tracks_unnamed_until_it_returns(species_campaign, tmp_path, caplog):
    results = shutil.copytree(species_campaign.directory / "results", tmp_path / "results")
    video = species_campaign.directory / "videos/south.mp4"
    video.rename(tmp_path / "south.mp4")
    try:
        with caplog.at_level(logging.WARNING, "fishray"):
            fishray.classify(results, examples=species_campaign.directory / "examples", overrides=COLOUR | NO_LIMITS)
    finally:
        Path(tmp_path / "south.mp4").rename(video)
    assert "south.mp4: the video cannot be read" in caplog.text
    assert {max_n for (name, _), max_n in read_max_ns(results).items() if name == "south"} == {None}
    fishray.classify(results)
    assert read_max_ns(results) == species_campaign.compute_max_ns()


def test_nightly_run_classifies_new_videos(species_campaign, tmp_path, monkeypatch):
    use_serial_executor(monkeypatch)
    videos, results = tmp_path / "videos", tmp_path / "results"
    videos.mkdir()
    shutil.copy(species_campaign.directory / "videos/sand.mp4", videos)
    fishray.run(videos, results, "starter", overrides={"detect.fps": 2, "detect.image_size": 480})
    fishray.classify(results, examples=species_campaign.directory / "examples", overrides=COLOUR | NO_LIMITS)
    shutil.copy(species_campaign.directory / "videos/south.mp4", videos)
    assert fishray.run(None, results).exit_status == 0
    assert {ANTHIAS, SERGEANT} <= set(read_track_classes(results, "south").values())
    fishray.run(None, tmp_path / "copy", from_results=results)
    assert read_max_ns(tmp_path / "copy") == read_max_ns(results)


def test_actors_store_the_same_crops_as_this_process(species_campaign, embedded_results, tmp_path, ray_cluster):
    results = shutil.copytree(species_campaign.directory / "results", tmp_path / "on-actors")
    fishray.classify(results, overrides=COLOUR | {"cluster.min_work_s": 0.5})
    contents = [
        {file.name: file.read_bytes() for file in each.glob("_species/crops/*/*")}
        for each in (results, embedded_results)
    ]
    assert contents[0] == contents[1] != {}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["loose.png"], "one subdirectory of images per class"),
        (["fish/a.png"], "'fish' is the class of unnamed tracks"),
        (["Cod/a.png"], r"Cod/a\.png: not a readable image"),
    ],
)
def test_bad_examples_are_rejected_before_anything_changes(embedded_results, tmp_path, files, message):
    for name in files:
        (tmp_path / "examples" / name).parent.mkdir(parents=True)
        (tmp_path / "examples" / name).write_bytes(b"text")
    with pytest.raises(FishrayError, match=message):
        fishray.classify(embedded_results, examples=tmp_path / "examples")
    assert [file.name for file in (embedded_results / "species").iterdir()] == ["backbone.json"]


def test_command_prints_scores_or_json(species_campaign, embedded_results):
    arguments = ["classify", str(embedded_results), "--examples", str(species_campaign.directory / "examples")]
    output = CliRunner().invoke(app, [*arguments, "--rename", "snapper=[red]Snapper"]).output
    assert "[red]Snapper" in output
    assert "cross-validated" in output
    summary = json.loads(CliRunner().invoke(app, ["classify", str(embedded_results), "--json"]).stdout)
    assert [score["example_count"] for score in summary["scores"]] == [10, 10, 10]
