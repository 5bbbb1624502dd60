"""What a decoder layer does between its matrix products, in three Triton kernels.

A decode pass has few tokens, so each of torch's small kernels costs its launch and little else, and a layer has
about twenty of them. These compute in float32 and round once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

SWIGLU_BLOCK = 1024


def add_and_norm(residual: Tensor, update: Tensor, norm: nn.RMSNorm) -> Tensor:
    """Add `update` to `residual` in place, and return the norm of the sum. All are [tokens, width]."""
    assert residual.is_contiguous() and update.is_contiguous()
    tokens, width = residual.shape
    normed = torch.empty_like(residual)
    add_norm_rows[tokens,](
        residual, update, norm.weight, normed, norm.eps, width, triton.next_power_of_2(width), num_warps=8
    )
    return normed


def split_and_rotate(
    qkv: Tensor,
    kv_heads: int,
    cos: Tensor,
    sin: Tensor,
    query_norm: nn.RMSNorm | None,
    key_norm: nn.RMSNorm | None,
) -> tuple[Tensor, Tensor]:
    """Apply Qwen3's norms, where the model has them, and then RoPE to the queries and keys.

    Args:
        qkv: [tokens, (heads + 2 × KV heads) × head size]: each token's queries, keys and values.
        cos: [tokens, head size], as `transformers` makes it.
        sin: like `cos`.

    Returns:
        The queries, [tokens, heads, head size], and the KV, [key or value, tokens, KV heads, head size].
    """
    assert qkv.is_contiguous() and cos.is_contiguous() and sin.is_contiguous()
    tokens, size = cos.shape
    heads = qkv.shape[1] // size - 2 * kv_heads
    query = qkv.new_empty((tokens, heads, size))
    kv = qkv.new_empty((2, tokens, kv_heads, size))
    rotate_rows[tokens,](
        qkv,
        cos,
        sin,
        query_norm.weight if query_norm else None,
        key_norm.weight if key_norm else None,
        query,
        kv,
        key_norm.eps if key_norm else 0.0,
        HEADS=heads,
        KV_HEADS=kv_heads,
        SIZE=size,
        PADDED_HEADS=triton.next_power_of_2(heads),
        PADDED_KV_HEADS=triton.next_power_of_2(kv_heads),
        PADDED_SIZE=triton.next_power_of_2(size),
        num_warps=8,
    )
    return query, kv


def swiglu(gate_and_up: Tensor) -> Tensor:
    """SiLU of each row's first half, times its second half."""
    assert gate_and_up.is_contiguous()
    tokens = len(gate_and_up)
    width = gate_and_up.shape[1] // 2
    gated = gate_and_up.new_empty((tokens, width))
    swiglu_rows[tokens, triton.cdiv(width, SWIGLU_BLOCK)](gate_and_up, gated, width, SWIGLU_BLOCK)
    return gated


@triton.jit
def add_norm_rows(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    inside = columns < WIDTH
    places = tl.program_id(0) * WIDTH + columns
    total = tl.load(residual + places, inside, 0.0).to(tl.float32)
    total += tl.load(update + places, inside, 0.0).to(tl.float32)
    total = total.to(residual.dtype.element_ty)  # the norm sees what is stored, as in the trainer
    tl.store(residual + places, total, inside)
    total = total.to(tl.float32)
    factor = tl.rsqrt(tl.sum(total * total, 0) / WIDTH + eps)
    tl.store(normed + places, total * factor * tl.load(weight + columns, inside).to(tl.float32), inside)


@triton.jit
def rotate_rows(
    qkv: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    query: tl.tensor,
    kv: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_KV_HEADS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    cos += token * SIZE
    sin += token * SIZE
    qkv += token * (HEADS + 2 * KV_HEADS) * SIZE
    query += token * HEADS * SIZE
    _rotate_heads(qkv, query, cos, sin, query_norm, eps, HEADS, SIZE, PADDED_HEADS, PADDED_SIZE)

    qkv += HEADS * SIZE
    kv += token * KV_HEADS * SIZE
    _rotate_heads(qkv, kv, cos, sin, key_norm, eps, KV_HEADS, SIZE, PADDED_KV_HEADS, PADDED_SIZE)

    qkv += KV_HEADS * SIZE
    kv += tl.num_programs(0) * KV_HEADS * SIZE
    places = tl.arange(0, PADDED_KV_HEADS * PADDED_SIZE)
    inside = places < KV_HEADS * SIZE
    tl.store(kv + places, tl.load(qkv + places, inside), inside)


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    """One token's heads. RoPE turns each channel of a head's first half with its twin in the second."""
    HALF: tl.constexpr = SIZE // 2
    heads = tl.arange(0, PADDED_HEADS)[:, None]
    channels = tl.arange(0, PADDED_SIZE // 2)[None, :]
    in_half = channels < HALF
    inside = (heads < HEADS) & in_half
    places = heads * SIZE + channels
    first = tl.load(source + places, inside, 0.0).to(tl.float32)
    second = tl.load(source + places + HALF, inside, 0.0).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(first * first + second * second, 1) / SIZE + eps)[:, None]
        first *= factor * tl.load(norm + channels, in_half, 0.0).to(tl.float32)
        second *= factor * tl.load(norm + channels + HALF, in_half, 0.0).to(tl.float32)
    cosines = tl.load(cos + channels, in_half, 0.0).to(tl.float32)
    sines = tl.load(sin + channels, in_half, 0.0).to(tl.float32)
    tl.store(target + places, first * cosines - second * sines, inside)
    tl.store(target + places + HALF, second * cosines + first * sines, inside)


@triton.jit
def swiglu_rows(gate_and_up: tl.tensor, gated: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_and_up + token * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_and_up + token * 2 * WIDTH + WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(gated + token * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)
