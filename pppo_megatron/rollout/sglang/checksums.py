"""The SHA-256 that each of a server's ranks should report for each of its parameters.

SGLang stacks several saved tensors into one parameter and splits it between tensor-parallel ranks.
"""

import hashlib
import re
import zlib
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

STACKED = {"q": ("qkv", 0), "k": ("qkv", 1), "v": ("qkv", 2), "gate": ("gate_up", 0), "up": ("gate_up", 1)}
VOCABULARY_PADDING = 64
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
    module = name.rpartition(".")[0].rpartition(".")[2]
    if module in ("embed_tokens", "lm_head"):
        unit = VOCABULARY_PADDING
        unit *= ranks if (len(tensor) + -len(tensor) % unit) % ranks else 1
        if missing := -len(tensor) % unit:
            tensor = torch.nn.functional.pad(tensor, (0, 0, 0, missing))
        return list(tensor.chunk(ranks))
    if module in ("k_proj", "v_proj") and ranks > kv_heads:
        return [head for head in tensor.chunk(kv_heads) for _ in range(ranks // kv_heads)]
    if module.removesuffix("_proj") in STACKED and module != "gate":  # `gate` alone is the experts' router
        return list(tensor.chunk(ranks))
    if module in ("o_proj", "down_proj") and tensor.ndim == 2:
        return list(tensor.chunk(ranks, dim=1))
    return [tensor] * ranks


class Hasher:
    """Hashes a stream of tensors. Every trainer rank sees the whole stream, so each takes a share."""

    def __init__(self, server_ranks: int, kv_heads: int, share: int, shares: int) -> None:
        self.ranks, self.kv_heads, self.share, self.shares = server_ranks, kv_heads, share, shares
        self.hashes: dict[str, list[Any]] = defaultdict(lambda: [hashlib.sha256() for _ in range(self.ranks)])
        self.next: dict[str, int] = defaultdict(int)
        self.early: dict[tuple[str, int], list[Tensor]] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        parameter, place = locate(name)
        if zlib.crc32(parameter.encode()) % self.shares != self.share:
            return
        hashes = self.hashes[parameter]
        self.early[parameter, place] = shards(name, tensor.cpu(), self.ranks, self.kv_heads)
        while parts := self.early.pop((parameter, self.next[parameter]), None):
            self.next[parameter] += 1
            for digest, part in zip(hashes, parts, strict=True):
                digest.update(part.contiguous().view(torch.uint8).numpy())

    def result(self) -> Checksums:
        return {name: [digest.hexdigest() for digest in hashes] for name, hashes in self.hashes.items()}


def mismatches(expected: Checksums, reported: list[dict[str, str]]) -> list[str]:
    """Parameters that differ, that the server lacks, or that it has and was never sent."""
    held = {name for name in reported[0] if name.endswith(("weight", "bias"))}  # not its buffers
    return sorted(n for n in held | set(expected) if expected.get(n) != [rank.get(n) for rank in reported])
