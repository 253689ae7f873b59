"""Run records, at `RESULTS/runs/<start time>.json`, and the checks of output paths that depend on them."""

import contextlib
import json
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from fishray.errors import UsageError
from fishray.results.lease import get_lease_holder
from fishray.results.store import Results
from fishray.results.videos import Video, read_videos
from fishray.schemas import SCHEMAS
from fishray.storage.location import Location


@dataclass
class RunRecord:
    """The field names are the keys of the JSON file."""

    archive: str
    model: str
    settings: dict[str, Any]
    started: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds"))
    outcome: Literal["running", "finished", "deadline", "stopped", "error", "killed"] = "running"
    error: str | None = None
    seconds: dict[str, float] = field(default_factory=dict)  # by stage
    videos: dict[str, int] = field(default_factory=dict)  # the number of processed videos, by status
    failures: list[dict[str, str | None]] = field(default_factory=list)
    actors: int = 0
    frames_by_backend: dict[str, int] = field(default_factory=dict)
    frames_per_s: float | None = None
    model_sha256: str | None = None
    changes: list[str] = field(default_factory=list)  # to the stored configuration
    errors: list[str] = field(default_factory=list)  # of sequences that could not be tracked or counted
    new_failures: list[str] = field(default_factory=list)  # the IDs of the videos that had no error before this run
    known_failure_count: int = 0  # videos that still have an error, whether this run tried them or not
    progress: dict[str, Any] | None = None  # while it detects: `done`, `total`, `remaining_s` and `updated`

    def record_completion(self, processed: list[Video], failed_ids: set[str], known_ids: set[str]) -> None:
        """`failed_ids` are all videos that have an error now, and `known_ids` those that had one before."""
        self.new_failures, self.known_failure_count = sorted(failed_ids - known_ids), len(failed_ids & known_ids)
        self.progress = None
        self.videos = dict(Counter(video.update_status or video.status for video in processed))
        self.outcome = "deadline" if "pending" in self.videos else "finished"
        errors = {video.video_id: video.update_error or video.error for video in processed}
        self.failures = [{"video_id": video_id, "error": error} for video_id, error in errors.items() if error]


def write_run(results: Results, record: RunRecord) -> None:
    name = datetime.fromisoformat(record.started).strftime("%Y%m%dT%H%M%S.%fZ.json")
    (results.root / "runs" / name).write(json.dumps(vars(record), indent=2).encode())


def read_last_run(results: Results) -> RunRecord | None:
    files = [file for file, _ in (results.root / "runs").iter_children() if file.name.endswith("Z.json")]
    for file in reversed(files):
        with contextlib.suppress(ValueError, TypeError):  # A damaged record is only history.
            record = RunRecord(**json.loads(file.read()))
            if record.outcome == "running" and not get_lease_holder(results):
                record.outcome = "killed"
            return record
    return None


def validate_outside_tables(results: Results, path: Location) -> Location:
    """Reject an output `path` that could replace a table's file, or be read as part of a table."""
    for name in (
        *SCHEMAS,
        "audit",
        "edits",
        "species",
        "_species",
        "_work",
        "_manifest",
        "_models",
        "_sheets",
        "_imported_tracks",
        "_config.json",
    ):
        if (results.root / name).contains(path.url):
            raise UsageError(f"{path} is in a directory that fishray keeps its tables in; choose another --out")
    return path


def validate_outside_archive(results: Results, path: Location) -> None:
    """Reject an output `path` where images or videos could replace a source, or be counted by the next run."""
    run = read_last_run(results)
    sources = [video.path for video in read_videos(results)] + ([run.archive] if run else [])
    if results.root.contains(path.url):  # Runs skip the results directory, unless the archive is inside it.
        sources = list(filter(results.root.contains, sources))
    if any(Location(source).contains(path.url) for source in sources if source):
        raise UsageError(f"{path} is inside the archive, where a run would read it as video; choose another --out")
