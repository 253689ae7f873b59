"""The command that builds training sets."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import fishray
from fishray.cli.options import Json
from fishray.cli.output import console, create_table, print_lines, sanitize_text, show_progress

if TYPE_CHECKING:
    from fishray.datasets.api import DatasetSummary
    from fishray.datasets.writer import SamplingStatistics, SplitStatistics

_MAX_CLASSES = 25


def dataset(
    sources: Annotated[
        list[str],
        typer.Argument(metavar="SOURCE...", help="Results directories, MOTChallenge, YOLO, COCO or Pascal VOC."),
    ],
    out: Annotated[str, typer.Option(metavar="DIR", help="A new directory for the data set.")],
    classes: Annotated[
        list[str] | None,
        typer.Option("--class", metavar="NAME[=A,B]", help="Keep this class, or merge A and B into it. Repeatable."),
    ] = None,
    split: Annotated[str, typer.Option(help="auto, video, group or time. auto keeps a source's own split.")] = "auto",
    group: Annotated[str | None, typer.Option(metavar="REGEX", help="The part of a name that is its group.")] = None,
    group_column: Annotated[str | None, typer.Option(help="Group by this column of the deployments.")] = None,
    val: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Validate on this video or group.")] = None,
    test: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Test on this video or group.")] = None,
    val_share: Annotated[float | None, typer.Option(help="The validation fraction; 0.3 if none is held out.")] = None,
    test_share: Annotated[float, typer.Option(help="The test fraction.")] = 0,
    every: Annotated[int, typer.Option(metavar="N", help="Keep frames at least N apart, except in test.")] = 1,
    positive_ratio: Annotated[
        float, typer.Option(help="Repeat training frames with animals up to this many per empty one.")
    ] = 0,
    ignored: Annotated[
        str, typer.Option(help="For an ignored box: skip its frame, keep it, or make it background.")
    ] = "skip",
    unlabelled: Annotated[str, typer.Option(help="For an image without labels: auto, skip or empty.")] = "auto",
    seed: Annotated[int, typer.Option(help="Seeds which videos are held out and which frames repeated.")] = 0,
    replace: Annotated[bool, typer.Option("--replace", help="Replace a data set that this command built.")] = False,
    as_json: Json = False,
) -> None:
    """Build a YOLO training set from labels, split so that held-out frames are really unseen."""
    class_mapping = _parse_classes(classes or [])
    with show_progress() as progress:
        summary = fishray.dataset(
            sources,
            out,
            classes=class_mapping,
            split=split,
            group=group,
            group_column=group_column,
            val=_split_items(*val or []),
            test=_split_items(*test or []),
            val_share=val_share,
            test_share=test_share,
            every=every,
            positive_ratio=positive_ratio,
            ignored=ignored,
            unlabelled=unlabelled,
            seed=seed,
            replace=replace,
            progress=progress,
        )
    if as_json:
        typer.echo(json.dumps(asdict(summary), indent=2))
    else:
        _print_dataset(summary)


def _split_items(*lists: str) -> list[str]:
    return [item.strip() for text in lists for item in text.split(",")]


def _parse_classes(options: list[str]) -> dict[str, list[str]]:
    classes: dict[str, list[str]] = {}
    for option in options:
        names, merges, members = option.partition("=")
        for name in [names.strip()] if merges else _split_items(names):
            classes.setdefault(name, []).extend(_split_items(members) if merges else [name])
    return classes


def _print_dataset(summary: "DatasetSummary") -> None:
    from fishray.datasets.samples import CHANGES

    print_lines(*(f"Read {source['name']} as {source['kind']}" for source in summary.sources), *summary.split_methods)
    _print_splits(summary.splits)
    _print_classes(summary)
    if summary.sampling:
        _print_sampling(summary.splits["train"], summary.sampling)
    always = ("boxes_clipped", "boxes_invalid")
    print_lines(*(f"{CHANGES[key]}: {count:,}" for key, count in summary.changes.items() if count or key in always))
    print_lines(*(f"Warning: {warning}" for warning in summary.warnings), f"Wrote {summary.data}")


def _format_counts(*counts: int) -> list[str]:
    return [f"{count:,}" for count in counts]


def _print_splits(splits: dict[str, "SplitStatistics"]) -> None:
    table = create_table(["Split"], ["Videos", "Frames", "With animals", "Without", "Boxes", "Small and medium"])
    for name, row in splits.items():
        counts = _format_counts(row.videos, row.frames, row.frames_with_animals, row.frames_without_animals, row.boxes)
        table.add_row(name, *counts, f"{row.small_and_medium_share:.1%}")
    console.print(table)


def _print_classes(summary: "DatasetSummary") -> None:
    table = create_table(["Boxes of class"], list(summary.splits))
    for name in summary.class_names[:_MAX_CLASSES]:
        table.add_row(
            sanitize_text(name), *_format_counts(*(row.boxes_by_class[name] for row in summary.splits.values()))
        )
    console.print(table)
    if more := len(summary.class_names[_MAX_CLASSES:]):
        print_lines(f"{more:,} more classes are in dataset.json.")


def _print_sampling(before: "SplitStatistics", after: "SamplingStatistics") -> None:
    table = create_table(["Training list"], ["Entries", "Positive", "Negative", "Ratio"])
    rows = {
        "original": (before.frames_with_animals, before.frames_without_animals),
        "positive prior": (after.positive_entries, after.negative_entries),
    }
    for name, (positive, negative) in rows.items():
        ratio = f"{positive / negative:.3f}:1" if negative else "–"
        table.add_row(name, *_format_counts(positive + negative, positive, negative), ratio)
    console.print(table)
    times = {1: "once", 2: "twice", 3: "three times"}
    written = (f"{count:,} {times.get(n, f'× {n}')}" for n, count in after.positives_by_times_written.items())
    print_lines(f"Frames with animals are written: {', '.join(written)}")


COMMANDS = (dataset,)
