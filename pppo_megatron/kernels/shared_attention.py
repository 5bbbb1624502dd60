"""Decode attention in Triton that reads a shared prefix once for the rows that share it.

Sharing is found from the table of KV slots alone: two rows that hold the same slot have the same KV up to it.
A row's tokens are cut into spans, each attended to by one program, and merged by their log-sum-exps. All shapes
follow from the table's, and nothing is read back, so both functions can be recorded in a CUDA graph.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 64
"""Tokens in one product. A prefix is shared in whole blocks."""
READERS = 8
"""The most rows that one read serves: the paper's G."""


class Reads(NamedTuple):
    """Who reads what in one decode step. It serves every layer."""

    slots: Tensor
    lengths: Tensor
    shared: Tensor
    """For each row, how many of its first tokens it reads with others."""
    order: Tensor
    """The rows, with those that read together side by side."""
    readers: Tensor
    """For each place in `order`, the size of the team that begins there, or 0."""

    def tokens(self) -> Tensor:
        """How many tokens' KV a layer reads."""
        return (self.lengths - self.shared).sum() + (self.shared[self.order] * (self.readers > 0)).sum()


def plan_reads(slots: Tensor, lengths: Tensor, share: bool = True) -> Reads:
    """`slots` [rows, width] holds each token's KV slot, and anything after a row's length.

    Each row joins those with which it has the longest prefix in common.
    """
    rows = torch.arange(len(slots), device=slots.device)
    ends = torch.arange(0, slots.shape[1] + 1 if share else 1, BLOCK, device=slots.device)
    # A block is known by its last slot. One that a row does not fill gets a mark that no other row has.
    filled = (ends > 0) & (ends <= lengths[:, None])
    marks = torch.where(filled, slots[:, (ends - 1).clamp(min=0)], -1 - rows[:, None])
    ranked = marks.T.contiguous().sort().values
    holders = _run_bounds(ranked, marks.T.contiguous())
    shared, last = (ends * (holders[1] - holders[0] > 1).T).max(1)
    teams, order = marks.gather(1, last[:, None])[:, 0].sort(stable=True)
    first, after = _run_bounds(teams, teams)
    readers = (after - rows).clamp(max=READERS) * ((rows - first) % READERS == 0)
    return Reads(
        slots.contiguous(), *(part.to(torch.int32, copy=True) for part in (lengths, shared, order, readers))
    )


