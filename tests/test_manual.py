"""The manual's commands and links, held against the program and the files that they name."""

import importlib
import re
import shlex
from argparse import ArgumentParser
from collections import defaultdict
from pathlib import Path

import pytest

from pppo_megatron.config import load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def commands():
    """Each `pppo` command that has a line of its own, as its page and its words after `pppo`."""
    for page in PAGES:
        text = page.read_text(encoding="utf-8").replace("\\\n", " ")
        for line in re.findall(r"^(?:\$ |\.venv/bin/)?pppo (.*)", text, re.MULTILINE):
            yield page.name, shlex.split(line, comments=True)


COMMANDS = list(commands())


def parse(words):
    parser = ArgumentParser()
    importlib.import_module(f"pppo_megatron.cli.{words[0]}").add_arguments(parser)
    return parser.parse_intermixed_args(words[1:])


@pytest.mark.parametrize(("page", "words"), COMMANDS, ids=[" ".join(words[:2]) for _, words in COMMANDS])
def test_a_command_has_only_options_that_exist(page, words):
    assert vars(parse(words))


@pytest.fixture
def trainings(monkeypatch):
    """The page and the settings of each command that trains a shipped recipe."""
    monkeypatch.chdir(ROOT / "examples")  # where rloo.py is
    found = []
    for page, words in COMMANDS:
        if words[0] == "train" and not words[1].endswith(".yaml"):
            arguments = parse(words)
            found.append((page, load_config(arguments.recipe, arguments.overrides)))
    return found


def test_no_page_resumes_the_toy_run_of_another(trainings):
    """A reader runs these one after another, and in a finished run's folder a command would train nothing."""
    pages = defaultdict(set)
    pages[load_config("quickstart").output_dir].add("the Makefile")
    for page, config in trainings:
        if config.toy_task:
            pages[config.output_dir].add(page)
    assert len(pages) > 3
    assert {folder: names for folder, names in pages.items() if len(names) > 1} == {}


def anchors(page):
    """The names by which GitHub links to a page's headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
