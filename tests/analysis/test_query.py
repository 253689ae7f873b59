import csv
import io
import json
import re
import shutil
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import fishray
from fishray.cli.main import app
from fishray.errors import FishrayError, UsageError
from fishray.results.store import Results
from fishray.schemas import SCHEMAS
from tests.support import s3
from tests.support.tracked_results import BROKEN, EMPTY, FIRST, SECOND, query_rows, recount_results, write_survey

SHEET = f"deployment,file,site,depth\nNorth 1,reef,Bay,12\nNorth 2,{EMPTY},Bay,8\nO'Brien,{BROKEN},=1+1,5\n"
GUIDE = Path(__file__).parents[2] / "docs" / "analysis.md"
GUIDE_QUERIES = re.findall(r"```sql\n(.*?)```", GUIDE.read_text(), re.DOTALL)
EXPECTED_ROWS = [
    [
        ("North 1", "Bay", 12, "cod", 2, 4),
        ("North 1", "Bay", 12, "ray", 1, 4),
        ("North 2", "Bay", 8, "cod", 0, 2),
        ("North 2", "Bay", 8, "ray", 0, 2),
    ],
    [("North 1", 2, 1), ("North 2", 0, 0)],
    [("O'Brien", BROKEN, "failed", "moov atom not found")],
    [("North 1", 2, 3), ("North 2", 0, 0), ("O'Brien", None, None)],
    [("Bay", "cod", 2, 0, 1, 1), ("Bay", "ray", 2, 0, 0.5, 0.5)],
    [
        ("North 1", "cod", SECOND, 18, 1, 28.25, 34, 48.1, 40.5),
        ("North 1", "cod", SECOND, 18, 2, 28.25, 42, 48.1, 48.5),
        ("North 1", "ray", FIRST, 36, 3, 46.25, 50, 66.1, 56.5),
    ],
    [("North 1", "cod", end_s, max_n) for end_s, max_n in enumerate([1, 1, 2, 2], 1)]
    + [("North 1", "ray", end_s, max_n) for end_s, max_n in enumerate([0, 1, 1, 1], 1)]
    + [("North 2", name, end_s, 0) for name in ("cod", "ray") for end_s in (1, 2)],
    [(step / 30, 1 + (step - 60 in {*range(18, 30), *range(42, 48)} - {24})) for step in range(120)],
    [("North 1", "cod", 2, 2.47), ("North 1", "ray", 1, 0)],
    [(EMPTY, 2, 0.1)],
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The path contains characters that are special in SQL, in globs and in Hive partitioning."""
    return recount_results(write_survey(tmp_path_factory.mktemp("survey") / "Bob's [1]" / "year=2026"), SHEET, bin_s=1)


def invoke_cli(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


@pytest.mark.parametrize(("sql", "expected"), list(zip(GUIDE_QUERIES, EXPECTED_ROWS, strict=True)), ids=range(1, 11))
def test_guide_queries(results, sql, expected):
    assert query_rows(results, sql) == [pytest.approx(row, abs=1e-5) for row in expected]


def test_guide_query_8_respects_the_window_and_fills_zeros(results, tmp_path):
    windowed = recount_results(
        shutil.copytree(results, tmp_path / "r"), "deployment,file,start_s,end_s\nNorth 1,reef,1,3\n"
    )
    counts = [count for _, count in query_rows(windowed, GUIDE_QUERIES[7].replace("'cod'", "'ray'"))]
    assert counts == [0] * 6 + [1] + [0] * 53


def test_every_table_has_a_typed_view_even_without_files(results):
    assert not (results / "labels").exists()
    assert query_rows(results, "SHOW TABLES") == [(name,) for name in sorted([*SCHEMAS, "counted_tracks"])]
    for name, schema in SCHEMAS.items():
        # DuckDB has no half floats.
        types = [
            pa.list_(pa.float32()) if data_type == pa.list_(pa.float16()) else data_type for data_type in schema.types
        ]
        assert fishray.query(results, f'FROM "{name}"').schema.types == types, name


def test_a_deployments_views_open_no_other_file(results, tmp_path):
    copy = shutil.copytree(results, tmp_path / "copy")
    Results(copy).get_file("frames", EMPTY).write(b"damaged")
    Results(copy).get_file("track_summaries", "broken").write(b"damaged")  # the first file, from which a view is made
    database = fishray.open(copy, deployments="North 1")
    assert database.sql("SELECT DISTINCT video_id FROM frames ORDER BY 1").fetchall() == [(FIRST,), (SECOND,)]
    assert database.sql("SELECT DISTINCT deployment FROM counts").fetchall() == [("North 1",)]
    with pytest.raises(FishrayError, match="sand_mp4"):
        fishray.query(copy, "SELECT sum(frame) FROM frames")
    assert len(fishray.query(copy, "FROM counts")) == 6


def test_names_are_not_interpreted_as_sql(results):
    assert fishray.query(results, "SELECT video_id FROM videos", deployments=["O'Brien"])[0].to_pylist() == [BROKEN]
    assert len(fishray.query(results, "FROM counts WHERE deployment = ?", ["O'Brien"])) == 2
    with pytest.raises(UsageError, match=r"no deployment 'north 1' \(the nearest is 'North 1'"):
        fishray.open(results, deployments=["north 1"])


def test_stray_copies_are_not_counted_twice(results, tmp_path):
    copy = shutil.copytree(results, tmp_path / "copy")
    file = Path(Results(copy).get_file("frames", EMPTY).url)
    shutil.copy(file, file.with_name(f"{file.stem} (conflicted copy).parquet"))
    file.with_name(f"._{file.name}").write_bytes(b"a resource fork")
    assert query_rows(copy, "SELECT count(*) FROM frames") == [(180,)]


def test_no_extension_is_ever_fetched(results):
    sql = "SELECT current_setting('autoinstall_known_extensions'), current_setting('autoload_known_extensions')"
    assert query_rows(results, sql) == [(False, False)]


@pytest.mark.parametrize("sql", ["SELEC 1", "FROM count", "SELECT maxn FROM counts", "FROM results"])
def test_invalid_sql_is_a_usage_error(results, sql):
    with pytest.raises(UsageError):
        fishray.query(results, sql)


def test_csv_keeps_text_as_text_and_null_apart_from_zero(results):
    sql = 'SELECT site, -depth_m AS "=d", max_n FROM counts JOIN deployments USING (deployment)'
    text = invoke_cli(
        "query", results, "-", "--format", "csv", input=f"{sql} WHERE class_name = 'cod' ORDER BY 2"
    ).stdout
    assert list(csv.reader(io.StringIO(text))) == [
        ["site", "'=d", "max_n"], ["Bay", "-12", "2"], ["Bay", "-8", "0"], ["'=1+1", "-5", ""],
    ]  # fmt: skip


def test_json_is_strict_and_loses_no_column(results):
    sql = "SELECT max(score) AS a, sum(track_id) AS a, 'nan'::DOUBLE AS b, DATE '2026-03-04' AS c FROM tracks"
    assert json.loads(invoke_cli("query", results, sql, "--format", "json").stdout) == [
        {"a": 0.9, "a_1": 159, "b": None, "c": "2026-03-04"}
    ]
    assert json.loads(invoke_cli("query", results, "FROM labels", "--format", "json").stdout) == []


def test_table_output_reports_truncation(results):
    lines = invoke_cli("query", results, "SELECT frame, chr(27) || '[2J' AS name FROM frames").stdout.splitlines()
    assert lines[2].split() == ["0", "?[2J"]
    assert len(lines) == 103
    assert "first 100 rows" in lines[-1]


def test_output_file_is_written_atomically(results, tmp_path):
    invoke_cli("query", results, "FROM frames", "--out", tmp_path / "output.parquet")
    failing_sql = "SELECT CASE WHEN range < 900000 THEN range ELSE error('too far') END FROM range(1000000)"
    with pytest.raises(FishrayError, match="too far"):
        invoke_cli("query", results, failing_sql, "--out", tmp_path / "output.parquet")
    assert [len(pq.read_table(file)) for file in tmp_path.iterdir()] == [180]


def test_output_cannot_replace_a_table(results):
    with pytest.raises(UsageError, match="choose another --out"):
        invoke_cli("query", results, "FROM counts LIMIT 1", "--out", results / "counts" / "counts.parquet")
    assert invoke_cli("query", results, "FROM counts", "--format", "parquet").exit_code == 2


def test_parquet_files_are_readable_by_other_libraries(results, tmp_path):
    tracks = shutil.copytree(results / "tracks", tmp_path / "tracks")
    assert len(duckdb.sql(f"FROM '{tracks}/*.parquet'")) == 139
    assert len(pl.scan_parquet(f"{tracks}/*.parquet").collect()) == 139
    assert len(pd.read_parquet(tracks)) == 139
    assert pyarrow.dataset.dataset(tracks).count_rows() == 139


def test_export_csv_writes_the_small_tables_and_others_on_request(results, tmp_path):
    names = {Path(file).stem for file in fishray.export_csv(results, tmp_path)}
    assert {"counts", "deployments", "videos", "time_bins"} <= names
    assert not names & {"detections", "labels"}
    assert pd.read_csv(tmp_path / "counts.csv")["max_n_track_ids"][0] == "[1, 2]"
    invoke_cli("export", "csv", results, "--out", tmp_path, "--table", "frames", "--deployment", "North 2")
    assert len(pd.read_csv(tmp_path / "frames.csv")) == 60
    with pytest.raises(UsageError, match="no table 'count'"):
        fishray.export_csv(results, tmp_path, tables=["count"])


def test_on_s3(results, s3_bucket, tmp_path):
    remote = s3.upload_directory(results, f"{s3_bucket}/survey [1]")
    assert query_rows(remote, GUIDE_QUERIES[5]) == query_rows(results, GUIDE_QUERIES[5])
    assert len(fishray.query(remote, "FROM frames", deployments=["North 2"])) == 60
    assert query_rows(
        remote, "SELECT count(*) FROM duckdb_extensions() WHERE loaded AND extension_name = 'httpfs'"
    ) == [(0,)]
    fishray.export_csv(remote, f"{s3_bucket}/csv", tables=["counts"])
    fishray.import_cvat(fishray.export_cvat(remote, f"{s3_bucket}/cvat")[0], remote)
    assert query_rows(remote, "SELECT count(*) FROM labels") == [(61,)]
    assert fishray.report(remote) == f"{remote}/report.html"
    assert len(pd.read_csv(s3.download_directory(f"{s3_bucket}/csv", tmp_path) / "counts.csv")) == 6


def test_sites_and_dates_select_deployments_without_opening_the_others(tmp_path):
    sheet = f"deployment,file,site,date\nA,reef,Bay,2026-03-01\nB,{EMPTY},Cape,2026-03-09\nC,{BROKEN},Bay,\n"
    results = recount_results(write_survey(tmp_path), sheet)

    def list_names(**filters):
        return fishray.query(results, "SELECT DISTINCT deployment FROM counts ORDER BY 1", **filters)[0].to_pylist()

    assert list_names(sites="Bay") == ["A", "C"]
    assert (
        list_names(dates="2026-03-01..2026-03-09") == list_names(dates=["..2026-03-01", "2026-03-02.."]) == ["A", "B"]
    )
    assert list_names(sites=["Bay"], dates=["2026-03-01"]) == ["A"]
    errors = {"has no site 'bay'; it has Bay, Cape": {"sites": "bay"}, "not '1/3/2026'": {"dates": "1/3/2026"}}
    errors["no deployment matches B and Bay"] = {"deployments": "B", "sites": "Bay"}
    for message, filters in errors.items():
        with pytest.raises(UsageError, match=message):
            list_names(**filters)
    file = Results(results).get_file("frames", FIRST)
    file.write(bytes(len(file.read())))
    assert fishray.open(results, sites="Cape").sql("SELECT count(*) FROM frames").fetchall() == [(60,)]
    arguments = [
        "query",
        str(results),
        "SELECT DISTINCT video_id FROM frames",
        "--date",
        "2026-03-09",
        "--format",
        "csv",
    ]
    assert CliRunner().invoke(app, arguments).stdout.replace('"', "").split() == ["video_id", EMPTY]
