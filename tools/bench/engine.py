"""One GPU's share of a paper step on Qwen3-4B, through the embedded engine, by the clock.

The step is that of rollout.py: 32 outputs and 256 continuations of real lengths. Here the model has its real shape
and random weights, and every pass does all its work, draw included. The drawn tokens are then replaced by real text,
so that drafts are accepted as often as in a run. The peer is the same engine with no lever.

A whole step takes many minutes, so the GPU runs only one pass in --every, and the others are taken to cost as much.
The host's work for every pass, prefills and the recording of CUDA graphs are all done, and on the clock.
"""

import statistics
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import measure
import replay
import siblings
import torch
from measure import CAP, PROMPT
from torch import Tensor

from pppo_megatron.rollout.embedded.engine import EmbeddedEngine
from pppo_megatron.rollout.embedded.graphs import GraphSteps, Work
from pppo_megatron.rollout.embedded.pool import PagePool
from pppo_megatron.rollout.embedded.scheduler import Generation
from pppo_megatron.rollout.embedded.steps import Step
from pppo_megatron.rollout.settings import EmbeddedSettings
from pppo_megatron.world import World, local_device


class TimedSteps(GraphSteps):
    """Runs one pass in `every`, and times how long the host waits for it. The script gives every pass's tokens."""

    def __init__(self, *arguments: Any, scripts: replay.Scripts, every: int) -> None:
        super().__init__(*arguments)
        self.scripts = scripts
        self.every = every
        self.passes = 0
        self.pass_seconds: list[float] = []
        self.in_flight: Tensor | None = None
        self.graph_seconds = 0.0
        self.extra_seconds = 0.0
        """Spent on what a real step would not do."""

    def begin(self, rows: list[Generation]) -> Step:
        self.rows = rows
        return super().begin(rows)

    def _record(self, work: Any) -> Work:
        size, queries, _ = work.args
        seconds, graph = measure.timed(partial(super()._record, work))
        self.graph_seconds += seconds
        return partial(self._pass, graph, size, queries)

    def _pass(self, graph: Work, size: int, queries: int) -> Tensor:
        start = time.perf_counter()
        draws = replay.scripted_draws(self.scripts, self.rows, size, queries)
        runs = self.passes % self.every == self.every // 2
        self.passes += 1
        if runs and self.every > 1:  # the passes that did not run have not entered their slots
            measure.timed(partial(self.fill_table, self.rows, size))
        launch = time.perf_counter()
        self.extra_seconds += launch - start
        if runs:
            self.in_flight = graph()
            self.pass_seconds.append(time.perf_counter() - launch)
        return draws

    def wait(self) -> None:
        if self.in_flight is not None:
            start = time.perf_counter()
            self.in_flight.cpu()
            self.pass_seconds[-1] += time.perf_counter() - start
            self.in_flight = None


class TimedEngine(EmbeddedEngine):
    uses_triton = True
    scripts: replay.Scripts
    every: int
    steps: TimedSteps

    def _make_steps(self, pool: PagePool) -> TimedSteps:
        for layer, kv in enumerate(pool.kv):  # passes that do not run write no KV, and zeros would be quicker
            kv.copy_(pool.encode(layer, torch.randn_like(kv, dtype=self.decoder.dtype)))
        self.steps = self._graph_steps(pool, partial(TimedSteps, scripts=self.scripts, every=self.every))
        return self.steps

    def _learn(self, rows: list[Generation]) -> None:
        super()._learn(rows)
        self.steps.wait()  # the engine would wait here, were its tokens not scripted


def random_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in model.named_parameters():
        mean = 1.0 if parameter.ndim == 1 else 0.0
        yield name, torch.empty_like(parameter).normal_(mean, 0.02)


def time_step(hf: Any, scripts: replay.Scripts, eta: float, levers: str, every: int) -> dict[str, float]:
    """The step's figures, with `seconds` for the whole."""
    shared_reads, decoding = replay.LEVERS[levers]
    settings = EmbeddedSettings(shared_reads=shared_reads)
    dtype = getattr(torch, measure.DTYPE)
    engine = TimedEngine(settings, hf, dtype, [replay.END], PROMPT + CAP, World(local_device()), decoding)
    engine.scripts = scripts
    engine.every = every
    engine.load_weights(random_weights(engine.decoder.model), 0)
    engine.wake()
    steps = engine.steps
    clock, _ = measure.timed(partial(replay.sample_step, engine, scripts, eta))
    on_gpu = steps.passes * statistics.fmean(steps.pass_seconds)
    on_host = clock - steps.extra_seconds - sum(steps.pass_seconds) - steps.graph_seconds
    figures = {
        "passes": steps.passes,
        "tokens a row": engine.take_metrics()["tokens_per_pass"],
        "passes, s": on_gpu,
        "recording graphs, s": steps.graph_seconds,
        "host and prefill, s": on_host,
        "seconds": on_gpu + steps.graph_seconds + on_host,
    }
    del engine.steps, steps  # they hold the pool
    engine.close()
    return figures


def main() -> None:
    parser = measure.parser(__doc__, "4B")
    siblings.add_argument(parser)
    parser.add_argument("--every", type=int, default=100, help="1 runs every pass (%(default)s)")
    parser.add_argument("--levers", nargs="+", default=["stock", "exact", "FP8"], choices=replay.LEVERS)
    parser.add_argument("--eta", type=float, nargs="+", default=[0.15, 0.35])
    parser.add_argument("--shorten", type=int, default=1, help="divide the samples' lengths by this")
    parser.add_argument("--seed", type=int, default=0, help="draws the lengths, and pairs them with texts")
    arguments = parser.parse_args()
    texts = siblings.read(arguments.siblings)
    workload = measure.questions(arguments.workload, arguments.size)
    hf = measure.qwen3(arguments.size, arguments.shrink)
    ratios: dict[str, list[float]] = {name: [] for name in arguments.levers}
    titles = ["passes", "tokens a row", "passes, s", "recording graphs, s", "host and prefill, s", "seconds"]
    measure.header("η", "levers", *titles, f"{arguments.levers[0]} over this")
    for eta in arguments.eta:
        scripts = replay.write_scripts(texts, workload, eta, arguments.seed, arguments.shorten)
        hf.vocab_size = max(hf.vocab_size, replay.vocabulary(scripts))
        seconds = []
        for name in arguments.levers:
            figures = time_step(hf, scripts, eta, name, arguments.every)
            seconds.append(figures["seconds"])
            ratios[name].append(seconds[0] / seconds[-1])
            cells = [round(figures[title], 2) for title in titles]
            measure.row(f"{eta:.0%}", name, *cells, f"{ratios[name][-1]:.2f}×")
    measure.verdict(min(ratios.get("exact", []), default=None), by_eta=ratios, every=arguments.every)


if __name__ == "__main__":
    main()
