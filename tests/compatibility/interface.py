"""List the names that users' programs depend on. `python interface.py > VERSION-interface.txt` records a release's."""

import inspect

import typer

import fishray
from fishray.cli.main import app
from fishray.settings import Settings


def iter_command_names(command, prefix):
    options = [parameter for parameter in command.params if parameter.param_type_name == "option"]
    yield from (f"{prefix} {flag}" for option in options for flag in option.opts)
    yield from (f"{prefix} argument {index}" for index in range(len(command.params) - len(options)))
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from iter_command_names(subcommand, f"{prefix} {name}")


def iter_parameter_names():
    for name in fishray.__all__:
        for index, parameter in enumerate(inspect.signature(getattr(fishray, name)).parameters.values()):
            position = "*" if parameter.kind == parameter.KEYWORD_ONLY else index
            yield f"fishray.{name}({position}: {parameter.name})"


def iter_setting_keys(values, prefix=""):
    for key, value in values.items():
        yield from iter_setting_keys(value, f"{prefix}{key}.") if isinstance(value, dict) and value else [prefix + key]


def list_interface():
    commands = iter_command_names(typer.main.get_command(app), "fishray")
    return sorted([*commands, *iter_parameter_names(), *iter_setting_keys(Settings().model_dump())])


if __name__ == "__main__":
    print("\n".join(list_interface()))  # noqa: T201
