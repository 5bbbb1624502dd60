"""Keys and values in 8-bit floats, with scales that follow from a layer's weights.

FP8 (e4m3) ends at 448, and Qwen3's keys can be larger. A float's precision does not depend on its scale, so a
scale only has to keep every number in range. RMS normalisation bounds what a layer can compute from any input,
so the scales need no calibration data and are simply worked out again after each change of the weights.
"""

import math

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max


def kv_scales(
    input_norm: Tensor,
    key_weight: Tensor,
    value_weight: Tensor,
    head_size: int,
    key_norm: Tensor | None = None,
    key_bias: Tensor | None = None,
    value_bias: Tensor | None = None,
) -> Tensor:
    """What one layer's keys and its values are divided by before they are stored: two float32 numbers.

    `input_norm` is the weight of the RMS norm before attention, and `key_norm` that of Qwen3's norm on each key.
    The scales are powers of two, so dividing by them rounds nothing.
    """
    if key_norm is None:
        # The rotary embedding turns pairs of channels, which can put the length of a pair into one of them.
        largest_key = math.sqrt(2) * _largest_output(input_norm, key_weight, key_bias)
    else:
        largest_key = math.sqrt(head_size) * key_norm.float().abs().max()
    largest_value = _largest_output(input_norm, value_weight, value_bias)
    needed = torch.stack([largest_key, largest_value]) / LARGEST
    return torch.exp2(needed.clamp(min=2.0**-24).log2().ceil())


def _largest_output(norm: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A bound on a linear layer's outputs after an RMS norm, whose result is at most sqrt(size) long."""
    bounds = math.sqrt(len(norm)) * (weight.float() * norm.float()).norm(dim=1)
    if bias is not None:
        bounds += bias.float().abs()
    return bounds.max()


def to_fp8(tensor: Tensor, scale: Tensor) -> Tensor:
    """`tensor / scale` in FP8. The clamp covers rounding at the very bound, where the cast would give NaN."""
    return (tensor / scale).clamp(-LARGEST, LARGEST).to(FP8)
