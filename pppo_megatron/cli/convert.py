"""`pppo convert`: convert between Hugging Face and Megatron weights."""

from argparse import ArgumentParser, Namespace
from pathlib import Path


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", help="a Hub id, a Hugging Face folder or a Megatron checkpoint")
    parser.add_argument("target", help="a new or empty folder")
    parser.add_argument("--to", choices=["hf", "mcore"], help="refuse a source that is already of this kind")


def run(arguments: Namespace) -> None:
    from pppo_megatron.evaluation.origin import carry_over_from_format_1
    from pppo_megatron.training.convert import convert

    to_megatron = None if arguments.to is None else arguments.to == "mcore"
    convert(arguments.source, arguments.target, to_megatron)
    carry_over_from_format_1(Path(arguments.source).expanduser(), Path(arguments.target).expanduser())
