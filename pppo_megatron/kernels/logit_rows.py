"""The fused head's work on rows of logits, in Triton: one read forwards, and one read and write backwards.

Both compute in float32 from logits of any type, so no float32 copy of them is made.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096
WARPS = 8


def log_sum_exp(logits: Tensor, scale: float) -> Tensor:
    """The log-sum-exp of each row of `scale` × `logits`."""
    assert logits.is_contiguous()
    log_sums = logits.new_empty(len(logits), dtype=torch.float32)
    sum_rows[len(logits),](logits, log_sums, scale, logits.shape[1], BLOCK, num_warps=WARPS)
    return log_sums


def into_gradient(
    logits: Tensor, scale: float, log_sums: Tensor, columns: Tensor, gradient: Tensor
) -> Tensor:
    """Overwrite `logits` with `gradient` × (one-hot − softmax). A column outside the row marks none."""
    rows, width = logits.shape
    vectors = (vector.contiguous() for vector in (log_sums, columns, gradient))
    spread_rows[rows, triton.cdiv(width, BLOCK)](logits, *vectors, scale, width, BLOCK, num_warps=WARPS)
    return logits


@triton.jit
def sum_rows(
    logits: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    peak = tl.full([], float("-inf"), tl.float32)
    total = tl.full([], 0, tl.float32)
    for first in range(0, width, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        block = tl.load(logits + row * width + columns, columns < width, 0.0).to(tl.float32) * scale
        block = tl.where(columns < width, block, float("-inf"))
        higher = tl.maximum(peak, tl.max(block, 0))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(block - higher), 0)
        peak = higher
    tl.store(log_sums + row, peak + tl.log(total))


@triton.jit
def spread_rows(
    logits: tl.tensor,
    log_sums: tl.tensor,
    targets: tl.tensor,
    gradient: tl.tensor,
    scale: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places = logits + row * width + columns
    block = tl.load(places, columns < width, 0.0).to(tl.float32) * scale
    hit = (columns == tl.load(targets + row)).to(tl.float32)
    softmax = tl.exp(block - tl.load(log_sums + row))
    tl.store(places, tl.load(gradient + row) * (hit - softmax), columns < width)
