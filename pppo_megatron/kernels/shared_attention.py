"""Decode attention in Triton that reads each key and value once for all the rows and drafts that need it.

A row's tokens are its shared prefix and its own tokens. Each of the two is cut into spans, one program attends to
one span with one KV head, and the spans' results are merged by their log-sum-exps. Shared spans serve many more
query vectors than own ones, so they get a launch of their own, with larger tiles. Nothing is read back from the
device, so a call can be recorded in a CUDA graph.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from pppo_megatron.kernels.fp8_kv import FP8
from pppo_megatron.kernels.reads import BLOCK, MOST_VECTORS, Reads, plan_reads

__all__ = ["Reads", "plan_reads", "shared_attention"]

SHORTEST_SPAN = 8 * BLOCK
"""Each span writes a partial result, which should be small beside the KV that it reads."""
SHARED_SPANS = 4
MOST_SPANS = 32
PROGRAMS = 8192
"""Own tokens are cut into enough spans for about this many programs, so that a GPU's last ones end together."""
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""Whether the kernels run in Triton's interpreter, as on a CPU."""


def shared_attention(
    query: Tensor, keys: Tensor, values: Tensor, scale: float, reads: Reads, kv_scales: Tensor | None = None
) -> Tensor:
    """Causal attention for the newest tokens of each row. The result has the shape and type of `query`.

    Args:
        query: [rows * reads.queries, heads, size], a row's tokens side by side.
        keys: [slots, KV heads, size], in the query's type or in FP8. The newest tokens' are already there.
        values: like `keys`, with equal strides.
        scale: what multiplies the scores before the softmax.
        reads: from `plan_reads`.
        kv_scales: two float32 numbers on the device, which stored keys and values are multiplied by.
    """
    tokens, heads, size = query.shape
    rows, width = reads.slots.shape
    kv_heads = keys.shape[1]
    row_vectors = reads.queries * heads // kv_heads
    assert keys.stride() == values.stride() and keys.stride(2) == 1 and keys.dtype in (query.dtype, FP8)
    assert tokens == rows * reads.queries
    assert reads.most_readers * row_vectors <= MOST_VECTORS, "plan_reads needs `heads_per_kv`"

    own_spans = min(MOST_SPANS - SHARED_SPANS, triton.cdiv(PROGRAMS, rows * kv_heads))
    own_spans = min(own_spans, triton.cdiv(width, SHORTEST_SPAN))
    spans = SHARED_SPANS + own_spans
    partial = query.new_empty((tokens, heads, spans, size), dtype=torch.float32)
    log_sums = query.new_empty((tokens, heads, spans), dtype=torch.float32)
    query = query.contiguous()
    padded_size = _tile_side(size)

    def attend(shared: bool, vectors: int, span_count: int) -> None:
        attend_spans[kv_heads, rows, span_count](
            query,
            keys,
            values,
            kv_scales,
            partial,
            log_sums,
            reads.slots,
            reads.lengths,
            reads.shared,
            reads.order,
            reads.readers,
            scale * math.log2(math.e),
            keys.stride(0),
            keys.stride(1),
            width,
            spans,
            SHARED=shared,
            FIRST_SPAN=0 if shared else SHARED_SPANS,
            SHORTEST=SHORTEST_SPAN,
            QUERIES=reads.queries,
            HEADS_PER_KV=heads // kv_heads,
            SIZE=size,
            PADDED_SIZE=padded_size,
            **_tiling(vectors, keys.dtype),
        )

    if reads.most_readers > 1:
        attend(True, reads.most_readers * row_vectors, SHARED_SPANS)
    attend(False, row_vectors, own_spans)
    attended = torch.empty_like(query)
    merge_spans[tokens, heads](
        partial,
        log_sums,
        attended,
        reads.lengths,
        reads.shared,
        spans,
        SHARED_SPANS=SHARED_SPANS,
        MOST_SPANS=MOST_SPANS,
        SHORTEST=SHORTEST_SPAN,
        QUERIES=reads.queries,
        SIZE=size,
        PADDED_SIZE=padded_size,
    )
    return attended


def _tile_side(count: int) -> int:
    """Tensor cores take tiles of at least 16, in powers of two."""
    return max(16, triton.next_power_of_2(count))


def _tiling(vectors: int, kv_dtype: torch.dtype) -> dict[str, int]:
    """The largest tiles that keep a program for `vectors` query vectors within an H100's registers."""
    side = _tile_side(vectors)
    tokens = {16: 64, 32: 64, 64: 32, 128: 64, 256: 16 if kv_dtype == FP8 else 32}[side]
    if kv_dtype == torch.float32:
        tokens = 16  # or the tiles would outgrow the shared memory
    return {
        "VECTORS": side,
        "TOKENS": tokens,
        "num_warps": 4 if side <= 64 else 8,
        "num_stages": 5,  # loading the slots takes half of the stages, so this keeps two tiles of KV in flight
        "maxnreg": 255,
    }


@triton.jit
def _span_length(tokens: tl.tensor, spans: tl.tensor, SHORTEST: tl.constexpr) -> tl.tensor:
    """The length that cuts `tokens` into at most `spans` spans, rounded up to the longest tile."""
    return tl.maximum(tl.cdiv(tokens, spans * 64) * 64, SHORTEST)


