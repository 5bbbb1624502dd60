"""`pppo probe MODEL`: measure how strongly a model's openings decide its answers."""

from argparse import Namespace

from pppo_megatron.cli.eval import add_arguments, read_arguments, run_on_engine
from pppo_megatron.config import ProbeConfig

__all__ = ["add_arguments", "run"]


def read_config(arguments: Namespace) -> ProbeConfig:
    return read_arguments(ProbeConfig, arguments, ["aime24"], "probe")


def run(arguments: Namespace) -> None:
    config = read_config(arguments)

    from pppo_megatron.evaluation.probes import probe_model

    run_on_engine(probe_model, config)
