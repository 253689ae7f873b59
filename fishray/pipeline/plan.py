"""Resolves the arguments of a run against the stored configuration, and checks them. Nothing here writes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from fishray.deployments.sequences import assign_sequences
from fishray.deployments.sheets import Sheets
from fishray.detector.backends.base import Backend, select_backend
from fishray.detector.loading import ModelFile, PreparedModel, prepare_model
from fishray.errors import UsageError
from fishray.pipeline.configure import ConfigurationUpdate
from fishray.pipeline.count import CountPlan
from fishray.pipeline.detection_config import DetectionConfig
from fishray.pipeline.diff import ArchiveDiff
from fishray.pipeline.models import choose_model, fetch_stored_model, label_model
from fishray.progress import Progress
from fishray.reid.embedder import PreparedEmbedder, fetch_reid_model, prepare_embedder_file
from fishray.results.checkpoints import list_finished_segments
from fishray.results.configuration import Configuration
from fishray.results.inventory import DETECTION_TABLES, Damage, select_keys
from fishray.results.store import Results
from fishray.results.videos import Video, read_videos
from fishray.settings import Settings
from fishray.settings.loading import load_settings
from fishray.storage.archive import ArchiveFile, list_videos
from fishray.storage.location import Location, PathLike
from fishray.video.index import INDEX_VERSION


@dataclass(frozen=True)
class RunArguments:
    """See `run_pipeline`."""

    videos: PathLike | None
    out: PathLike
    model: PathLike | None
    tracker: PathLike | None
    config: PathLike | None
    overrides: Mapping[str, Any] | None
    redo: bool
    from_results: PathLike | None


@dataclass(frozen=True)
class RunPlan:
    results: Results
    origin: Results  # where the previous configuration is from: `results`, or the directory of `--from`
    archive: Location
    files: list[ArchiveFile]
    settings: Settings
    update: ConfigurationUpdate
    model: PreparedModel
    reid_model: PreparedEmbedder | None
    detection: DetectionConfig
    backend: Backend
    redo: bool

    @classmethod
    def from_arguments(cls, arguments: RunArguments, progress: Progress) -> Self:
        results = origin = Results(arguments.out)
        if arguments.from_results and not results.is_initialised:  # Repeating the command resumes.
            origin = Results.existing(arguments.from_results)
        stored = Configuration.from_results(origin)
        settings = load_settings(arguments.config, arguments.overrides, arguments.tracker, stored.dump_base_settings())
        if settings.tracker.with_reid and not settings.detect.reid_model:
            raise UsageError("tracker.with_reid needs an appearance embedding for each box: set detect.reid_model too")
        if not (videos := arguments.videos or stored.videos):
            raise UsageError(f"{origin.root} has no stored archive: name the videos")
        archive, model_name = Location.from_path(videos), str(arguments.model) if arguments.model else None
        model_file = choose_model(origin, stored, model_name, arguments.redo)
        files = list_videos(archive, settings.archive.exclude, results.root)
        update = ConfigurationUpdate.from_settings(origin, stored, settings)
        _plan_counts(results, update, files, [])  # before the conversion, which takes seconds
        progress("Preparing the model", "", 0, 0)
        model, reid_file = prepare_model(model_file), _choose_reid_model(origin, stored, arguments, settings)
        reid_model = prepare_embedder_file(reid_file) if reid_file else None
        values: dict[str, Any] = {"model": model_file.name, "model_sha256": model_file.sha256}
        values |= {"model_labels": label_model(stored, model_file), "reid_sha256": reid_file and reid_file.sha256}
        # A run on a part of the archive must not hide the rest from a later run that names no videos.
        values["videos"] = (
            stored.videos if origin is results and Location(str(stored.videos)).contains(archive.url) else archive.url
        )
        update = replace(update, current=update.current.model_copy(update=values))
        detection = DetectionConfig.from_settings(model, settings.detect, reid_model)
        backend = select_backend(model, settings.detect.backend)
        return cls(
            results, origin, archive, files, settings, update, model, reid_model, detection, backend, arguments.redo
        )

    @property
    def model_label(self) -> str:
        return self.update.current.model_labels[self.detection.model_sha256]

    def is_outdated(self) -> bool:
        """Return whether the stored configuration has changed since this plan read it."""
        if self.origin is not self.results:
            return self.results.is_initialised
        sheets = Sheets.from_results(self.results)
        return (Configuration.from_results(self.results), sheets) != (self.update.previous, self.update.previous_sheets)

    def plan_counts(self) -> CountPlan | None:
        return _plan_counts(self.results, self.update, self.files, list(self.model.class_names))

    def diff_archive(self, damage: Damage) -> ArchiveDiff:
        """Raise `UsageError` if the run would replace detections without `redo`."""
        stored = read_videos(self.results)
        changes = [] if self.redo else self.detection.describe_changes(self.results.read_settings("videos"))
        if changes and (any(video.has_detections for video in stored) or list_finished_segments(self.results)):
            raise UsageError(
                f"{self.results.root} contains detections from another configuration ({'; '.join(changes)}). "
                "Add --redo to replace them, or choose another --out."
            )
        template = Video("", "", model=self.model_label, detect_key=self.detection.key, content_samples=[])
        template.class_names, template.index_version = list(self.model.class_names), INDEX_VERSION
        damaged_ids, directory_fps = select_keys(damage, DETECTION_TABLES), self.settings.archive.folder_fps
        diff = ArchiveDiff.from_listing(stored, self.archive, self.files, template, damaged_ids, directory_fps)
        if not self.redo:
            diff.reject_other_archive()
        return diff


def _choose_reid_model(
    origin: Results, stored: Configuration, arguments: RunArguments, settings: Settings
) -> ModelFile | None:
    """Use the stored copy, unless this command names the model."""
    if not (name := settings.detect.reid_model):
        return None
    base = stored.dump_base_settings()
    base["detect"]["reid_model"] = None
    is_named = load_settings(arguments.config, arguments.overrides, arguments.tracker, base).detect.reid_model
    if is_named or not stored.reid_sha256:
        return fetch_reid_model(name)
    return fetch_stored_model(origin, name, stored.reid_sha256)


def _plan_counts(
    results: Results, update: ConfigurationUpdate, files: list[ArchiveFile], class_names: list[str | None]
) -> CountPlan | None:
    """Raise the errors that counting would raise about the sheets, as far as the listing tells."""
    if not any(vars(update.sheets).values()):
        return None
    stored = {video.video_id: video for video in read_videos(results)}
    new_files = [file for file in files if file.video_id not in stored]
    archive_ids, new_sizes = {file.video_id for file in files}, {file.size_bytes for file in new_files}
    unmoved = [video for name, video in stored.items() if name in archive_ids or video.size_bytes not in new_sizes]
    videos = [replace(video, class_names=class_names) for video in unmoved]
    videos += [Video(new.video_id, new.path, class_names=class_names, size_bytes=new.size_bytes) for new in new_files]
    assign_sequences(videos, results, update.sheets)
    return CountPlan.from_sheets(results, videos, update.sheets, update.settings.count)
