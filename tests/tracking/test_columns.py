from dataclasses import replace

import numpy as np
import pytest

from fishray.tracking.columns import Tracks
from tests.tracking.online.scenes import make_box, make_sequence


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("times_s", [1, 1], "times_s must increase, but row 1"),
        ("times_s", [0, np.inf], "times_s must be finite"),
        ("steps", [1, 0], "never decrease, but row 1"),
        ("steps", [-1, 0], "count from 0"),
        ("steps", [0, 2], "indices into times_s"),
        ("boxes", np.zeros((2, 5)), r"boxes must have shape \(2, 4\)"),
        ("boxes", [[0, 0, 1, 1], [0, 0, 1, np.nan]], "boxes must be finite, but row 1"),
        ("scores", [0.5, 80], "from 0 to 1"),
        ("class_ids", [0, -1], "not be negative"),
        ("camera_motion", np.zeros((1, 2, 3)), "camera_motion must have shape"),
    ],
)
def test_invalid_detections_are_rejected(column, values, message):
    with pytest.raises(ValueError, match=message):
        replace(make_sequence([[make_box(1)], [make_box(2)]]), **{column: values})


def test_the_columns_of_tracks_must_be_of_one_length():
    with pytest.raises(ValueError, match="track_ids must have shape"):
        replace(Tracks.make_empty(), track_ids=[1])
