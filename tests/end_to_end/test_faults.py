"""kill -9 and a full disk at seeded random operations. The next run must produce an uninterrupted run's tables."""

import multiprocessing
import random
import shutil
import signal

import pyarrow.parquet as pq
import pytest

import fishray
from tests.support import s3
from tests.support.archives import assert_same_tables, use_serial_executor
from tests.support.fault_injection import run_with_injected_failure

SMALL = {"detect.image_size": 192, "detect.fps": 4, "cluster.segment_s": 1}
# Changes to existing results: a new file, a renamed file and another tracker; or a full repeat of detection.
CHANGES = {
    "more videos": {"overrides": SMALL, "tracker": "slr-tdr"},
    "redo": {"overrides": SMALL | {"detect.fps": 3}, "tracker": "botsort", "redo": True},
}


@pytest.fixture(scope="module")
def processes():
    """A fork server with preloaded modules, so that each run starts quickly."""
    context = multiprocessing.get_context("forkserver")
    modules = [
        "tests.support.fault_injection",
        "fishray.pipeline.api",
        "fishray.detector.backends.openvino_backend",
        "fishray.tracking.tracker",
    ]
    context.set_forkserver_preload(modules)
    return context


@pytest.fixture(scope="module")
def earlier_results(drawn_archive, tmp_path_factory):
    directory = tmp_path_factory.mktemp("earlier")
    videos = shutil.copytree(drawn_archive.directory, directory / "videos")
    (videos / "reef/GX010001.MP4").unlink()
    (videos / "leer Wasser é.mp4").rename(videos / "old name.mp4")
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_serial_executor(monkeypatch)
        fishray.run(videos, directory / "results", "starter", overrides=SMALL, tracker="botsort")
    return directory / "results"


class FailureTrials:
    def __init__(self, processes, videos, earlier_results, root, scratch, options):
        self.processes, self.videos, self.earlier_results = processes, videos, earlier_results
        self.root, self.scratch, self.options = root, scratch, options
        self.operation_count = self.run_process(None, 0, self.copy_results("undisturbed"))
        self.expected = self.download_and_validate("undisturbed")

    def copy_results(self, name):
        return s3.upload_directory(self.earlier_results, f"{self.root}/{name}")

    def run_process(self, failure, failure_index, results):
        process = self.processes.Process(
            target=run_with_injected_failure, args=(failure, failure_index, self.videos, results, self.options)
        )
        process.start()
        process.join(120)
        return process.exitcode

    def download_and_validate(self, name):
        shutil.rmtree(self.scratch / name, ignore_errors=True)
        copy = s3.download_directory(f"{self.root}/{name}", self.scratch / name)
        assert [pq.read_table(file) for file in copy.glob("[!_]*/*.parquet")]
        return copy

    def assert_next_run_recovers(self, name):
        self.download_and_validate(name)
        assert fishray.run(self.videos, f"{self.root}/{name}", "starter", **self.options).exit_status == 0
        assert_same_tables(self.download_and_validate(name), self.expected)


@pytest.fixture
def trials(request, processes, drawn_archive, earlier_results, tmp_path, monkeypatch):
    storage, change = request.param
    use_serial_executor(monkeypatch)
    root = request.getfixturevalue("s3_bucket") if storage == "s3" else tmp_path / "store"
    return FailureTrials(processes, drawn_archive.directory, earlier_results, root, tmp_path, CHANGES[change])


@pytest.mark.parametrize("trials", [(s, c) for s in ("disk", "s3") for c in CHANGES], indirect=True, ids=" ".join)
def test_kills_neither_lose_nor_duplicate_rows(trials, request):
    rng, kill_count = random.Random(request.node.name), 0
    while kill_count < 15:
        name = f"kill {kill_count}"
        results = trials.copy_results(name)
        first_index, recovery_index = rng.randrange(trials.operation_count), rng.randrange(trials.operation_count // 2)
        for failure_index in (first_index, recovery_index):
            kill_count += trials.run_process("kill", failure_index, results) == -signal.SIGKILL
        trials.assert_next_run_recovers(name)


@pytest.mark.parametrize("trials", [("disk", "redo")], indirect=True, ids=" ".join)
def test_a_full_disk_is_reported_and_loses_nothing(trials):
    for failure_index in random.Random(0).sample(range(trials.operation_count * 2 // 3), 4):
        assert trials.run_process("full disk", failure_index, trials.copy_results(f"full {failure_index}")) == 0
        trials.assert_next_run_recovers(f"full {failure_index}")
