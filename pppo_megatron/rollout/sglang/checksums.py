"""The SHA-256 that each of a server's ranks should report for each of its parameters.

SGLang stacks several saved tensors into one parameter and splits it between tensor-parallel ranks.
"""

import hashlib
import itertools
import math
import re
import zlib
from collections import Counter, deque
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

STACKED = {"q": ("qkv", 0), "k": ("qkv", 1), "v": ("qkv", 2), "gate": ("gate_up", 0), "up": ("gate_up", 1)}
VOCABULARY_PADDING = 64
PART_BYTES = 256 * 2**20
"""About how much each of a server's ranks hashes at a sync that checks a part. It hashes on one thread."""
MOST_PARTS = 32
"""So every parameter is checked at least once in this many syncs."""
BACKLOG_BYTES = 2**30
"""How much a trainer rank may have copied and not yet hashed."""
Checksums = dict[str, list[str]]
"""For each parameter, one digest a tensor-parallel rank."""


def locate(name: str) -> tuple[str, int]:
    """The parameter that holds a saved tensor, and the tensor's place in it."""
    if match := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
        if match[3] == "down":
            return f"{match[1]}.w2_weight", int(match[2])
        return f"{match[1]}.w13_weight", 2 * int(match[2]) + STACKED[match[3]][1]
    if match := re.fullmatch(r"(.*)\.(q|k|v|gate|up)_proj\.(\w+)", name):
        stack, place = STACKED[match[2]]
        return f"{match[1]}.{stack}_proj.{match[3]}", place
    return name, 0


def shards(name: str, tensor: Tensor, ranks: int, kv_heads: int) -> list[Tensor]:
    """The part of a saved tensor that each of a server's ranks holds."""
    module = name.rpartition(".")[0].rpartition(".")[2]
    if module in ("embed_tokens", "lm_head"):
        rows = _round_up(len(tensor), VOCABULARY_PADDING)
        if rows % ranks:
            rows = _round_up(len(tensor), VOCABULARY_PADDING * ranks)
        if rows > len(tensor):
            tensor = torch.nn.functional.pad(tensor, (0, 0, 0, rows - len(tensor)))
        return list(tensor.chunk(ranks))
    if module in ("k_proj", "v_proj") and ranks > kv_heads:
        return [head for head in tensor.chunk(kv_heads) for _ in range(ranks // kv_heads)]
    if module.removesuffix("_proj") in STACKED and module != "gate":  # `gate` alone is the experts' router
        return list(tensor.chunk(ranks))
    if module in ("o_proj", "down_proj") and tensor.ndim == 2:
        return list(tensor.chunk(ranks, dim=1))
    return [tensor] * ranks


def _round_up(count: int, unit: int) -> int:
    return math.ceil(count / unit) * unit


class Hasher:
    """Hashes a stream of tensors on a thread of its own, while the caller goes on sending them.

    Every trainer rank sees the whole stream, so each hashes the parameters of one of `shares`, by their names.
    """

    def __init__(
        self, server_ranks: int, kv_heads: int, share: int, shares: int, only: Collection[str] | None = None
    ) -> None:
        self.server_ranks = server_ranks
        self.kv_heads = kv_heads
        self.share = share
        self.shares = shares
        self.only = only
        """The parameters to hash, or None for all."""
        self.sizes: Counter[str] = Counter()
        """The bytes that the stream held for each parameter, hashed or not."""
        self._hashes: dict[str, list[Any]] = {}
        self._next_place: Counter[str] = Counter()
        self._too_early: dict[tuple[str, int], list[Tensor]] = {}
        self._thread = ThreadPoolExecutor(1)
        self._backlog: deque[tuple[Future, int]] = deque()
        self._backlog_bytes = 0

    def add(self, name: str, tensor: Tensor) -> None:
        parameter, _ = locate(name)
        self.sizes[parameter] += tensor.nbytes
        is_mine = zlib.crc32(parameter.encode()) % self.shares == self.share
        if not is_mine or (self.only is not None and parameter not in self.only):
            return
        self._wait_for_backlog(BACKLOG_BYTES)
        self._backlog.append((self._thread.submit(self._hash, name, tensor.cpu()), tensor.nbytes))
        self._backlog_bytes += tensor.nbytes

    def result(self) -> Checksums:
        self._wait_for_backlog(-1)
        self._thread.shutdown()
        return {name: [digest.hexdigest() for digest in hashes] for name, hashes in self._hashes.items()}

    def _wait_for_backlog(self, limit: int) -> None:
        while self._backlog and self._backlog_bytes > limit:
            hashing, size = self._backlog.popleft()
            hashing.result()
            self._backlog_bytes -= size

    def _hash(self, name: str, tensor: Tensor) -> None:
        """A stacked parameter's tensors may come in any order, and are hashed in the order of their places."""
        parameter, place = locate(name)
        if parameter not in self._hashes:
            self._hashes[parameter] = [hashlib.sha256() for _ in range(self.server_ranks)]
        self._too_early[parameter, place] = shards(name, tensor, self.server_ranks, self.kv_heads)
        while parts := self._too_early.pop((parameter, self._next_place[parameter]), None):
            self._next_place[parameter] += 1
            for digest, part in zip(self._hashes[parameter], parts, strict=True):
                digest.update(part.contiguous().view(torch.uint8).numpy())


class Rotation:
    """Which parameters each sync checks, once a sync has checked them all: a different part each time."""

    def __init__(self, sizes: dict[str, int], server_ranks: int) -> None:
        self.sizes = sizes
        """Each parameter's bytes."""
        count = min(MOST_PARTS, math.ceil(sum(sizes.values()) / server_ranks / PART_BYTES), len(sizes))
        largest_first = sorted(sizes, key=lambda name: (-sizes[name], name))
        parts = [set(largest_first[start::count]) for start in range(count)]
        self._turns = itertools.cycle(parts if count > 1 else [None])

    def next_part(self) -> set[str] | None:
        """None stands for everything, where the model is so small that it has one part."""
        return next(self._turns)

    def changed(self, sizes: dict[str, int]) -> list[str]:
        """The parameters for which a later stream held more or fewer bytes."""
        return sorted(name for name in sizes.keys() | self.sizes if sizes.get(name) != self.sizes.get(name))


def mismatches(expected: Checksums, reported: list[dict[str, str]]) -> list[str]:
    """Parameters that differ, that the server lacks, or that it has and was never sent."""
    held = {name for name in reported[0] if name.endswith(("weight", "bias"))}  # not its buffers
    wrong = []
    for name in sorted(held | set(expected)):
        if expected.get(name) != [rank.get(name) for rank in reported]:
            wrong.append(name)
    return wrong
