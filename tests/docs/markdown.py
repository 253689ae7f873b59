"""Extract code blocks, commands, links and anchors from the manual's Markdown files."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md")), ROOT / "fishray/detector/starter/README.md"]

_CODE_BLOCK = re.compile(
    r"^(?:<!-- test: (?P<directive>\S+) ?(?P<argument>[^\n]*?) ?-->\n)?```(?P<language>\w*)\n(?P<text>.*?)^```$",
    re.DOTALL | re.MULTILINE,
)
# Quoted strings match first, so that a `#` or a newline inside one stays in the command.
_SHELL_COMMAND = re.compile(r"""#[^\n]*|((?:"[^"]*"|'[^']*'|[^\n"'#])+)""")


@dataclass(frozen=True)
class CodeBlock:
    """A fenced block. `directive` and `argument` come from a `<!-- test: ... -->` comment on the line before it."""

    directive: str | None
    argument: str | None
    language: str
    text: str


def get_page_id(page: Path) -> str:
    return page.relative_to(ROOT).as_posix()


def read_code_blocks(page: Path) -> list[CodeBlock]:
    return [CodeBlock(**match.groupdict()) for match in _CODE_BLOCK.finditer(page.read_text())]


def split_commands(script: str) -> list[list[str]]:
    """Return the arguments of each command in `script`, without comments and line continuations."""
    return [shlex.split(command) for command in _SHELL_COMMAND.findall(script.replace("\\\n", " ")) if command.strip()]


def read_relative_links(page: Path) -> list[str]:
    prose = re.sub(r"`[^`\n]*`", "", _CODE_BLOCK.sub("", page.read_text()))
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in target]


def read_anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub gives the headings of `page`."""
    headings = re.findall(r"^#+ (.+)$", _CODE_BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}
