import json

import pytest
from typer.testing import CliRunner

from fishray.cli.main import app
from tests.support.mot_files import format_mot_rows, write_files, write_sequence


def fishray(*arguments):
    outcome = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert outcome.exit_code == 0, outcome.output
    return outcome


def table_rows(text, name):
    return [line.split()[1:] for line in text.splitlines() if line.split()[:1] == [name]]


@pytest.fixture
def results(tmp_path):
    """The imported tracks are the truth, one frame late."""
    tracks = write_files(tmp_path / "theirs", {"reef.txt": format_mot_rows(delay=1)})
    fishray("import", "mot", write_sequence(tmp_path / "reef"), "--out", tmp_path / "results", "--tracks", tracks)
    return tmp_path / "results"


def test_json_stays_clean_of_warnings(results):
    outcome = fishray("evaluate", results, "--json")
    assert json.loads(outcome.stdout)["trackers"][0]["pooled"]["MOTA"] == pytest.approx(100 * 56 / 60)
    assert "reef: the tracks fit the labels better 1 frame(s) earlier" in outcome.stderr


def test_the_table_has_each_sequence_and_the_pool(results):
    text = fishray("evaluate", results).stdout
    assert table_rows(text, "reef") == table_rows(text, "Pooled")
    assert table_rows(text, "reef")[0][3:] == ["93.333", "96.667", "0", "0"]


def test_trackers_side_by_side_end_with_the_increase(results):
    text = fishray("evaluate", results, "--tracker", "stored", "--tracker", "botsort").stdout
    assert table_rows(text, "Tracker")[0] == ["HOTA", "DetA", "AssA", "MOTA", "IDF1", "IDSW", "Frag", "FPS"]
    assert table_rows(text, "Increase")[0][3:5] == ["+6.667", "+3.333"]


def test_export_writes_a_file_per_sequence(results, tmp_path):
    fishray("export", "mot", results, "--out", tmp_path / "exported")
    assert (tmp_path / "exported" / "reef.txt").read_text().startswith("2,1,102.000,100.000,40.000,20.000,1,")
