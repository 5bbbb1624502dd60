"""The two layers that Megatron's local spec lacks when Transformer Engine is absent."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

# Not cuDNN's, which torch may prefer on an H100: it builds a plan for each new length, and nearly all are new.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class PackedAttention(nn.Module):
    """Causal attention within each sequence of a pack. Inputs are [tokens, heads, head size]."""

    def __init__(self, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.scale = softmax_scale  # None stands for 1 / √(head size)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: Any, **__: Any
    ) -> Tensor:
        attend = whole_pack if query.is_cuda and query.dtype == torch.bfloat16 else each_sequence
        return attend(query, key, value, packed_seq_params, self.scale)


def whole_pack(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Any, scale: float | None = None
) -> Tensor:
    """One FlashAttention call. torch's `varlen_attn` wraps it, but with other arguments in each release."""
    starts = boundaries.cu_seqlens_q
    longest = boundaries.max_seqlen_q
    flash = torch.ops.aten._flash_attention_forward
    return flash(query, key, value, starts, starts, longest, longest, 0.0, True, False, scale=scale)[0]


@sdpa_kernel(KERNELS)
def each_sequence(
    query: Tensor, key: Tensor, value: Tensor, boundaries: Any, scale: float | None = None
) -> Tensor:
    """One call for each sequence, on any device and in any type. Only this form lets rows share a prompt."""
    attended = []
    # Each sequence as [1, heads, tokens, head size].
    queries, keys, values = (
        tensor.transpose(0, 1)[None].split(boundaries.lengths, dim=2) for tensor in (query, key, value)
    )
    for number, inputs in enumerate(zip(queries, keys, values, strict=True)):
        mask = boundaries.masks.get(number)
        output = F.scaled_dot_product_attention(
            *inputs, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        attended.append(output[0].transpose(0, 1))
    return torch.cat(attended)


class Norm(nn.RMSNorm):
    """Megatron's own refuses sequence parallelism, which only needs the weight's gradient summed over ranks."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
