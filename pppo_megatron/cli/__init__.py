"""The `pppo` command. Each subcommand is a module here, with `add_arguments(parser)` and `run(arguments)`.

A module imports torch only inside `run`, after the settings are checked, so that help and refusals come at once.
"""

import argparse
import importlib
import signal
import sys
from collections.abc import Callable, Sequence

from pppo_megatron.console import share_cores_politely, start_logging
from pppo_megatron.errors import InputError, Interrupted, RunError

COMMANDS = {
    "train": "train a model, or resume its run",
    "data": "show what is read from a problem set",
    "grade": "grade a file of responses",
    "plan": "estimate a recipe's memory and time",
    "doctor": "check this machine's back ends against each other",
    "convert": "convert between Hugging Face and Megatron weights",
    "launch": "submit a run to Slurm through NeMo-Run",
    "job": "show or cancel a launched run",
    "eval": "measure a model's accuracy on benchmarks",
    "probe": "measure how strongly a model's openings decide its answers",
    "show": "print what the model wrote in a run",
    "report": "make tables and a page from runs",
}


def main(argv: Sequence[str] | None = None, on_error: Callable[[Exception], None] | None = None) -> int:
    """Run a command and return its exit status. `on_error` sees a failure before it is printed."""
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="pppo", description="Progressive Prefix-token Policy Optimization")
    commands = parser.add_subparsers(dest="name", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    name = parser.parse_args(words[:1]).name
    start_logging()
    share_cores_politely()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that what was started is stopped
    try:
        command = importlib.import_module(f"pppo_megatron.cli.{name}")
        parser = argparse.ArgumentParser(prog=f"pppo {name}", description=COMMANDS[name])
        command.add_arguments(parser)
        command.run(parser.parse_intermixed_args(words[1:]))
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        sys.stdout = None
        return 141
    except (InputError, RunError, OSError) as error:
        if on_error:
            on_error(error)
        print(f"pppo: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interruption:
        print("pppo: interrupted", file=sys.stderr)
        return 128 + (interruption.signal_number if isinstance(interruption, Interrupted) else signal.SIGINT)
    return 0
