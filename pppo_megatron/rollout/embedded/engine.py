"""An inference engine inside the training process. Nothing here depends on timing, so a run repeats exactly."""

import math
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rollout.costs import MOST_DRAFTS, PassCost
from pppo_megatron.rollout.embedded.decoder import Decoder
from pppo_megatron.rollout.embedded.drafting import Drafting
from pppo_megatron.rollout.embedded.graphs import GraphSteps
from pppo_megatron.rollout.embedded.pool import PagePool
from pppo_megatron.rollout.embedded.routers import Routers
from pppo_megatron.rollout.embedded.scheduler import Generation, Scheduler
from pppo_megatron.rollout.embedded.steps import PagedSteps, Step, Steps
from pppo_megatron.rollout.engine import STOCK, Decoding, NamedTensors, Request, Sample, check_request
from pppo_megatron.rollout.settings import EmbeddedSettings
from pppo_megatron.world import World


class EmbeddedEngine:
    """Continuous batching on a copy of the model in each rank. See `Engine` for its methods.

    A pass takes each row's last token and its drafts, and draws a token after each of them. A row keeps its
    draws up to the first that differs from the draft. Each position has its own random numbers, so those are
    the tokens that the row would have drawn one at a time.
    """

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
        self.settings = settings
        self.end_ids = set(end_ids)
        self.context = context
        self.world = world
        self.decoding = decoding
        self.fp8 = decoding.kv_dtype == "fp8"
        self.decoder = Decoder(config, dtype, world.device, self.fp8, fused=self.uses_triton)
        self.routers = Routers(self.decoder.model) if decoding.routes else None
        self.cost = PassCost.of(config, *self.decoder.parameter_counts, self.decoder.dtype.itemsize, self.fp8)

        self.drafts = decoding.drafts
        if self.drafts is None and not self.uses_triton:
            self.drafts = 0  # a pass on a CPU is bound by arithmetic, so drafts never pay
        self.max_queries = 1 + (MOST_DRAFTS if self.drafts is None else self.drafts)
        in_use = {
            "shared reads": self.uses_triton and settings.shared_reads,
            "drafts": self.drafts != 0,
            "FP8 KV": self.fp8,
        }
        self.levers = [name for name, used in in_use.items() if used]

        self._kv_dtype = torch.uint8 if self.fp8 and self.uses_triton else self.decoder.dtype
        self._pool_shape = self._size_pool()
        self._scheduler: Scheduler | None = None
        self._steps: Steps | None = None
        self._drafting: Drafting | None = None
        self._counts: Counter[str] = Counter()

    @property
    def uses_triton(self) -> bool:
        """Whether attention is the Triton kernel, as on a GPU, or plain torch."""
        return self.world.device.type == "cuda"

    @property
    def scheduler(self) -> Scheduler:
        assert self._scheduler, "the engine is asleep"
        return self._scheduler

    @property
    def pool(self) -> PagePool:
        return self.scheduler.pool

    def share(self, count: int) -> range:
        return range(self.world.rank, count, self.world.size)

    def submit(self, request: Request) -> None:
        check_request(request, self.decoder.config.vocab_size, self.context)
        # Drafts shape the batches, and those the rounding. So what came before a step must not affect its drafts.
        if self.drafts != 0 and self.scheduler.idle:
            self._drafting = Drafting(self.drafts, self.cost, self.settings.shared_reads)
        self.scheduler.submit(request)

    @torch.inference_mode()
    def poll(self) -> list[Sample]:
        assert self._steps
        scheduler = self.scheduler
        self._counts["reused"] += scheduler.copy_prefixes()
        scheduler.admit()
        if not scheduler.running:
            raise RunError("the embedded engine was polled with no request in flight")
        step = None
        ended: dict[Generation, Sample] = {}
        while not ended:
            inputs = self._inputs(scheduler.running)
            if scheduler.make_room(inputs.shape[1]) or step is None:
                step = self._steps.begin(scheduler.running)
            ended = self._decode(step, scheduler.running, inputs[: len(scheduler.running)])
        self._learn(list(ended))
        scheduler.finish(ended)
        return list(ended.values())

    @torch.inference_mode()
    def release(self, sample: Sample) -> None:
        self.scheduler.release(sample)

    def take_metrics(self) -> dict[str, float]:
        counts = self._counts
        self._counts = Counter()
        return {
            "prefilled_tokens": counts["prefilled"],
            "reused_tokens": counts["reused"],
            "tokens_per_pass": counts["sampled"] / counts["rows"] if counts["rows"] else 1.0,
        }

    def sleep(self) -> None:
        if self._steps:
            self._steps.close()
        self._steps = None
        self._scheduler = None
        self._drafting = None
        self.decoder.unload()
        torch.cuda.empty_cache()

    def load_weights(self, tensors: NamedTensors, version: int) -> None:
        self.decoder.load(tensors)

    def wake(self) -> None:
        kv = torch.empty(self._pool_shape, dtype=self._kv_dtype, device=self.world.device)
        pool = PagePool(kv, self.decoder.kv_scales)
        self._scheduler = Scheduler(
            pool, self._prefill, self.settings.max_rows, self.max_queries, self.routers
        )
        self._steps = self._make_steps(pool)

    def close(self) -> None:
        self.sleep()

    def _make_steps(self, pool: PagePool) -> Steps:
        if not self.uses_triton:
            return PagedSteps(self.decoder, pool)
        return self._graph_steps(pool, GraphSteps)

    def _graph_steps[Kind: GraphSteps](self, pool: PagePool, kind: Callable[..., Kind]) -> Kind:
        """A `GraphSteps` sized for this engine. The benchmarks give a subclass of it as `kind`."""
        settings = self.settings
        width = self.context + self.max_queries
        return kind(self.decoder, pool, settings.max_rows, width, self.max_queries, settings.shared_reads)

    def _prefill(self, ids: list[int]) -> Tensor:
        self._counts["prefilled"] += len(ids)
        layers = self.decoder.prefill(ids)
        return torch.stack([self.pool.encode(layer, kv) for layer, kv in enumerate(layers)])

    def _inputs(self, rows: list[Generation]) -> np.ndarray:
        """[rows, queries]: each row's last token, then its drafts."""
        last = np.array([row.text.tokens[-1] for row in rows])[:, None]
        if not self._drafting:
            return last
        return np.concatenate([last, self._drafting.propose(rows)], axis=1)

    def _decode(self, step: Step, rows: list[Generation], inputs: np.ndarray) -> dict[Generation, Sample]:
        """Run one pass, and return the rows that it ended."""
        queries = inputs.shape[1]
        uniforms = np.array([row.uniforms[row.own.length : row.own.length + queries] for row in rows])
        self.pool.extend([row.own for row in rows], queries)
        result = step(inputs, uniforms)
        self._learn(rows)  # while a GPU works on the pass
        drawn, log_probs = result.cpu().numpy()
        drawn = drawn.astype(np.int64)
        if np.isnan(log_probs).any():
            raise RunError("the model's logits are not finite; its weights are damaged")
        accepted = (drawn[:, :-1] == inputs[:, 1:]).cumprod(1).sum(1)
        self._keep_routes(rows, queries, accepted)

        ended = {}
        sampled = 0
        results = zip(rows, drawn.tolist(), log_probs.tolist(), accepted.tolist(), strict=True)
        for row, tokens, token_log_probs, drafts in results:
            for place in range(1 + drafts):
                row.text.tokens.append(tokens[place])
                row.log_probs.append(token_log_probs[place])
                sampled += 1
                if sample := self._sample_if_ended(row):
                    ended[row] = sample
                    break
            row.own.length = row.sampled  # forgets the KV of rejected drafts
        self._counts["rows"] += len(rows)
        self._counts["sampled"] += sampled
        return ended

    def _learn(self, rows: list[Generation]) -> None:
        """Show the drafter, if there is one, these rows' newest tokens."""
        if self._drafting:
            self._drafting.learn(rows)

    def _keep_routes(self, rows: list[Generation], queries: int, accepted: np.ndarray) -> None:
        """Give the rows that want them the routes of the pass's inputs, less those of rejected drafts."""
        if not self.routers or not any(row.routes for row in rows):
            return
        routes = self.routers.latest()
        for number, row in enumerate(rows):
            if row.routes:
                start = number * queries
                row.routes.append(routes[start : start + 1 + accepted[number]].copy())

    def _sample_if_ended(self, row: Generation) -> Sample | None:
        """The finished sample, if the row's newest token is its last."""
        request = row.request
        complete = row.text.tokens[-1] in self.end_ids
        if self.decoding.stop and not complete:
            complete = self.decoding.ends_with_stop(row.text.tokens, len(request.root.ids))
        if complete or row.sampled == request.max_tokens:
            return row.to_sample(truncated=not complete)
        return None

    def _size_pool(self) -> tuple[int, ...]:
        """The shape of the KV pool. Raises `InputError` if the budget cannot hold one sequence."""
        config = self.decoder.config
        # A row wastes half a page, and pays a fixed cost for each page: the best size grows as √context.
        page = min(128, 2 ** round(math.log2(2.5 * math.sqrt(self.context))))
        page_shape = (config.num_key_value_heads, page, config.head_dim)
        page_bytes = config.num_hidden_layers * 2 * math.prod(page_shape) * self._kv_dtype.itemsize
        budget = (self.settings.kv_gib or 4) * 2**30
        if self.settings.kv_gib is None and self.world.device.type == "cuda":
            memory = torch.cuda.get_device_properties(self.world.device).total_memory
            budget = 0.8 * memory - self.cost.weight_bytes
        # A prefix may end in a page that is nearly empty, and the pool has a spare page.
        one_row = math.ceil((self.context + self.max_queries - 1) / page) + 2
        if budget < one_row * page_bytes:
            raise InputError(
                f"a sequence of {self.context} tokens needs {one_row * page_bytes / 2**30:.3g} GiB of KV: "
                "raise rollout.embedded.kv_gib or lower rollout.max_response_tokens"
            )
        most_useful = 2 * one_row * self.settings.max_rows  # the running rows, and as many kept parents
        return config.num_hidden_layers, 2, min(int(budget // page_bytes), most_useful), *page_shape
