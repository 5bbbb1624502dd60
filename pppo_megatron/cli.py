"""The `pppo` command. Each subcommand imports what it needs only once it is chosen."""

import argparse
import signal
import sys
from collections.abc import Callable, Sequence

from pppo_megatron.console import start_logging
from pppo_megatron.errors import InputError, RunError


def _train(arguments: argparse.Namespace) -> None:
    from pppo_megatron.config import load_config

    config = load_config(arguments.recipe, arguments.overrides)

    import torch

    from pppo_megatron.loop import train
    from pppo_megatron.ranks import local_ranks, run_ranks

    run_ranks(lambda: local_ranks(config.parallel, torch.cuda.device_count()), train, config)


def _data(arguments: argparse.Namespace) -> None:
    from pppo_megatron.config import load_settings
    from pppo_megatron.data.command import run
    from pppo_megatron.data.settings import DataSettings

    overrides = [override.removeprefix("data.") for override in arguments.overrides]
    run(load_settings(DataSettings, overrides, {"train": arguments.source}), arguments.json)


def _grade(arguments: argparse.Namespace) -> None:
    from pppo_megatron.config import load_settings
    from pppo_megatron.grading.command import run
    from pppo_megatron.grading.settings import GradingSettings

    overrides = [override.removeprefix("grading.") for override in arguments.overrides]
    run(arguments.file, load_settings(GradingSettings, overrides))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="pppo", description="Progressive Prefix-token Policy Optimization")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: Callable, summary: str, **positionals: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        for argument, meaning in positionals.items():
            many = {"nargs": "*", "metavar": "key=value", "default": []} if argument == "overrides" else {}
            sub.add_argument(argument, help=meaning, **many)  # type: ignore[arg-type]
        sub.set_defaults(run=run)
        return sub

    recipe = {
        "recipe": "a YAML file or a shipped recipe's name",
        "overrides": "settings, such as optimizer.lr=2e-6",
    }
    command("train", _train, "train a model, or resume its run", **recipe)
    data = command(
        "data",
        _data,
        "show what is read from a problem set",
        source="a file or Hub id",
        overrides="data settings",
    )
    data.add_argument("--json", action="store_true", help="print one line for each kept problem")
    command(
        "grade", _grade, "grade responses", file="JSONL of gold and response", overrides="grading settings"
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse stops collecting at the first option
        arguments.overrides = [*arguments.overrides, *rest]
    start_logging()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that what was started is stopped
    try:
        arguments.run(arguments)
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        sys.stdout = None
        return 141
    except (InputError, RunError, OSError) as error:
        print(f"pppo: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("pppo: interrupted", file=sys.stderr)
        return 130
    return 0
