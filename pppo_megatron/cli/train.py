"""`pppo train`: train a model, or resume its run."""

from argparse import ArgumentParser, Namespace

from pppo_megatron.cli.arguments import add_recipe
from pppo_megatron.config import load_config


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)


def run(arguments: Namespace) -> None:
    config = load_config(arguments.recipe, arguments.overrides)

    from pppo_megatron.loop import train_on_this_machine

    train_on_this_machine(config)
