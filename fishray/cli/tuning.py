"""`fishray tune`, and its tables."""

import json
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import fishray
from fishray.cli.options import Address, Config, Json, ResultsArgument, Set, Tracker, parse_overrides
from fishray.cli.output import console, create_table, print_lines, print_warnings, sanitize_text, show_progress

if TYPE_CHECKING:
    from fishray.tuning.output import SplitComparison, TuningResult

_COLUMNS = {
    "fitness": ("Fitness", ".2f"),
    "HOTA": ("HOTA", ".2f"),
    "MOTA": ("MOTA", ".2f"),
    "IDF1": ("IDF1", ".2f"),
    "IDSW": ("IDSW", ",d"),
    "identities": ("Ids", ",d"),
    "track_count_mae": ("Ids MAE", ".2f"),
}
_MAX_NAMES = 4


def tune(
    results: ResultsArgument,
    out: Annotated[str, typer.Option(metavar="DIR", help="Directory for best.yaml, trials.parquet and report.html.")],
    tracker: Tracker = None,
    search: Annotated[
        Literal["ga", "pbt", "grid", "random", "tpe"] | None, typer.Option(help="The default suits the tracker.")
    ] = None,
    groups: Annotated[
        str | None, typer.Option(metavar="SHEET", help="Fit observers' group counts instead of labelled boxes.")
    ] = None,
    holdout: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Hold out the sequences that start with this name. Repeat for more."),
    ] = None,
    objective: Annotated[
        str | None, typer.Option(metavar="WEIGHTS", help="Such as HOTA=1,track_count_mae=2. Errors are subtracted.")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="Seeds the split and the search.")] = None,
    config: Config = None,
    settings: Set = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Search for tracker settings that fit labels or group counts, and test them on held-out footage."""
    flags = {"tune.holdout": holdout or None, "tune.objective": objective, "tune.seed": seed}
    overrides = {key: value for key, value in flags.items() if value is not None}
    overrides |= parse_overrides(settings, {"cluster.address": address})
    with show_progress() as progress:
        tuning = fishray.tune(
            results,
            out,
            tracker=tracker,
            search=search,
            groups=groups,
            config=config,
            overrides=overrides,
            progress=progress,
        )
    if as_json:
        typer.echo(json.dumps(tuning, default=vars, indent=2))
    else:
        _print_tuning(tuning)
    print_warnings(tuning.warnings)


def _print_tuning(tuning: "TuningResult") -> None:
    console.print(f"{tuning.preset}, search {tuning.search}: {tuning.proposed:,} candidates, {tuning.scored:,} new")
    table = create_table(["Setting"], ["Default", "Winner"])
    for change in tuning.changes:
        table.add_row(change.setting, *(json.dumps(value) for value in (change.default, change.tuned)))
    console.print(table)
    _print_part("Tuned on", tuning.tuning)
    _print_part("Held out", tuning.held_out)
    console.print(tuning.verdict, style="bold", soft_wrap=True)
    print_lines(f"best.yaml, trials.parquet and report.html are in {tuning.folder}")
    if tuning.command:
        print_lines(f"To apply the winner: {tuning.command}")


def _print_part(title: str, part: "SplitComparison") -> None:
    more = f" and {len(part.sequences) - _MAX_NAMES:,} more" if part.sequences[_MAX_NAMES:] else ""
    names, animals = sanitize_text(", ".join(part.sequences[:_MAX_NAMES])), part.defaults["true_identities"]
    console.print(f"{title}: {names}{more} ({animals:,} true identities)", soft_wrap=True)
    columns = {key: column for key, column in _COLUMNS.items() if key in part.defaults}
    table = create_table([""], [heading for heading, _ in columns.values()])
    reference = [("by TrackEval", part.trackeval or {})] if part.has_labels else []
    for name, metrics in (("Current", part.current), ("Defaults", part.defaults), ("Winner", part.tuned), *reference):
        table.add_row(
            name, *(format(metrics[key], form) if key in metrics else "–" for key, (_, form) in columns.items())
        )
    console.print(table)


COMMANDS = (tune,)
