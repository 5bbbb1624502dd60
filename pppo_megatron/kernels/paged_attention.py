"""Decode attention that reads each KV page once, however many rows share it.

Every page is attended to by its readers alone, as one item of a batched product. A row's partial results are
then merged by their log-sum-exps, which gives exactly the softmax over all its tokens.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Zone(NamedTuple):
    """A run of pages, and who reads them."""

    pages: slice
    queries: Tensor
    """[pages × KV heads, queries]: each is row × heads + head. The heads that share a KV head, of all a page's
    readers, thus form one matrix. A spare place may name any query."""
    mask: Tensor
    """[pages × KV heads, 1, tokens a page]: 0 where a token is stored, −inf elsewhere."""


def paged_attention(
    query: Tensor, kv: Tensor, scale: float, zones: list[Zone], parts: Tensor, padding: Tensor
) -> Tensor:
    """Attend from `query` [rows × heads, size] to `kv` [2, pages, KV heads, tokens a page, size].

    `parts` [rows × heads, most parts] lists the places in the zones' `queries`, counted through all of them,
    where each query stands. `padding` is −inf where a query has run out of parts, and 0 elsewhere.
    """
    values, log_sums = [], []
    for zone in zones:
        keys, stored = kv[:, zone.pages].flatten(1, 2)
        scores = torch.baddbmm(zone.mask, F.embedding(zone.queries, query), keys.mT, alpha=scale)
        weights = scores.softmax(-1, dtype=torch.float32)
        log_sums.append((scores.amax(-1) - weights.amax(-1).log_()).view(-1))
        values.append(torch.bmm(weights.to(kv.dtype), stored).flatten(0, 1))
    shares = torch.cat(log_sums).take(parts).add_(padding).softmax(1)
    return F.embedding_bag(parts, torch.cat(values).float(), per_sample_weights=shares, mode="sum").to(
        kv.dtype
    )
