"""A fixed budget of KV pages."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pppo_megatron.kernels.fp8_kv import FP8, to_fp8


@dataclass(eq=False)
class Segment:
    """The KV of a run of tokens: a prefix that several rows share, or one row's own tokens."""

    shared: bool
    pages: list[int] = field(default_factory=list)
    length: int = 0
    """How many tokens it holds. Rejected drafts may leave room after them, even a whole page."""
    users: int = 1


class PagePool:
    """Rows' own pages are packed at the bottom of the pool, and shared pages at the top, with no holes.

    Attention on a CPU can therefore treat each kind as one batch of pages, with no gather and no copy.

    Args:
        kv: [layers, key or value, pages, KV heads, tokens a page, head size]. The last page is spare: it takes
            the writes of the rows that pad a CUDA graph's batch.
        scales: for FP8 KV, [layers, key or value]. If `kv` is of bytes they hold FP8 numbers. Otherwise the
            numbers are only rounded to FP8, as a CPU has no fast way to read it.
    """

    def __init__(self, kv: Tensor, scales: Tensor | None = None) -> None:
        self.kv = kv
        self.scales = scales
        self.size = kv.shape[2] - 1
        self.page = kv.shape[4]
        self.spare_slot = self.slot(self.size, 0)
        # The segment that holds each page, from the pool's edge inwards: of own pages, and of shared ones.
        self._holders: dict[bool, list[Segment]] = {False: [], True: []}

    @property
    def free(self) -> int:
        """How many pages no segment holds."""
        return self.size - len(self._holders[False]) - len(self._holders[True])

    def pages_for(self, tokens: int) -> int:
        return math.ceil(tokens / self.page)

    def pages_in_use(self, shared: bool) -> slice:
        """All the shared segments' pages, or all the rows' own."""
        count = len(self._holders[shared])
        return slice(self.size - count, self.size) if shared else slice(0, count)

    def shortfall(self, segments: list[Segment], tokens: int) -> int:
        """How many more pages the segments need, to take `tokens` more each."""
        return sum(max(0, self.pages_for(s.length + tokens) - len(s.pages)) for s in segments)

    def extend(self, segments: list[Segment], tokens: int) -> None:
        """Lengthen each segment by `tokens`, whose KV the next pass writes."""
        fresh = []
        for segment in segments:
            segment.length += tokens
            while segment.length > len(segment.pages) * self.page:
                fresh.append(self._add_page(segment))
        # A CPU reads whole pages, and gives an empty slot a weight of 0. But 0 × a stray NaN is NaN.
        if fresh and not self.kv.is_cuda:
            self.kv[:, :, fresh] = 0

    def encode(self, layer: int, kv: Tensor) -> Tensor:
        """One layer's [key or value, ...] as the pool holds them."""
        if self.scales is None:
            return kv
        scales = self.scales[layer].view(2, *[1] * (kv.ndim - 1))
        rounded = to_fp8(kv, scales)
        if self.kv.dtype == torch.uint8:
            return rounded.view(torch.uint8)
        return (rounded.float() * scales).to(self.kv.dtype)

    def store(self, kv: Tensor, shared: bool) -> Segment:
        """A new segment from encoded [layers, key or value, KV heads, tokens, head size]."""
        tokens = kv.shape[3]
        segment = Segment(shared, length=tokens)
        pages = [self._add_page(segment) for _ in range(self.pages_for(tokens))]
        padded = F.pad(kv, (0, 0, 0, len(pages) * self.page - tokens))
        self.kv[:, :, pages] = padded.unflatten(3, (len(pages), self.page)).transpose(2, 3)
        return segment

    def read(self, segments: list[Segment], tokens: int) -> Tensor:
        """The first `tokens` of these segments laid end to end, in the form that `store` takes."""
        parts = []
        for segment in segments:
            count = min(tokens, segment.length)
            pages = self.kv[:, :, segment.pages[: self.pages_for(count)]]
            parts.append(pages.transpose(2, 3).flatten(3, 4)[:, :, :, :count])
            tokens -= count
        return torch.cat(parts, 3)

    def slot(self, page: Any, offset: Any) -> Any:
        """A token's slot: the index of its first KV head, with a layer's keys seen as [vectors, head size]."""
        return page * (self.kv.shape[3] * self.page) + offset

    def newest_slots(self, segments: list[Segment], tokens: int) -> list[int]:
        """The slots of each segment's last `tokens` tokens, one segment after another."""
        page = self.page
        stride = self.slot(1, 0)
        slots = []
        for segment in segments:
            for place in range(segment.length - tokens, segment.length):
                slots.append(segment.pages[place // page] * stride + place % page)
        return slots

    def head_indices(self, slots: Tensor) -> Tensor:
        """The flat KV index of each head of each token in `slots`."""
        heads = torch.arange(self.kv.shape[3], device=slots.device)
        return (slots[:, None] + self.page * heads).flatten()

    def write(self, layer: int, head_indices: Tensor, kv: Tensor) -> None:
        """Store a pass's new KV: [key or value, tokens, KV heads, head size]."""
        vectors = self.encode(layer, kv).flatten(1, 2)
        self.kv[layer].flatten(1, 3).index_copy_(1, head_indices, vectors)

    def by_slot(self, layer: int) -> tuple[Tensor, Tensor]:
        """Views of a layer's keys and its values as [slots, KV heads, head size]."""
        heads = self.kv.shape[3]
        size = self.kv.shape[5]
        shape = (self.spare_slot + self.page, heads, size)
        strides = (size, self.page * size, 1)
        keys, values = self.kv[layer].view(FP8) if self.kv.dtype == torch.uint8 else self.kv[layer]
        return keys.as_strided(shape, strides), values.as_strided(shape, strides)

    def drop(self, segment: Segment) -> None:
        """One user is done with the segment. After the last, other segments' pages move into its holes."""
        segment.users -= 1
        if segment.users:
            return
        holders = self._holders[segment.shared]
        for hole in sorted(segment.pages, reverse=not segment.shared):
            moved = holders.pop()
            innermost = self._from_edge(len(holders), segment.shared)
            if hole != innermost:
                self.kv[:, :, hole] = self.kv[:, :, innermost]
                moved.pages[moved.pages.index(innermost)] = hole
                holders[self._from_edge(hole, segment.shared)] = moved

    def _add_page(self, segment: Segment) -> int:
        assert self.free
        holders = self._holders[segment.shared]
        segment.pages.append(self._from_edge(len(holders), segment.shared))
        holders.append(segment)
        return segment.pages[-1]

    def _from_edge(self, index: int, shared: bool) -> int:
        """Converts a page's number to its distance from the edge where its kind begins, and back."""
        return self.size - 1 - index if shared else index
