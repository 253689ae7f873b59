"""The commands that analyse videos."""

import contextlib
import json
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fishray
from fishray.cli.options import Address, Config, Json, ResultsArgument, Set, Tracker, parse_overrides
from fishray.cli.output import (
    console,
    print_counts,
    print_last_run,
    print_lines,
    print_videos,
    show_progress,
)
from fishray.cli.species import print_species_demo
from fishray.progress import ignore_progress

if TYPE_CHECKING:
    from fishray.pipeline.dry_run import RunEstimate
    from fishray.pipeline.status import ResultsSummary

Deployments = Annotated[str | None, typer.Option(metavar="SHEET", help="A CSV or xlsx sheet of deployments.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would be done, and write nothing.")]
_MAX_SHEET_ROWS = 25


def demo(out: Annotated[str, typer.Option(help="Directory for the videos and the results.")] = "fishray-demo") -> None:
    """Draw a small synthetic archive and run the real pipeline on it."""
    with show_progress() as progress:
        result = fishray.demo(out, progress=progress)
    console.print("The footage is synthetic: fishray drew it, so the true counts are known.")
    print_counts(result.summary, result.true_counts)
    print_videos(result.summary)
    print_species_demo(result)
    print_lines(f"Open the report in a browser: {result.report}")
    raise typer.Exit(result.summary.exit_status)


def run(
    out: Annotated[str, typer.Option(metavar="RESULTS", help="The results directory.")],
    videos: Annotated[
        str | None,
        typer.Argument(metavar="VIDEOS", help="A directory of videos, or one file; local or s3://. Remembered."),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="starter, starter-large, or a model at a path, s3:// or hf://. Remembered.")
    ] = None,
    tracker: Tracker = None,
    deployments: Deployments = None,
    config: Config = None,
    settings: Set = None,
    address: Address = None,
    deadline: Annotated[str | None, typer.Option(help="Stop detecting after 8h or 90m, or at 06:00.")] = None,
    redo: Annotated[bool, typer.Option("--redo", help="Replace results of another model or recording.")] = False,
    from_results: Annotated[
        str | None, typer.Option("--from", metavar="OLD", help="Start with OLD's configuration, labels and edits.")
    ] = None,
    dry_run: DryRun = False,
    only_new_failures: Annotated[
        bool, typer.Option("--only-new-failures", help="Exit with 0 despite known failures and a met deadline.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Scan, detect, track and count. Running again resumes, with the settings that RESULTS remembers."""
    flags = {"count.deployments": deployments, "cluster.address": address, "cluster.deadline": deadline}
    options: dict[str, Any] = {"tracker": tracker, "config": config, "redo": redo, "from_results": from_results}
    options["overrides"] = parse_overrides(settings, flags)
    if dry_run:
        with show_progress() as progress:
            estimate = fishray.dry_run(videos, out, model, progress=progress, **options)
        return _print_json(estimate) if as_json else _print_estimate(estimate)
    with show_progress() as progress:
        summary = fishray.run(videos, out, model, progress=progress, **options)
    is_expected = only_new_failures and not summary.errors and summary.last_run and not summary.last_run.new_failures
    return _print_summary_and_exit(summary, as_json, ignore_failures=bool(is_expected))


def track(
    results: ResultsArgument,
    tracker: Tracker = None,
    deployments: Deployments = None,
    config: Config = None,
    settings: Set = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Change the tracker or count settings, and track and count again from stored detections."""
    overrides = parse_overrides(settings, {"count.deployments": deployments, "cluster.address": address})
    with show_progress() as progress:
        summary = fishray.track(results, tracker=tracker, config=config, overrides=overrides, progress=progress)
    _print_summary_and_exit(summary, as_json)


def status(
    results: ResultsArgument,
    verify: Annotated[bool, typer.Option("--verify", help="Read every stored file and decode every video.")] = False,
    as_json: Json = False,
) -> None:
    """Show what is done, pending, partial or failed, and why."""
    from fishray.pipeline.status import check_results
    from fishray.results.store import Results

    with show_progress() if verify else contextlib.nullcontext(ignore_progress) as progress:
        summary = check_results(Results.existing(results), verify, progress, is_brief=not as_json)
    if as_json:
        _print_json(summary)
    else:
        print_videos(summary, max_rows=None)
        print_last_run(summary)
    raise typer.Exit(summary.exit_status)


def config(
    results: ResultsArgument,
    reset: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Return a setting or a section to its default. Repeatable.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Show the archive, model and settings that RESULTS remembers."""
    from fishray.results.configuration import format_value

    with show_progress() as progress:
        values = fishray.config(results, reset=reset or (), progress=progress)
    if as_json:
        _print_json(values)
    else:
        print_lines(*(f"{key} = {format_value(value)}" for key, value in values.items()))


def remove(
    results: ResultsArgument,
    patterns: Annotated[list[str], typer.Argument(metavar="PATTERN...", help="Videos, directories or 'deck/*'.")],
    dry_run: DryRun = False,
) -> None:
    """Take videos out of RESULTS. Their files stay in the archive, and their labels and edits are kept aside."""
    video_ids = fishray.remove(results, patterns, dry_run=dry_run)
    print_lines(*(f"{'would remove' if dry_run else 'removed'}: {video_id}" for video_id in video_ids))
    print_lines("The next run analyses any of these that are still in the archive, unless archive.exclude names them.")


def _print_estimate(estimate: "RunEstimate") -> None:
    from fishray.errors import format_name_list  # pydantic would slow `--help`

    print_lines(*(f"would change {change}" for change in estimate.changes))
    for action, video_ids in estimate.videos.items():
        print_lines(f"{len(video_ids):,} {action}: {format_name_list(video_ids)}")
    print_lines(*estimate.sheet_report)
    rows = sorted(estimate.deployments, key=lambda row: row["sequence_id"] is not None)  # unmatched rows first
    for row in rows[:_MAX_SHEET_ROWS]:
        values = ", ".join(f"{key}={value}" for key, value in list(row.items())[2:] if value is not None)
        print_lines(f"sheet: {row['deployment']} ← {row['sequence_id'] or 'NO VIDEO'} ({values or 'no other columns'})")
    if rows[_MAX_SHEET_ROWS:]:
        print_lines(f"sheet: --json lists {len(rows) - _MAX_SHEET_ROWS:,} more rows.")
    print_lines(f"To detect: {estimate.hours:,.3f} hours of video, {estimate.frames:,} frames.")
    if estimate.frames:
        print_lines(f"Estimated time: {timedelta(seconds=round(estimate.estimated_s))}, from {estimate.rate_source}.")
        print_lines(f"Estimated storage: {estimate.estimated_bytes / 1e6:,.1f} MB.")
    print_lines("Nothing was written.")


def _print_summary_and_exit(summary: "ResultsSummary", as_json: bool, ignore_failures: bool = False) -> None:
    if as_json:
        _print_json(summary)
    else:
        print_counts(summary)
        print_videos(summary)
    raise typer.Exit(0 if ignore_failures else summary.exit_status)


def _print_json(result: object) -> None:
    # Dates and other values from the deployments sheet become text.
    typer.echo(json.dumps(result, default=lambda value: getattr(value, "__dict__", None) or str(value), indent=2))


COMMANDS = (demo, run, track, status, config, remove)
