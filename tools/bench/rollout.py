"""One GPU's share of a paper step on Qwen3-4B, counted and priced for an H100. Nothing is timed.

Four questions of rising length get 8 outputs and 64 continuations each. They go through the embedded engine: its
scheduler, KV pool, drafter, choice of drafts and plan of reads. The model is tiny and never run, and its pool holds
as many tokens as an H100's. In place of the model's draw, each sample replays real text, to a real length. Each
pass's rows, tokens and KV reads are counted, and priced by `cluster/plan/timing.py`.

The peer is the same engine with no lever, and an equally full pool. Only ours pays for recording CUDA graphs, as a
server would record its own once. No real sample is shown to the drafter twice: when a question's are used up, they
are used again under new token ids, which match nothing before them.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import measure
import numpy as np
import siblings
import torch
from measure import CAP, PROMPT, G, N
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from pppo_megatron.cluster.plan import timing
from pppo_megatron.cluster.plan.memory import ENGINE_SHARE, GIB, GPU_BYTES
from pppo_megatron.cluster.plan.shapes import Shape, qwen3_shape
from pppo_megatron.kernels.reads import Reads
from pppo_megatron.methods.prefix import prefix_length
from pppo_megatron.rollout.costs import Batch, PassCost
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine
from pppo_megatron.rollout.embedded.graphs import GraphSteps
from pppo_megatron.rollout.embedded.pool import PagePool
from pppo_megatron.rollout.embedded.scheduler import Generation
from pppo_megatron.rollout.embedded.steps import Step
from pppo_megatron.rollout.engine import Decoding, Request, Sampling
from pppo_megatron.rollout.settings import EmbeddedSettings
from pppo_megatron.world import World

QUESTIONS = 4
END = 0
LEVERS = {
    "stock": (False, Decoding(0)),
    "shared reads": (True, Decoding(0)),
    "drafts": (False, Decoding(None)),
    "exact": (True, Decoding(None)),
    "FP8": (True, Decoding(None, "fp8")),
}
"""Whether reads are shared, and the rest. `exact` is shared reads with drafts, and `FP8` adds to that."""

Scripts = dict[tuple[int, int], list[int]]
"""The tokens that each sample will draw, by its request's seed and its index."""


def continuation_seed(question: int, output: int) -> int:
    return QUESTIONS + question * N + output


class Texts:
    """Deals out one question's real samples. No token is dealt twice under the same id."""

    def __init__(self, samples: list[list[int]], rng: np.random.Generator) -> None:
        self._samples = self._endless(samples, rng.permutation(len(samples)))
        self._rest: list[int] = []

    def script(self, start: int, length: int) -> list[int]:
        """Tokens `start` to `length` of a response: what the last script left over, then samples from `start` on."""
        count = max(1, length - start)
        while len(self._rest) < count:
            sample = next(self._samples)
            self._rest += sample[min(start, len(sample) // 2) :].tolist()
        tokens = self._rest[:count]
        del self._rest[:count]
        if length < CAP:
            tokens[-1] = END
        return tokens

    @staticmethod
    def _endless(samples: list[list[int]], order: np.ndarray) -> Iterator[np.ndarray]:
        """The samples again and again, each time under ids of their own, from 1 up."""
        known = np.unique(np.concatenate(samples))
        for repeat in itertools.count():
            for number in order:
                yield 1 + repeat * len(known) + np.searchsorted(known, samples[number])


def write_scripts(texts: list[list[list[int]]], workload: list[dict], eta: float, seed: int) -> Scripts:
    rng = np.random.default_rng(seed)
    by_length = sorted((question["length_quantiles"] for question in workload), key=sum)
    scripts = {}
    for question in range(QUESTIONS):
        quantiles = by_length[int((question + 0.5) / QUESTIONS * len(by_length))]
        lengths = np.minimum(rng.choice(quantiles, (N, 1 + G)), CAP).tolist()
        dealer = Texts(texts[(question + seed) % len(texts)], rng)
        for output in range(N):
            scripts[question, output] = dealer.script(0, lengths[output][0])
        for output, (own_length, *others) in enumerate(lengths):
            cut = prefix_length(eta, own_length)
            for index, length in enumerate(others):
                scripts[continuation_seed(question, output), index] = dealer.script(cut, length)
    return scripts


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

        drawn = np.zeros((2, size, queries), np.float32)
        for number, row in enumerate(self.rows):
            coming = self.scripts[row.request.seed, row.index][row.sampled : row.sampled + queries]
            drawn[0, number, : len(coming)] = coming
        return torch.from_numpy(drawn)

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
            vocab_size=1 + max(map(max, scripts.values())),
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
        width = self.context + self.max_queries
        settings = self.settings
        steps = ReplaySteps(
            self.decoder, pool, settings.max_rows, width, self.max_queries, settings.shared_reads
        )
        steps.scripts = self.scripts
        steps.counts = self.counts
        return steps

    def _prefill(self, ids: list[int]) -> Tensor:
        self.counts.seconds += self.cost.prefill_seconds(len(ids))
        return self.pool.kv.new_zeros((1, 2, 1, len(ids), 2))


def sample_step(engine: ReplayEngine, eta: float) -> None:
    """Ask as the sampler does: for a prefix's continuations the moment its output ends."""
    for question in range(QUESTIONS):
        engine.submit(Request([END] * PROMPT, N, CAP, question, keep=True))
    sampled: Scripts = {}
    while len(sampled) < len(engine.scripts):
        for sample in engine.poll():
            request = sample.request
            sampled[request.seed, sample.index] = sample.tokens
            if request.keep:
                prefix = sample.tokens[: prefix_length(eta, len(sample.tokens))]
                seed = continuation_seed(request.seed, sample.index)
                engine.submit(Request(request.ids + prefix, G, CAP - len(prefix), seed, parent=sample))
                engine.release(sample)
    if sampled != engine.scripts:
        raise SystemExit("the engine did other work: its samples are not the scripted ones")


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
            sample_step(engine, eta)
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
