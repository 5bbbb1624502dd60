"""From logits to tokens."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from pppo_megatron.rollout.engine import Sampling


def torch_log_sum_exp(logits: Tensor, scale: float) -> Tensor:
    """The log-sum-exp of each row of `scale` × `logits`, in float32. `torch.logsumexp` would copy them twice."""
    scaled = logits.to(torch.float32, copy=True).mul_(scale)
    peaks = scaled.amax(1)
    return peaks + scaled.sub_(peaks[:, None]).exp_().sum(1).log()


def draw(
    logits: Tensor,
    uniforms: Tensor,
    sampling: Sampling,
    log_sum_exp: Callable[[Tensor, float], Tensor] = torch_log_sum_exp,
) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each row, from two numbers in (0, 1] a row.

    `torch.multinomial` would draw a number for every entry of the vocabulary, and make a row's sample depend
    on which other rows are in the batch.
    """
    rows, vocabulary = logits.shape
    scale = 1 / sampling.temperature
    # A block first, then a token within it: two short cumulative sums in place of one over the vocabulary.
    blocks = logits.view(rows, -1, math.gcd(vocabulary, 256))
    block_log_sums = log_sum_exp(blocks.flatten(0, 1), scale).view(rows, -1)
    if sampling.top_k or sampling.top_p < 1:
        top, order = logits.topk(min(sampling.top_k or vocabulary, vocabulary))
        chances = (top.float() * scale).softmax(-1)
        kept = chances.cumsum(-1) - chances < sampling.top_p
        tokens = order.gather(1, _invert(chances * kept, uniforms[:, :1]))
    else:
        block = _invert(block_log_sums.softmax(-1), uniforms[:, :1])
        inside = blocks.take_along_dim(block[..., None], 1)[:, 0]
        tokens = block * blocks.shape[2] + _invert((inside.float() * scale).softmax(-1), uniforms[:, 1:])
    log_probs = logits.gather(1, tokens)[:, 0].float() * scale - block_log_sums.logsumexp(-1)
    return tokens[:, 0], log_probs


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    """The first column at which each row's cumulative share reaches its number."""
    cumulative = weights.cumsum(-1)
    return torch.searchsorted(cumulative, uniforms * cumulative[:, -1:]).clamp_(max=weights.shape[1] - 1)
