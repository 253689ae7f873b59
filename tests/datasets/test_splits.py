import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fishray.datasets.filtering import filter_by_spacing
from fishray.datasets.samples import BuildLog, DatasetOptions, DatasetSample, group_samples
from fishray.datasets.sources import infer_frame_positions
from fishray.datasets.splits import split_samples
from fishray.datasets.writer import SamplingStatistics, compute_sampling_statistics
from fishray.detector.training.resampling import resample_positives
from fishray.errors import UsageError
from fishray.formats.annotations import Box
from fishray.storage.location import Location

HYPOTHESIS_SETTINGS = settings(derandomize=True, deadline=None, max_examples=40)
FISH = [Box(0, None, 0, 0, 1, 1, "fish")]


def make_video(name, frames, boxes=FISH, split=None, source="s"):
    return [
        DatasetSample(source, f"{name}/{n}", name, n, name, Location("/x"), None, boxes, split) for n in range(frames)
    ]


def make_videos(*lengths, **options):
    return [sample for number, length in enumerate(lengths) for sample in make_video(f"v{number}", length, **options)]


def split_and_group(samples, log=None, **options):
    split = group_samples(
        split_samples(samples, DatasetOptions(**options), log or BuildLog()), lambda sample: sample.video
    )
    return {
        name: [sample.split for sample in sorted(frames, key=lambda sample: sample.position)]
        for name, frames in split.items()
    }


@HYPOTHESIS_SETTINGS
@given(st.lists(st.integers(1, 40), min_size=3, max_size=8), st.integers(0, 3), st.sampled_from([0, 0.2]), st.randoms())
def test_a_split_by_video_divides_no_video_and_has_animals_in_every_split(lengths, empty, test_fraction, random):
    samples = make_videos(*lengths) + [sample for n in range(empty) for sample in make_video(f"empty{n}", 9, [])]
    options = {"split": "video", "test_share": test_fraction, "seed": random.randrange(99)}

    result = split_and_group(samples, **options)

    assert all(len(set(splits)) == 1 for splits in result.values())
    positive_splits = {splits[0] for name, splits in result.items() if name.startswith("v")}
    assert positive_splits == {"train", "val", "test" if test_fraction else "val"}
    assert split_and_group(samples[::-1], **options) == result


@HYPOTHESIS_SETTINGS
@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=5), st.sampled_from(["auto", "time"]), st.sampled_from([0, 0.2])
)
def test_no_training_frame_follows_a_held_out_one(lengths, split, test_fraction):
    for splits in split_and_group(make_videos(*lengths)[::-1], split=split, test_share=test_fraction).values():
        assert splits == sorted(splits, key=["train", "val", "test"].index)
        assert split == "auto" or abs(splits.count("train") - (0.7 - test_fraction) * len(splits)) <= 0.51


@pytest.mark.parametrize(
    ("lengths", "method"), [((10, 10, 10), "by video"), ((10, 10), "by time"), ((100, 2, 2), "by time")]
)
def test_whole_videos_are_held_out_only_within_the_fraction_tolerance(lengths, method):
    split_and_group(make_videos(*lengths), log := BuildLog())

    assert method in log.split_methods[0]


def test_each_source_is_in_both_splits():
    result = split_and_group(make_videos(*[10] * 9) + make_video("mine", 10, source="other"))

    assert result["mine"] == ["train"] * 7 + ["val"] * 3


def test_groups_stay_whole_and_may_be_named():
    samples = [sample for site in ("n", "s", "s2", "w") for take in "ab" for sample in make_video(f"{site}_{take}", 5)]

    result = split_and_group(samples, group="^[^_]+", test=["s"])

    assert all(result[f"{site}_a"] == result[f"{site}_b"] for site in ("n", "s", "s2", "w"))
    assert [name for name, splits in result.items() if "test" in splits] == ["s_a", "s_b"]
    assert sum("val" in splits for splits in result.values()) == 2


def test_validation_is_taken_from_a_published_training_split_only_when_asked():
    samples = make_videos(*[5] * 5, split="train") + make_video("t", 5, split="test")

    def count_splits(**options):
        splits = [splits[0] for splits in split_and_group(samples, **options).values()]
        return [splits.count(name) for name in ("train", "val", "test")]

    assert (count_splits(), count_splits(val_share=0.2), count_splits(split="video")) == (
        [5, 0, 1],
        [4, 1, 1],
        [4, 2, 0],
    )


def test_a_published_split_that_is_random_by_frame_is_reported():
    frames = zip(make_video("a", 9, split="train"), make_video("a", 9, split="val"), strict=True)

    split_and_group([pair[number % 2] for number, pair in enumerate(frames)], log := BuildLog())

    assert "mixes the images of 'a'" in log.warnings[0]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"group": r".*"}, "at random"),
        ({"group": "x"}, "matches nothing in 'v0/0'"),
        ({"val": ["v"]}, r"matches none of the labelled videos \(v0, v1\)"),
        ({"val": ["v0"], "test": ["v*"]}, "named by both"),
        ({"split": "video", "test_share": 0.2}, "needs 3 videos with animals, not 2"),
    ],
)
def test_an_impossible_split_reports_the_cause(options, cause):
    with pytest.raises(UsageError, match=cause):
        split_and_group(make_videos(5, 5), **options)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ([f"{clip}_{n}" for clip in ("a1", "a2") for n in range(8, 13)], ["a1"] * 5 + ["a2"] * 5),
        ([f"train/images/a_{n}_jpg.rf.{n}f" for n in range(5)], ["set"] * 5),
        ([f"dive/2021-03-04_12-{m}-0{s}" for m in (10, 11) for s in range(5)], ["dive"] * 10),
        (["cod", "eel", "ray"], ["set"] * 3),
    ],
)
def test_videos_and_frame_order_are_inferred_from_names(names, expected):
    positions = infer_frame_positions([Location(f"/set/{name}.jpg") for name in names[::-1]], Location("/set"))

    ordered = sorted(positions, key=lambda image: positions[image][1:])
    assert [image.url for image in ordered] == [f"/set/{name}.jpg" for name in names]
    assert [positions[image].video for image in ordered] == expected


def test_spacing_keeps_sparse_labels_and_the_test_split():
    sparse = make_video("b", 20, split="train")[1::6]

    kept = filter_by_spacing(
        make_video("a", 9, split="train") + sparse + make_video("c", 3, split="test"), 4, BuildLog()
    )

    assert [sample.position for sample in kept] == [0, 4, 8, 1, 7, 13, 19, 0, 1, 2]


def test_resampling_matches_table_2_and_is_idempotent():
    entries = resample_positives(make_video("a", 5340) + make_video("b", 7791, []), ratio=2, seed=0)

    assert compute_sampling_statistics(entries) == SamplingStatistics(23_373, 15_582, 7_791, {2: 438, 3: 4_902})
    assert resample_positives(entries, ratio=2, seed=1) == entries


@pytest.mark.parametrize("method", ["auto", "time"])
@pytest.mark.parametrize(("first", "train_count"), [(0, 7), (40, 47)])
def test_video_that_starts_or_ends_in_empty_water_has_animals_in_both_splits(method, first, train_count):
    with_fish, empty = make_video("v", 50), make_video("v", 50, [])
    samples = empty[:first] + with_fish[first : first + 10] + empty[first + 10 :]

    assert split_and_group(samples, split=method) == {"v": ["train"] * train_count + ["val"] * (50 - train_count)}
