"""`nemo pppo train …` and its siblings, which take the arguments of `pppo launch`."""

import sys
from typing import Any

import nemo_run as run

from pppo_megatron import cli


def launch_flags(context: run.cli.RunContext) -> list[str]:
    """NeMo-Run's `--dryrun` and `--detach` as flags of `pppo launch`."""
    flags = []
    if context.dryrun:  # NeMo-Run calls an experiment's function for a dry run too
        flags.append("--dry-run")
    if context.detach:
        flags.append("--detach")
    return flags


class RawArguments(run.cli.RunContext):
    """NeMo-Run's own parser would read `010` as a number, and its command exits with 0 when a job fails."""

    def cli_execute(self, fn: Any, args: list[str], entrypoint_type: str = "task") -> None:
        sys.exit(cli.main(["launch", *launch_flags(self), *fn(), *args]))


entrypoint = run.cli.entrypoint(namespace="pppo", type="experiment", run_ctx_cls=RawArguments)


@entrypoint
def train() -> list[str]:
    """RECIPE... --cluster FILE [key=value ...]"""
    return []


@entrypoint
def evaluate() -> list[str]:
    """MODEL --cluster FILE [key=value ...]"""
    return ["eval"]


@entrypoint
def convert() -> list[str]:
    """SOURCE TARGET --cluster FILE"""
    return ["convert"]
