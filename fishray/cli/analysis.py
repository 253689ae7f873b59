"""The commands for analysts: query, report, audit, compare and render."""

import dataclasses
import json
import math
import sys
from enum import StrEnum
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated

import typer

import fishray
from fishray.cli.options import DeploymentNames, Json, Replace, ResultsArgument
from fishray.cli.output import (
    create_table,
    print_full_width,
    print_lines,
    print_query_result,
    print_warnings,
    sanitize_text,
    show_progress,
)

if TYPE_CHECKING:
    from fishray.analysis.compare import Comparison
    from fishray.analysis.count_changes import CountChange
    from fishray.auditing.api import Audit

MaxImages = Annotated[int, typer.Option("--pictures", min=0, help="The maximum number of evidence frames.")]
_MAX_CHANGE_ROWS = 25


class OutputFormat(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"
    parquet = "parquet"


def query(
    results: ResultsArgument,
    sql: Annotated[str, typer.Argument(metavar="SQL", help="DuckDB's SQL; - reads it from standard input.")],
    output_format: Annotated[
        OutputFormat | None, typer.Option("--format", help="By default a table, or what --out ends in.")
    ] = None,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="Write the result to a file.")] = None,
    deployments: DeploymentNames = None,
    sites: Annotated[
        list[str] | None, typer.Option("--site", metavar="NAME", help="Only this site; may be repeated.")
    ] = None,
    dates: Annotated[
        list[str] | None, typer.Option("--date", metavar="DAY|FROM..TO", help="Only these dates; may be repeated.")
    ] = None,
) -> None:
    """Run SQL in which every table is a view. Try "SHOW TABLES"."""
    from fishray.analysis.query import TEXT_FORMATS, stream_query, write_query_result
    from fishray.storage.location import Location

    selected_format = _choose_format(output_format, out)
    sql = sys.stdin.read() if sql == "-" else sql
    with stream_query(results, sql, deployments=deployments or (), sites=sites or (), dates=dates or ()) as batches:
        if out:
            write_query_result(results, batches, Location.from_path(out), selected_format)
        elif selected_format in TEXT_FORMATS:
            sys.stdout.buffer.writelines(TEXT_FORMATS[selected_format](batches))
        else:
            print_query_result(batches)


def _choose_format(requested_format: OutputFormat | None, out: str | None) -> str:
    selected_format = requested_format or (PurePath(out).suffix.lower().removeprefix(".") if out else "table")
    if out and selected_format not in ("csv", "json", "parquet"):
        raise typer.BadParameter("a file needs --format csv, json or parquet, or that suffix", param_hint="--out")
    if selected_format == "parquet" and not out:
        raise typer.BadParameter("parquet needs --out FILE", param_hint="--format")
    return selected_format


def report(
    results: ResultsArgument,
    out: Annotated[str | None, typer.Option(metavar="FILE", help="By default RESULTS/report.html.")] = None,
    deployments: DeploymentNames = None,
    title: Annotated[str, typer.Option(help="The page's heading.")] = "Survey report",
    max_images: MaxImages = 2000,
) -> None:
    """Write one HTML page: what was analysed, the counts, and the frame behind each MaxN."""
    with show_progress() as progress:
        path = fishray.report(
            results, out, deployments=deployments or (), title=title, pictures=max_images, progress=progress
        )
    print_lines(f"Report: {path}")


def compare(
    old: Annotated[str, typer.Argument(metavar="OLD", help="A results directory, local or s3://.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="Another one, such as a sample with a new model.")],
    out: Annotated[str | None, typer.Option(metavar="FILE.html", help="By default NEW/comparison.html.")] = None,
    max_images: MaxImages = 2000,
    as_json: Json = False,
) -> None:
    """Show which counts differ, and write one HTML page with both MaxN frames side by side."""
    with show_progress() as progress:
        comparison = fishray.compare(old, new, out, pictures=max_images, progress=progress)
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(comparison), indent=2))
    else:
        _print_comparison(comparison)


def _print_comparison(comparison: "Comparison") -> None:
    from fishray.html.templating import format_setting

    for setting in comparison.settings:
        print_lines(f"{setting.key}: {format_setting(setting.old)} → {format_setting(setting.new)}")
    if comparison.changes:
        _print_count_changes(comparison.changes)
    print_lines(
        f"MaxN differs in {comparison.changed_deployment_count:,} of the "
        f"{len(comparison.compared_deployments):,} deployment(s) that both directories hold."
    )
    if comparison.only_in_old or comparison.only_in_new:
        print_lines(
            f"Not compared: {len(comparison.only_in_old):,} only in OLD, {len(comparison.only_in_new):,} only in NEW."
        )
    print_lines(f"Page: {comparison.page}")


