"""Continuous batching within a KV budget. Nothing here depends on timing, so a run repeats exactly."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers import PreTrainedConfig

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rollout.embedded.decoder import Decoder
from pppo_megatron.rollout.embedded.graphs import GraphSteps
from pppo_megatron.rollout.embedded.pool import PagePool, Segment
from pppo_megatron.rollout.embedded.steps import PagedSteps, Step
from pppo_megatron.rollout.engine import STOCK, Decoding, NamedTensors, Request, Sample, check_request
from pppo_megatron.rollout.settings import EmbeddedSettings
from pppo_megatron.world import World


@dataclass
class _Waiting:
    request: Request
    prefix: Segment | None = None
    """The KV of all the request's ids but the last, which each row feeds as its first input."""
    started: int = 0


@dataclass(slots=True)
class _Row:
    request: Request
    index: int
    prefix: Segment
    own: Segment
    uniforms: np.ndarray
    """Two for each token that the row may draw."""
    tokens: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)


class EmbeddedEngine:
    def __init__(
        self,
        settings: EmbeddedSettings,
        config: PreTrainedConfig,
        dtype: torch.dtype,
        end_ids: list[int],
        context: int,
        world: World,
        decoding: Decoding = STOCK,
    ) -> None:
        self.decoding = decoding
        self.levers: list[str] = []
        self.settings, self.end_ids, self.world = settings, set(end_ids), world
        self.decoder, self.context = Decoder(config, dtype, world.device), context
        self.uses_triton = world.device.type == "cuda"
        self._shape = _pool_shape(settings, self.decoder, context)
        self._steps: PagedSteps | GraphSteps | None = None
        self._waiting: deque[_Waiting] = deque()
        self._forks: list[tuple[_Waiting, list[Segment]]] = []
        self._running: list[_Row] = []
        self._kept: dict[Sample, list[Segment]] = {}
        self._counts: Counter[str] = Counter()

    @property
    def pool(self) -> PagePool:
        assert self._steps, "the engine is asleep"
        return self._steps.pool

    def share(self, count: int) -> range:
        return range(self.world.rank, count, self.world.size)

    def submit(self, request: Request) -> None:
        check_request(request, self.decoder.config.vocab_size, self.context)
        waiting = _Waiting(request)
        if request.parent is None or not self._kept[request.parent]:
            self._waiting.append(waiting)
            return
        for segment in self._kept[request.parent]:
            segment.users += 1
        self._forks.append((waiting, self._kept[request.parent]))

    @torch.inference_mode()
    def poll(self) -> list[Sample]:
        self._fork()
        self._admit()
        if not self._running:
            raise RunError("the embedded engine has no request that fits; raise rollout.embedded.kv_gib")
        assert self._steps
        prefixes, own = [row.prefix for row in self._running], [row.own for row in self._running]
        step = self._steps.begin(prefixes, own, self._running[0].request.sampling)
        while not (finished := self._decode(step)):
            pass
        return finished

    @torch.inference_mode()
    def release(self, sample: Sample) -> None:
        for segment in self._kept.pop(sample):
            self.pool.drop(segment)

    def take_metrics(self) -> dict[str, float]:
        counts, self._counts = self._counts, Counter()
        return {"prefilled_tokens": counts["prefilled"], "reused_tokens": counts["reused"]}

    def sleep(self) -> None:
        if self._steps:
            self._steps.close()
        self._steps = None
        self.decoder.unload()
        torch.cuda.empty_cache()

    def load_weights(self, tensors: NamedTensors, version: int) -> None:
        self.decoder.load(tensors)

    def wake(self) -> None:
        pool = PagePool(torch.empty(self._shape, dtype=self.decoder.dtype, device=self.world.device))
        if self.uses_triton:
            self._steps = GraphSteps(self.decoder, pool, self.settings.max_rows, self.context)
        else:
            self._steps = PagedSteps(self.decoder, pool)

    def close(self) -> None:
        self.sleep()

    def row_limit(self, request: Request, index: int) -> int:
        """Where a sample is cut off. A benchmark with random weights, which never end, sets real lengths here."""
        return request.max_tokens

    def _fork(self) -> None:
        """Copy each new prefix out of its parent, and put its request first in the queue.

        A parent reserved enough for its prefix and one child, and the newest request is served first. So the
        head of the queue always comes to fit, however full of waiting prefixes the pool is.
        """
        for waiting, segments in self._forks:
            tokens = len(waiting.request.ids) - 1
            kv = self.pool.read(segments, tokens)
            for segment in segments:
                self.pool.drop(segment)
            if self.pool.pages_for(tokens) + self._row_pages(waiting.request) <= self.pool.free:
                waiting.prefix = self.pool.store(kv)
                self._counts["reused"] += tokens
            self._waiting.appendleft(waiting)
        self._forks.clear()

    def _admit(self) -> None:
        while self._waiting and len(self._running) < self.settings.max_rows:
            waiting = self._waiting[0]
            request, pages = waiting.request, self._row_pages(waiting.request)
            prefix_pages = 0 if waiting.prefix else self.pool.pages_for(len(request.ids) - 1)
            samples_alike = not self._running or self._running[0].request.sampling == request.sampling
            if not (samples_alike and self._make_room(pages + prefix_pages)):
                return
            if waiting.prefix is None:
                waiting.prefix = self.pool.store(self.decoder.prefill(request.ids)[:, :, :, :-1])
                self._counts["prefilled"] += len(request.ids)
            waiting.prefix.users += 1
            # A stream for each sample, so that its draws depend on neither the cap nor the number of samples.
            random = np.random.default_rng([request.seed, waiting.started])
            uniforms = 1 - random.random((self.row_limit(request, waiting.started), 2), np.float32)
            self._running.append(
                _Row(request, waiting.started, waiting.prefix, self.pool.open(pages), uniforms)
            )
            waiting.started += 1
            if waiting.started == request.n:
                self.pool.drop(waiting.prefix)
                self._waiting.popleft()

    def _make_room(self, pages: int) -> bool:
        """Parents that still await their children give way, the oldest first. Their prefixes are prefilled again."""
        for sample, segments in self._kept.items():
            if pages <= self.pool.free:
                break
            self._kept[sample] = []
            for segment in segments:
                self.pool.drop(segment)
        return pages <= self.pool.free

    def _row_pages(self, request: Request) -> int:
        if request.keep:
            return self.pool.pages_for(len(request.ids) + request.max_tokens) + 1
        return self.pool.pages_for(request.max_tokens)

    def _decode(self, step: Step) -> list[Sample]:
        rows = self._running
        inputs = [(row.tokens or row.request.ids)[-1] for row in rows]
        positions = [row.prefix.length + row.own.length for row in rows]
        uniforms = np.array([row.uniforms[row.own.length] for row in rows])
        self.pool.extend([row.own for row in rows])
        tokens, log_probs = step(inputs, positions, uniforms)
        if math.isnan(sum(log_probs)):
            raise RunError("the model's logits are not finite; its weights are damaged")
        self._running, finished = [], []
        for row, token, log_prob in zip(rows, tokens, log_probs, strict=True):
            row.tokens.append(token)
            row.log_probs.append(log_prob)
            if token in self.end_ids or len(row.tokens) == len(row.uniforms):
                finished.append(self._finish(row))
            else:
                self._running.append(row)
        return finished

    def _finish(self, row: _Row) -> Sample:
        truncated = row.tokens[-1] not in self.end_ids
        sample = Sample(
            row.request, row.index, row.tokens, truncated, row.log_probs if row.request.log_probs else None
        )
        self._kept[sample] = [row.prefix, row.own]
        if not row.request.keep:
            self.release(sample)
        return sample


def _pool_shape(settings: EmbeddedSettings, decoder: Decoder, context: int) -> tuple[int, ...]:
    config = decoder.config
    # A row wastes half a page, and pays a fixed cost for each page: the best size grows as √context.
    page = min(128, 2 ** round(math.log2(2.5 * math.sqrt(context))))
    layers, page_shape = config.num_hidden_layers, (config.num_key_value_heads, page, config.head_dim)
    page_bytes = layers * 2 * math.prod(page_shape) * decoder.dtype.itemsize
    budget = (settings.kv_gib or 4) * 2**30
    if settings.kv_gib is None and decoder.device.type == "cuda":
        weights = sum(parameter.nbytes for parameter in decoder.model.parameters())
        budget = 0.8 * torch.cuda.get_device_properties(decoder.device).total_memory - weights
    one_row = 2 * math.ceil(context / page) + 1  # a prompt, and a kept row behind it
    if budget < one_row * page_bytes:
        raise InputError(
            f"a sequence of {context} tokens needs {one_row * page_bytes / 2**30:.3g} GiB of KV: "
            "raise rollout.embedded.kv_gib or lower rollout.max_response_tokens"
        )
    return layers, 2, min(int(budget // page_bytes), one_row * settings.max_rows), *page_shape
