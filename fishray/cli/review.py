"""`fishray review`."""

from typing import Annotated

import typer

import fishray
from fishray.cli.options import ResultsArgument


def review(
    results: ResultsArgument,
    videos: Annotated[str | None, typer.Option(help="Add these videos, to label them without a model.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="By default 8750, or any that is free.")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on. Any but loopback needs a token.")] = "127.0.0.1",
    token: Annotated[bool, typer.Option("--token", help="Ask for a token on loopback too.")] = False,
) -> None:
    """Confirm counts and correct tracks in a browser. Confirmed frames become labels."""

    def print_address(address: str) -> None:
        typer.echo(f"Review is ready at {address}\nEach edit is saved as it is made. Ctrl-C stops the server.")

    fishray.review(results, videos=videos, port=port, host=host, token=token, on_ready=print_address)


COMMANDS = (review,)
