"""Assigns frames to splits by whole video, whole group or time; never at random by frame."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from fishray.datasets.samples import DEFAULT_VAL_FRACTION, BuildLog, DatasetOptions, DatasetSample, group_samples
from fishray.errors import UsageError, format_name_list
from fishray.formats.images import Split
from fishray.storage.files import match_name

SplitFractions = dict[Split, float]
SplitAssignment = dict[DatasetSample, Split]  # contains only held-out frames

_FRACTION_TOLERANCE = 0.5  # maximum relative error of the held-out fraction for an automatic split by video


def split_samples(samples: list[DatasetSample], options: DatasetOptions, log: BuildLog) -> list[DatasetSample]:
    samples = _assign_groups(samples, options.group) if options.group else samples
    # Source splits count only if something is left for training: a single directory named `test` is not a split.
    if not (options.is_automatic and any(sample.split in (None, "train") for sample in samples)):
        samples = [replace(sample, split=None) for sample in samples]
    held_out = _assign_named_groups(samples, options, log)
    for pool in _iter_pools(samples, options):
        source_splits = {sample.split for sample in pool if sample.split}
        names = format_name_list(list(group_samples(pool, lambda sample: sample.source)))
        if source_splits - {"train"}:
            log.split_methods.append(f"{names}: its own split is kept")
            _warn_if_interleaved(pool, log)
        unassigned = [sample for sample in pool if sample.split in (None, "train") and sample not in held_out]
        if unassigned and (fractions := _get_fractions(options, source_splits)):
            method, assignment = _split_pool(unassigned, fractions, options)
            log.split_methods.append(f"{names}: {method}")
            held_out |= assignment
    return [replace(sample, split=held_out.get(sample) or sample.split or "train") for sample in samples]


def _assign_groups(samples: list[DatasetSample], pattern: str) -> list[DatasetSample]:
    regrouped = []
    for sample in samples:
        if not (match := re.search(pattern, sample.name)):
            raise UsageError(f"--group '{pattern}' matches nothing in '{sample.name}' of {sample.source}")
        regrouped.append(replace(sample, group="/".join(filter(None, match.groups())) or match[0]))
    if 2 * len({sample.group for sample in regrouped}) > len(samples):
        raise UsageError(f"--group '{pattern}' gives most frames a group of their own, which would split at random")
    return regrouped


def _list_groups(samples: Iterable[DatasetSample], options: DatasetOptions) -> list[list[DatasetSample]]:
    """Return the groups, sorted. User-defined groups span sources; video names are local to a source."""
    groups = group_samples(samples, lambda sample: (sample.group, "" if options.has_groups else sample.source))
    return [groups[key] for key in sorted(groups)]


def _assign_named_groups(samples: list[DatasetSample], options: DatasetOptions, log: BuildLog) -> SplitAssignment:
    held_out: SplitAssignment = {}
    requests: dict[Split, list[str]] = {"val": options.val, "test": options.test}
    groups = _list_groups(samples, options)
    for split, patterns in requests.items():
        for sample in (sample for pattern in patterns for sample in _match_groups(groups, pattern, split)):
            if held_out.setdefault(sample, split) != split:
                raise UsageError(f"{sample.video} is named by both --val and --test")
        log.split_methods += [f"{split}: as named, {format_name_list(patterns)}"] if patterns else []
    return held_out


def _match_groups(groups: list[list[DatasetSample]], pattern: str, split: Split) -> list[DatasetSample]:
    def is_named(group: list[DatasetSample]) -> bool:
        videos = {sample.video_key for sample in group}
        names = [name for _, video in videos for name in (video, video.rpartition("/")[2])]
        names += map(":".join, videos) if ":" in pattern else []
        return any(match_name(name, pattern) for name in (group[0].group, *names))

    if matches := [sample for group in filter(is_named, groups) for sample in group]:
        return matches
    listed = format_name_list([group[0].video for group in groups])
    raise UsageError(f"--{split} '{pattern}' matches none of the labelled videos ({listed})")


def _iter_pools(samples: list[DatasetSample], options: DatasetOptions) -> Iterator[list[DatasetSample]]:
    """Yield the sets to split independently. In automatic mode each unsplit source is one, so it is in every split."""
    if not options.is_automatic:
        yield samples
        return
    sources = group_samples(samples, lambda sample: sample.source).values()
    yield from (source for source in sources if not any(sample.split for sample in source))
    if presplit := [sample for source in sources if any(item.split for item in source) for sample in source]:
        yield presplit


def _get_fractions(options: DatasetOptions, source_splits: set[Split]) -> SplitFractions:
    """Return the fractions to hold out, in temporal order. With an existing split, only explicit ones apply."""
    default = 0 if source_splits - {"train"} or options.val else DEFAULT_VAL_FRACTION
    val_fraction = default if options.val_share is None else options.val_share
    fractions: SplitFractions = {"val": val_fraction, "test": options.test_share}
    if conflict := next((split for split in source_splits if fractions.get(split)), None):
        raise UsageError(f"--{conflict}-share: a source has its own {conflict} split; add --split to split it again")
    return {split: fraction for split, fraction in fractions.items() if fraction}


def _split_pool(
    samples: list[DatasetSample], fractions: SplitFractions, options: DatasetOptions
) -> tuple[str, SplitAssignment]:
    groups = _list_groups(samples, options)
    if options.split != "time":
        assignment = _split_by_group(groups, fractions, np.random.default_rng(options.seed))
        unit = "group" if options.has_groups else "video"
        if not options.is_automatic:
            _require_positive_groups(groups, len(fractions) + 1, unit)
        if not options.is_automatic or _is_within_tolerance(assignment, samples, fractions):
            return f"split by {unit}", assignment
    videos = groups if options.group else group_samples(samples, lambda sample: sample.video_key).values()
    method = f"split by time; each video's last {sum(fractions.values()):.0%}"
    assignment = {sample: split for video in videos for sample, split in _split_by_time(video, video, fractions)}
    if len({assignment.get(sample) for sample in samples if sample.boxes}) > len(fractions):
        return f"{method} is held out", assignment
    # A split has no animal, as when the video starts or ends with empty water.
    pairs = (
        _split_by_time(video, [sample for sample in video if sample.boxes] or video, fractions) for video in videos
    )
    return f"{method} of the frames with animals is held out", dict(itertools.chain(*pairs))


def _count_positives(samples: Iterable[DatasetSample]) -> int:
    return sum(bool(sample.boxes) for sample in samples)


def _require_positive_groups(groups: list[list[DatasetSample]], min_count: int, unit: str) -> None:
    if (positive := sum(map(bool, map(_count_positives, groups)))) < min_count:
        raise UsageError(f"a split by {unit} needs {min_count} {unit}s with animals, not {positive}; use --split time")


def _is_within_tolerance(assignment: SplitAssignment, samples: list[DatasetSample], fractions: SplitFractions) -> bool:
    held_out, total = group_samples(assignment, assignment.__getitem__), _count_positives(samples)
    return all(
        abs(_count_positives(held_out.get(split, [])) - fraction * total) / fraction <= _FRACTION_TOLERANCE * total
        for split, fraction in fractions.items()
    )


def _split_by_group(
    groups: list[list[DatasetSample]], fractions: SplitFractions, rng: np.random.Generator
) -> SplitAssignment:
    """Assign whole groups, stratified by whether they contain animals."""
    shuffled = [groups[index] for index in rng.permutation(len(groups))]
    positive = [group for group in shuffled if _count_positives(group)]
    empty = [group for group in shuffled if not _count_positives(group)]
    splits = _assign_splits(list(map(_count_positives, positive)), fractions, min_count=1)
    splits += _assign_splits(list(map(len, empty)), fractions, min_count=0)
    return {sample: split for group, split in zip(positive + empty, splits, strict=True) if split for sample in group}


def _assign_splits(weights: list[int], fractions: SplitFractions, min_count: int) -> list[Split | None]:
    """Greedily fill each split to its fraction of `weights`, or with the `min_count` lightest. One is left to train."""
    splits: list[Split | None] = [None] * len(weights)
    for split_index, (split, fraction) in enumerate(fractions.items()):
        unassigned = [index for index, assigned in enumerate(splits) if not assigned]
        capacity, deficit = (
            len(unassigned) - 1 - min_count * (len(fractions) - split_index - 1),
            fraction * sum(weights),
        )
        selected: list[int] = []
        for index in unassigned:
            if len(selected) < capacity and weights[index] < 2 * deficit:
                selected.append(index)
                deficit -= weights[index]
        for index in selected or sorted(unassigned, key=weights.__getitem__)[: min(min_count, max(capacity, 0))]:
            splits[index] = split
    return splits


def _split_by_time(
    video: list[DatasetSample], measured: list[DatasetSample], fractions: SplitFractions
) -> Iterator[tuple[DatasetSample, Split]]:
    """Hold out the last labelled frames of `video` (dolphin paper, 4.2). Copies of a frame stay in one split.

    `fractions` apply to the frames of `measured`, which is a subset of `video`.
    """
    by_frame = group_samples(video, lambda sample: (sample.video_key, sample.position))
    ordered, offset = sorted(by_frame), 1 - sum(fractions.values())
    measured_keys = {(sample.video_key, sample.position) for sample in measured}
    cuts = [index for index, key in enumerate(ordered) if key in measured_keys] + [len(ordered)]
    for split, fraction in fractions.items():
        bounds = (offset, offset + fraction)
        start, stop = (cuts[max(1, int(bound * len(measured_keys) + 0.5 + 1e-9))] for bound in bounds)
        yield from ((sample, split) for key in ordered[start:stop] for sample in by_frame[key])
        offset += fraction


def _warn_if_interleaved(samples: list[DatasetSample], log: BuildLog) -> None:
    for (source, video), frames in group_samples(samples, lambda sample: sample.video_key).items():
        ordered = sorted(frames, key=lambda sample: sample.position)
        if len(list(itertools.groupby(sample.split for sample in ordered))) > 3:
            log.warnings.append(
                f"{source}: its own split mixes the images of '{video}' between training and held-out data. "
                "If they are frames of a video, held-out scores will be optimistic; --split time splits them again."
            )
            return
