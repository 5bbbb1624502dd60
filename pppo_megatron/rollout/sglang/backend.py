"""Our attention inside an SGLang server: shared reads, the pass that checks drafts, and FP8 KV.

The radix cache gives a prefix's continuations the same KV slots, which is all that the kernel needs to know.
Prefill stays with SGLang's own back end, except over FP8 KV: that back end would round the queries to FP8 too.
"""

import logging
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.mem_cache.memory_pool import KVWriteLoc
from sglang.srt.runtime_context import attention_backends
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from pppo_megatron.kernels.fp8_kv import FP8, kv_scales, to_fp8
from pppo_megatron.kernels.shared_attention import Reads, plan_reads, shared_attention

log = logging.getLogger(__name__)


class EachRow(NamedTuple):
    """A pass that attends to one row at a time, in plain torch."""

    slots: Tensor
    lengths: list[int]
    """Each row's tokens, its new ones included."""
    new_tokens: list[int]


class SharedReadsBackend(AttentionBackend):
    needs_cpu_seq_lens = False
    forward_metadata: Reads | EachRow | None

    def __init__(self, runner: Any, share: bool) -> None:
        super().__init__()
        self.runner = runner
        self.share = share
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.layers = runner.model.model.layers
        attention = self.layers[0].self_attn.attn
        self.heads_per_kv = attention.tp_q_head_num // attention.tp_k_head_num
        # On a CPU the kernel runs in Triton's interpreter, which is slow, so only shared reads ask for it.
        self.uses_kernel = share or runner.device != "cpu"
        self.scales: Tensor | None = None
        """[layers, 2] with FP8 KV. CUDA graphs read it, so it changes in place."""
        if runner.kv_cache_dtype == FP8:
            prefill, decode = attention_backends()
            if prefill != decode or runner.page_size != 1:
                raise ValueError(f"FP8 KV needs --attention-backend={decode} --page-size=1")
            self.scales = torch.ones((len(self.layers), 2), dtype=torch.float32, device=runner.device)
        elif runner.kv_cache_dtype != runner.dtype:
            raise ValueError("this back end reads KV in the model's type or in fp8_e4m3, and in no other")

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """Plan a decode pass. It works from copies, as the scheduler may already write the next pass's table."""
        slots = self.req_to_token_pool.req_to_token[forward_batch.req_pool_indices]
        lengths = forward_batch.seq_lens
        queries = 1
        if forward_batch.forward_mode.is_target_verify():
            queries = forward_batch.spec_info.draft_token_num
            lengths = lengths + queries  # only in this mode do SGLang's lengths leave out the new tokens
        if not len(slots):
            self.forward_metadata = None
        elif self.uses_kernel:
            self.forward_metadata = plan_reads(slots, lengths, self.share, queries, self.heads_per_kv)
        else:
            self.forward_metadata = EachRow(slots, lengths.tolist(), [queries] * len(slots))

    def init_forward_metadata(self, forward_batch: Any) -> None:
        """Plan any pass that runs outside a CUDA graph."""
        mode = forward_batch.forward_mode
        if mode.is_extend() and not mode.is_target_verify():
            self._plan_prefill(forward_batch)
            return
        self.init_forward_metadata_in_graph(forward_batch)
        reads = self.forward_metadata
        if isinstance(reads, Reads) and log.isEnabledFor(logging.DEBUG):
            log.debug("shared reads: %d of %d tokens", reads.tokens(), reads.lengths.sum())

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """There is none: the plan is recorded with the layers."""

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def forward_decode(
        self, q: Tensor, k: Tensor, v: Tensor, layer: Any, forward_batch: Any, save_kv_cache: bool = True
    ) -> Tensor:
        scales = None if self.scales is None else self.scales[layer.layer_id]
        if save_kv_cache:
            if scales is not None:
                k = to_fp8(k, scales[0])
                v = to_fp8(v, scales[1])
            self.kv_layers.layer(layer.layer_id).store(layer, KVWriteLoc(forward_batch.out_cache_loc), k, v)
        stored = self.kv_layers.read(layer.layer_id)
        if stored.key().ndim != 3 or layer.logit_cap or (layer.sliding_window_size or -1) > 0:
            raise ValueError("this back end needs full, uncapped attention over SGLang's default KV layout")
        query = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        tensors = query, stored.key(), stored.value()
        plan = self.forward_metadata
        assert plan is not None
        if isinstance(plan, Reads):
            return shared_attention(*tensors, layer.scaling, plan, scales).flatten(1)
        return attend_each_row(*tensors, layer.scaling, plan, scales).flatten(1)

    forward_extend = forward_decode

    def _plan_prefill(self, forward_batch: Any) -> None:
        slots = self.req_to_token_pool.req_to_token[forward_batch.req_pool_indices]
        new_tokens = list(forward_batch.extend_seq_lens_cpu)
        lengths = forward_batch.seq_lens
        if self.uses_kernel and max(new_tokens) == 1:  # as for continuations, whose prefix is cached
            self.forward_metadata = plan_reads(slots, lengths, self.share, 1, self.heads_per_kv)
        else:
            self.forward_metadata = EachRow(slots, lengths.tolist(), new_tokens)
        # The scales may change only while no KV is stored under the old ones. That is so at the first prefill
        # after a flush, and every weight sync ends with a flush.
        allocator = self.runner.token_to_kv_pool_allocator
        if self.scales is not None and allocator.size - allocator.available_size() <= sum(new_tokens):
            self.scales.copy_(torch.stack([layer_scales(layer) for layer in self.layers]))


@torch.no_grad()
def layer_scales(layer: Any) -> Tensor:
    """The FP8 scales of this rank's part of one of SGLang's decoder layers."""
    attention = layer.self_attn
    sizes = [attention.q_size, attention.kv_size, attention.kv_size]
    _, key_weight, value_weight = attention.qkv_proj.weight.split(sizes)
    key_bias = value_bias = None
    if attention.qkv_proj.bias is not None:
        _, key_bias, value_bias = attention.qkv_proj.bias.split(sizes)
    key_norm = attention.k_norm.weight if hasattr(attention, "k_norm") else None
    input_norm = layer.input_layernorm.weight
    return kv_scales(input_norm, key_weight, value_weight, attention.head_dim, key_norm, key_bias, value_bias)


def attend_each_row(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, rows: EachRow, scales: Tensor | None
) -> Tensor:
    """As `shared_attention`, for any number of new tokens a row. Padding after the last row's gets zeros."""
    attended = torch.zeros_like(query)
    start = 0
    for slots, length, count in zip(*rows, strict=True):
        key = keys[slots[:length]].to(query.dtype)
        value = values[slots[:length]].to(query.dtype)
        if scales is not None:
            key *= scales[0]
            value *= scales[1]
        q, k, v = (part.transpose(0, 1)[None] for part in (query[start : start + count], key, value))
        result = F.scaled_dot_product_attention(
            q, k, v, attn_mask=causal_lower_right(count, length), scale=scale, enable_gqa=True
        )
        attended[start : start + count] = result[0].transpose(0, 1)
        start += count
    return attended
