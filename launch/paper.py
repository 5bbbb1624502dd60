"""A NeMo-Run recipe for the paper's three runs: `python launch/paper.py cluster=FILE [seeds=3] [--dryrun] [--yes]`."""

import sys

import nemo_run as run

from pppo_megatron import cli
from pppo_megatron.cluster.launch.nemo import launch_flags


@run.cli.entrypoint(type="experiment")
def paper(ctx: run.cli.RunContext, cluster: str, seeds: int = 1) -> None:
    """PPPO on Qwen3 1.7B, 4B and 8B."""
    each_seed = ",".join(map(str, range(seeds)))
    flags = [*launch_flags(ctx), "--cluster", cluster, "--each", f"seed={each_seed}"]
    sys.exit(cli.main(["launch", "qwen3-1.7b", "qwen3-4b", "qwen3-8b", *flags]))


if __name__ == "__main__":
    # `paper` exits by itself. NeMo-Run returns, with no status, after its own errors and an unconfirmed launch.
    run.cli.main(paper)
    sys.exit(0 if "--help" in sys.argv else "nothing was launched")
