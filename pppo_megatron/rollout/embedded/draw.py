"""From logits to tokens."""

import math

import torch
from torch import Tensor

from pppo_megatron.rollout.engine import Sampling


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each row, from two numbers in (0, 1] a row. May overwrite `logits`.

    `torch.multinomial` would draw a number for every entry of the vocabulary, and make a row's sample depend
    on which other rows are in the batch.
    """
    logits = logits.float()
    if sampling.temperature != 1:
        logits /= sampling.temperature
    weights = logits.sub_(logits.amax(-1, keepdim=True)).exp_()
    rows, vocabulary = weights.shape
    # A block first, then a token within it: two short cumulative sums in place of one over the vocabulary.
    blocks = weights.view(rows, -1, math.gcd(vocabulary, 256))
    block_weights = blocks.sum(-1)
    if sampling.top_k or sampling.top_p < 1:
        top, order = weights.topk(min(sampling.top_k or vocabulary, vocabulary))
        kept = top.cumsum(-1) - top < sampling.top_p * top.sum(-1, keepdim=True)
        tokens = order.gather(1, _invert(top * kept, uniforms[:, :1]))
    else:
        block = _invert(block_weights, uniforms[:, :1])
        inside = blocks.take_along_dim(block[..., None], 1)[:, 0]
        tokens = block * blocks.shape[2] + _invert(inside, uniforms[:, 1:])
    return tokens[:, 0], (weights.gather(1, tokens)[:, 0] / block_weights.sum(-1)).log()


def _invert(weights: Tensor, uniforms: Tensor) -> Tensor:
    """The first column at which each row's cumulative share reaches its number."""
    cumulative = weights.cumsum(-1)
    return torch.searchsorted(cumulative, uniforms * cumulative[:, -1:]).clamp_(max=weights.shape[1] - 1)
