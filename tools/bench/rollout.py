"""One GPU's share of a paper step on Qwen3-4B, counted and priced for an H100. Nothing is timed.

The step is replay.py's. It goes through the embedded engine: its scheduler, KV pool, drafter, choice of drafts and
plan of reads. The model is tiny and never run, and its pool holds as many tokens as an H100's. Each pass's rows,
tokens and KV reads are counted, and priced by `cluster/plan/timing.py`. With a GPU, engine.py times the same step.

The peer is the same engine with no lever, and an equally full pool. Only ours pays for recording CUDA graphs, as a
server would record its own once.
"""

from dataclasses import dataclass
from typing import Any

import measure
import siblings
import torch
from measure import CAP, PROMPT
from replay import END, LEVERS, Scripts, sample_step, scripted_draws, vocabulary, write_scripts
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from pppo_megatron.cluster.plan import timing
from pppo_megatron.cluster.plan.memory import ENGINE_SHARE, GIB, GPU_BYTES
from pppo_megatron.cluster.plan.shapes import Shape, qwen3_shape
from pppo_megatron.kernels.reads import Reads
from pppo_megatron.rollout.costs import Batch, PassCost
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine
from pppo_megatron.rollout.embedded.graphs import GraphSteps
from pppo_megatron.rollout.embedded.pool import PagePool
from pppo_megatron.rollout.embedded.scheduler import Generation
from pppo_megatron.rollout.embedded.steps import Step
from pppo_megatron.rollout.engine import Decoding, Sampling
from pppo_megatron.rollout.settings import EmbeddedSettings
from pppo_megatron.world import World


@dataclass
class Counts:
    cost: PassCost
    passes: int = 0
    rows: int = 0
    drafts: int = 0
    kv_tokens: int = 0
    seconds: float = 0


class ReplaySteps(GraphSteps):
    """The GPU's pass up to its plan of reads. Then the pass is priced, and the script gives the tokens."""

    scripts: Scripts
    counts: Counts

    def begin(self, rows: list[Generation]) -> Step:
        self.rows = rows
        self.reads: Reads | None = None
        return super().begin(rows)

    def forward(self, size: int, queries: int, sampling: Sampling) -> Tensor:
        if self.reads is None:  # what is shared stays the same for as long as the rows do
            self.reads = self.plan(size, queries)
            self.shared_by_rows = int(self.reads.shared.sum())
            self.shared = int(self.reads.tokens() - self.reads.lengths.sum()) + self.shared_by_rows
        padding = (size - len(self.rows)) * queries
        own = padding + sum(row.prefix.length + row.own.length for row in self.rows) - self.shared_by_rows
        counts = self.counts
        counts.seconds += timing.pass_seconds(counts.cost, Batch(size, own, self.shared), queries - 1)
        counts.passes += 1
        counts.rows += len(self.rows)
        counts.drafts += len(self.rows) * (queries - 1)
        counts.kv_tokens += own + self.shared
        return scripted_draws(self.scripts, self.rows, size, queries)

    def _record(self, work: Any) -> Any:
        if self.shared_reads or len(self.inputs) > len(self.table):  # a lever is on
            self.counts.seconds += timing.GRAPH_SECONDS
        return work


class ReplayEngine(EmbeddedEngine):
    """An engine that holds, and chooses its drafts, as it would with Qwen3-4B on an H100."""

    uses_triton = True

    def __init__(self, scripts: Scripts, shared_reads: bool, decoding: Decoding) -> None:
        real = Shape.of(qwen3_shape("Qwen/Qwen3-4B"))
        fp8 = decoding.kv_dtype == "fp8"
        cost = PassCost.of(real.hf, real.total, real.active, 2, fp8)
        config = AutoConfig.for_model(
            "qwen3",
            vocab_size=vocabulary(scripts),
            hidden_size=2,
            intermediate_size=2,
            num_hidden_layers=1,
            num_attention_heads=real.hf.num_attention_heads // real.hf.num_key_value_heads,
            num_key_value_heads=1,
            head_dim=2,
        )
        pool_tokens = (ENGINE_SHARE["embedded"] * GPU_BYTES - cost.weight_bytes) / cost.kv_bytes
        kv_gib = pool_tokens * PassCost.of(config, 0, 0, 4, fp8).kv_bytes / GIB
        settings = EmbeddedSettings(kv_gib=kv_gib, shared_reads=shared_reads)
        world = World(torch.device("cpu"))
        super().__init__(settings, config, torch.float32, [END], PROMPT + CAP, world, decoding)
        self.cost = cost
        self.scripts = scripts
        self.counts = Counts(cost)
        self.load_weights(AutoModelForCausalLM.from_config(config).named_parameters(), 0)
        self.wake()

    def _make_steps(self, pool: PagePool) -> ReplaySteps:
        steps = self._graph_steps(pool, ReplaySteps)
        steps.scripts = self.scripts
        steps.counts = self.counts
        return steps

    def _prefill(self, ids: list[int]) -> Tensor:
        self.counts.seconds += self.cost.prefill_seconds(len(ids))
        return self.pool.kv.new_zeros((1, 2, 1, len(ids), 2))


def main() -> None:
    parser = measure.parser(__doc__)
    siblings.add_argument(parser)
    parser.add_argument("--each-lever", action="store_true", help="also price shared reads and drafts alone")
    parser.add_argument("--seed", type=int, default=0, help="draws the lengths, and pairs them with texts")
    arguments = parser.parse_args()
    texts = siblings.read(arguments.siblings)
    workload = measure.questions(arguments.workload, "4B")
    names = list(LEVERS) if arguments.each_lever else ["stock", "exact", "FP8"]
    ratios: dict[str, list[float]] = {name: [] for name in names}
    titles = ["passes", "rows a pass", "drafts a row", "tokens a row", "KV read, TB", "priced seconds"]
    measure.header("η", "levers", *titles, "stock over this")
    for eta in (0.15, 0.35):
        scripts = write_scripts(texts, workload, eta, arguments.seed)
        seconds = {}
        for name in names:
            engine = ReplayEngine(scripts, *LEVERS[name])
            sample_step(engine, scripts, eta)
            counts = engine.counts
            seconds[name] = counts.seconds
            ratios[name].append(seconds["stock"] / seconds[name])
            measure.row(
                f"{eta:.0%}",
                name,
                counts.passes,
                f"{counts.rows / counts.passes:.0f}",
                f"{counts.drafts / counts.rows:.1f}",
                f"{engine.take_metrics()['tokens_per_pass']:.2f}",
                f"{counts.kv_tokens * counts.cost.kv_bytes / 1e12:.0f}",
                f"{counts.seconds:.0f}",
                f"{ratios[name][-1]:.2f}×",
            )
    exact = ratios["exact"]
    measure.verdict(
        min(exact), by_eta=exact, fp8_by_eta=ratios["FP8"], method="counted and priced, not timed"
    )


if __name__ == "__main__":
    main()
