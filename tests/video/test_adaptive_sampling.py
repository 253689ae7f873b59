import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fishray.video.sampling import sample_adaptively

PROBE_FRAMES = np.array([*range(0, 120, 6), 119])


def run_sampling(triggers, boundaries=()):
    """Return, for each processed frame, whether any segment processed it densely."""
    frames = {}

    def process_frames(indices, dense):
        frames.update({frame: dense or frames.get(frame, False) for frame in indices.tolist()})
        return triggers.intersection(indices.tolist())

    for start, stop in itertools.pairwise([0, *sorted(boundaries), len(PROBE_FRAMES)]):
        sample_adaptively(PROBE_FRAMES, range(start, stop), process_frames)
    return frames


def test_without_triggers_only_probe_frames_are_processed():
    assert run_sampling(set()) == dict.fromkeys(PROBE_FRAMES.tolist(), False)


def test_dense_sampling_extends_past_probes_that_do_not_trigger():
    triggers = set(range(33, 69)) - {36, 42, 54, 60, 66}

    assert {frame for frame, dense in run_sampling(triggers).items() if dense} == set(range(25, 73))


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sets(st.integers(0, 119), max_size=70), st.sets(st.integers(1, len(PROBE_FRAMES) - 1)))
def test_segment_boundaries_do_not_change_the_processed_frames(triggers, boundaries):
    assert run_sampling(triggers, boundaries) == run_sampling(triggers)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 113), st.integers(6, 40))
def test_triggers_that_span_an_interval_are_all_processed(start, length):
    triggers = set(range(start, min(start + length, 120)))

    assert triggers <= run_sampling(triggers).keys()
