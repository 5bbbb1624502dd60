"""Decode attention that reads each KV page once, however many rows share it.

Every page is attended to by its readers alone, as one item of a batched product. A row's partial results are
then merged by their log-sum-exps, which gives exactly the softmax over all its tokens.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Zone(NamedTuple):
    """A run of pages, and who reads them."""

    pages: slice
    readers: Tensor
    """[pages, readers a page]: rows of the batch. A spare place may name any row."""
    mask: Tensor
    """[pages, 1, 1, tokens a page]: 0 where a token is stored, −inf elsewhere."""


def paged_attention(query: Tensor, kv: Tensor, zones: list[Zone], parts: Tensor, padding: Tensor) -> Tensor:
    """Attend from `query` [rows, heads, size], already scaled, to `kv` [2, pages, KV heads, tokens, size].

    `parts` [rows, most parts] lists each row's (page, reader) places, numbered through the zones in order.
    `padding` [rows, most parts, 1] is −inf where a row has run out of them, and 0 elsewhere.
    """
    partial = [_attend(query, kv, zone) for zone in zones]
    values, log_sums = (torch.cat(tensors)[parts] for tensors in zip(*partial, strict=True))
    weights = (log_sums + padding).softmax(1)
    return (values * weights[..., None]).sum(1).to(query.dtype)


def _attend(query: Tensor, kv: Tensor, zone: Zone) -> tuple[Tensor, Tensor]:
    keys, values = kv[:, zone.pages]
    (pages, readers), (_, heads, size), kv_heads = zone.readers.shape, query.shape, keys.shape[1]
    # The heads that share a KV head, of all a page's readers, form one matrix.
    grouped = query[zone.readers].view(pages, readers, kv_heads, -1, size).transpose(1, 2).flatten(2, 3)
    scores = (grouped @ keys.mT).float().add_(zone.mask)
    peak = scores.amax(-1, keepdim=True)
    weights = scores.sub_(peak).exp_()
    total = weights.sum(-1, keepdim=True)
    attended = weights.div_(total).to(values.dtype) @ values

    def by_reader(tensor: Tensor) -> Tensor:
        return tensor.unflatten(2, (readers, -1)).transpose(1, 2).reshape(pages * readers, heads, -1)

    return by_reader(attended), by_reader(peak + total.log())[..., 0]
