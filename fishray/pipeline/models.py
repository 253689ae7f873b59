"""Chooses the models of a run, and keeps a copy of each in the results directory, as `_models/<SHA-256>.<suffix>`."""

import contextlib
import logging
from dataclasses import replace

from fishray.detector.loading import INT8_SUFFIX, STARTER_PATH, ModelFile, fetch_model, pack_int8_model
from fishray.errors import FishrayError, UsageError
from fishray.results.configuration import Configuration
from fishray.results.store import Results

_log = logging.getLogger("fishray")


def choose_model(results: Results, stored: Configuration, name: str | None, redo: bool) -> ModelFile:
    """Return the model `name`, or without a name the stored one."""
    if name is None:
        if not stored.model or not stored.model_sha256:
            raise UsageError(f"{results.root} has no stored model: give --model, such as --model starter")
        return fetch_stored_model(results, stored.model, stored.model_sha256)
    file = fetch_model(name)
    # An upgrade of fishray may give a bundled model other weights, which nobody asked for.
    if (
        name in ("starter", "starter-large")
        and name == stored.model
        and stored.model_sha256 not in (None, file.sha256)
        and not redo
    ):
        with contextlib.suppress(UsageError):
            file = fetch_stored_model(results, name, str(stored.model_sha256))
            _log.warning("note: this directory keeps an earlier %s; add --redo to detect again with the new one", name)
    return file


def fetch_stored_model(results: Results, name: str, sha256: str) -> ModelFile:
    """Return the model with this digest: from its copy or, as format 1 kept none, from `name` or the bundled files."""
    copies = [file for file, _ in results.models_directory.iter_children() if file.name.startswith(sha256)]
    for path in [*copies, name, *STARTER_PATH.parent.glob("*.safetensors")]:
        with contextlib.suppress(FishrayError):
            if (file := fetch_model(str(path))).sha256 == sha256:
                return replace(file, name=name)
    raise UsageError(f"{results.root}: its model {name} has changed or is gone; name a model with --model")


def store_model(results: Results, file: ModelFile) -> None:
    content = pack_int8_model(file.suffix, file.content, file.int8, {}) if file.int8 else file.content
    copy = results.models_directory / f"{file.sha256}{INT8_SUFFIX if file.int8 else file.suffix}"
    if not copy.has_file() or copy.read() != content:
        copy.write(content)


def label_model(stored: Configuration, file: ModelFile) -> dict[str, str]:
    """Return `stored.model_labels` with a label for `file`: its name, made distinct if other weights have it."""
    label = f"{file.name}@{file.sha256[:8]}" if file.name in stored.model_labels.values() else file.name
    return {file.sha256: label} | stored.model_labels