@triton.jit(do_not_specialize=["spans"])
def attend_spans(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kv_scales: tl.tensor,
    partial: tl.tensor,
    log_sums: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    shared: tl.tensor,
    order: tl.tensor,
    readers: tl.tensor,
    scale: tl.tensor,
    slot_stride: tl.tensor,
    head_stride: tl.tensor,
    width: tl.tensor,
    spans: tl.tensor,
    SHARED: tl.constexpr,
    FIRST_SPAN: tl.constexpr,
    SHORTEST: tl.constexpr,
    QUERIES: tl.constexpr,
    HEADS_PER_KV: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    VECTORS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """An online softmax, in base 2, over one span with one KV head. The first of a span's readers attends for all."""
    kv_head = tl.program_id(0)
    place = tl.program_id(1)
    row = tl.load(order + place)
    if SHARED:
        row_count = tl.load(readers + place)
        begin = 0
        end = tl.load(shared + row)
    else:
        row_count = 1
        begin = tl.load(shared + row)
        end = tl.load(lengths + row)
    span_length = _span_length(end - begin, tl.num_programs(2), SHORTEST)
    start = begin + tl.program_id(2) * span_length
    stop = tl.minimum(start + span_length, end)
    if (start >= stop) | (row_count == 0):
        return

    # A vector is one query head of one new token of one row.
    vectors = tl.arange(0, VECTORS)
    live = vectors < row_count * QUERIES * HEADS_PER_KV
    vector_rows = tl.load(order + place + vectors // (QUERIES * HEADS_PER_KV), live, 0)
    new_tokens = vectors // HEADS_PER_KV % QUERIES
    heads = ((vector_rows * QUERIES + new_tokens) * tl.num_programs(0) + kv_head) * HEADS_PER_KV
    heads += vectors % HEADS_PER_KV
    channels = tl.arange(0, PADDED_SIZE)[None, :]
    cells = live[:, None] & (channels < SIZE)
    queries = tl.load(query + heads[:, None] * SIZE + channels, cells, 0.0)
    if keys.dtype.element_ty == tl.float8e4nv and queries.dtype == tl.bfloat16:
        # One instruction widens FP8 to float16, which has all of bfloat16's digits.
        queries = queries.to(tl.float16)
    elif INTERPRETED:
        # The interpreter would multiply bfloat16's bit patterns as if they were integers.
        queries = queries.to(tl.float32)
    if kv_scales is not None:
        scale *= tl.load(kv_scales)
    visible = stop
    if not SHARED:
        visible = tl.minimum(end - (QUERIES - 1) + new_tokens, stop)[:, None]

    # The peak starts finite because an early query may see nothing of a row's last span.
    peak = tl.full([VECTORS], -1e30, tl.float32)
    total = tl.zeros([VECTORS], tl.float32)
    summed = tl.zeros([VECTORS, PADDED_SIZE], tl.float32)
    for first in range(start, stop, TOKENS):
        tokens = first + tl.arange(0, TOKENS)
        token_slots = tl.load(slots + row * width + tokens, tokens < stop, 0).to(tl.int64)
        places = token_slots[:, None] * slot_stride + kv_head * head_stride + channels
        present = (tokens < stop)[:, None] & (channels < SIZE)
        key = tl.load(keys + places, present, 0.0).to(queries.dtype)
        value = tl.load(values + places, present, 0.0).to(queries.dtype)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(tokens[None, :] < visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        summed = tl.dot(weights.to(value.dtype), value, summed * fade[:, None], input_precision="ieee")
        total = total * fade + tl.sum(weights, 1)
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    factor = 1 / total
    if kv_scales is not None:
        factor *= tl.load(kv_scales + 1)
    results = heads.to(tl.int64) * spans + FIRST_SPAN + tl.program_id(2)
    tl.store(partial + results[:, None] * SIZE + channels, summed * factor[:, None], cells)
    tl.store(log_sums + results, peak + tl.log2(total), live)


@triton.jit(do_not_specialize=["spans"])
def merge_spans(
    partial: tl.tensor,
    log_sums: tl.tensor,
    attended: tl.tensor,
    lengths: tl.tensor,
    shared: tl.tensor,
    spans: tl.tensor,
    SHARED_SPANS: tl.constexpr,
    MOST_SPANS: tl.constexpr,
    SHORTEST: tl.constexpr,
    QUERIES: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    """One head of one new token: the mean of its spans' results, each weighted by its sum of exponentials."""
    row = tl.program_id(0) // QUERIES
    head = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)).to(tl.int64)
    shared_tokens = tl.load(shared + row)
    own_tokens = tl.load(lengths + row) - shared_tokens
    shared_used = tl.cdiv(shared_tokens, _span_length(shared_tokens, SHARED_SPANS, SHORTEST))
    own_used = tl.cdiv(own_tokens, _span_length(own_tokens, spans - SHARED_SPANS, SHORTEST))
    span = tl.arange(0, MOST_SPANS)
    used = tl.where(span < SHARED_SPANS, span < shared_used, span < SHARED_SPANS + own_used)

    logs = tl.load(log_sums + head * spans + span, used, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    channels = tl.arange(0, PADDED_SIZE)
    places = (head * spans + span[:, None]) * SIZE + channels[None, :]
    results = tl.load(partial + places, used[:, None] & (channels[None, :] < SIZE), 0.0)
    mean = tl.sum(weights[:, None] * results, 0) / tl.sum(weights, 0)
    tl.store(attended + head * SIZE + channels, mean, channels < SIZE)
