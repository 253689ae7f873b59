"""The `fishray` command. Commands import their work when they run, which keeps `--help` fast."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from fishray.cli import (
    analysis,
    datasets,
    diagnostics,
    evaluation,
    exchange,
    pipeline,
    reid,
    review,
    species,
    training,
    tuning,
)

app = typer.Typer(
    help="Turn marine survey video into detections, tracks and counts.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for module in (pipeline, analysis, review, species, evaluation, tuning, datasets, training, diagnostics):
    for command in module.COMMANDS:
        app.command()(command)
app.add_typer(reid.app, name="reid")
app.add_typer(exchange.import_app, name="import")
app.add_typer(exchange.export_app, name="export")


def _show_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"fishray {metadata.version('fishray')}")
        raise typer.Exit


@app.callback()
def _declare_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    try:
        app(prog_name="fishray")
    except Exception as error:
        from fishray.errors import FishrayError, UsageError

        if not isinstance(error, FishrayError | OSError):
            raise
        typer.echo(f"fishray: {error}", err=True)
        sys.exit(2 if isinstance(error, UsageError) else 1)
