"""`pppo plan`: estimate a recipe's memory and time."""

from argparse import ArgumentParser, Namespace

from pppo_megatron.cli.arguments import add_recipe
from pppo_megatron.config import load_config


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)


def run(arguments: Namespace) -> None:
    config = load_config(arguments.recipe, arguments.overrides)

    from pppo_megatron.cluster.plan.plan import plan_text

    print(plan_text(config))
