"""`pppo eval MODEL`: measure a model's accuracy on benchmarks."""

from argparse import ArgumentParser, Namespace

from pppo_megatron.cli.arguments import is_setting
from pppo_megatron.config import EvalConfig
from pppo_megatron.evaluation.benchmarks import BENCHMARKS


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub id, a Hugging Face folder, a Megatron checkpoint or a run")
    parser.add_argument(
        "words",
        nargs="*",
        default=[],
        metavar="BENCHMARK or key=value",
        help=f"files, Hub ids or names ({', '.join(BENCHMARKS)}); and settings, such as evaluation.samples=8",
    )


def read_config(arguments: Namespace) -> EvalConfig:
    return read_arguments(EvalConfig, arguments)


def run(arguments: Namespace) -> None:
    config = read_config(arguments)

    from pppo_megatron.evaluation.evaluation import evaluate_on_this_machine

    evaluate_on_this_machine(config)


def read_arguments[C: EvalConfig](kind: type[C], arguments: Namespace) -> C:
    """The words that are not settings name benchmarks."""
    from pppo_megatron.evaluation.configuration import load_eval_config

    overrides = [word for word in arguments.words if is_setting(word)]
    benchmarks = [word for word in arguments.words if not is_setting(word)]
    values = {"evaluation.benchmarks": benchmarks} if benchmarks else {}
    return load_eval_config(kind, arguments.model, values, overrides)
