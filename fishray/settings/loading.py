"""Loads job files, tracker files and `--set` overrides, and merges them into the default settings."""

import os
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from fishray.errors import UsageError, validate_model
from fishray.settings import Settings
from fishray.settings.job_yaml import JobLoader
from fishray.storage.files import read_yaml_mapping
from fishray.storage.location import PathLike
from fishray.tracking.settings import DEFAULT_PRESET, PRESETS, TrackerSettings


class UltralyticsTracker(BaseModel):
    """The keys of ultralytics' botsort.yaml and bytetrack.yaml, with its defaults."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    tracker_type: Literal["botsort", "bytetrack"]
    track_high_thresh: float = Field(default=0.25, ge=0, le=1)
    track_low_thresh: float = Field(default=0.1, ge=0, le=1)
    new_track_thresh: float = Field(default=0.25, ge=0, le=1)
    track_buffer: int = Field(default=30, ge=0)
    match_thresh: float = Field(default=0.8, ge=0, le=1)
    fuse_score: bool = True
    gmc_method: Literal["sparseOptFlow", "orb", "sift", "ecc", "none", "None"] | None = "sparseOptFlow"
    with_reid: bool = False
    proximity_thresh: float = Field(default=0.5, ge=0, le=1)
    appearance_thresh: float = Field(default=0.8, ge=0, le=1)
    model: str = "auto"  # unused: the embeddings are those of detect.reid_model


def load_settings(
    config: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    tracker: PathLike | None = None,
    base: Mapping[str, dict[str, Any]] | None = None,
) -> Settings:
    """Apply, in order: defaults, `base`, the job file, `tracker`, and `overrides` such as `{"detect.fps": 5}`."""
    values = read_yaml_mapping(os.fspath(config), JobLoader) if config else {}
    values = {key: value for key, value in values.items() if value is not None}
    for section, stored in (base or {}).items():
        named = values.setdefault(section, {})
        if isinstance(named, dict) and "preset" not in named:  # A preset, like a tracker's name, replaces the section.
            values[section] = stored | named
    values = _validate_job_values(values, str(config))
    overrides = dict(overrides or {})
    if tracker := overrides.pop("tracker", None) or overrides.pop("tracker.preset", None) or tracker:
        values["tracker"] = load_tracker(str(tracker)).model_dump()
    for key, value in overrides.items():
        _assign_override(values, key, value)
    return validate_model(Settings, values, "--set")


def load_tracker(name_or_path: str) -> TrackerSettings:
    """Load a preset by name, or tracker settings from a local or remote YAML file."""
    if name_or_path.lower() in PRESETS or not any(character in name_or_path for character in "./\\"):
        return _get_preset(name_or_path, "tracker")
    values = read_yaml_mapping(name_or_path, JobLoader)
    if values.keys() & {"tracker_type", "track_high_thresh", "track_buffer", "match_thresh"}:
        return convert_ultralytics_settings(_validate_ultralytics_settings(values, name_or_path), name_or_path)
    return build_tracker_settings(values, name_or_path)


def build_tracker_settings(values: Mapping[str, Any], source: str) -> TrackerSettings:
    """Apply `values` as overrides to the preset that `values["preset"]` names."""
    overrides = dict(values)
    preset = _get_preset(overrides.pop("preset", DEFAULT_PRESET), source)
    return validate_model(TrackerSettings, preset.model_dump() | overrides, source)


def convert_ultralytics_settings(ultralytics: UltralyticsTracker, source: str = "tracker") -> TrackerSettings:
    values = {
        "preset": ultralytics.tracker_type,
        "high_score": ultralytics.track_high_thresh,
        "low_score": min(ultralytics.track_low_thresh, ultralytics.track_high_thresh),  # if equal, no low-score boxes
        "new_track_score": ultralytics.new_track_thresh,
        "lost_lifetime_steps": ultralytics.track_buffer,
        "match_cost_limit": ultralytics.match_thresh,
        "fuse_score": ultralytics.fuse_score,
        "camera_motion": ultralytics.tracker_type == "botsort" and str(ultralytics.gmc_method).lower() != "none",
        "with_reid": ultralytics.tracker_type == "botsort" and ultralytics.with_reid,
        "reid_min_iou": ultralytics.proximity_thresh,
        "reid_min_similarity": ultralytics.appearance_thresh,
    }
    return build_tracker_settings(values, source)


def _get_preset(name: object, source: str) -> TrackerSettings:
    if str(name).lower() not in PRESETS:
        raise UsageError(f"{source}: no preset is called '{name}'; the presets are {', '.join(PRESETS)}")
    return PRESETS[str(name).lower()]


def _validate_ultralytics_settings(values: Mapping[str, Any], path: str) -> UltralyticsTracker:
    name = str(values.get("tracker_type") or "").lower()
    if name not in ("botsort", "bytetrack"):
        raise UsageError(f"{path}: in an ultralytics file, tracker_type must be botsort or bytetrack, not '{name}'")
    return validate_model(UltralyticsTracker, {**values, "tracker_type": name}, path)


def _validate_job_values(values: dict[str, Any], source: str) -> dict[str, Any]:
    """In a job file, `tracker` is a preset name, a tracker file's path, or overrides of an optional `preset`."""
    tracker = values.get("tracker")
    if isinstance(tracker, str):
        values["tracker"] = load_tracker(tracker)
    elif isinstance(tracker, dict):
        values["tracker"] = build_tracker_settings(tracker, source)
    return validate_model(Settings, values, source).model_dump()


def _assign_override(values: dict[str, Any], dotted_key: str, value: Any) -> None:
    *sections, name = dotted_key.split(".")
    for section in sections:
        if section not in values:
            values[dotted_key] = value  # keep the full key, so that the validation error can suggest the nearest one
            return
        values[section] = values[section] or {}
        if not isinstance(values := values[section], dict):
            raise UsageError(f"--set: '{section}' is a single setting, so there is no '{dotted_key}'")
    values[name] = value
