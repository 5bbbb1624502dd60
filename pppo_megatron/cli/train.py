"""`pppo train`: train a model, or resume its run."""

from argparse import ArgumentParser, Namespace

from pppo_megatron.cli.arguments import add_recipe
from pppo_megatron.config import load_config


def add_arguments(parser: ArgumentParser) -> None:
    add_recipe(parser)


def run(arguments: Namespace) -> None:
    config = load_config(arguments.recipe, arguments.overrides)

    import torch

    from pppo_megatron.loop import train
    from pppo_megatron.ranks import local_ranks, run_ranks

    run_ranks(lambda: local_ranks(config.parallel, torch.cuda.device_count()), train, config)
