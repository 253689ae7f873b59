"""The cache directory, and environment variables that disable the telemetry of Ray, ultralytics and OpenVINO.

These libraries read the variables on import, so `fishray.detector`, `fishray.reid` and `fishray.cluster` set them in
their `__init__`.
"""

import os
from pathlib import Path

from platformdirs import user_cache_path

OFFLINE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run`, Ray would upload and reinstall the project
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "ULTRALYTICS_SAFE_LOAD": "true",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "NNCF_CI": "1",  # disables NNCF's telemetry
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_MAX_HUB_TIMEOUT_S = 2_000_000


def get_cache_directory() -> Path:
    """Return the directory for reproducible files: converted models and the libraries' settings."""
    return Path(os.environ.get("FISHRAY_CACHE") or user_cache_path("fishray"))


def disable_telemetry() -> None:
    # A separate configuration directory, so the user's ultralytics account and loggers are neither used nor changed.
    config_directory = get_cache_directory() / "ultralytics"
    config_directory.mkdir(parents=True, exist_ok=True)
    os.environ.update(OFFLINE_ENVIRONMENT, YOLO_CONFIG_DIR=str(config_directory))
    os.environ.setdefault("YOLO_VERBOSE", "false")
    # The hub's client passes this to epoll, which overflows beyond 24 days, so that connections fail at random.
    if (timeout_s := os.environ.get("HF_HUB_ETAG_TIMEOUT", "")).isdecimal():
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(min(int(timeout_s), _MAX_HUB_TIMEOUT_S))
