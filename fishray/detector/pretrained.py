"""Fetch published weights, such as DINOv2-small's, which fishray does not distribute. Does not import torch."""

import hashlib
import json
import logging
import os
from pathlib import Path

from fishray.errors import FishrayError

DINOV2_REPOSITORY = "facebook/dinov2-small"
DINOV2_DIRECTORY_VARIABLE = "FISHRAY_DINOV2_DIR"
BACKBONE_FILE = "fishray-backbone.safetensors"
_WEIGHTS_FILE = "model.safetensors"
# Trained low-rank updates are valid only for exactly these weights.
_WEIGHTS_SHA256 = "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1"

_log = logging.getLogger("fishray")


def needs_dinov2(model_content: bytes) -> bool:
    """Return whether `model_content` is a fishray safetensors file whose network has the DINOv2 backbone."""
    try:
        header = json.loads(model_content[8 : 8 + int.from_bytes(model_content[:8], "little")])
        return bool(json.loads(header["__metadata__"]["fishray"])["config"]["dinov2"])
    except (ValueError, LookupError, TypeError):  # another backbone or format; loading reports a damaged file
        return False


def read_dinov2_weights() -> bytes:
    """Read the weights from `FISHRAY_DINOV2_DIR` if it is set, and otherwise from the hub or its cache."""
    directory = os.environ.get(DINOV2_DIRECTORY_VARIABLE)
    path = Path(directory, _WEIGHTS_FILE) if directory else fetch_hub_file(DINOV2_REPOSITORY, _WEIGHTS_FILE)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise FishrayError(
            f"{path}: {error.strerror}; {DINOV2_DIRECTORY_VARIABLE} must name a directory with the {_WEIGHTS_FILE} "
            f"of {DINOV2_REPOSITORY}"
        ) from error
    if (sha256 := hashlib.sha256(content).hexdigest()) != _WEIGHTS_SHA256:
        raise FishrayError(
            f"{path}: its SHA-256 is {sha256}, but that of {DINOV2_REPOSITORY} is {_WEIGHTS_SHA256}; "
            "delete the file and download it again"
        )
    return content


def fetch_hub_file(repository: str, file_name: str) -> Path:
    """Return a file from Hugging Face's cache. Announce and download it if it is not there."""
    import huggingface_hub

    try:
        if isinstance(cached := huggingface_hub.try_to_load_from_cache(repository, file_name), str):
            return Path(cached)
        if file_name == _WEIGHTS_FILE:
            details = " (88 MB, Apache-2.0)" if repository == DINOV2_REPOSITORY else ""
            _log.warning("Downloading %s%s from huggingface.co; this happens once.", repository, details)
        return Path(huggingface_hub.hf_hub_download(repository, file_name))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        remedy = f"set {DINOV2_DIRECTORY_VARIABLE} to" if repository == DINOV2_REPOSITORY else "name"
        raise FishrayError(
            f"{repository}: its {file_name} cannot be downloaded ({type(error).__name__}). Check the name or, without "
            f"internet access, put the repository's files in a directory and {remedy} that directory."
        ) from error
