"""`fishray status`."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import pyarrow.compute as pc

from fishray.pipeline.open_results import describe_damage, repair_tables
from fishray.progress import Progress, ignore_progress
from fishray.results.inventory import ALL_TABLES, Damage, find_damage, has_recorded_files
from fishray.results.run_records import RunRecord, read_last_run
from fishray.results.store import Results
from fishray.results.videos import Video, read_videos
from fishray.storage.location import PathLike


@dataclass(frozen=True)
class ResultsSummary:
    """The field names are the keys of the `--json` output."""

    folder: str
    videos: list[Video]
    deployments: list[dict[str, Any]]
    counts: list[dict[str, Any]]
    last_run: RunRecord | None
    errors: list[str] = field(default_factory=list)  # damaged files, and tables that are out of date
    models: list[dict[str, Any]] = field(default_factory=list)  # `model`, `detect_key` and its `deployments`

    @property
    def exit_status(self) -> int:
        """0 if every video is `ok` or `skipped` and up to date, 1 if every video is `failed`, and 3 otherwise."""
        if all(video.is_intact and not video.update_status for video in self.videos) and not self.errors:
            return 0
        return 1 if self.videos and all(video.status == "failed" for video in self.videos) else 3


def get_status(results: PathLike, *, verify: bool = False, progress: Progress = ignore_progress) -> ResultsSummary:
    """Summarise a results directory, after rebuilding the derived files that are damaged or stale.

    Args:
        results: An existing results directory.
        verify: Also read every stored file, and decode every video that is still in the archive.
        progress: Called with (activity, unit, done, total).

    Returns:
        The rows of `videos`, `deployments` and `counts`, the record of the latest run, and the remaining errors.

    Raises:
        FishrayError: `results` is not a results directory.
    """
    return check_results(Results.existing(results), verify, progress)


def check_results(store: Results, verify: bool, progress: Progress, is_brief: bool = False) -> ResultsSummary:
    if not verify:
        return build_summary(store, {} if has_recorded_files(store) else None, is_brief)
    from fishray.pipeline.verify import verify_sources, verify_user_data  # PyAV is slow to import

    summary = build_summary(store, find_damage(store, compare="content"), is_brief)
    summary.errors.extend([*verify_user_data(store), *verify_sources(summary.videos, progress)])
    return summary


def build_summary(store: Results, known_damage: Damage | None, is_brief: bool = False) -> ResultsSummary:
    """`known_damage` is the result of a check of all tables, if the caller made one.

    A brief summary has only what `fishray status` prints, so `counts` and most other rows are left out.
    """
    errors, damage = repair_tables(store, ALL_TABLES, known_damage)
    errors += [describe_damage(table, message) for (table, _), message in damage.items()]
    videos = read_videos(store)
    lists_models = not is_brief or len({(v.model, v.detect_key) for v in videos if v.has_detections}) > 1
    deployments = [] if ("deployments", None) in damage else _read_deployments(store, has_all_rows=lists_models)
    counts = [] if is_brief or ("counts", None) in damage else store.read_rows("counts")
    models = _list_models(videos, deployments) if lists_models else []
    return ResultsSummary(str(store.root), videos, deployments, counts, read_last_run(store), errors, models)


def _read_deployments(store: Results, has_all_rows: bool) -> list[dict[str, Any]]:
    if has_all_rows or not store.get_file("deployments").has_file():
        return store.read_rows("deployments")
    table = store.read_table("deployments")
    # A comparison with a Python number would make pyarrow import pandas, which takes 0.2 s.
    return table.filter(pc.list_value_length(table["missing_chapters"]).cast("bool")).to_pylist()


def _list_models(videos: list[Video], deployments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    names_by_sequence, names_by_model = defaultdict(set), defaultdict[tuple, set](set)
    for row in deployments:
        names_by_sequence[row["sequence_id"]].add(row["deployment"])
    for video in videos:
        if video.has_detections:
            names_by_model[video.model, video.config_key] |= names_by_sequence[video.sequence_id]
    return [
        {"model": model, "detect_key": key, "deployments": sorted(names)}
        for (model, key), names in names_by_model.items()
    ]
