"""The decode pass on a GPU: the model, the Triton kernel and the draw, replayed as one CUDA graph."""

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from pppo_megatron.kernels.logit_rows import log_sum_exp
from pppo_megatron.kernels.reads import Reads, plan_reads
from pppo_megatron.kernels.shared_attention import shared_attention
from pppo_megatron.model.layout import expert_count
from pppo_megatron.rollout.embedded.decoder import Decoder
from pppo_megatron.rollout.embedded.draw import draw
from pppo_megatron.rollout.embedded.pool import PagePool
from pppo_megatron.rollout.embedded.scheduler import Generation
from pppo_megatron.rollout.embedded.steps import Step, positions
from pppo_megatron.rollout.engine import Sampling

Work = Callable[[], Tensor]


class GraphSteps:
    """Passes whose inputs lie in fixed buffers. The graphs hold the pool's addresses, so they go when it does.

    Args:
        width: the most tokens that a row can have, drafts included.
        max_queries: the most tokens that a pass may take from one row.
    """

    def __init__(
        self,
        decoder: Decoder,
        pool: PagePool,
        max_rows: int,
        width: int,
        max_queries: int,
        shared_reads: bool,
    ) -> None:
        self.decoder = decoder
        self.pool = pool
        self.shared_reads = shared_reads
        self.device = pool.kv.device
        self.table = torch.zeros((max_rows, width), dtype=torch.int32, device=self.device)
        """The KV slot of each token of each row."""
        self.inputs = torch.zeros((max_rows * max_queries, 3), dtype=torch.int64, device=self.device)
        """The id, position and slot of each input token."""
        self.uniforms = torch.ones((max_rows * max_queries, 2), device=self.device)
        self._recorded: dict[tuple[int, int, Sampling], Work] = {}
        self._memory: object = None

    def begin(self, rows: list[Generation]) -> Step:
        size = min(graph_size(len(rows)), len(self.table))
        self.fill_table(rows, size)
        return partial(self._step, rows, size)

    def close(self) -> None:
        self._recorded.clear()

    def fill_table(self, rows: list[Generation], size: int) -> None:
        """Write the table anew, as pages move when rows end. Rows that pad it to `size` get the spare slot."""
        page = self.pool.page
        width = self.table.shape[1]
        pages = np.zeros((len(rows), width // page + 2), np.int64)
        for number, row in enumerate(rows):
            held = row.prefix.pages + row.own.pages
            pages[number, : len(held)] = held
        # A row's own tokens begin a page of their own, so they skip the rest of its prefix's last page.
        starts = torch.tensor([[row.prefix.length] for row in rows], device=self.device)
        places = torch.arange(width, device=self.device)
        places = torch.where(places < starts, places, places + -starts % page)
        token_pages = torch.from_numpy(pages).to(self.device).gather(1, places // page)
        self.table[: len(rows)] = self.pool.slot(token_pages, places % page)
        self.table[len(rows) : size] = self.pool.spare_slot

    def plan(self, size: int, queries: int) -> Reads:
        """Enter the input tokens in the table, and plan the pass's reads."""
        _, places, slots = self.inputs[: size * queries].T
        table = self.table[:size]
        table.scatter_(1, places.view(size, queries), slots.int().view(size, queries))
        lengths = places[::queries] + queries
        config = self.decoder.config
        heads_per_kv = config.num_attention_heads // config.num_key_value_heads
        return plan_reads(table, lengths, self.shared_reads, queries, heads_per_kv)

    def forward(self, size: int, queries: int, sampling: Sampling) -> Tensor:
        """What a graph records. Returns [2, size, queries]: tokens, which float32 holds exactly, and log-probs."""
        tokens, places, slots = self.inputs[: size * queries].T
        reads = self.plan(size, queries)
        head_indices = self.pool.head_indices(slots)

        def attend(layer: int, query: Tensor, kv: Tensor, scale: float) -> Tensor:
            self.pool.write(layer, head_indices, kv)
            kv_scales = None if self.pool.scales is None else self.pool.scales[layer]
            return shared_attention(query, *self.pool.by_slot(layer), scale, reads, kv_scales)

        assert self.decoder.fused
        logits = self.decoder.fused.logits(tokens, places, attend)
        drawn, log_probs = draw(logits, self.uniforms[: size * queries], sampling, log_sum_exp)
        return torch.stack([drawn.float(), log_probs]).view(2, size, queries)

    def _step(self, rows: list[Generation], size: int, tokens: np.ndarray, uniforms: np.ndarray) -> Tensor:
        queries = tokens.shape[1]
        # Padding is token 0 at position 0, so all of it writes the same KV to the spare slot.
        inputs = np.zeros((size * queries, 3), np.int64)
        inputs[tokens.size :, 2] = self.pool.spare_slot
        inputs[: tokens.size, 0] = tokens.ravel()
        inputs[: tokens.size, 1] = positions(rows, queries).ravel()
        inputs[: tokens.size, 2] = self.pool.newest_slots([row.own for row in rows], queries)
        self.inputs[: len(inputs)].copy_(torch.from_numpy(inputs), non_blocking=True)
        self.uniforms[: tokens.size].copy_(torch.from_numpy(uniforms).flatten(0, 1), non_blocking=True)

        key = (size, queries, rows[0].request.sampling)
        if key not in self._recorded:
            self._recorded[key] = self._record(partial(self.forward, *key))
        return self._recorded[key]()[:, : len(rows)]

    def _record(self, work: Work) -> Work:
        # In a mixture-of-experts model the routing decides the shapes, which a graph cannot follow.
        if self.device.type != "cuda" or expert_count(self.decoder.config):
            return work
        graph = torch.cuda.CUDAGraph()
        stream = _recording_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # compiles the kernels. Doing a pass twice changes nothing.
        # NCCL's watchdog thread makes CUDA calls of its own meanwhile.
        with torch.cuda.graph(graph, self._memory, stream, "thread_local"):  # type: ignore[arg-type]
            result = work()
        self._memory = graph.pool()  # each result is read before the next replay, so all graphs share one

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def graph_size(rows: int) -> int:
    """`rows` rounded up to a size that has a graph: 1, 2, 4, multiples of 8, and from 128 eight in each doubling.

    Padding costs nothing while a pass is bound by reading the weights. Later it costs arithmetic.
    """
    if rows <= 8:
        return 2 ** math.ceil(math.log2(rows))
    spacing = max(8, 2 ** math.floor(math.log2(rows)) // 8)
    return math.ceil(rows / spacing) * spacing


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """The same stream every time, as cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
