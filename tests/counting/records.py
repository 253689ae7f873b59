import numpy as np

from fishray.counting.observations import ObservationArrays, round_to_microseconds


def make_observations(frames, centres=None):
    """Each element of `frames` is the frame's duration in seconds and its set of track ids."""
    weights_s = np.array([weight_s for weight_s, _ in frames], float)
    rows = [(step, track) for step, (_, tracks) in enumerate(frames) for track in sorted(tracks)]
    steps, tracks = np.array(rows, np.int64).reshape(-1, 2).T
    centres = np.zeros((len(rows), 2)) if centres is None else np.array(centres, float).reshape(-1, 2)
    ones = np.ones(len(rows), np.int64)
    return ObservationArrays(
        round_to_microseconds(np.cumsum(weights_s) - weights_s), weights_s, steps, 0 * ones, tracks, ones, centres, ones
    )
