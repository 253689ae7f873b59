import pytest

from tests.end_to_end.surveys import RerunFixture
from tests.support.archives import use_serial_executor


@pytest.fixture
def survey(tmp_path, drawn_archive, looped_results, monkeypatch):
    use_serial_executor(monkeypatch)
    return RerunFixture(tmp_path, drawn_archive.directory, looped_results)
