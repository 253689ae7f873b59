"""Arguments and options that several commands share."""

from typing import Annotated, Any

import typer

ResultsArgument = Annotated[str, typer.Argument(metavar="RESULTS", help="A results directory, local or s3://.")]
Tracker = Annotated[str | None, typer.Option(help="A preset, such as linked or slr-tdr, or a YAML file.")]
Config = Annotated[str | None, typer.Option(metavar="JOB.yaml", help="A job file of settings.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="One setting, such as detect.fps=5.")]
Address = Annotated[str | None, typer.Option(help="A Ray cluster to join; RAY_ADDRESS does the same.")]
Replace = Annotated[bool, typer.Option("--replace", help="Overwrite existing output.")]
DeploymentNames = Annotated[
    list[str] | None, typer.Option("--deployment", metavar="NAME", help="Only this deployment; may be repeated.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def parse_overrides(assignments: list[str] | None, flags: dict[str, str | None] | None = None) -> dict[str, Any]:
    """Merge `flags` and KEY=VALUE `assignments`. Values stay strings for pydantic to convert; `null` unsets."""
    overrides: dict[str, Any] = {key: value for key, value in (flags or {}).items() if value is not None}
    for assignment in assignments or []:
        key, separator, value = (part.strip() for part in assignment.partition("="))
        if not separator:
            raise typer.BadParameter(f"expected KEY=VALUE, found '{assignment}'", param_hint="--set")
        overrides[key] = None if value.lower() in ("null", "none") else value
    return overrides