def _run_bounds(ranked: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    return torch.searchsorted(ranked, values), torch.searchsorted(ranked, values, right=True)


def shared_attention(query: Tensor, keys: Tensor, values: Tensor, scale: float, reads: Reads) -> Tensor:
    """From `query` [rows, heads, size] to `keys` and `values` [slots, KV heads, size], which have equal strides."""
    assert keys.stride() == values.stride() and keys.stride(2) == 1 and keys.dtype == query.dtype
    (rows, heads, size), kv_heads, width = query.shape, keys.shape[1], reads.slots.shape[1]
    span = span_tokens(rows * kv_heads, width)
    parts = triton.cdiv(width, span) + 1  # the shared tokens and the own may each end in a short span
    partial = query.new_empty((rows, heads, parts, size), dtype=torch.float32)
    log_sums = query.new_empty((rows, heads, parts), dtype=torch.float32)
    attended, sizes = query.new_empty(query.shape), tile_sizes(heads // kv_heads, size)
    attend_spans[kv_heads, rows, parts](
        *(query.contiguous(), keys, values, partial, log_sums, *reads),
        *(scale * math.log2(math.e), keys.stride(0), keys.stride(1), width, span),
        **sizes,
    )
    merge_spans[heads, rows](
        *(partial, log_sums, attended, reads.lengths, reads.shared, parts, span),
        *(triton.next_power_of_2(parts), size, sizes["WIDE"]),
    )
    return attended


def span_tokens(lanes: int, width: int) -> int:
    """Short enough to give a small batch a few thousand programs, and long enough to keep the merge cheap."""
    wanted = max(256, min(1024, lanes * width // 4096), width // 30)
    return triton.cdiv(wanted, BLOCK) * BLOCK


def tile_sizes(group: int, size: int) -> dict[str, int]:
    """`group` query heads share a KV head. Tensor cores take tiles of at least 16, in powers of two."""
    team, alone, wide = (max(16, triton.next_power_of_2(n)) for n in (READERS * group, group, size))
    constants = {"GROUP": group, "SIZE": size, "WIDE": wide, "TEAM": team, "ALONE": alone, "BLOCK": BLOCK}
    return constants | {"num_warps": 8 if team > 64 else 4, "num_stages": 3}


@triton.jit
def attend_spans(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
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
    span: tl.tensor,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    TEAM: tl.constexpr,
    ALONE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One KV head of one span. A shared span falls to the first of its team, which attends for all."""
    kv_head, place, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row = tl.load(order + place)
    common = tl.load(shared + row)
    own_part = part - tl.cdiv(common, span)
    tensors = (query, partial, log_sums, order + place)
    pool = (keys + kv_head * head_stride, values + kv_head * head_stride, slots + row * width, slot_stride)
    if own_part < 0:
        count = tl.load(readers + place)
        if count > 0:
            stop = tl.minimum(part * span + span, common)
            _attend(tensors, pool, count, part * span, stop, scale, GROUP, SIZE, WIDE, TEAM, BLOCK)
    else:
        start = common + own_part * span
        end = tl.minimum(start + span, tl.load(lengths + row))
        if start < end:
            _attend(tensors, pool, 1, start, end, scale, GROUP, SIZE, WIDE, ALONE, BLOCK)


@triton.jit
def _attend(
    tensors: tl.tuple,
    pool: tl.tuple,
    count: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """An online softmax, in base 2, for the first `count` of `members`. A line is one head of one row."""
    query, partial, log_sums, members = tensors
    keys, values, slots, slot_stride = pool
    lines, columns = tl.arange(0, LINES), tl.arange(0, WIDE)[None, :]
    live = lines < count * GROUP
    rows = tl.load(members + lines // GROUP, live, 0)
    heads = (rows * tl.num_programs(0) + tl.program_id(0)) * GROUP + lines % GROUP
    cells = live[:, None] & (columns < SIZE)
    queries = tl.load(query + heads[:, None] * SIZE + columns, cells, 0.0)
    peak = tl.full([LINES], float("-inf"), tl.float32)
    total = tl.zeros([LINES], tl.float32)
    summed = tl.zeros([LINES, WIDE], tl.float32)
    for first in range(start, stop, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        there = tokens < stop
        places = tl.load(slots + tokens, there, 0).to(tl.int64)[:, None] * slot_stride + columns
        key = tl.load(keys + places, there[:, None] & (columns < SIZE), 0.0)
        value = tl.load(values + places, there[:, None] & (columns < SIZE), 0.0)
        scores = tl.dot(queries, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(there[None, :], scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        summed = tl.dot(weights.to(value.dtype), value, summed * fade[:, None], input_precision="ieee")
        peak, total = higher, total * fade + tl.sum(weights, 1)
    results = heads.to(tl.int64) * tl.num_programs(2) + tl.program_id(2)
    tl.store(partial + results[:, None] * SIZE + columns, summed / total[:, None], cells)
    tl.store(log_sums + results, peak + tl.log2(total), live)


@triton.jit
def merge_spans(
    partial: tl.tensor,
    log_sums: tl.tensor,
    attended: tl.tensor,
    lengths: tl.tensor,
    shared: tl.tensor,
    parts: tl.tensor,
    span: tl.tensor,
    PARTS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    row = tl.program_id(1)
    head = (row * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
    common, part, columns = tl.load(shared + row), tl.arange(0, PARTS), tl.arange(0, WIDE)
    used = part < tl.cdiv(common, span) + tl.cdiv(tl.load(lengths + row) - common, span)
    logs = tl.load(log_sums + head * parts + part, used, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    places = (head * parts + part[:, None]) * SIZE + columns[None, :]
    summed = tl.sum(
        weights[:, None] * tl.load(partial + places, used[:, None] & (columns[None, :] < SIZE), 0.0), 0
    )
    tl.store(attended + head * SIZE + columns, summed / tl.sum(weights, 0), columns < SIZE)
