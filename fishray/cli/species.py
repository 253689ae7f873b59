"""`fishray classify`."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

import fishray
from fishray.cli.options import Address, Config, Json, Replace, ResultsArgument, Set, parse_overrides
from fishray.cli.output import create_table, print_full_width, print_lines, print_warnings, sanitize_text, show_progress

if TYPE_CHECKING:
    from fishray.synthetic.api import DemoResult
    from fishray.training.species import ClassificationSummary


def classify(
    results: ResultsArgument,
    examples: Annotated[
        str | None, typer.Option(metavar="DIR", help="A subdirectory of crops for each class. Remembered.")
    ] = None,
    classes: Annotated[str | None, typer.Option(metavar="FILE", help="A taxa sheet to add to the class list.")] = None,
    classifier: Annotated[
        str | None, typer.Option(metavar="FILE", help="Start from another campaign's classifier. Remembered.")
    ] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename a class, or merge it into NEW; may be repeated.")
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Take an unused class off the list; may be repeated.")
    ] = None,
    save: Annotated[
        str | None, typer.Option(metavar="FILE", help="Copy the classifier to a .safetensors file.")
    ] = None,
    replace: Replace = False,
    config: Config = None,
    settings: Set = None,
    address: Address = None,
    as_json: Json = False,
) -> None:
    """Give tracks a species, learnt from the tracks that you have named."""
    overrides, new_names = (
        parse_overrides(settings, {"cluster.address": address}),
        dict(map(_parse_rename, rename or [])),
    )
    with show_progress() as progress:
        summary = fishray.classify(
            results,
            examples=examples,
            classes=classes,
            classifier=classifier,
            rename=new_names,
            remove=remove or (),
            save=save,
            replace=replace,
            config=config,
            overrides=overrides,
            progress=progress,
        )
    if as_json:
        typer.echo(json.dumps(asdict(summary), indent=2))
    else:
        _print_summary(summary, results)
    print_warnings(summary.errors)
    raise typer.Exit(3 if summary.errors else 0)


def print_species_demo(result: "DemoResult") -> None:
    demo = result.species
    print_lines(
        f"A simulated reviewer then named {demo.named_track_count} tracks in a copy of the results. From those and "
        f"from drawn examples, `fishray classify` named {demo.classified_track_count} more."
    )
    table = create_table(["Deployment", "Species"], ["MaxN", "True MaxN"])
    for row in demo.counts:
        if (true_max_n := result.true_species_counts.get((row["deployment"], row["class_name"]))) or row["max_n"]:
            counts = ("–" if count is None else str(count) for count in (row["max_n"], true_max_n))
            table.add_row(row["deployment"], "(unnamed)" if true_max_n is None else row["class_name"], *counts)
    print_full_width(table)
    print_lines(f"Name tracks yourself on the Species screen of: fishray review {demo.results}")


def _parse_rename(text: str) -> tuple[str, str]:
    old, separator, new = text.partition("=")
    if not separator:
        raise typer.BadParameter(f"expected OLD=NEW, found '{text}'", param_hint="--rename")
    return old, new


def _print_summary(summary: "ClassificationSummary", results: str) -> None:
    scores = {score.class_name: score for score in summary.scores}
    reviewed, predicted = summary.reviewed_track_counts, summary.predicted_track_counts
    table = create_table(["Class"], ["Named in review", "Classified", "Examples", "Precision", "Recall"])
    for name in sorted({*scores, *reviewed, *predicted}, key=str.casefold):
        score = scores.get(name)
        rates = (
            "–" if rate is None else f"{rate:.0%}"
            for rate in ((score.precision, score.recall) if score else [None] * 2)
        )
        counts = reviewed.get(name, 0), predicted.get(name, 0), score.example_count if score else 0
        table.add_row(sanitize_text(name), *(f"{count:,}" for count in counts), *rates)
    if table.row_count:
        print_full_width(table)
    if summary.is_trained:
        print_lines(f"Precision and recall are cross-validated on the examples, split by {summary.split_by}.")
    if summary.split_by == "deployment" and (names := [name for name in scores if scores[name].deployment_count == 1]):
        print_lines(f"{len(names):,} class(es) are named in only one deployment, so their recall says little.")
    for each in summary.confusions[:5]:
        print_lines(f"{each.track_count:,} × {each.true_class} taken for {each.predicted_class}")
    action = "Name them" if summary.is_trained else "The classifier needs examples of two classes. Name some tracks"
    if summary.unnamed_track_count:
        print_lines(
            f"{summary.unnamed_track_count:,} track(s) are unnamed.",
            f"{action} on the Species screen of: fishray review {results}",
        )


COMMANDS = [classify]
