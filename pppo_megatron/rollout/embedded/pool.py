"""A fixed budget of KV pages."""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(eq=False)
class Segment:
    """The KV of a run of tokens: a prefix that several rows share, or one row's own tokens."""

    shared: bool
    reserved: int
    """The most pages it will ever hold."""
    pages: list[int] = field(default_factory=list)
    length: int = 0
    users: int = 1


class PagePool:
    """Own pages grow from the bottom and shared pages from the top, and neither zone has holes.

    Attention can therefore treat a zone as one batch of pages, with no gather and no copy. Room is reserved
    when a segment is opened, so a running row never finds the pool full.
    """

    def __init__(self, kv: Tensor) -> None:
        self.kv = kv
        """[layers, key or value, pages, KV heads, tokens a page, head size]"""
        self.size, self.page = kv.shape[2], kv.shape[4]
        self.free = self.size
        self._holders: dict[bool, list[Segment]] = {False: [], True: []}

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page)

    def zone(self, shared: bool) -> slice:
        count = len(self._holders[shared])
        return slice(self.size - count, self.size) if shared else slice(0, count)

    def open(self, reserved: int, shared: bool = False) -> Segment:
        assert reserved <= self.free
        self.free -= reserved
        return Segment(shared, reserved)

    def extend(self, segments: list[Segment]) -> None:
        """Make room for one more token in each."""
        fresh = [self._add_page(segment) for segment in segments if segment.length % self.page == 0]
        if fresh:  # a masked slot gets weight 0, but 0 × a stray NaN is NaN
            self.kv[:, :, fresh] = 0
        for segment in segments:
            segment.length += 1

    def store(self, kv: Tensor) -> Segment:
        """A new shared segment from [layers, 2, KV heads, tokens, head size]."""
        tokens = kv.shape[3]
        segment = self.open(self.pages_for(tokens), shared=True)
        segment.length = tokens
        pages = [self._add_page(segment) for _ in range(segment.reserved)]
        padded = F.pad(kv, (0, 0, 0, -tokens % self.page))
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
        """A token's number: where its first KV head lies, when a layer's keys are seen as [cells, head size]."""
        return page * (self.kv.shape[3] * self.page) + offset

    def last_slots(self, segments: list[Segment]) -> list[int]:
        return [self.slot(segment.pages[-1], (segment.length - 1) % self.page) for segment in segments]

    def cells(self, slots: Tensor) -> Tensor:
        """Those of all these tokens' KV heads."""
        return (slots[:, None] + self.page * torch.arange(self.kv.shape[3], device=slots.device)).flatten()

    def write(self, layer: int, cells: Tensor, key: Tensor, value: Tensor) -> None:
        self.kv[layer].flatten(1, 3).index_copy_(1, cells, torch.stack([key, value]).flatten(1, 3))

    def by_slot(self, layer: int) -> tuple[Tensor, Tensor]:
        """Views of the keys and the values as [slots, KV heads, head size]."""
        heads, size = self.kv.shape[3], self.kv.shape[5]
        shape, strides = (self.slot(self.size - 1, self.page), heads, size), (size, self.page * size, 1)
        return self.kv[layer, 0].as_strided(shape, strides), self.kv[layer, 1].as_strided(shape, strides)

    def drop(self, segment: Segment) -> None:
        """One user is done. After the last, each page's hole is filled with its zone's outermost page."""
        segment.users -= 1
        if segment.users:
            return
        self.free += segment.reserved
        holders = self._holders[segment.shared]
        for hole in sorted(segment.pages, reverse=not segment.shared):
            moved = holders.pop()
            outermost = self._flip(len(holders), segment.shared)
            if hole != outermost:
                self.kv[:, :, hole] = self.kv[:, :, outermost]
                moved.pages[moved.pages.index(outermost)] = hole
                holders[self._flip(hole, segment.shared)] = moved

    def _add_page(self, segment: Segment) -> int:
        holders = self._holders[segment.shared]
        segment.pages.append(self._flip(len(holders), segment.shared))
        holders.append(segment)
        return segment.pages[-1]

    def _flip(self, index: int, shared: bool) -> int:
        """Between a page's number and its place in its zone, either way."""
        return self.size - 1 - index if shared else index
