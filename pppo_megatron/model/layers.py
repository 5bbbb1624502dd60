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

    def __init__(self, **_: Any) -> None:
        super().__init__()

    @sdpa_kernel(KERNELS)
    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: Any, **__: Any
    ) -> Tensor:
        attended = []
        for sequence in zip(*(t.split(packed_seq_params.lengths) for t in (query, key, value)), strict=True):
            q, k, v = (t.transpose(0, 1)[None] for t in sequence)
            attended.append(
                F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)[0].transpose(0, 1)
            )
        return torch.cat(attended)


class Norm(nn.RMSNorm):
    """Megatron's own refuses sequence parallelism, which only needs the weight's gradient summed over ranks."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
