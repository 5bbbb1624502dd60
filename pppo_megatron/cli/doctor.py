"""`pppo doctor`: check this machine's back ends against each other."""

from argparse import ArgumentParser, Namespace

from pppo_megatron.cli.arguments import add_overrides
from pppo_megatron.config import load_config

DEFAULT = "qwen3-0.6b"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "recipe", nargs="?", default=DEFAULT, help="whose engine, layout and type to check (%(default)s)"
    )
    add_overrides(parser, "rollout.engine=sglang")


def run(arguments: Namespace) -> None:
    recipe, overrides = arguments.recipe, arguments.overrides
    if "=" in recipe and not recipe.endswith((".yaml", ".yml")):  # settings with no recipe before them
        recipe, overrides = DEFAULT, [recipe, *overrides]
    config = load_config(recipe, overrides)

    from pppo_megatron.cluster.doctor.checks import examine

    examine(config)
