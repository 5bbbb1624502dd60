"""What the model's attention layers do in a prefill and in a decode step."""

from collections import defaultdict

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pppo_megatron.kernels.paged_attention import Zone, paged_attention
from pppo_megatron.rollout.embedded.pool import PagePool, Segment


class Prefill:
    """Plain causal attention over one sequence, which keeps the KV."""

    def __init__(self) -> None:
        self.layers: list[Tensor] = []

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

    def __init__(self, pool: PagePool, prefixes: list[Segment], own: list[Segment]) -> None:
        self.pool = pool
        readers: dict[Segment, list[int]] = defaultdict(list)
        for row, prefix in enumerate(prefixes):
            readers[prefix].append(row)
        self.zones: list[Zone] = []
        self._parts: list[list[int]] = [[] for _ in own]
        self._add_zone(pool.zone(shared=False), {segment: [row] for row, segment in enumerate(own)})
        self._add_zone(pool.zone(shared=True), readers)

        counts = np.array([len(parts) for parts in self._parts])
        most = counts.max()
        # Padding repeats a real part: a page that nobody reads may hold NaN.
        self.parts = self._tensor(
            np.array([parts + parts[:1] * (most - len(parts)) for parts in self._parts])
        )
        self.padding = self._mask(counts, most)[..., None]
        self.write_page = self._tensor(np.array([segment.pages[-1] for segment in own]))
        self.write_slot = self._tensor(np.array([(segment.length - 1) % pool.page for segment in own]))

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        kv = self.pool.kv[layer]
        kv[0, self.write_page, :, self.write_slot] = key[:, :, 0]
        kv[1, self.write_page, :, self.write_slot] = value[:, :, 0]
        return paged_attention(query[:, :, 0] * scale, kv, self.zones, self.parts, self.padding)[:, None]

    def _add_zone(self, pages: slice, readers: dict[Segment, list[int]]) -> None:
        count, width = pages.stop - pages.start, max(map(len, readers.values()))
        if not count:  # every prompt is a single token
            return
        first = sum(zone.readers.numel() for zone in self.zones)
        table, filled = [[0] * width] * count, [0] * count
        for segment, rows in readers.items():
            padded = rows + [0] * (width - len(rows))
            for ordinal, page in enumerate(segment.pages):
                index = page - pages.start
                table[index], filled[index] = padded, segment.length - ordinal * self.pool.page
                for place, row in enumerate(rows, first + index * width):
                    self._parts[row].append(place)
        mask = self._mask(np.array(filled), self.pool.page)[:, None, None]
        self.zones.append(Zone(pages, self._tensor(np.array(table)), mask))

    def _mask(self, counts: np.ndarray, width: int) -> Tensor:
        return self._tensor(np.where(np.arange(width) < counts[:, None], np.float32(0), np.float32("-inf")))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.pool.kv.device, non_blocking=True)
