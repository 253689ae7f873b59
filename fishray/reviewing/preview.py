"""The counts after an edit, from only the frames that it can affect. The page shows them until the overview arrives.

The overview takes time in proportion to the whole sequence. This counts one interval before and after the edit, with
the same code, and adds the difference to the previous overview.
"""

from dataclasses import replace

import numpy as np

from fishray.counting.measures import measure_abundance
from fishray.counting.observations import ObservationArrays
from fishray.deployments.observations import DeploymentObservations
from fishray.reviewing.responses import Json
from fishray.reviewing.sequence import ReviewSequence
from fishray.reviewing.sequence_cache import OpenSequence

_MAX_FRACTION = 0.25  # of the sequence's frames; for a longer interval the overview is nearly as fast


def preview_counts(before: OpenSequence, after: OpenSequence) -> list[Json] | None:
    """Return the overview's `counts` with the new MaxN, MeanCount and track count, or None if that would be slow."""
    if not before.has_overview or before.tasks is not after.tasks or before.tasks[0].source != "tracks":
        return None
    start, stop = _find_affected_steps(before.sequence, after.sequence)
    if not 0 < stop - start <= _MAX_FRACTION * len(after.sequence.frame_index):
        return None
    old, new = (
        replace(entry, sequence=entry.sequence.slice_steps(start, stop), sibling_observations={})
        for entry in (before, after)
    )
    rows = {(row["deployment"], row["class_name"]): row for row in before.overview["counts"]}
    for task, review in zip(before.tasks, before.reviews, strict=True):
        intervals, arrays = (old.read_observations(task), new.read_observations(task)), review.observations.arrays
        steps = arrays.times_s.searchsorted(intervals[0].arrays.times_s)
        for name, class_review in review.classes.items() if len(steps) else ():
            row, (removed, added) = rows[task.deployment.name, name], (_select_class(each, name) for each in intervals)
            if row["max_n"] is None:
                continue
            counts = (
                class_review.evidence.counts.copy() if class_review.evidence else np.zeros(len(arrays.times_s), int)
            )
            counts[steps] += np.subtract(*(np.bincount(each.steps, minlength=len(steps)) for each in (added, removed)))
            track_counts = [measure_abundance(each).track_count or 0 for each in (added, removed)]
            rows[task.deployment.name, name] = row | {
                "max_n": int(counts.max()),
                "mean_count": round(float(counts @ arrays.weights_s / arrays.weights_s.sum()), 9),
                "track_count": row["track_count"] + track_counts[0] - track_counts[1],
            }
    return list(rows.values())


def _select_class(observations: DeploymentObservations, name: str | None) -> ObservationArrays:
    names = observations.class_names
    return observations.arrays.select_class(names.index(name) if name in names else -1)


def _find_affected_steps(before: ReviewSequence, after: ReviewSequence) -> tuple[int, int]:
    """Return the half-open range of the changed annotations, extended over the tracks that they may affect."""
    old, new, tracked = before.annotations, after.annotations, after.tracked
    changed = (
        old[~np.isin(old.annotation_ids, new.annotation_ids)] + new[~np.isin(new.annotation_ids, old.annotation_ids)]
    )
    keys = np.r_[
        changed.frame_keys, new.frame_keys[new.is_animal & np.isin(new.track_ids, changed.track_ids[changed.is_animal])]
    ]
    if not len(keys):
        return 0, 0
    track_ids = np.unique(tracked.track_ids[tracked.find_frame_slice(keys.min(), keys.max())])
    keys = (
        np.r_[keys, tracked.frame_keys[np.isin(tracked.track_ids, track_ids, kind="table")]] if len(track_ids) else keys
    )
    start, stop = after.frame_index.find_steps(np.array([keys.min(), keys.max() + 1])).tolist()
    return start, stop
