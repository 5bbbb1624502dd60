"""Shared-prefix decode attention inside an SGLang server. Prefill stays with SGLang's own back end.

The radix cache gives a prefix's continuations the same KV slots, which is all that the kernel needs to know.
"""

import logging
from typing import Any

from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from torch import Tensor

from pppo_megatron.kernels.shared_attention import plan_reads, shared_attention

log = logging.getLogger(__name__)


class SharedReadsBackend(AttentionBackend):
    needs_cpu_seq_lens = False

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool
        if runner.kv_cache_dtype != runner.dtype or not runner.spec_algorithm.is_none():
            raise ValueError("shared reads work with neither a quantised KV cache nor speculative decoding")

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """Works from copies: after this call the scheduler may already write the next step's table."""
        slots = self.req_to_token_pool.req_to_token[forward_batch.req_pool_indices]
        self.forward_metadata = plan_reads(slots, forward_batch.seq_lens) if len(slots) else None

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """Outside CUDA graphs."""
        self.init_forward_metadata_in_graph(forward_batch)
        if (reads := self.forward_metadata) and log.isEnabledFor(logging.DEBUG):
            log.debug("shared reads: %d of %d tokens", reads.tokens(), reads.lengths.sum())

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """There is none: the plan is recorded with the layers."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward_decode(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, save_kv_cache: bool = True
    ) -> Tensor:
        if save_kv_cache:
            self.kv_layers.layer(layer.layer_id).store(layer, KVWriteLoc(forward_batch.out_cache_loc), k, v)
        stored = self.kv_layers.read(layer.layer_id)
        if stored.key().ndim != 3 or layer.logit_cap or (layer.sliding_window_size or -1) > 0:
            raise ValueError("shared reads need full, uncapped attention over SGLang's default KV layout")
        assert self.forward_metadata
        query = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        return shared_attention(
            query, stored.key(), stored.value(), layer.scaling, self.forward_metadata
        ).flatten(1)
