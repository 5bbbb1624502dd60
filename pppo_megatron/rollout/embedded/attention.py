"""What the model's attention layers do in a prefill, and in a decode pass on a CPU."""

from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from pppo_megatron.kernels.paged_attention import PageBatch, paged_attention
from pppo_megatron.model.layers import KERNELS
from pppo_megatron.rollout.embedded.pool import PagePool, Segment

MASKED = np.float32(-1e30)
"""Added to a score to hide its token. With −inf, a page that a query sees nothing of would give NaN."""


class Prefill:
    """Plain causal attention over one sequence, which keeps the KV."""

    def __init__(self) -> None:
        self.layers: list[Tensor] = []

    @sdpa_kernel(KERNELS)
    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.layers.append(torch.cat([key, value]))
        attended = F.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=scale, enable_gqa=True
        )
        return attended.transpose(1, 2)


class Decode:
    """Attention for each row's `queries` newest tokens, over a shared prefix and then the row's own segment.

    The index tables are built once and serve all layers. A token's attention to one page is called a part.
    """

    def __init__(
        self, pool: PagePool, heads: int, prefixes: list[Segment], own: list[Segment], queries: int
    ) -> None:
        self.pool = pool
        self.batches: list[PageBatch] = []
        self._heads = np.arange(heads).reshape(pool.kv.shape[3], 1, -1)  # [KV head, 1, its query heads]
        self._places: list[np.ndarray] = []  # [part, head]: where each result lies among all the batches'
        self._parts: list[list[int]] = [[] for _ in range(len(own) * queries)]

        own_readers = {}
        prefix_readers: dict[Segment, list[int]] = defaultdict(list)
        for row, (prefix, segment) in enumerate(zip(prefixes, own, strict=True)):
            own_readers[segment] = list(range(row * queries, (row + 1) * queries))
            prefix_readers[prefix] += own_readers[segment]
        later_tokens = np.arange(queries)[::-1].repeat(self._heads.shape[2]) if queries > 1 else np.zeros(1)
        self._add_batch(pool.pages_in_use(shared=False), own_readers, later_tokens)
        self._add_batch(pool.pages_in_use(shared=True), prefix_readers, np.zeros(1))

        counts = np.array([len(parts) for parts in self._parts])
        most = int(counts.max())
        padded = np.array([parts + [0] * (most - len(parts)) for parts in self._parts])
        self.parts = _tensor(np.concatenate(self._places)[padded].swapaxes(1, 2).reshape(-1, most))
        self.padding = _mask(counts.repeat(heads), most)
        self.head_indices = pool.head_indices(torch.tensor(pool.newest_slots(own, queries)))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.pool.write(layer, self.head_indices, torch.stack([key, value]).squeeze(3))
        kv = self.pool.kv[layer]
        attended = paged_attention(query.flatten(0, 2), kv, scale, self.batches, self.parts, self.padding)
        return attended.view(len(query), 1, -1)

    def _add_batch(self, pages: slice, readers: dict[Segment, list[int]], hidden: np.ndarray) -> None:
        """`readers` gives the input tokens that attend to each segment.

        `hidden` says, for each query vector of a page, how many of the segment's last tokens it must not see.
        """
        count = pages.stop - pages.start
        if not count:  # every prompt is a single token
            return
        width = max(map(len, readers.values()))
        first_part = sum(map(len, self._places))
        table = [[0] * width] * count
        filled = [0] * count
        for segment, tokens in readers.items():
            padded = tokens + [0] * (width - len(tokens))
            for ordinal, page in enumerate(segment.pages):
                index = page - pages.start
                table[index] = padded
                filled[index] = segment.length - ordinal * self.pool.page
                for part, token in enumerate(tokens, first_part + index * width):
                    self._parts[token].append(part)
        heads = self._heads.size
        kv_heads = len(self._heads)
        queries = np.array(table)[:, None, :, None] * heads + self._heads  # [page, KV head, reader, head]
        places = first_part * heads + np.arange(queries.size).reshape(queries.shape)
        self._places.append(places.swapaxes(1, 2).reshape(count * width, heads))
        visible = np.repeat(filled, kv_heads)[:, None] - hidden
        mask = _mask(visible, self.pool.page).to(self.pool.kv.dtype)
        self.batches.append(PageBatch(pages, _tensor(queries.reshape(count * kv_heads, -1)), mask))


def _mask(counts: np.ndarray, width: int) -> Tensor:
    """A new last axis of `width` for `counts`, in which all but the first so many entries are masked."""
    return _tensor(np.where(np.arange(width) < counts[..., None], np.float32(0), MASKED))


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(array))
