"""`fishray diagnose`: a detector's accuracy and errors on a labelled data set."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from fishray.detector.loading import fetch_model, match_class_ids, prepare_model
from fishray.diagnostics.html_report import render_diagnosis_report
from fishray.diagnostics.labelled_images import read_labelled_split
from fishray.diagnostics.validation import Diagnosis, ErrorAnalysis, run_validation
from fishray.errors import UsageError
from fishray.formats.images import Split
from fishray.formats.tabular.writers import format_csv
from fishray.progress import Progress, ignore_progress
from fishray.settings.loading import load_settings
from fishray.storage.location import Location, PathLike

MAX_EXAMPLES = 500
_FILE_NAMES = ("diagnosis.html", "mistakes.csv", "diagnosis.json")


def diagnose_model(
    data: PathLike,
    model: PathLike,
    *,
    split: Split = "val",
    out: PathLike | None = None,
    any_class: bool = False,
    examples: int = 24,
    config: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    progress: Progress = ignore_progress,
) -> Diagnosis:
    """Score a model on one split of a labelled image set, and suggest a score threshold.

    Args:
        data: Local path of a YOLO `data.yaml`, a COCO JSON file, or a YOLO, COCO, VOC or MOTChallenge directory.
        model: Model file, or "starter".
        split: "val", "test" or "train". A set without splits is all "val".
        out: Directory for `diagnosis.html`, `diagnosis.json` and `mistakes.csv`. None writes nothing.
        any_class: Ignore classes, so that those of `data` need not match the model's.
        examples: Number of false negatives, and of false positives, to show in the report (0 to 500).
        config: YAML settings file.
        overrides: Settings by dotted key; they take precedence over `config`.
        progress: Called with (activity, unit, done, total).

    Returns:
        Precision, recall and mAP (0 to 1) overall, by class and by size; the threshold; error counts by cause.

    Raises:
        UsageError: An argument is invalid, or the classes do not match.
        FishrayError: The split has no images or no boxes, or a file is unreadable.
    """
    if not 0 <= examples <= MAX_EXAMPLES:
        raise UsageError(f"--examples must be from 0 to {MAX_EXAMPLES}, not {examples}")
    settings, model_file = load_settings(config, overrides), fetch_model(str(model))
    class_names, images, warnings = read_labelled_split(data, split)
    progress("Preparing the model", "", 0, 0)
    prepared = prepare_model(model_file)
    class_ids = None if any_class else match_class_ids(prepared, class_names, str(data))
    directory = _create_output_directory(Location.from_path(out)) if out else None
    on_progress = functools.partial(progress, "Detecting", "images")
    analysis = ErrorAnalysis(run_validation(prepared, images, class_ids, settings, on_progress), settings)
    diagnosis = analysis.build_diagnosis(str(data), split, model_file.name)
    diagnosis = replace(diagnosis, warnings=warnings + diagnosis.warnings)
    return _write_outputs(directory, diagnosis, analysis, examples) if directory else diagnosis


def _create_output_directory(directory: Location) -> Location:
    """Create `directory` before detection starts, so that an invalid --out fails early."""
    try:
        if directory.is_local:
            Path(directory.url).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UsageError(f"{directory}: --out must name a directory that can be created: {error.strerror}") from error
    return directory


def _write_outputs(directory: Location, diagnosis: Diagnosis, analysis: ErrorAnalysis, examples: int) -> Diagnosis:
    html_file, csv_file, json_file = files = [directory / name for name in _FILE_NAMES]
    diagnosis = replace(diagnosis, files=[file.url for file in files])
    json_file.write(diagnosis.to_json().encode())
    csv_file.write(format_csv(analysis.build_error_table()))
    html_file.write(render_diagnosis_report(diagnosis, analysis, examples).encode())
    return diagnosis
