"""Terminal output: messages, tables, progress bars and query results."""

import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer
from rich import box
from rich import progress as bars
from rich.cells import cell_len
from rich.console import Console
from rich.measure import Measurement
from rich.table import Column, Table

from fishray.progress import Progress

if TYPE_CHECKING:
    import pyarrow as pa

    from fishray.pipeline.status import ResultsSummary


_MAX_ROWS = 25
_UNLIMITED_WIDTH = 10_000

console = Console(markup=False, emoji=False, highlight=False)  # file and class names are text, never markup

_LOG_INTERVAL_S = 60
_STDERR = 2

_MAX_QUERY_ROWS = 100
_GAP = "  "


def sanitize_text(text: object) -> str:
    """Replace control characters, which the terminal would interpret."""
    return "".join(character if character.isprintable() else "?" for character in str(text))


def print_lines(*lines: str) -> None:
    for line in lines:
        console.print(sanitize_text(line), soft_wrap=True)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        typer.echo(f"warning: {sanitize_text(warning)}", err=True)


def create_table(text_columns: list[str], number_columns: list[str]) -> Table:
    columns = [Column(name, overflow="fold") for name in text_columns]
    return Table(*columns, *(Column(name, justify="right") for name in number_columns), box=box.SIMPLE_HEAD)


def print_full_width(table: Table) -> None:
    """Print without cropping, so that a narrow terminal wraps lines instead of truncating digits."""
    table.width = Measurement.get(console, console.options.update_width(_UNLIMITED_WIDTH), table).maximum
    console.print(table, crop=False)


def print_counts(summary: "ResultsSummary", truth: Mapping[str, tuple[int, int]] | None = None) -> None:
    rows = list(_select_count_rows(summary.counts))
    true_columns = ["True MaxN", "True tracks"] if truth else []
    table = create_table(["Deployment", "Class"], ["MaxN", "Tracks", *true_columns, "Analysed"])
    for row in rows[:_MAX_ROWS]:
        numbers = [
            row["max_n"],
            row["track_count"],
            *(truth.get(row["deployment"], (None, None)) if truth else ()),
        ]
        effort = f"{row['effort_s']:,.0f} s" + ("" if row["complete"] else ", incomplete")
        cells = [
            "–" if cell is None else sanitize_text(cell) for cell in (row["deployment"], row["class_name"], *numbers)
        ]
        table.add_row(*cells, effort)
    console.print(table)
    if len(rows) > _MAX_ROWS:
        console.print(f"{len(rows) - _MAX_ROWS:,} more rows are in the counts table.")


