"""Groups videos by the model and the detection settings that produced their detections."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fishray.analysis.report_data import DeploymentData
from fishray.corrections.corrected_tracks import get_model_columns
from fishray.errors import FishrayError
from fishray.results.store import Results
from fishray.results.videos import Video

_NON_SETTING_KEYS = ("model", "backends", "step_s")  # the other metadata of a `detections` file


@dataclass(frozen=True)
class ModelGroup:
    """The videos that share `videos.model` and `videos.detect_key`. A deployment may be in several groups."""

    model: str
    settings: dict[str, Any]  # empty if none of the videos has a readable `detections` file
    deployments: list[str]
    video_count: int


def group_by_model(results: Results, deployments: Iterable[DeploymentData]) -> list[ModelGroup]:
    """Return the groups of the counted videos that have detections, in descending order of video count."""
    members = defaultdict[tuple[str, str], list[tuple[str, Video]]](list)
    for deployment in deployments:
        for video in deployment.videos:
            if video.model and video.has_detections:
                members[video.model, get_model_columns([video])["detect_key"]].append((deployment.name, video))
    groups = []
    for (model, _), pairs in members.items():
        names, video_ids = dict.fromkeys(name for name, _ in pairs), {video.video_id for _, video in pairs}
        groups.append(ModelGroup(model, _read_detect_settings(results, sorted(video_ids)), list(names), len(video_ids)))
    return sorted(groups, key=lambda group: -group.video_count)


def find_differing_keys(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose value is not the same in all `mappings`. A missing key has the value None."""
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if any(mapping.get(key) != mappings[0].get(key) for mapping in mappings)]


def _read_detect_settings(results: Results, video_ids: list[str]) -> dict[str, Any]:
    for video_id in video_ids:
        with contextlib.suppress(FishrayError):  # Any other file of the group has the same settings.
            if metadata := results.read_settings("detections", video_id):
                return {key: value for key, value in metadata.items() if key not in _NON_SETTING_KEYS}
    return {}
