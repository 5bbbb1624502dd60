"""One paper-size step on a node of GPUs: PPPO as it would run in slime or verl, against ours.

    python tools/bench/cluster.py qwen3-4b [key=value ...]

The peer has stock SGLang servers, samples all outputs before any continuation, and trains on whole masked
outputs. It keeps our routing, which sends a continuation to the server that has its prefix cached, and our weight
sync. Ours has shared reads on. Both start from the same weights and questions; starting is not timed.
"""

import json
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import measure
import torch
from masked import masked_update

from pppo_megatron import loop
from pppo_megatron.config import Config, load_config
from pppo_megatron.console import start_logging
from pppo_megatron.ranks import local_ranks, run_ranks
from pppo_megatron.rollout.engine import Request, Sample
from pppo_megatron.run import Run
from pppo_megatron.world import World


@dataclass
class TwoPhases:
    """Around an engine: holds every continuation back until the last output has ended."""

    engine: Any
    outputs: int = 0
    held: list[Request] = field(default_factory=list)
    parents: list[Sample] = field(default_factory=list)

    def share(self, count: int) -> range:
        return self.engine.share(count)

    def submit(self, request: Request) -> None:
        if request.parent:
            self.held.append(request)
        else:
            self.outputs += request.n
            self.engine.submit(request)

    def release(self, sample: Sample) -> None:
        self.parents.append(sample)

    def poll(self) -> list[Sample]:
        while self.held and not self.outputs:
            self.engine.submit(self.held.pop(0))
        while self.parents and not self.outputs:
            self.engine.release(self.parents.pop())
        samples = self.engine.poll()
        self.outputs -= sum(sample.request.parent is None for sample in samples)
        return samples


def one_step(world: World, config: Config, peer: bool) -> None:
    with ExitStack() as stack:
        run = Run(config, world, stack)
        if peer:
            stack.enter_context(patch.object(run.sampler, "engine", TwoPhases(run.engine)))
            stack.enter_context(patch.object(loop, "learn", lambda *inputs: masked_update(*inputs[:3])))
        seconds, (groups, metrics) = measure.timed(lambda: loop.step(run))
        samples = sum(1 + len(output.continuations) for group in groups for output in group.outputs)
        result = metrics | run.clock.take() | {"seconds": seconds, "samples": samples}
        world.lead(lambda: Path(config.output_dir, "result.json").write_text(json.dumps(result)))


def main() -> None:
    parser = measure.parser(__doc__, workload=False)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    start_logging()
    results = []
    for peer in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            settings = [
                "rollout.engine=sglang",
                f"rollout.sglang.shared_reads={not peer}",
                f"output_dir={folder}",
            ]
            config = load_config(arguments.recipe, arguments.overrides + settings)
            ranks = local_ranks(config.parallel, torch.cuda.device_count())
            run_ranks(lambda: ranks, one_step, config, peer)  # noqa: B023 (it is called at once)
            results.append(json.loads(Path(folder, "result.json").read_text()))
    ours, theirs = results
    if (
        ours["samples"] != theirs["samples"]
        or not 0.9 < ours["decoded_tokens"] / theirs["decoded_tokens"] < 1.1
    ):
        raise SystemExit(f"the two sampled too unequally to compare: {results}")
    measure.header("system", "seconds", "sampling", "training", "sync", "decoded tokens", "over ours")
    for name, result in zip(("ours", "two phases, masked loss"), results, strict=True):
        times = (f"{result[f'{phase}seconds']:.1f}" for phase in ("", "sample_", "train_", "sync_"))
        measure.row(name, *times, result["decoded_tokens"], f"{result['seconds'] / ours['seconds']:.2f}×")
    measure.verdict(theirs["seconds"] / ours["seconds"])


if __name__ == "__main__":
    main()
