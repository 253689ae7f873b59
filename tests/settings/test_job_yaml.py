import random

import pytest

from fishray.errors import FishrayError, UsageError
from fishray.settings.loading import load_settings, load_tracker
from tests.support.fuzzing import mutate_bytes

JOB = """archive:
  exclude: [deck, 2026-03-14, 010]
detect: {fps: 5}
tracker:
  preset: botsort
  high_score: 0.4
cluster:
  deadline: 18:30
  workers: 010
"""


@pytest.fixture
def job_file(tmp_path):
    return tmp_path / "job.yaml"


def test_times_dates_and_leading_zeros_are_read_as_written(job_file):
    job_file.write_text(JOB)
    settings = load_settings(job_file)
    assert (settings.cluster.deadline, settings.cluster.workers) == ("18:30", 10)
    assert list(settings.archive.exclude) == ["deck", "2026-03-14", "010"]


def test_a_clock_time_is_not_a_number(job_file):
    job_file.write_text("count: {bin_s: 5:00}")
    with pytest.raises(UsageError, match=r"count\.bin_s: .*found '5:00'"):
        load_settings(job_file)


@pytest.mark.parametrize(
    ("load_file", "text", "cause"),
    [
        (load_settings, JOB + "detect: {min_score: 0.2}", "'detect' is given twice, in lines 3 and 10"),
        (load_settings, JOB + "  'workers': 2", "'workers' is given twice, in lines 9 and 10"),
        (load_tracker, "high_score: 0.4\nhigh_score: 0.5", "'high_score' is given twice, in lines 1 and 2"),
    ],
)
def test_a_duplicate_key_is_rejected(job_file, load_file, text, cause):
    job_file.write_text(text)
    with pytest.raises(UsageError, match=rf"job\.yaml: .*{cause}"):
        load_file(str(job_file))


def test_a_key_may_override_a_merged_one(job_file):
    job_file.write_text("detect: {<<: {fps: 2, min_score: 0.1}, fps: 5}")
    detect = load_settings(job_file).detect
    assert (detect.fps, detect.min_score) == (5, 0.1)


def test_a_mutated_job_file_is_loaded_or_rejected_with_its_name(job_file):
    generator, outcomes = random.Random(0), set()
    for _ in range(200):
        job_file.write_bytes(mutate_bytes(JOB.encode(), generator))
        try:
            load_settings(job_file)
            outcomes.add("loaded")
        except FishrayError as error:
            assert str(error).startswith(str(job_file))
            outcomes.add("rejected")
    assert outcomes == {"loaded", "rejected"}
