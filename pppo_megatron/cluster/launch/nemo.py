"""`nemo pppo train …` and its siblings, which take the arguments of `pppo launch`."""

import sys
from typing import Any

import nemo_run as run

from pppo_megatron import cli


class Verbatim(run.cli.RunContext):
    """NeMo-Run's own parser would read `010` as a number, and its command exits with 0 when a job fails."""

    def cli_execute(self, fn: Any, args: list[str], entrypoint_type: str = "task") -> None:
        flags = ["--dry-run"] * self.dryrun + ["--detach"] * self.detach
        sys.exit(cli.main(["launch", *flags, *fn(), *args]))


entrypoint = run.cli.entrypoint(namespace="pppo", type="experiment", run_ctx_cls=Verbatim)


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
