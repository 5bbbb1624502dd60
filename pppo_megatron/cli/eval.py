"""`pppo eval MODEL`: measure a model's accuracy on benchmarks."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pppo_megatron.cli.arguments import is_setting
from pppo_megatron.config import EvalConfig
from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.benchmarks import BENCHMARKS
from pppo_megatron.parsing import load_settings


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model", help="a Hub id, a Hugging Face folder, a Megatron checkpoint or a finished run"
    )
    parser.add_argument(
        "words",
        nargs="*",
        default=[],
        metavar="BENCHMARK or key=value",
        help=f"files, Hub ids or names ({', '.join(BENCHMARKS)}); and settings, such as evaluation.samples=8",
    )


def read_config(arguments: Namespace) -> EvalConfig:
    return read_arguments(EvalConfig, arguments, tuple(BENCHMARKS), "eval")


def run(arguments: Namespace) -> None:
    config = read_config(arguments)

    from pppo_megatron.evaluation.evaluation import evaluate_model

    run_on_engine(evaluate_model, config)


def read_arguments[C: EvalConfig](
    kind: type[C], arguments: Namespace, usual: Sequence[str], command: str
) -> C:
    overrides = [word for word in arguments.words if is_setting(word)]
    values: dict[str, Any] = {
        "model.path": arguments.model,
        "output_dir": f"runs/{command}/{re.sub(r'[^\w.-]+', '-', arguments.model).strip('.-')}",
        "evaluation.benchmarks": [word for word in arguments.words if word not in overrides] or usual,
    }
    folder = Path(arguments.model).expanduser()
    if (folder / "metrics.jsonl").is_file():  # a run: its final model, put to the test as it was trained
        if not (folder / "hf").is_dir():
            raise InputError(f"the run in {folder} has no final model yet; name one of its checkpoints")
        from pppo_megatron.training.folder import RunFolder

        trained = RunFolder(folder).read_settings()
        values |= {"model.path": str(folder / "hf"), "output_dir": str(folder / command)}
        values |= {"model.dtype": trained.model.dtype, "data": trained.data.wording}
        values |= {"rollout.engine": trained.rollout.engine, "grading.verifier": trained.grading.verifier}
    return load_settings(kind, overrides, values)


def run_on_engine(work: Callable[..., None], config: EvalConfig) -> None:
    """The embedded engine has a rank for each GPU. One rank drives SGLang's servers."""
    import torch

    from pppo_megatron.ranks import run_ranks

    ranks = max(1, torch.cuda.device_count()) if config.rollout.engine == "embedded" else 1
    run_ranks(lambda: ranks, work, config)
