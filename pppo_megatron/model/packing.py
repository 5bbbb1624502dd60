"""Rows laid end to end in micro-batches, with no padding between them."""

import heapq
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np
import torch
from megatron.core.packed_seq_params import PackedSeqParams
from torch import Tensor

from pppo_megatron.types import Row


@dataclass
class Boundaries(PackedSeqParams):
    lengths: list[int] = field(default_factory=list)
    """On the host too, so that reading them never waits for the device."""


@dataclass(frozen=True)
class Pack:
    ids: Tensor
    """[1, tokens]"""
    boundaries: Boundaries
    positions: Tensor
    """Where in `ids` each target is predicted."""
    targets: Tensor
    terms: dict[str, Tensor]


def row_length(row: Row) -> int:
    """The last token is only a target."""
    return len(row.prompt) + len(row.tokens) - 1


def balance(lengths: list[int], budget: int, ranks: int) -> list[list[list[int]]]:
    """For each rank, micro-batches of row numbers, with near-equal token counts.

    All ranks get equally many, some perhaps empty, because every rank must join every collective. Only a row
    that is itself over the budget makes a micro-batch exceed it.
    """
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    each = max(1, -(-sum(min(length, budget) for length in lengths) // (budget * ranks)))
    while True:
        batches: list[list[int]] = [[] for _ in range(each * ranks)]
        loads = [(0, batch) for batch in range(len(batches))]
        for row in order:  # longest first, each into the lightest
            load, batch = loads[0]
            if load and load + lengths[row] > budget:
                break
            batches[batch].append(row)
            heapq.heapreplace(loads, (load + lengths[row], batch))
        else:
            heaviest_first = [batches[batch] for _, batch in sorted(loads, reverse=True)]
            return [heaviest_first[rank::ranks] for rank in range(ranks)]
        each += 1 + each // 16


def pack(rows: list[Row], multiple: int, device: torch.device) -> Pack:
    """A filler sequence rounds the length up to `multiple`, and is all there is when `rows` is empty."""
    ids: list[int] = []
    positions: list[int] = []
    for row in rows:
        ids += row.prompt + row.tokens[:-1]
        positions += range(len(ids) - len(row.tokens), len(ids))
    filler = -len(ids) % multiple if ids else multiple
    lengths = [row_length(row) for row in rows] + [filler] * bool(filler)

    def tensor(values: object, dtype: type) -> Tensor:
        host = torch.from_numpy(
            np.asarray(values, dtype)
        )  # a copy from unpinned memory may wait for the device
        return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host

    starts, longest = tensor([0, *accumulate(lengths)], np.int32), max(lengths)
    boundaries = Boundaries(
        "thd",
        cu_seqlens_q=starts,
        cu_seqlens_kv=starts,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
        lengths=lengths,
    )
    terms = {
        name: tensor(
            np.concatenate([np.broadcast_to(row.terms[name], len(row.tokens)) for row in rows]), np.float32
        )
        for name in (rows[0].terms if rows else ())
    }
    targets = tensor([token for row in rows for token in row.tokens], np.int64)
    return Pack(
        tensor([ids + [0] * filler], np.int64), boundaries, tensor(positions, np.int64), targets, terms
    )
