"""The commands that inspect a detector: diagnose and explain."""

import json
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import fishray
from fishray.cli.options import Config, Json, Replace, Set, parse_overrides
from fishray.cli.output import (
    create_table,
    print_full_width,
    print_lines,
    print_warnings,
    sanitize_text,
    show_progress,
)

if TYPE_CHECKING:
    from fishray.diagnostics.explain import Explanation
    from fishray.diagnostics.validation import DetectionScores, Diagnosis

_HEADINGS = ["Labels", "P", "R", "mAP50", "mAP50–95", "P at 0.25", "R at 0.25"]


def diagnose(
    data: Annotated[str, typer.Argument(metavar="DATA", help="A YOLO, COCO, VOC or MOTChallenge data set.")],
    model: Annotated[str, typer.Option(help="starter, or a model file.")],
    split: Annotated[Literal["val", "test", "train"], typer.Option(help="The images to score.")] = "val",
    out: Annotated[str | None, typer.Option(metavar="DIR", help="Directory for a page of the worst errors.")] = None,
    any_class: Annotated[bool, typer.Option("--any-class", help="Do not tell classes apart.")] = False,
    examples: Annotated[int, typer.Option(help="Examples of each error type on the page.")] = 24,
    config: Config = None,
    settings: Set = None,
    as_json: Json = False,
) -> None:
    """Score a detector on labelled images, show its worst errors, and suggest a score threshold."""
    overrides = parse_overrides(settings)
    with show_progress() as progress:
        diagnosis = fishray.diagnose(
            data,
            model,
            split=split,
            out=out,
            any_class=any_class,
            examples=examples,
            config=config,
            overrides=overrides,
            progress=progress,
        )
    if as_json:
        typer.echo(diagnosis.to_json())
    else:
        _print_scores(diagnosis)
        print_lines(*_format_advice(diagnosis))
    print_warnings(diagnosis.warnings)


def explain(
    source: Annotated[str, typer.Argument(metavar="IMAGE_OR_RESULTS", help="An image file, or a results directory.")],
    model: Annotated[str | None, typer.Option(help="starter, or a model file; by default that of the results.")] = None,
    video: Annotated[str | None, typer.Option(help="A video's id or file name; needed if there are several.")] = None,
    frame: Annotated[int | None, typer.Option(help="Only detections in this frame.")] = None,
    track: Annotated[int | None, typer.Option(help="Only detections of this track.")] = None,
    detection: Annotated[int | None, typer.Option(help="Its detection_index: 0 is an image's best.")] = None,
    at: Annotated[str | None, typer.Option(metavar="X,Y", help="Only boxes around this pixel.")] = None,
    out: Annotated[str | None, typer.Option(metavar="FILE.png", help="Or .jpg or .webp.")] = None,
    masks: Annotated[int, typer.Option(help="More give less noise, and take longer.")] = 1000,
    cells: Annotated[int, typer.Option(help="Mask cells across the box. More give detail, and need more masks.")] = 4,
    seed: Annotated[int, typer.Option(help="Seeds the masks.")] = 0,
    replace: Replace = False,
    config: Config = None,
    settings: Set = None,
    as_json: Json = False,
) -> None:
    """Draw which parts of an image made a detection (RISE); by default the most confident one."""
    overrides, point = parse_overrides(settings), None if at is None else _parse_point(at)
    with show_progress() as progress:
        explanation = fishray.explain(
            source,
            out,
            model=model,
            video=video,
            frame=frame,
            detection=detection,
            track=track,
            at=point,
            masks=masks,
            cells=cells,
            seed=seed,
            replace=replace,
            config=config,
            overrides=overrides,
            progress=progress,
        )
    if as_json:
        attributes = {name: value for name, value in vars(explanation).items() if name != "importance"}
        typer.echo(json.dumps(attributes, default=vars, indent=2))
    else:
        print_lines(*_describe_explanation(explanation))
    print_warnings(explanation.warnings)


def _print_scores(diagnosis: "Diagnosis") -> None:
    table = create_table([f"{diagnosis.images:,} images"], _HEADINGS)
    table.add_row("All", *_format_scores(diagnosis.overall), style="bold")
    for section in (diagnosis.sizes, diagnosis.classes if len(diagnosis.classes) > 1 else {}):
        table.add_section()
        for name, scores in section.items():
            table.add_row(sanitize_text(name), *_format_scores(scores))
    table.collapse_padding = True  # to fit 80 columns
    print_full_width(table)


def _format_scores(scores: "DetectionScores") -> list[str]:
    figures = [scores.precision, scores.recall, scores.map50, scores.map50_95]
    figures += [scores.at_0_25.precision, scores.at_0_25.recall]
    return [f"{scores.labels:,}", *("–" if figure is None else f"{figure:.3f}" for figure in figures)]


def _format_advice(diagnosis: "Diagnosis") -> list[str]:
    lines = [
        f"Misses at {diagnosis.threshold:g}: {_format_causes(diagnosis.misses)}",
        f"False alarms at {diagnosis.threshold:g}: {_format_causes(diagnosis.false_alarms)}",
    ]
    if diagnosis.suggested_settings:
        lines += [f"Suggested threshold: {diagnosis.threshold:g}. To use it, give `run` or `track`:"]
        lines += [f"  {diagnosis.suggested_options}"]
    return [*lines, f"Wrote {diagnosis.files[0]}" if diagnosis.files else "Add --out DIR to see the worst errors."]


def _format_causes(counts: Mapping[str, int]) -> str:
    causes = ", ".join(f"{count:,} {cause}" for cause, count in counts.items())
    return f"{sum(counts.values()):,} ({causes})" if counts else "none"


def _describe_explanation(explanation: "Explanation") -> list[str]:
    subject, fraction = explanation.subject, explanation.share_in_box
    frame_suffix = "" if subject.frame is None else f" of frame {subject.frame}"
    lines = [f"Detection {subject.detection_index}{frame_suffix}: {subject.tag}"]
    if fraction is not None:
        lines += [
            f"Its box holds {fraction:.0%} of the importance, in {explanation.box_share_of_frame:.1%} of the image."
        ]
    return [*lines, f"Wrote {explanation.path}"]


def _parse_point(text: str) -> tuple[float, float]:
    try:
        x, y = map(float, text.split(","))
    except ValueError:
        x = y = math.nan
    if not math.isfinite(x + y):
        raise typer.BadParameter(f"expected X,Y in pixels, such as 640,360; found '{text}'", param_hint="--at")
    return x, y


COMMANDS = (diagnose, explain)
