"""Decode steps on a GPU: the Triton kernel, the model and the draw, replayed as one CUDA graph."""

from collections.abc import Callable
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from pppo_megatron.kernels.shared_attention import plan_reads, shared_attention
from pppo_megatron.model.layout import expert_count
from pppo_megatron.rollout.embedded.decoder import Decoder
from pppo_megatron.rollout.embedded.draw import draw
from pppo_megatron.rollout.embedded.pool import PagePool, Segment
from pppo_megatron.rollout.embedded.steps import Step
from pppo_megatron.rollout.engine import Sampling

Work = Callable[[], Tensor]


class GraphSteps:
    """The graphs hold the pool's addresses, so this lives no longer than the pool."""

    def __init__(self, decoder: Decoder, pool: PagePool, max_rows: int, context: int) -> None:
        self.decoder, self.pool, self.device = decoder, pool, pool.kv.device
        self.table = torch.zeros((max_rows, context), dtype=torch.int32, device=self.device)
        self.inputs = torch.zeros((max_rows, 4), dtype=torch.int64, device=self.device)
        self.uniforms = torch.ones((max_rows, 2), device=self.device)
        self._recorded: dict[tuple[int, Sampling], Work] = {}
        self._memory: object = None

    def begin(self, prefixes: list[Segment], own: list[Segment], sampling: Sampling) -> Step:
        self._fill_table(prefixes, own)
        size = min(graph_size(len(own)), len(self.table))
        # Padding repeats the last row, so it writes the same KV to the same slot, and shares that row's reads.
        rows = np.minimum(np.arange(size), len(own) - 1)

        def step(
            tokens: list[int], positions: list[int], uniforms: np.ndarray
        ) -> tuple[list[int], list[float]]:
            inputs = np.array([tokens, positions, self.pool.last_slots(own), range(len(own))])
            self.inputs[:size].copy_(torch.from_numpy(inputs.T[rows]), non_blocking=True)
            self.uniforms[:size].copy_(torch.from_numpy(uniforms[rows]), non_blocking=True)
            if (size, sampling) not in self._recorded:
                self._recorded[size, sampling] = self._record(partial(self._forward, size, sampling))
            drawn = self._recorded[size, sampling]().cpu()[:, : len(own)]
            return drawn[0].long().tolist(), drawn[1].tolist()

        return step

    def close(self) -> None:
        self._recorded.clear()

    def _fill_table(self, prefixes: list[Segment], own: list[Segment]) -> None:
        """A finished row's pages are filled with others', so the table is made anew for each set of rows."""
        page, context = self.pool.page, self.table.shape[1]
        pages = np.zeros((len(own), context // page + 2), np.int64)
        for row, (prefix, segment) in enumerate(zip(prefixes, own, strict=True)):
            pages[row, : len(prefix.pages) + len(segment.pages)] = prefix.pages + segment.pages
        starts = torch.tensor([[prefix.length] for prefix in prefixes], device=self.device)
        places = torch.arange(context, device=self.device)
        places = places + (places >= starts) * (-starts % page)  # own tokens begin a page of their own
        held = torch.from_numpy(pages).to(self.device).gather(1, places // page)
        self.table[: len(own)] = self.pool.slot(held, places % page)

    def _forward(self, size: int, sampling: Sampling) -> Tensor:
        """[2, size]: tokens, which float32 holds exactly, and their log-probs."""
        tokens, positions, slots, rows = self.inputs[:size].T
        self.table.view(-1).scatter_(0, rows * self.table.shape[1] + positions, slots.int())
        reads, cells = plan_reads(self.table[rows], positions + 1), self.pool.cells(slots)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            self.pool.write(layer, cells, key, value)
            return shared_attention(query[:, :, 0], *self.pool.by_slot(layer), scale, reads)

        drawn, log_probs = draw(
            self.decoder.logits(tokens, positions, attend), self.uniforms[:size], sampling
        )
        return torch.stack([drawn.float(), log_probs])

    def _record(self, work: Work) -> Work:
        if self.device.type != "cuda" or expert_count(
            self.decoder.config
        ):  # routing decides a mixture's shapes
            return work
        graph, stream = torch.cuda.CUDAGraph(), _recording_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # compiles the kernels. Doing a step twice changes nothing.
        # NCCL's watchdog thread makes CUDA calls of its own meanwhile.
        with torch.cuda.graph(graph, self._memory, stream, "thread_local"):  # type: ignore[arg-type]
            result = work()
        self._memory = graph.pool()  # each result is read before the next replay, so all graphs share one

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay


def graph_size(rows: int) -> int:
    """Four sizes in each doubling: few graphs, and under a quarter of padding."""
    unit = max(1, 1 << rows.bit_length() >> 3)
    return -(-rows // unit) * unit


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good, as cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)
