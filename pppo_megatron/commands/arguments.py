"""Arguments that several commands take."""

from argparse import ArgumentParser


def add_recipe(parser: ArgumentParser) -> None:
    parser.add_argument("recipe", help="a YAML file or a shipped recipe's name")
    add_overrides(parser, "optimizer.lr=2e-6")


def add_overrides(parser: ArgumentParser, example: str) -> None:
    parser.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help=f"settings, such as {example}"
    )
