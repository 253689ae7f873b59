"""`fishray compare`: the counts, models and settings that differ between two results directories."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from fishray.analysis.compare_page import ComparedDirectory, render_comparison
from fishray.analysis.count_changes import CountChange, find_count_changes
from fishray.analysis.model_groups import ModelGroup, find_differing_keys, group_by_model
from fishray.analysis.report_data import DeploymentData, ReportData
from fishray.pipeline.open_results import open_results
from fishray.progress import Progress, ignore_progress
from fishray.results.store import Results
from fishray.storage.files import validate_output_file, write_chunks
from fishray.storage.location import Location, PathLike


@dataclass(frozen=True)
class SettingChange:
    """A value is None if it is unset, and a list of the distinct values if the directory holds several models."""

    key: str
    old: Any
    new: Any


@dataclass(frozen=True)
class Comparison:
    """The field names are the keys of the `--json` output. The models are those of `compared_deployments`."""

    old: str
    new: str
    page: str
    compared_deployments: list[str]
    only_in_old: list[str]
    only_in_new: list[str]
    changes: list[CountChange]
    old_models: list[ModelGroup]
    new_models: list[ModelGroup]
    settings: list[SettingChange]

    @property
    def changed_deployment_count(self) -> int:
        """The number of deployments with a MaxN that differs, or that is known in only one directory."""
        return len({change.deployment for change in self.changes if "max_n" in change.columns})


def compare_results(
    old: PathLike,
    new: PathLike,
    out: PathLike | None = None,
    *,
    pictures: int = 2000,
    progress: Progress = ignore_progress,
) -> Comparison:
    """Compare the deployments that both directories hold, and write an HTML page with both MaxN frames.

    Args:
        old, new: Results directories, local or on S3. Deployments and classes are matched by name.
        out: Output file, which is overwritten; by default `NEW/comparison.html`.
        pictures: Maximum number of evidence frames. An unreadable video only omits its images.
        progress: Called after the frames of each deployment are read.

    Returns:
        The counts that differ, largest change of MaxN first, and the settings that differ.

    Raises:
        FishrayError: `old` or `new` is not a results directory, or `out` is not an HTML file.
    """
    old_store, new_store = open_results(old), open_results(new)
    file = Location.from_path(out) if out else new_store.root / "comparison.html"
    validate_output_file(file, (".html", ".htm"), replace=True)
    old_data, new_data = _read_deployments(old_store), _read_deployments(new_store)
    common = [name for name in new_data if name in old_data]
    old_models = group_by_model(old_store, (old_data[name] for name in common))
    new_models = group_by_model(new_store, (new_data[name] for name in common))
    settings = _collect_settings(old_store, old_models), _collect_settings(new_store, new_models)
    comparison = Comparison(
        old=str(old_store.root),
        new=str(new_store.root),
        page=file.url,
        compared_deployments=common,
        only_in_old=[name for name in old_data if name not in new_data],
        only_in_new=[name for name in new_data if name not in old_data],
        changes=find_count_changes((old_data[name], new_data[name]) for name in common),
        old_models=old_models,
        new_models=new_models,
        settings=[SettingChange(key, *(side.get(key) for side in settings)) for key in find_differing_keys(settings)],
    )
    directories = ComparedDirectory(old_store, old_data), ComparedDirectory(new_store, new_data)
    write_chunks(file, [render_comparison(comparison, *directories, max(0, pictures), progress).encode()])
    return comparison


def _read_deployments(results: Results) -> dict[str, DeploymentData]:
    """Omit deployments without a video: a sample that shares the campaign's sheet has a row for each of them."""
    return {data.name: data for data in ReportData.from_results(results, []).deployments if data.videos}


def _collect_settings(results: Results, groups: list[ModelGroup]) -> dict[str, Any]:
    """Return the settings by their `--set` keys."""
    by_group = [dict(_flatten_settings({"model": group.model, "detect": group.settings})) for group in groups]
    settings = dict(by_group[0]) if by_group else {}
    for key in find_differing_keys(by_group):
        values = [group_settings.get(key) for group_settings in by_group]
        settings[key] = [value for index, value in enumerate(values) if value not in values[:index]]
    stored = results.read_settings("counts")
    return settings | dict(_flatten_settings({name: stored.get(name, {}) for name in ("tracker", "count")}))


def _flatten_settings(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
