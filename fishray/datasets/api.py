"""`fishray dataset`: build a training set."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from importlib import metadata

from fishray.datasets import filtering
from fishray.datasets.samples import CHANGES, BuildLog, DatasetOptions, DatasetSample, LabelSource
from fishray.datasets.sources import is_results_directory, read_sources
from fishray.datasets.splits import split_samples
from fishray.datasets.writer import (
    DatasetWriter,
    SamplingStatistics,
    SplitStatistics,
    check_destination,
    compute_sampling_statistics,
    compute_split_statistics,
)
from fishray.detector.training.resampling import resample_positives
from fishray.errors import validate_model
from fishray.pipeline.open_results import open_results
from fishray.progress import Progress, ignore_progress
from fishray.results.run_records import validate_outside_archive
from fishray.results.store import Results
from fishray.storage.location import Location, PathLike

Names = str | int | Iterable[str | int]


@dataclass(frozen=True)
class DatasetSummary:
    data: str  # the path of data.yaml
    class_names: list[str]
    sources: list[dict[str, str]]  # name, kind and path
    split_methods: list[str]
    splits: dict[str, SplitStatistics]  # each non-empty split, then "total"
    sampling: SamplingStatistics | None
    changes: dict[str, int]  # counts of modified or dropped boxes and frames, by the keys of CHANGES
    warnings: list[str]


def build_dataset(
    sources: PathLike | Iterable[PathLike],
    out: PathLike,
    *,
    classes: Mapping[str, Names] | None = None,
    split: str = "auto",
    group: str | None = None,
    group_column: str | None = None,
    val: Names = (),
    test: Names = (),
    val_share: float | None = None,
    test_share: float = 0,
    every: int = 1,
    positive_ratio: float = 0,
    ignored: str = "skip",
    unlabelled: str = "auto",
    seed: int = 0,
    replace: bool = False,
    progress: Progress = ignore_progress,
) -> DatasetSummary:
    """Write a YOLO data set.

    Args:
        sources: Results directories, MOTChallenge sequences, or YOLO, COCO or Pascal VOC data sets.
        out: Output directory.
        classes: Source classes to keep, by output name, as in `{"fish": [1, 5]}`. By default all are kept.
        split: "auto", "video", "group" or "time". "auto" keeps a source's existing split.
        group, group_column: A regular expression on frame names, or a deployments column, that defines groups.
        val, test: Videos or groups to hold out.
        val_share, test_share: Fractions to hold out. `val_share` defaults to 0.3 if nothing else is held out.
        every: Minimum distance in frames between kept frames, except in the test split.
        positive_ratio: Repeat training frames with animals, up to this many per empty frame.
        ignored: For an ignored box: "skip" its frame, "keep" it, or treat it as "background".
        unlabelled: For an image without a label file: "auto", "skip" or "empty".
        seed: Seed of the split and the repetition.
        replace: Replace a data set that this function wrote to `out`.
        progress: Called with (activity, unit, done, total).

    Returns:
        The path of `data.yaml`, statistics by split, and counts of modified or dropped boxes and frames.

    Raises:
        UsageError: The options are invalid, or `out` overlaps a source or contains other files.
        FishrayError: A source is unreadable, or a split would have no boxes.
    """
    values = {
        "classes": {name: _to_list(members) for name, members in (classes or {}).items()},
        **{"split": split, "group": group, "group_column": group_column, "seed": seed},
        **{"val": _to_list(val), "test": _to_list(test), "val_share": val_share, "test_share": test_share},
        **{"every": every, "positive_ratio": positive_ratio, "ignored": ignored, "unlabelled": unlabelled},
    }
    options = validate_model(DatasetOptions, values, "options")
    locations = list(map(Location.from_path, [sources] if isinstance(sources, str | os.PathLike) else sources))
    progress("Reading labels", "sources", 0, 0)
    for location in filter(is_results_directory, locations):
        open_results(location.url)
    return _build_from_sources(locations, Location.from_path(out), options, replace, progress)


def _build_from_sources(
    locations: list[Location], out: Location, options: DatasetOptions, replace: bool, progress: Progress
) -> DatasetSummary:
    log = BuildLog()
    check_destination(out, locations, replace)
    sources = read_sources(locations, options, log)
    _check_image_overlap(out, sources, replace)
    class_names, samples = _plan_samples(sources, options, log)
    writer = DatasetWriter(out, samples, class_names)
    samples = _write_frames(writer, samples, log, progress)
    filtering.require_usable_splits(samples, options, log)
    training = [sample for sample in samples if sample.split == "train"]
    training_list = (
        resample_positives(training, options.positive_ratio, options.seed) if options.positive_ratio else None
    )
    filtering.warn_incomplete_splits(statistics := compute_split_statistics(samples, class_names), log)
    summary = DatasetSummary(
        data=writer.data_yaml.url,
        class_names=class_names,
        sources=[{"name": source.name, "kind": source.kind, "path": source.location.url} for source in sources],
        split_methods=log.split_methods,
        splits=statistics,
        sampling=compute_sampling_statistics(training_list) if training_list else None,
        changes={key: log.changes[key] for key in CHANGES},
        warnings=log.warnings,
    )
    record = {"version": metadata.version("fishray"), "recipe": options.model_dump()} | asdict(summary)
    del record["data"]  # an absolute path, which would be wrong after the directory is moved
    writer.write_metadata(samples, training_list, record)
    return summary


def _check_image_overlap(out: Location, sources: list[LabelSource], replace: bool) -> None:
    """Check `out` against the locations of the images, which may lie outside their source."""
    images = (sample.image for source in sources for sample in source.samples)
    locations = {image.parent if isinstance(image, Location) else Location(image.path) for image in images}
    check_destination(out, [Location.from_path(location.url) for location in locations], replace)
    for source in (source for source in sources if source.kind == "results"):
        validate_outside_archive(Results(source.location.url), out)


def _plan_samples(
    sources: list[LabelSource], options: DatasetOptions, log: BuildLog
) -> tuple[list[str], list[DatasetSample]]:
    classes = filtering.choose_classes(sources, options.classes, log)
    samples = [sample for source in sources for sample in filtering.clean_samples(source, classes, options, log)]
    filtering.require_boxes(samples, log)
    samples = filtering.filter_by_spacing(split_samples(samples, options, log), options.every, log)
    filtering.require_usable_splits(samples, options, log)
    return classes.names, samples


def _write_frames(
    writer: DatasetWriter, samples: list[DatasetSample], log: BuildLog, progress: Progress
) -> list[DatasetSample]:
    """Write `samples`, and return those that were neither undecodable nor copies of a held-out image."""
    writer.prepare_directory()
    digests = {}
    for sample, digest in writer.write_frames():
        digests[sample] = digest
        progress("Writing", "frames", len(digests), len(samples))
    log.changes["frames_damaged"] += len(samples) - len(digests)
    leaked = filtering.find_leaked_copies(digests, log)
    for sample in leaked:
        writer.remove_sample(sample)
    return [sample for sample in samples if sample in digests and sample not in leaked]


def _to_list(names: Names) -> list[str]:
    return [str(names)] if isinstance(names, str | int) else list(map(str, names))
