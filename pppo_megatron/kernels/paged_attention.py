"""Decode attention that reads each KV page once, however many rows share it.

Every page is attended to by its readers alone, as one item of a batched product. A row's partial results are
then merged by their log-sum-exps, which gives exactly the softmax over all its tokens.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class PageBatch(NamedTuple):
    """A run of pages, and the query vectors that attend to each."""

    pages: slice
    queries: Tensor
    """[pages × KV heads, vectors]: indices into `query`. The heads that share a KV head, of all the tokens that
    attend to a page, thus form one matrix. A spare place may name any vector."""
    mask: Tensor
    """[pages × KV heads, vectors or 1, tokens a page]: 0 where a token is visible, very negative elsewhere."""


def paged_attention(
    query: Tensor, kv: Tensor, scale: float, batches: list[PageBatch], parts: Tensor, padding: Tensor
) -> Tensor:
    """Attend from `query` [tokens × heads, size] to `kv` [2, pages, KV heads, tokens a page, size].

    `parts` [tokens × heads, most parts] lists the places in the batches' `queries`, counted through all of them,
    where each vector stands. `padding` is very negative where a vector has run out of parts, and 0 elsewhere.
    """
    results = []
    log_sums = []
    for batch in batches:
        keys, values = kv[:, batch.pages].flatten(1, 2)
        scores = torch.baddbmm(batch.mask, F.embedding(batch.queries, query), keys.mT, alpha=scale)
        weights = scores.softmax(-1, dtype=torch.float32)
        log_sums.append((scores.amax(-1) - weights.amax(-1).log_()).view(-1))
        results.append(torch.bmm(weights.to(kv.dtype), values).flatten(0, 1))
    shares = torch.cat(log_sums).take(parts).add_(padding).softmax(1)
    merged = F.embedding_bag(parts, torch.cat(results).float(), per_sample_weights=shares, mode="sum")
    return merged.to(kv.dtype)
