"""Class mapping, box validation and frame filtering for a training set, and checks of the result."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from fishray.datasets.samples import CHANGES, BuildLog, DatasetOptions, DatasetSample, LabelSource, group_samples
from fishray.datasets.writer import SplitStatistics
from fishray.errors import FishrayError, UsageError, format_name_list
from fishray.formats.annotations import Box
from fishray.formats.coco import NO_CLASS_NAME
from fishray.formats.images import NORMALIZED_SIZE, Size, read_image
from fishray.storage.files import map_io, natural_sort_key
from fishray.storage.location import Location

SourceClass = tuple[str, str]  # (source name, class name in that source)

_MAX_LISTED_CLASSES = 30
_MIN_BOX_SIDE = 1e-5  # normalized; label files have six decimals
_CLIP_TOLERANCE = 1e-4  # a smaller overhang is clipped but not counted in "boxes_clipped"


@dataclass(frozen=True)
class ClassMapping:
    names: list[str]
    output_names: dict[SourceClass, str]

    def get_output_name(self, source: str, class_name: str | None) -> str | None:
        """Return the name in the output data set, or None if the class is dropped."""
        return self.output_names.get((source, class_name or NO_CLASS_NAME))


def choose_classes(sources: list[LabelSource], requested: dict[str, list[str]], log: BuildLog) -> ClassMapping:
    available = [(source.name, name) for source in sources for name in _list_class_names(source)]
    _warn_ambiguous_class_numbers(available, requested, log)
    if not requested:
        aliases: dict[str, str] = {}
        kept = {
            source_class: aliases.setdefault(source_class[1].casefold(), source_class[1]) for source_class in available
        }
        return ClassMapping(list(aliases.values()), kept)
    kept = {}
    for name, members in requested.items():
        for source_class in (
            source_class for member in members for source_class in _match_classes(member, available, log)
        ):
            if kept.setdefault(source_class, name) != name:
                raise UsageError(f"--class: '{source_class[1]}' is given to both '{kept[source_class]}' and '{name}'")
    return ClassMapping(list(requested), kept)


def clean_samples(
    source: LabelSource, classes: ClassMapping, options: DatasetOptions, log: BuildLog
) -> Iterator[DatasetSample]:
    """Yield the usable samples of `source`, with mapped classes and normalized, clipped boxes."""
    for sample in map_io(_fill_size, source.samples, source.location):
        boxes = _map_classes(sample, classes)
        if reason := _get_skip_reason(boxes, options):
            log.changes[reason] += 1
            continue
        kept = [box for box in boxes if not box.ignore or options.ignored == "keep"]
        log.changes["boxes_of_other_classes"] += len(sample.boxes) - len(boxes)
        log.changes["boxes_ignored"] += len(boxes) - len(kept)
        yield replace(sample, boxes=_normalize_boxes(kept, sample.size or NORMALIZED_SIZE, log))


def filter_by_spacing(samples: list[DatasetSample], every: int, log: BuildLog) -> list[DatasetSample]:
    """Keep all test frames, and other frames at least `every` apart. A stride would also drop sparse labels."""
    if every == 1:
        return samples
    kept = {sample for sample in samples if sample.split == "test"}
    for frames in group_samples(set(samples) - kept, lambda sample: (sample.video_key, sample.split)).values():
        next_position = None
        for sample in sorted(frames, key=lambda sample: (sample.position, sample.name)):
            if next_position is None or sample.position >= next_position:
                kept.add(sample)
                next_position = sample.position + every
    log.changes["frames_thinned"] += len(samples) - len(kept)
    return [sample for sample in samples if sample in kept]


def require_boxes(samples: list[DatasetSample], log: BuildLog) -> None:
    if not any(sample.boxes for sample in samples):
        raise FishrayError(f"no box is left to train on.{_describe_exclusions(log)}")


def require_usable_splits(samples: list[DatasetSample], options: DatasetOptions, log: BuildLog) -> None:
    by_split = group_samples(samples, lambda sample: sample.split)
    requested = {"train", *by_split, *(["test"] if options.test_share else []), *(["val"] if options.val_share else [])}
    for split in sorted(map(str, requested | ({"val"} if requested == {"train"} else set()))):
        frames = [sample for sample in samples if sample.split == split]
        if not any(sample.boxes for sample in frames):
            raise FishrayError(
                f"the {split} split would have {len(frames):,} frames and no box ({'; '.join(log.split_methods)}). "
                f"Label more, or choose another --split, --val or --val-share.{_describe_exclusions(log)}"
            )


def find_leaked_copies(digests: Mapping[DatasetSample, bytes], log: BuildLog) -> set[DatasetSample]:
    """Return training samples identical to an image that another source holds out. Within one source, only warn."""
    leaked, repeated = set(), []
    for copies in group_samples(digests, digests.__getitem__).values():
        held_out_by = {sample.source for sample in copies if sample.split != "train"}
        for sample in (sample for sample in copies if held_out_by and sample.split == "train"):
            if sample.source in held_out_by:
                repeated.append(sample.name)
            else:
                leaked.add(sample)
    if repeated:
        log.warnings.append(
            f"Training images that are byte for byte the same as a held-out one: {len(repeated):,} "
            f"({format_name_list(repeated)}). --group can keep copies of a video in one split."
        )
    log.changes["frames_leaked"] += len(leaked)
    return leaked


def warn_incomplete_splits(table: Mapping[str, SplitStatistics], log: BuildLog) -> None:
    if "val" not in table:
        log.warnings.append(
            "There is no validation split, so `val` in data.yaml names the test images. Before choosing checkpoints "
            "or thresholds on it, build with --val-share 0.2, which holds out training videos."
        )
    for split, row in table.items():
        if split != "total" and (absent := [name for name, count in row.boxes_by_class.items() if not count]):
            log.warnings.append(f"The {split} split has no box of: {format_name_list(absent)}.")


def _describe_exclusions(log: BuildLog) -> str:
    non_exclusions = ("boxes_clipped", "frames_taken_as_empty")
    return "".join(
        f" {CHANGES[key]}: {count:,}." for key, count in log.changes.items() if count and key not in non_exclusions
    )


def _list_class_names(source: LabelSource) -> list[str]:
    used = {box.class_name or NO_CLASS_NAME for sample in source.samples for box in sample.boxes}
    return list(dict.fromkeys([*source.class_names, *sorted(used, key=natural_sort_key)]))


def _match_classes(member: str, available: list[SourceClass], log: BuildLog) -> list[SourceClass]:
    """Return the classes that match the pattern `member`.

    No match is an error, since a misspelt name would turn animals into background. For a class number it is only a
    warning, since the number may not occur in these sequences.
    """
    matched = [source_class for source_class in available if _is_named(source_class, member.casefold())]
    if not matched:
        names = list(dict.fromkeys(name for _, name in available))
        listed = ", ".join(names[:_MAX_LISTED_CLASSES]) + (", …" if names[_MAX_LISTED_CLASSES:] else "")
        message = f"--class: no source has a class '{member}'; they have {listed or 'no boxes'}"
        if not (member.isdecimal() and any(map(str.isdecimal, names))):
            raise UsageError(message)
        log.warnings.append(f"{message}.")
    return matched


def _is_named(source_class: SourceClass, member: str) -> bool:
    aliases = (source_class[1].casefold(), ":".join(source_class).casefold())
    return member in aliases or fnmatchcase(aliases[":" in member], member)


def _warn_ambiguous_class_numbers(available: list[SourceClass], requested: dict[str, list[str]], log: BuildLog) -> None:
    numbered = list(dict.fromkeys(source for source, name in available if name.isdecimal()))
    if len(numbered) > 1 and not requested:
        log.warnings.append(
            f"{numbered[0]} and {numbered[1]} only number their classes, and equal numbers were taken for one class. "
            f"If they are not, name them, as in --class fish={numbered[0]}:0,{numbered[1]}:1."
        )


def _fill_size(sample: DatasetSample) -> DatasetSample:
    if sample.size is None and sample.boxes and isinstance(sample.image, Location):
        return replace(sample, size=read_image(sample.image)[1])
    return sample


def _map_classes(sample: DatasetSample, classes: ClassMapping) -> list[Box]:
    """Rename the classes and drop unmapped boxes. An ignored region without a class is kept: it may contain any."""
    renamed = ((box, classes.get_output_name(sample.source, box.class_name)) for box in sample.boxes)
    return [box._replace(class_name=name) for box, name in renamed if name or (box.ignore and not box.class_name)]


def _get_skip_reason(boxes: list[Box], options: DatasetOptions) -> str | None:
    """Return a key of CHANGES if the frame has an animal without a usable box, which YOLO would learn as background."""
    if any(box.animals != 1 and not box.ignore for box in boxes):
        return "frames_with_points"
    return "frames_with_ignored" if options.ignored == "skip" and any(box.ignore for box in boxes) else None


def _normalize_boxes(boxes: list[Box], size: Size, log: BuildLog) -> list[Box]:
    valid: dict[Box, None] = {}
    for box in boxes:
        normalized = [edge / side for edge, side in zip(box.corners, size * 2, strict=True)]
        x1, y1, x2, y2 = (min(max(value, 0.0), 1.0) for value in normalized)
        clipped = Box(0, None, x1, y1, x2, y2, box.class_name)
        if not (x2 - x1 >= _MIN_BOX_SIDE and y2 - y1 >= _MIN_BOX_SIDE and box.class_name):
            log.changes["boxes_invalid" if box.class_name else "boxes_ignored"] += 1
        elif clipped in valid:
            log.changes["boxes_repeated"] += 1
        else:
            log.changes["boxes_clipped"] += min(normalized) < -_CLIP_TOLERANCE or max(normalized) > 1 + _CLIP_TOLERANCE
            valid[clipped] = None
    return list(valid)
