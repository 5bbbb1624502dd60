"""Arguments that several commands take."""

import re
from argparse import ArgumentParser
from pathlib import Path


def is_setting(word: str) -> bool:
    return bool(re.match(r"[\w.]+=", word)) and not Path(word).is_file()


def add_recipe(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", help="a YAML file or a shipped recipe's name")
    add_overrides(parser, "optimizer.lr=2e-6")


def add_overrides(parser: ArgumentParser, example: str) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help=f"settings, such as {example}"
    )
