"""The commands that train, describe and quantise detectors."""

import json
from collections.abc import Mapping
from typing import Annotated

import typer

import fishray
from fishray.cli.options import Config, Json, Set, parse_overrides
from fishray.cli.output import show_progress

_MODEL_HELP = "starter, a model file, or an architecture such as fishdet-xr-s or yolo11n."


def train(
    data: Annotated[str, typer.Argument(metavar="DATA.yaml", help="A YOLO data set.")],
    out: Annotated[str, typer.Option(help="Directory for the model.")],
    model: Annotated[str | None, typer.Option(help=f"What to start from: {_MODEL_HELP}")] = None,
    config: Config = None,
    settings: Set = None,
    as_json: Json = False,
) -> None:
    """Train or fine-tune a detector. Running again is resuming."""
    overrides = parse_overrides(settings)
    with show_progress() as progress:
        result = fishray.train(data, out, model, config=config, overrides=overrides, progress=progress)
    _print_fields(result, as_json)


def model(name: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL_HELP)], as_json: Json = False) -> None:
    """Describe a model: classes, input size, parameters, and GFLOPs at 640 × 640."""
    _print_fields(fishray.model(name), as_json)


def quantise(
    videos: Annotated[str, typer.Argument(metavar="VIDEOS", help="Videos like those that the model will run on.")],
    out: Annotated[str, typer.Option(help="The file to write, which ends in .int8.")],
    model: Annotated[str, typer.Option(help="starter, or a model file.")],
    frames: Annotated[int, typer.Option(help="Frames to calibrate on. As many others are compared.")] = 150,
    config: Config = None,
    settings: Set = None,
    as_json: Json = False,
) -> None:
    """Make an INT8 model for CPUs, and measure its speed and its agreement with the original."""
    overrides = parse_overrides(settings)
    with show_progress() as progress:
        fields = fishray.quantise(
            videos, out, model, frames=frames, config=config, overrides=overrides, progress=progress
        )
    _print_fields(fields, as_json)


def _print_fields(fields: Mapping[str, object], as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(fields, indent=2))
        return
    for name, value in fields.items():
        text = ", ".join(value) if isinstance(value, list) else round(value, 3) if isinstance(value, float) else value
        typer.echo(f"{name:<{max(map(len, fields)) + 2}}{text}")


COMMANDS = (train, model, quantise)
