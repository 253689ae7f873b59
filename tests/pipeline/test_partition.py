import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fishray.pipeline.detect import prefetch_items
from fishray.pipeline.partition import Segment, SegmentSizing, batch_segments, plan_segments
from fishray.pipeline.scan import scan_video
from fishray.results.checkpoints import compute_cache_key
from fishray.results.store import Results
from fishray.results.videos import Video
from tests.support.clips import write_clip


@pytest.fixture(scope="module")
def scanned(tmp_path_factory):
    directory = tmp_path_factory.mktemp("plan")
    results = Results(directory / "results")
    return results, scan_video(results, Video("a.mp4", str(write_clip(directory / "a.mp4", frames=120))))


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from([1, 2, 6]),
    st.builds(SegmentSizing, st.integers(1, 8), st.integers(1, 200), st.none() | st.floats(0.001, 10), st.booleans()),
    st.builds(SegmentSizing, st.integers(1, 8), st.integers(1, 200), has_slow_network=st.booleans()),
    st.randoms(),
)
def test_every_frame_is_planned_once_also_when_resuming_with_other_sizes(
    scanned, stride, sizing, resumed_sizing, random
):
    results, video = scanned
    finished = [s for s in plan_segments(results, [video], {}, 30 / stride, sizing) if random.random() < 0.5]
    finished_ranges = {compute_cache_key(video): [(segment.start, segment.stop) for segment in finished]}

    remaining = plan_segments(results, [video], finished_ranges, 30 / stride, resumed_sizing)

    assert sorted(frame for s in finished + remaining for frame in range(s.start, s.stop)) == list(range(120))
    assert sum(segment.frames_to_analyse for segment in finished + remaining) == 120 // stride
    assert all(0 < segment.frames_to_analyse <= resumed_sizing.max_frames for segment in remaining)


def test_one_video_is_split_just_after_keyframes(scanned):
    segments = plan_segments(scanned[0], [scanned[1]], {}, None, SegmentSizing(worker_count=2, max_frames=600))

    assert len(segments) >= 4
    assert all(segment.start % 12 == 1 for segment in segments[1:])


def test_a_slow_network_gets_segments_shorter_than_the_keyframe_interval_at_the_end(scanned):
    segments = plan_segments(scanned[0], [scanned[1]], {}, None, SegmentSizing(2, 150, has_slow_network=True))

    assert segments[1].start % 12 == 1
    assert max(segment.frames_to_analyse for segment in segments[-4:]) <= 6


def test_prefetching_is_bounded_and_closes_its_source():
    produced = []
    source = (produced.append(number) or number for number in itertools.count())
    prefetched = prefetch_items(source, 2)

    assert list(itertools.islice(prefetched, 5)) == [0, 1, 2, 3, 4]
    prefetched.close()

    assert len(produced) <= 7
    assert next(source, "closed") == "closed"


def test_prefetching_propagates_exceptions():
    with pytest.raises(ZeroDivisionError):
        list(prefetch_items((1 / number for number in (2, 1, 0)), 2))


def make_segments(lengths):
    return [Segment(str(number), "", "", 0, length, length) for number, length in enumerate(lengths)]


@settings(derandomize=True)
@given(st.lists(st.integers(1, 600)), st.integers(1, 8))
def test_batches_contain_each_segment_once_and_respect_max_frames(lengths, worker_count):
    segments = make_segments(lengths)

    batches = batch_segments(segments, SegmentSizing(worker_count, 600))

    assert [segment for batch in batches for segment in batch] == segments
    assert all(0 < sum(segment.frames_to_analyse for segment in batch) <= 600 for batch in batches)


def test_short_files_are_batched_except_near_the_end():
    sizes = [len(batch) for batch in batch_segments(make_segments([15] * 500), SegmentSizing(2, 600))]

    assert sizes[:15] == [20] * 15
    assert sizes[-4:] == [1] * 4


def count_tasks(lengths, sizing):
    return len(batch_segments(make_segments(lengths), sizing))


def test_tasks_do_not_shrink_while_later_videos_remain(scanned):
    sizing = SegmentSizing(worker_count=2, max_frames=600, later_frames=100_000)

    assert len(plan_segments(scanned[0], [scanned[1]], {}, None, sizing)) == 1
    assert count_tasks([15] * 16, sizing) == 1


def test_a_large_pool_gets_fewer_tasks():
    assert count_tasks([600] * 80, SegmentSizing(16, 600, later_frames=10**8)) == 80
    assert count_tasks([600] * 80, SegmentSizing(800, 600, later_frames=10**8)) == 20
    assert count_tasks([60] * 4800, SegmentSizing(800, 600)) == 300
