"""`fishray reid`: from labelled tracks to a model of appearance."""

import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

import fishray
from fishray.cli.options import Config, Json, ResultsArgument, Set, parse_overrides
from fishray.cli.output import create_table, print_full_width, sanitize_text, show_progress

if TYPE_CHECKING:
    from fishray.training.reid_crops import CropSummary

app = typer.Typer(help="Learn to tell animals apart by their appearance.", no_args_is_help=True)

_SCORES = {
    "mAP": "mAP",
    "rank1": "Rank-1",
    "mAP_in_sequence": "mAP in sequence",
    "rank1_in_sequence": "Rank-1 in sequence",
}


@app.command()
def crops(
    results: ResultsArgument,
    out: Annotated[str, typer.Option(help="Directory for the crops.")],
    config: Config = None,
    settings: Set = None,
    as_json: Json = False,
) -> None:
    """Cut and clean crops of labelled animals. Running again with other thresholds reads no video."""
    overrides = parse_overrides(settings)
    with show_progress() as progress:
        summary = fishray.reid_crops(results, out, config=config, overrides=overrides, progress=progress)
    if as_json:
        typer.echo(json.dumps(vars(summary), indent=2))
        return
    _print_rows(["Crops"], ["Images"], [[filter_result, count] for filter_result, count in summary.verdicts.items()])
    sizes = [[part, *size.values()] for part, size in summary.parts.items()]
    _print_rows(["Part"], ["Sequences", "Identities", "Images"], sizes)
    _print_rows(["With only this changed"], ["Identities", "Images"], list(_iter_single_changes(summary)))
    typer.echo(f"Every combination is in {sanitize_text(summary.folder)}/sweep.csv.")


@app.command()
def train(
    crop_directory: Annotated[str, typer.Argument(metavar="CROPS", help="A directory from `fishray reid crops`.")],
    out: Annotated[str, typer.Option(help="Directory for the model.")],
    model: Annotated[str | None, typer.Option(help="osnet, resnet50-mid, or a ReID model's file to fine-tune.")] = None,
    config: Config = None,
    settings: Set = None,
    as_json: Json = False,
) -> None:
    """Train a ReID model, for `--set detect.reid_model=MODEL`. Running again is resuming."""
    overrides = parse_overrides(settings)
    with show_progress() as progress:
        result = fishray.reid_train(
            crop_directory, out, model=model, config=config, overrides=overrides, progress=progress
        )
    if as_json:
        typer.echo(json.dumps(result, indent=2))
        return
    stages = {"before training": result["before_training"], "after": result}
    rows = [
        [stage, *("–" if scores[name] is None else f"{scores[name]:.3f}" for name in _SCORES)]
        for stage, scores in stages.items()
    ]
    kind = "model-labelled " * result["model_labelled"]
    _print_rows([f"{result['held_out_identities']} held-out {kind}identities"], list(_SCORES.values()), rows)
    typer.echo(f"The model is {sanitize_text(result['model'])}")


def _iter_single_changes(summary: "CropSummary") -> Iterator[list[Any]]:
    for threshold in filter(summary.settings.__contains__, summary.sweep[0]):
        for row in summary.sweep:
            if [name for name in row if row[name] != summary.settings.get(name, row[name])] == [threshold]:
                yield [f"reid.crops.{threshold}={json.dumps(row[threshold])}", row["identities"], row["images"]]


def _print_rows(text_columns: list[str], number_columns: list[str], rows: list[list[Any]]) -> None:
    table = create_table(text_columns, number_columns)
    for row in rows:
        table.add_row(*(f"{cell:,}" if isinstance(cell, int) else cell for cell in row))
    print_full_width(table)