def _select_count_rows(counts: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield the rows with a positive MaxN. A deployment without any keeps one row, to show its zero or NULL."""
    for _, group in itertools.groupby(counts, lambda row: row["deployment"]):
        rows = list(group)
        none_seen = rows[0] if len(rows) == 1 else rows[0] | {"class_name": "(any)"}
        yield from [row for row in rows if row["max_n"]] or [none_seen]


def print_last_run(summary: "ResultsSummary") -> None:
    if run := summary.last_run:
        details = (
            [f"worked on {sum(run.videos.values()):,} videos for {run.seconds['total']:,.0f} s"] if run.videos else []
        )
        if run.progress and run.outcome == "running":
            details.append(f"{run.progress['done']:,} of {run.progress['total']:,} videos are done")
            if run.progress["remaining_s"] is not None:
                details.append(
                    f"about {timedelta(seconds=run.progress['remaining_s'])} left at {run.progress['updated'][11:16]}"
                )
        if run.new_failures or run.known_failure_count:
            details.append(f"{len(run.new_failures):,} new failures, {run.known_failure_count:,} known")
        if run.frames_per_s:
            details.append(
                f"{run.frames_per_s:,.1f} frames/s on {run.actors} actors ({', '.join(run.frames_by_backend)})"
            )
        line = "; ".join(filter(None, [run.outcome, run.error, *details]))
        console.print(sanitize_text(f"Last run, {run.started[:16].replace('T', ' ')} UTC: {line}"), soft_wrap=True)


def print_videos(summary: "ResultsSummary", max_rows: int | None = _MAX_ROWS) -> None:
    from fishray.results.videos import describe_missing_chapters

    problems = [f"{v.status}: {v.video_id}: {v.error}" for v in summary.videos if v.status in ("partial", "failed")]
    problems += [
        f"missing: {name}: {describe_missing_chapters(row['missing_chapters'], name, summary.videos)}"
        for row in summary.deployments
        if row["missing_chapters"] and (name := row["sequence_id"])
    ]
    problems += [f"error: {error}" for error in summary.errors]
    problems += [
        f"{video.update_status}: {video.video_id}: {video.update_error}; its stored results stand"
        for video in summary.videos
        if video.update_error
    ]
    problems += [
        f"pending: {video.video_id}{'; its stored results stand' if video.has_detections else ''}"
        for video in summary.videos
        if video.is_pending
    ]
    print_lines(*problems[:max_rows])
    if max_rows and len(problems) > max_rows:
        console.print(f"`fishray status` lists {len(problems) - max_rows:,} more.")
    for entry in summary.models if len(summary.models) > 1 else ():
        names = entry["deployments"]
        listed = ", ".join(names[:max_rows]) + (", …" if max_rows and names[max_rows:] else "")
        print_lines(f"Model {entry['model']} (detect_key {entry['detect_key']}), {len(names):,} deployments: {listed}")
    counts = Counter(
        f"{v.status} with update {v.update_status}" if v.update_status else v.status for v in summary.videos
    )
    statuses = ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))
    console.print(f"Videos: {statuses}. Tables are in {sanitize_text(summary.folder)}", soft_wrap=True)


class _ProgressReporter:
    def __init__(self, bar: bars.Progress) -> None:
        self._bar, self._task = bar, bar.add_task("Starting", total=None, detail="")
        self._activity, self._started_s, self._logged_s = "", 0.0, 0.0

    def __call__(self, activity: str, unit: str, done: int, total: int) -> None:
        now_s = time.monotonic()
        if activity != self._activity:
            self._activity, self._started_s, self._logged_s = activity, now_s, now_s
            self._bar.remove_task(self._task)
            self._task = self._bar.add_task(activity, total=total or None, detail="")
        detail = _format_progress(unit, done, total, now_s - self._started_s)
        self._bar.update(self._task, completed=done, detail=detail)
        if not self._bar.console.is_terminal and total and (done == total or now_s > self._logged_s + _LOG_INTERVAL_S):
            self._bar.console.print(f"{activity}: {detail}")
            self._logged_s = now_s


def _format_progress(unit: str, done: int, total: int, elapsed_s: float) -> str:
    parts = [f"{done:,}/{total:,} {unit}"] if total else []
    if done and elapsed_s > 1:
        parts += [f"{done / elapsed_s:,.1f} frames/s"] if unit == "frames" else []
        parts += [f"{timedelta(seconds=round((total - done) * elapsed_s / done))} left"] if done < total else []
    return ", ".join(parts)


@contextlib.contextmanager
def show_progress() -> Iterator[Progress]:
    columns = (bars.SpinnerColumn(), "{task.description}", bars.BarColumn(20), "{task.fields[detail]}")
    with _suppress_library_logs():
        console = Console(stderr=True, highlight=False)
        options = {"transient": True, "redirect_stdout": False, "disable": not console.is_terminal}
        with bars.Progress(*columns, console=console, refresh_per_second=4, **options) as bar:  # type: ignore[arg-type]
            yield _ProgressReporter(bar)


@contextlib.contextmanager
def _suppress_library_logs() -> Iterator[None]:
    """Discard the spurious errors that Ray prints to stdout and, from C++, to stderr. Its log files keep them.

    `sys.stderr` stays connected, so that warnings and tracebacks still show.
    """
    with (
        os.fdopen(os.dup(_STDERR), "w", buffering=1, errors="backslashreplace") as stderr,
        Path(os.devnull).open("w") as null_device,
    ):
        os.dup2(null_device.fileno(), _STDERR)
        try:
            with contextlib.redirect_stdout(null_device), contextlib.redirect_stderr(stderr):
                yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)


def print_query_result(batches: "pa.RecordBatchReader") -> None:
    """Print values untruncated. Columns and rows that do not fit are omitted, with a note."""
    from fishray.formats.tabular.writers import to_json_rows

    every_row = (row for batch in batches for row in to_json_rows(batch.slice(0, _MAX_QUERY_ROWS + 1)))
    rows, names = list(itertools.islice(every_row, _MAX_QUERY_ROWS + 1)), batches.schema.names
    columns = [_format_column(name, [row[name] for row in rows[:_MAX_QUERY_ROWS]]) for name in names]
    visible_count = _count_fitting_columns(columns) if console.is_terminal else len(columns)
    for cells in zip(*columns[:visible_count], strict=True):
        console.print(_GAP.join(cells).rstrip(), soft_wrap=True)
    if names[visible_count:]:
        console.print(
            f"Not shown: {sanitize_text(', '.join(names[visible_count:]))}. Name fewer columns, or use --format csv."
        )
    if rows[_MAX_QUERY_ROWS:]:
        console.print(f"These are the first {_MAX_QUERY_ROWS} rows; --format csv gives them all.")


def _format_column(name: str, values: list[Any]) -> list[str]:
    heading, cells = sanitize_text(name), [_format_cell(value) for value in values]
    width = max(map(cell_len, [heading, *cells]))
    is_number = any(isinstance(value, int | float | Decimal) and not isinstance(value, bool) for value in values)
    padded = ((" " * (width - cell_len(text)), text) for text in [heading, "─" * width, *cells])
    return [padding + text if is_number else text + padding for padding, text in padded]


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}" if abs(value) < 1 else str(round(value, 6))
    return "NULL" if value is None else sanitize_text(value)


def _count_fitting_columns(columns: list[list[str]]) -> int:
    ends = itertools.accumulate(cell_len(column[0]) + len(_GAP) for column in columns)
    return max(1, sum(end - len(_GAP) <= console.width for end in ends))
