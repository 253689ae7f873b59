import shutil

import fishray
from fishray.results.inventory import has_recorded_files
from fishray.results.store import Results
from tests.support.archives import assert_same_tables


def test_status_rebuilds_a_missing_file_of_a_table_too_large_to_compare_sizes(looped_results, tmp_path, monkeypatch):
    monkeypatch.setattr("fishray.results.inventory._MAX_SIZED_FILES", 0)
    results = shutil.copytree(looped_results, tmp_path / "results")
    assert has_recorded_files(Results(results))

    next((results / "tracks").iterdir()).unlink()

    assert not has_recorded_files(Results(results))
    assert fishray.status(results).errors == []
    assert_same_tables(results, looped_results)
