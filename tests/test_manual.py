"""The manual's commands and links stay true to the product."""

import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from fedmeadow.cli.main import app
from fedmeadow.common.config.file import parse_overrides, parse_variations, read_tables
from fedmeadow.experiments.comparison import plan_comparison
from fedmeadow.strategies.experiment import make_experiment

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def commands():
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            for line in block.replace("\\\n", " ").splitlines():
                if line.startswith("fedmeadow ") and "[--" not in line:  # not a synopsis
                    words = shlex.split(line.partition(" > ")[0], comments=True)
                    yield pytest.param(words[1:], id=f"{page.name}: {' '.join(words[1:3])}")


def parse(words):
    command = get_command(app)
    while hasattr(command, "commands"):
        command, words = command.commands[words[0]], words[1:]
    return command.make_context(command.name, words).params


@pytest.mark.parametrize("words", list(commands()))
def test_a_command_parses_and_its_experiment_is_valid(words, tmp_path):
    given = parse(words)
    if not str(given.get("file")).startswith("examples/"):
        return
    file, overrides = ROOT / given["file"], parse_overrides(given["overrides"] or [])
    if words[0] == "compare":
        methods, vary = given["methods"].split(","), parse_variations(given["vary"] or [])
        rows = plan_comparison(file, overrides, methods, given["seeds"], vary, tmp_path)
        assert len(rows) >= len(methods)
    else:
        make_experiment(read_tables(file, overrides))  # raises InputError


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
