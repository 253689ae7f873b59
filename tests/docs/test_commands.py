"""The guides' commands run on the demo, and the `fishray` commands of every page parse.

docs/architecture.md describes the `<!-- test: ... -->` directives.
"""

import contextlib
import itertools
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer

import fishray
from fishray.cli.main import app
from tests.docs.markdown import DOCS, PAGES, ROOT, get_page_id, read_code_blocks, split_commands

COMMAND_LINE = typer.main.get_command(app)
GUIDES = DOCS / "guides"
# The pages whose commands a reader must have run first, apart from the quick start.
PREREQUISITES = {"own-model.md": ["review.md"], "tuning.md": ["review.md"]}
# The files that a guide tells the reader to open.
EXPECTED_FILES = {
    "baited-cameras.md": ["campaign/report.html", "campaign/counts/counts.parquet", "maxn.csv"],
    "drone-survey.md": ["survey-tables/groups.csv"],
    "own-model.md": [
        "my-model/model.safetensors",
        "my-model/scores.json",
        "diagnosis/diagnosis.html",
        "trial/comparison.html",
    ],
    "tuning.md": ["tuned/best.yaml", "tuned/report.html"],
}


def run_page(page: Path, directory: Path) -> None:
    """Run the blocks of `page` in this process, so that all commands share one Ray."""
    with contextlib.chdir(directory):
        for block in read_code_blocks(page):
            if block.directive == "file":
                Path(block.argument).write_text(block.text)
            elif block.language == "sh" and block.directive != "parse-only":
                commands = split_commands(block.text)
                if block.directive == "append":
                    commands[0] += shlex.split(block.argument)
                for program, *arguments in commands:
                    assert program == "fishray", f"{page}: mark the block that runs {program} as parse-only"
                    exit_status = COMMAND_LINE.main(arguments, "fishray", standalone_mode=False)
                    assert not exit_status, f"{page}: fishray {shlex.join(arguments)} exited with {exit_status}"


def read_fishray_arguments(page: Path) -> list[list[str]]:
    """Return the arguments of each `fishray` command on `page`, also where another program starts it."""
    scripts = [block.text for block in read_code_blocks(page) if block.language == "sh"]
    commands = [command for script in scripts for command in split_commands(script)]
    return [command[command.index("fishray") + 1 :] for command in commands if "fishray" in command]


def list_command_names() -> list[str]:
    return [
        f"{name} {subcommand}".strip()
        for name, command in COMMAND_LINE.commands.items()
        for subcommand in getattr(command, "commands", [""])
    ]


@pytest.fixture(scope="module")
def quick_start_directory(ray_cluster, tmp_path_factory):
    directory = tmp_path_factory.mktemp("quick-start")
    run_page(DOCS / "quick-start.md", directory)
    return directory


def test_quick_start_runs(quick_start_directory):
    assert (quick_start_directory / "demo-tables/counts.csv").exists()
    assert list(quick_start_directory.glob("fishray-demo/results/renders/*.mp4"))


@pytest.mark.parametrize("guide", sorted(GUIDES.glob("*.md")), ids=get_page_id)
def test_guide_runs_on_the_demo(guide, quick_start_directory, tmp_path):
    shutil.copytree(quick_start_directory / "fishray-demo", tmp_path / "fishray-demo")
    shutil.copytree(ROOT / "jobs", tmp_path / "jobs")

    for name in [*PREREQUISITES.get(guide.name, []), guide.name]:
        run_page(GUIDES / name, tmp_path)

    assert [path for path in EXPECTED_FILES.get(guide.name, []) if not (tmp_path / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_commands_parse_and_name_existing_settings(page):
    setting_keys = re.findall(r"^\| `([\w.]+)` \|", (DOCS / "settings.md").read_text(), re.MULTILINE)
    assert {block.directive for block in read_code_blocks(page)} <= {None, "append", "file", "parse-only"}

    for arguments in read_fishray_arguments(page):
        assignments = [value for option, value in itertools.pairwise(arguments) if option == "--set"]
        keys = {re.sub(r"^(tune\.space)\..*|=.*", r"\1", assignment) for assignment in assignments}
        assert keys <= set(setting_keys)

        command = COMMAND_LINE
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        command.make_context(command.name, arguments)


def test_reference_lists_every_command_and_public_name():
    commands_page, python_page = ((DOCS / name).read_text() for name in ("commands.md", "python.md"))

    assert [name for name in list_command_names() if f"`{name}" not in commands_page] == []
    assert [name for name in fishray.__all__ if not re.search(rf"`{name}\b", python_page)] == []
