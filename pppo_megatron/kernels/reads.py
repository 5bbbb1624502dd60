"""Which rows of a decode pass read their prefix together, found from the table of KV slots alone.

Two rows that hold the same slot have the same KV up to it. Every shape follows from the table's and nothing is
read back from the device, so planning can be recorded in a CUDA graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor

BLOCK = 64
"""A prefix is shared in whole blocks of this many tokens."""
READERS = 8
"""The most rows that one read serves: the paper's G."""
MOST_VECTORS = 256
"""The most query vectors that one read serves. An H100's registers hold no more, and with this many the read
already takes less time than its arithmetic."""


class Reads(NamedTuple):
    """Who reads what in one decode pass. It serves every layer."""

    slots: Tensor
    """[rows, width]: the KV slot of each token."""
    lengths: Tensor
    """Each row's tokens, its queries included."""
    shared: Tensor
    """For each row, how many of its first tokens it reads together with other rows."""
    order: Tensor
    """The rows, with those that read together side by side."""
    readers: Tensor
    """For each place in `order`, how many rows the read that begins there serves, or 0 if none begins there."""
    queries: int
    """How many of each row's newest tokens attend: the pending token and its drafts."""
    most_readers: int
    """The most rows that a read of this plan serves."""

    def tokens(self) -> Tensor:
        """How many tokens' KV a layer reads."""
        own = self.lengths - self.shared
        shared = torch.where(self.readers > 0, self.shared[self.order], 0)
        return own.sum() + shared.sum()


def plan_reads(
    slots: Tensor, lengths: Tensor, share: bool = True, queries: int = 1, heads_per_kv: int = 1
) -> Reads:
    """Join each row to those with which it has the longest prefix in common.

    Args:
        slots: [rows, width], each token's KV slot, and anything after a row's length.
        lengths: each row's tokens, its `queries` newest included.
        share: with False, every row reads all of its own tokens.
        queries: the pending token and its drafts. Each attends to the tokens before it and to itself.
        heads_per_kv: query heads for each KV head. With many, and many drafts, a read serves fewer rows.
    """
    if queries * heads_per_kv > MOST_VECTORS:
        raise ValueError(f"with {heads_per_kv} query heads a KV head, {queries - 1} drafts are too many")
    most_readers = min(READERS, MOST_VECTORS // (queries * heads_per_kv)) if share else 1
    rows = torch.arange(len(slots), device=slots.device)
    shareable = slots.shape[1] if most_readers > 1 else 0
    block_ends = torch.arange(0, shareable + 1, BLOCK, device=slots.device)

    # A block is known by its last slot. One that some query of the row must not see whole gets a mark of its own.
    seen_by_all = lengths - (queries - 1)
    whole = (block_ends > 0) & (block_ends <= seen_by_all[:, None])
    marks = torch.where(whole, slots[:, (block_ends - 1).clamp(min=0)], -1 - rows[:, None])
    by_block = marks.T.contiguous()
    first, after = _equal_range(by_block.sort().values, by_block)
    held_by_others = (after - first > 1).T
    shared, last_block = torch.where(held_by_others, block_ends, 0).max(1)

    prefixes, order = marks.gather(1, last_block[:, None])[:, 0].sort(stable=True)
    first, after = _equal_range(prefixes, prefixes)
    begins_a_read = (rows - first) % most_readers == 0
    readers = torch.where(begins_a_read, (after - rows).clamp(max=most_readers), 0)
    lengths, shared, order, readers = (
        part.to(torch.int32, copy=True) for part in (lengths, shared, order, readers)
    )
    return Reads(slots.contiguous(), lengths, shared, order, readers, queries, most_readers)


def _equal_range(ascending: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Where each value's run in `ascending` begins, and where it ends."""
    return torch.searchsorted(ascending, values), torch.searchsorted(ascending, values, right=True)