def _print_count_changes(changes: "list[CountChange]") -> None:
    from fishray.analysis.report_data import format_class_name
    from fishray.html.templating import format_number

    changes, omitted_count = changes[:_MAX_CHANGE_ROWS], len(changes[_MAX_CHANGE_ROWS:])
    columns = {"max_n": "MaxN", "mean_count": "MeanCount", "track_count": "Tracks"}
    for column, heading in (("crossings_forward", "Crossed forward"), ("crossings_backward", "Crossed back")):
        if any(column in change.columns for change in changes):
            columns[column] = heading
    table = create_table(["Deployment", "Class"], list(columns.values()))
    table.add_column("Notes")
    for change in changes:
        cells = (
            " → ".join(format_number(value, 2 if column == "mean_count" else 0) for value in change.get_values(column))
            for column in columns
        )
        names = map(sanitize_text, (change.deployment, format_class_name(change.class_name)))
        table.add_row(*names, *cells, "; ".join(change.notes))
    print_full_width(table)
    if omitted_count:
        print_lines(f"--json lists {omitted_count:,} more.")


def audit(
    results: ResultsArgument,
    sample: Annotated[
        int | None, typer.Option(metavar="N", help="Frames to sample; 150 at first. A larger number adds frames.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Another seed replaces the sample.")] = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Also estimate by this sheet column.")] = None,
    as_json: Json = False,
) -> None:
    """Sample frames to check in review, and estimate abundance and the model's bias from those checked."""
    result = fishray.audit(results, sample, seed=seed, by=by)
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(result), indent=2))
    else:
        _print_audit(result)
    print_warnings(result.warnings)


def _print_audit(result: "Audit") -> None:
    from fishray.analysis.report_data import format_class_name
    from fishray.html.templating import format_interval, format_number

    print_lines(
        f"{result.answered_frame_count:,} of {result.sampled_frame_count:,} sampled frames are answered "
        f"(seed {result.seed})."
    )
    for by, estimates in ((None, result.estimates), (result.by, result.group_estimates)):
        headings = ["Frames", "MeanCount", "95% interval", "Model", "Bias", "95% interval"]
        table = create_table([sanitize_text(by), "Class"] if by else ["Class"], headings)
        for item in estimates:
            table.add_row(
                *([sanitize_text(item.group or "–")] if by else []),
                sanitize_text(format_class_name(item.class_name)),
                format_number(item.frame_count),
                "≥ " * item.is_lower_bound + format_number(item.mean_count, 2),
                format_interval(item.mean_count_low, item.mean_count_high),
                format_number(item.model_mean_count, 2),
                format_number(item.bias, 2, "+"),
                format_interval(item.bias_low, item.bias_high, "+"),
            )
        if estimates:
            print_full_width(table)
    if result.remaining_frame_count:
        print_lines(f"`fishray review` presents the other {result.remaining_frame_count:,}, under Audit.")


def _parse_seconds(text: str) -> float:
    parts = [float(part) for part in str(text).split(":")]
    if len(parts) > 3 or "-" in str(text) or not all(map(math.isfinite, parts)):
        raise ValueError(text)
    return sum(part * 60**power for power, part in enumerate(reversed(parts)))


def render(
    results: ResultsArgument,
    video: Annotated[str | None, typer.Option(help="A video's id or file name; needed if there are several.")] = None,
    out: Annotated[str | None, typer.Option(metavar="FILE.mp4", help="By default in RESULTS/renders.")] = None,
    start: Annotated[float, typer.Option(parser=_parse_seconds, metavar="TIME", help="In the file: 90 or 1:30.")] = 0,
    end: Annotated[
        float | None, typer.Option(parser=_parse_seconds, metavar="TIME", help="By default its end.")
    ] = None,
    table: Annotated[
        str, typer.Option(help="The boxes to draw: corrected_tracks, the model's tracks, labels or detections.")
    ] = "corrected_tracks",
    width: Annotated[int, typer.Option(min=64, help="Wider video is scaled down to this.")] = 1280,
    replace: Replace = False,
) -> None:
    """Write an MP4 of a video, or of a part of it, with its boxes."""
    with show_progress() as progress:
        path = fishray.render(
            results,
            out,
            video=video,
            start_s=start,
            end_s=end,
            table=table,
            width=width,
            replace=replace,
            progress=progress,
        )
    print_lines(f"Wrote {path}")


COMMANDS = (query, report, audit, compare, render)
