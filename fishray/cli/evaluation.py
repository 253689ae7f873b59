"""`fishray evaluate`, and its tables."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import fishray
from fishray.cli.options import Json, ResultsArgument
from fishray.cli.output import create_table, print_full_width, print_lines, print_warnings, sanitize_text

if TYPE_CHECKING:
    from fishray.evaluation.api import Evaluation, TrackerScores

Metrics = Mapping[str, float | None]

# A metric's heading and format.
_TRACKING = {name: (name, ".3f") for name in ("HOTA", "DetA", "AssA", "MOTA", "IDF1")}
_TRACKING |= {name: (name, ",d") for name in ("IDSW", "Frag")}
_SPEED = {"frames_per_s": ("FPS", ",.0f")}
_COUNTING = {
    "identities": ("Ids", ",d"),
    "true_identities": ("True ids", ",d"),
    "track_count_mae": ("Ids MAE", ".2f"),
    "track_count_bias": ("Ids bias", "+.2f"),
    "max_n_mae": ("MaxN MAE", ".2f"),
    "max_n_bias": ("MaxN bias", "+.2f"),
}
_ERRORS = {
    "mae": ("MAE", ".2f"),
    "bias": ("Bias", "+.2f"),
    "rmse": ("RMSE", ".2f"),
    "exact": ("Exact", ".0%"),
    "within_one": ("Within 1", ".0%"),
}
_GROUPS = {"groups": ("Groups", ",d")} | _ERRORS
_MAX_N = {"pairs": ("Pairs", ",d"), "manual_mean": ("Manual", ".2f"), "model_mean": ("fishray", ".2f")} | _ERRORS
_ESTIMATES = {"max_n": "Most seen at once", "track_count": "Distinct tracks"}


def evaluate(
    results: ResultsArgument,
    trackers: Annotated[
        list[str] | None,
        typer.Option("--tracker", help="Score this preset or YAML file instead, or 'stored'. Repeat to compare."),
    ] = None,
    rules: Annotated[
        Literal["plain", "mot17"], typer.Option(help="mot17: score pedestrians and ignore distractors.")
    ] = "plain",
    class_name: Annotated[str | None, typer.Option("--class", help="Score only this class.")] = None,
    groups: Annotated[
        str | None, typer.Option(metavar="SHEET", help="Observers' group counts, to score group sizes against.")
    ] = None,
    counts: Annotated[
        str | None, typer.Option(metavar="SHEET", help="Manual MaxN counts, instead of imported EventMeasure labels.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE.html", help="The MaxN comparison; by default RESULTS/evaluation.html.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score tracks and counts against labels or manual counts."""
    evaluation = fishray.evaluate(
        results, trackers=trackers or (), rules=rules, class_name=class_name, groups=groups, counts=counts, out=out
    )
    if as_json:
        typer.echo(json.dumps(evaluation, default=vars, indent=2))
    else:
        _print_evaluation(evaluation)
    print_warnings(evaluation.warnings)


def _print_evaluation(evaluation: "Evaluation") -> None:
    if len(evaluation.trackers) == 1:
        _print_sequences(evaluation.trackers[0])
    elif evaluation.trackers:
        _print_comparison("Tracker", [(scores.tracker, scores) for scores in evaluation.trackers])
    for comparison in evaluation.reid:
        _print_comparison(
            sanitize_text(comparison.tracker),
            [("motion only", comparison.motion_only), ("appearance", comparison.with_reid)],
        )
    if evaluation.groups:
        rows = [(_ESTIMATES[name], errors) for name, errors in evaluation.groups.errors.items()]
        _print_table("Group size as", _GROUPS, rows)
    if max_n := evaluation.max_n:
        rows = list(max_n.classes.items())
        if rows[1:]:
            rows.append(("Pooled, with animals", max_n.pooled_nonzero))
        _print_table("Mean MaxN", _MAX_N, rows, ("Pooled", max_n.pooled) if rows[1:] else None)
        print_lines(f"Scatter plot and largest errors: {max_n.page}")


def _print_sequences(scores: "TrackerScores") -> None:
    for columns in (_TRACKING, _COUNTING):
        _print_table("Sequence", columns, list(scores.sequences.items()), ("Pooled", scores.pooled))


def _print_comparison(subject: str, trackers: list[tuple[str, "TrackerScores"]]) -> None:
    """The fish paper's Tables 7 and 10 in one: the last row is the last tracker's gain over the first."""
    rows = [(name, scores.pooled | {"frames_per_s": scores.frames_per_s}) for name, scores in trackers]
    increase = {name: trackers[-1][1].pooled[name] - trackers[0][1].pooled[name] for name in _TRACKING}
    _print_table(subject, _TRACKING | _SPEED, rows, ("Increase", increase), last_sign="+")
    _print_table(subject, _COUNTING, rows)


def _print_table(
    subject: str,
    columns: Mapping[str, tuple[str, str]],
    rows: Sequence[tuple[str, Metrics]],
    last_row: tuple[str, Metrics] | None = None,
    last_sign: str = "",
) -> None:
    def format_row(name: str, metrics: Metrics, sign: str = "") -> list[str]:
        values = ((metrics.get(key), form) for key, (_, form) in columns.items())
        return [sanitize_text(name), *("–" if value is None else format(value, sign + form) for value, form in values)]

    table = create_table([subject], [heading for heading, _ in columns.values()])
    for row in rows:
        table.add_row(*format_row(*row))
    if last_row:
        table.add_section()
        table.add_row(*format_row(*last_row, last_sign), style="bold")
    print_full_width(table)


COMMANDS = (evaluate,)
