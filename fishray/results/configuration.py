"""The configuration that a results directory remembers, in `_config.json` and a backup of it."""

import contextlib
import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fishray.errors import DamagedFileError, FishrayError
from fishray.results.manifest import Manifest
from fishray.results.run_records import read_last_run
from fishray.results.store import Results
from fishray.results.transaction import list_committed_layers
from fishray.results.videos import read_videos
from fishray.schemas import FORMAT_VERSION
from fishray.settings import DetectSettings, Settings
from fishray.storage.files import compute_digest
from fishray.storage.location import Location

# `cluster` is absent, because an address or a deadline belongs to one command.
STORED_SECTIONS = frozenset(("archive", "detect", "tracker", "classify", "count"))
SHEET_SETTINGS = ("deployments", "segments")


class Configuration(BaseModel):
    """Every setting is stored, defaults too, so that a release with other defaults changes no directory."""

    model_config = ConfigDict(frozen=True)

    videos: str | None = None  # the archive's root
    model: str | None = None  # as given by the user
    model_sha256: str | None = None
    reid_sha256: str | None = None
    model_labels: dict[str, str] = {}  # the value of `videos.model` for each SHA-256 that the directory has used
    settings: Settings = Settings()

    @classmethod
    def from_results(cls, results: Results) -> Self:
        """Without a readable file, as in format 1, recover the configuration from the tables' metadata."""
        configurations = (cls._from_file(file) for each in list_committed_layers(results) for file in _list_files(each))
        return next(filter(None, configurations), None) or cls._from_metadata(results)

    @classmethod
    def _from_file(cls, file: Location) -> Self | None:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
            values = json.loads(file.read())
            if values["format_version"] > FORMAT_VERSION:
                raise FishrayError(f"{file}: has format {values['format_version']}, from a later fishray; upgrade")
            return cls.model_validate(values)
        return None

    @classmethod
    def _from_metadata(cls, results: Results) -> Self:
        run, provenance, detection = read_last_run(results), Manifest.from_results(results).settings, {}
        with contextlib.suppress(DamagedFileError):
            detection = results.read_settings("videos")
        sections = {name: values for name, values in (run.settings if run else {}).items() if name in STORED_SECTIONS}
        sections |= {name: provenance[name] for name in ("tracker", "count") if name in provenance}
        keyed = {name: value for name, value in detection.items() if name in DetectSettings.model_fields}
        for name in ("image_size", "nms_iou"):
            if run and not sections["detect"][name]:
                keyed.pop(name, None)  # The value came from the model, so another model must not inherit it.
        sections["detect"] = sections.get("detect", {}) | keyed
        key, sha256 = compute_digest(detection), detection.get("model_sha256")
        names = (video.model for video in read_videos(results) if (video.detect_key or "").startswith(key))
        model = run.model if run else next(names, None)
        try:
            settings = Settings.model_validate(sections)
        except ValidationError as error:
            raise FishrayError(f"{results.root}: its stored settings are invalid: {error}") from error
        return cls(
            videos=run.archive if run else None,
            model=model,
            model_sha256=sha256,
            reid_sha256=detection.get("reid_sha256"),
            model_labels={sha256: model} if sha256 and model else {},
            settings=settings,
        )

    def write_file(self, results: Results) -> None:
        values = self.model_dump(exclude={"settings"}) | {"format_version": FORMAT_VERSION}
        for file in _list_files(results):
            file.write(json.dumps(values | {"settings": self.dump_settings()}, indent=2).encode())

    def is_stored(self, results: Results) -> bool:
        return all(self._from_file(file) == self for file in _list_files(results))

    def dump_settings(self) -> dict[str, dict[str, Any]]:
        return self.settings.model_dump(mode="json", include=set(STORED_SECTIONS))

    def dump_base_settings(self) -> dict[str, dict[str, Any]]:
        """Return what the next command starts from. It has no sheet paths, so that the stored sheets stay in use."""
        sections = self.dump_settings()
        sections["count"] |= dict.fromkeys(SHEET_SETTINGS)
        return sections

    def with_settings(self, settings: Settings) -> Self:
        """Keep the stored path of each sheet that `settings` do not name."""
        paths = {name: getattr(settings.count, name) for name in SHEET_SETTINGS}
        paths = {name: getattr(self.settings.count, name) if path is None else path for name, path in paths.items()}
        count = settings.count.model_copy(update={name: path or None for name, path in paths.items()})
        sections = {name: getattr(settings, name) for name in STORED_SECTIONS} | {"count": count}
        return self.model_copy(update={"settings": Settings(**sections)})

    def flatten_values(self) -> dict[str, Any]:
        """Return every value by its dotted key."""
        values = {"videos": self.videos, "model": self.model_labels.get(self.model_sha256 or "", self.model)}
        sections = self.dump_settings().items()
        return values | {f"{section}.{name}": value for section, fields in sections for name, value in fields.items()}

    def describe_changes(self, previous: "Configuration") -> list[str]:
        old_values, new_values = previous.flatten_values(), self.flatten_values()
        changed_keys = [key for key, value in new_values.items() if value != old_values[key]]
        return [f"{key}: {format_value(old_values[key])} → {format_value(new_values[key])}" for key in changed_keys]


def format_value(value: object) -> str:
    """Spell `value` as `--set` takes it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _list_files(results: Results) -> list[Location]:
    return [results.root / "_config.json", results.manifest_directory / "config.backup"]
