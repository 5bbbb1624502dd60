"""Work on rows of logits, in Triton: one read for their log-sum-exps, and one read and write for their gradient.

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
    rows, width = logits.shape
    log_sums = logits.new_empty(rows, dtype=torch.float32)
    columns = min(BLOCK, triton.next_power_of_2(width))
    together = BLOCK // columns  # short rows share a program
    sum_rows[triton.cdiv(rows, together),](
        logits, log_sums, scale, rows, width, together, columns, num_warps=WARPS
    )
    return log_sums


def into_gradient(
    logits: Tensor, scale: float, log_sums: Tensor, columns: Tensor, gradient: Tensor
) -> Tensor:
    """Overwrite `logits` with `gradient` × (one-hot − softmax). A column outside the row marks none."""
    rows, width = logits.shape
    vectors = (vector.contiguous() for vector in (log_sums, columns, gradient))
    spread_rows[rows, triton.cdiv(width, BLOCK)](logits, *vectors, scale, width, BLOCK, num_warps=WARPS)
    return logits


@triton.jit(do_not_specialize=["row_count"])
def sum_rows(
    logits: tl.tensor,
    log_sums: tl.tensor,
    scale: tl.tensor,
    row_count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = rows < row_count
    peak = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    for first in range(0, width, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)[None, :]
        block = tl.load(logits + rows[:, None] * width + columns, live[:, None] & (columns < width), 0.0)
        block = tl.where(columns < width, block.to(tl.float32) * scale, float("-inf"))
        higher = tl.maximum(peak, tl.max(block, 1))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(block - higher[:, None]), 1)
        peak = higher
    tl.store(log_sums + rows, peak + tl.log(total), live)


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
