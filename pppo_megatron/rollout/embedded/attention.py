"""What the model's attention layers do in a prefill, and in a decode step on a CPU."""

from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from pppo_megatron.kernels.paged_attention import Zone, paged_attention
from pppo_megatron.model.layers import KERNELS
from pppo_megatron.rollout.embedded.pool import PagePool, Segment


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
    """One new token for each row, which reads a shared prefix and then its own segment.

    The tables are built once and serve all layers.
    """

    def __init__(self, pool: PagePool, heads: int, prefixes: list[Segment], own: list[Segment]) -> None:
        self.pool = pool
        self._heads = np.arange(heads).reshape(pool.kv.shape[3], 1, -1)
        readers: dict[Segment, list[int]] = defaultdict(list)
        for row, prefix in enumerate(prefixes):
            readers[prefix].append(row)
        self.zones: list[Zone] = []
        self._places: list[np.ndarray] = []
        self._parts: list[list[int]] = [[] for _ in own]
        self._add_zone(pool.zone(shared=False), {segment: [row] for row, segment in enumerate(own)})
        self._add_zone(pool.zone(shared=True), readers)

        counts = np.array([len(parts) for parts in self._parts])
        most = int(counts.max())
        # Padding repeats a real part: a page that nobody reads may give NaN.
        padded = np.array([parts + parts[:1] * (most - len(parts)) for parts in self._parts])
        self.parts = self._tensor(np.concatenate(self._places)[padded].swapaxes(1, 2).reshape(-1, most))
        self.padding = self._mask(counts.repeat(heads), most)
        self.cells = pool.cells(torch.tensor(pool.last_slots(own)))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        self.pool.write(layer, self.cells, key, value)
        kv = self.pool.kv[layer]
        attended = paged_attention(query.flatten(0, 2), kv, scale, self.zones, self.parts, self.padding)
        return attended.view(len(query), 1, -1)

    def _add_zone(self, pages: slice, readers: dict[Segment, list[int]]) -> None:
        count, width = pages.stop - pages.start, max(map(len, readers.values()))
        if not count:  # every prompt is a single token
            return
        first = sum(map(len, self._places))
        table, filled = [[0] * width] * count, [0] * count
        for segment, rows in readers.items():
            padded = rows + [0] * (width - len(rows))
            for ordinal, page in enumerate(segment.pages):
                index = page - pages.start
                table[index], filled[index] = padded, segment.length - ordinal * self.pool.page
                for part, row in enumerate(rows, first + index * width):
                    self._parts[row].append(part)
        heads, kv_heads = self._heads.size, len(self._heads)
        queries = np.array(table)[:, None, :, None] * heads + self._heads  # [page, KV head, reader, head]
        places = first * heads + np.arange(queries.size).reshape(queries.shape)
        self._places.append(places.swapaxes(1, 2).reshape(count * width, heads))
        mask = self._mask(np.repeat(filled, kv_heads), self.pool.page)[:, None].to(self.pool.kv.dtype)
        self.zones.append(Zone(pages, self._tensor(queries.reshape(count * kv_heads, -1)), mask))

    def _mask(self, counts: np.ndarray, width: int) -> Tensor:
        return self._tensor(np.where(np.arange(width) < counts[:, None], np.float32(0), np.float32("-inf")))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array))
