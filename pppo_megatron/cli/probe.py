"""`pppo probe MODEL`: measure how strongly a model's openings decide its answers."""

from argparse import Namespace

from pppo_megatron.cli.eval import add_arguments, read_arguments
from pppo_megatron.config import ProbeConfig

__all__ = ["add_arguments", "run"]


def read_config(arguments: Namespace) -> ProbeConfig:
    return read_arguments(ProbeConfig, arguments)


def run(arguments: Namespace) -> None:
    config = read_config(arguments)

    from pppo_megatron.evaluation.probes import probe_on_this_machine

    probe_on_this_machine(config)
