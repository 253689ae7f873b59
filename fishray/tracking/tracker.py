"""Tracking of one sequence. Production and tuning both call `track_sequence`."""

from dataclasses import replace

from fishray.tracking.columns import SequenceDetections, Tracks, make_unknown_camera_motion
from fishray.tracking.linking.class_duplicates import merge_class_duplicates
from fishray.tracking.linking.dives import link_dives
from fishray.tracking.linking.linker import link_tracks
from fishray.tracking.linking.scenery import build_scenery_tracks, drop_emptied_tracks, find_scenery, remove_scenery
from fishray.tracking.online.tracker import track_online
from fishray.tracking.settings import TrackerSettings


def track_sequence(detections: SequenceDetections, settings: TrackerSettings) -> Tracks:
    """Return the animals' tracks."""
    return track_animals_and_scenery(detections, settings)[0]


def track_animals_and_scenery(detections: SequenceDetections, settings: TrackerSettings) -> tuple[Tracks, Tracks]:
    """Run the online engine and then, if `settings` has one, the whole-sequence linker, which alone finds scenery."""
    if not settings.camera_motion:
        detections = replace(detections, camera_motion=make_unknown_camera_motion(len(detections.times_s)))
    if (linker := settings.linker) is None:
        return track_online(detections, settings), Tracks.make_empty()
    # The linker re-decides every ambiguous link and, unlike the engine, calibrates appearance before it uses it.
    online_tracks = track_online(detections, settings.model_copy(update={"with_reid": False}))
    detections = merge_class_duplicates(detections, online_tracks, linker.min_box_score)
    animals = link_tracks(detections, online_tracks, linker, settings.with_reid)
    scenery = build_scenery_tracks(detections, find_scenery(detections, animals, linker.min_motionless_score))
    if len(scenery.steps):
        detections = remove_scenery(detections, scenery)
        remaining = drop_emptied_tracks(animals, detections)
        # If a track runs from scenery onto a passing animal, link again without the scenery.
        animals = remaining or link_tracks(detections, online_tracks, linker, settings.with_reid)
    return link_dives(detections, animals, linker) if linker.max_dive_s else animals, scenery
