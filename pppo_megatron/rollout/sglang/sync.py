"""A weight sync: send every tensor, check by checksums that the servers hold them, and only then let them serve.

SGLang reports success for a tensor that it ignores, and one stale tensor hides under the noise of bfloat16.
Hashing everything would take a tenth of a step or more. So everything is checked at a server's first sync, and
after that a rotating part.
"""

import asyncio
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from pppo_megatron.errors import RunError
from pppo_megatron.rollout.engine import NamedTensors
from pppo_megatron.rollout.sglang import routes
from pppo_megatron.rollout.sglang.checksums import Checksums, Hasher, Rotation, mismatches
from pppo_megatron.rollout.sglang.server import Server

Reported = list[dict[str, str]]
"""For each of a server's ranks, the digest of each parameter."""


class WeightSync:
    """Every rank holds one, and `load` is a collective."""

    def __init__(self, route: routes.Route, dtype: torch.dtype, kv_heads: int) -> None:
        self.route = route
        self.fleet = route.fleet
        self.background = route.background
        self.world = route.world
        self.dtype = dtype
        self.server_ranks = self.fleet.settings.tensor_parallel
        self.kv_heads = kv_heads
        self.rotation: Rotation | None = None

    def load(self, tensors: NamedTensors, version: str) -> None:
        fleet = self.fleet
        self.route.begin()
        part = self._part_to_check()
        hasher = Hasher(self.server_ranks, self.kv_heads, self.world.rank, self.world.size, part)
        for bucket in routes.buckets(tensors, self.dtype, fleet.settings.bucket_megabytes * 2**20):
            for name, tensor in bucket.items():
                hasher.add(name, tensor)
            self.route.send(bucket)

        # The servers hash while the trainer's ranks finish doing so.
        reports: dict[Server, Reported] = {}

        async def report(server: Server) -> None:
            reports[server] = await self._finish(server, part)

        reporting = self.background.start(fleet.each(report))
        expected: Checksums = {}
        for share in self.world.gather(hasher.result()):
            expected |= share
        reporting.result()

        if part is None:
            self.rotation = Rotation(hasher.sizes, self.server_ranks)
        elif self.rotation and (changed := self.rotation.changed(hasher.sizes)):
            raise RunError(
                f"a weight sync sent other tensors than the first did, for {len(changed)} parameter(s): "
                + ", ".join(changed[:5])
            )
        self.background.run(
            fleet.each(lambda server: self._accept(server, expected, reports[server], part, version))
        )
        if isinstance(self.route, routes.Disk):
            fleet.reload = partial(self._reload, self.route.folder, version)

    def _part_to_check(self) -> set[str] | None:
        """None stands for everything."""
        any_is_new = any(server.checked_start != server.starts for server in self.fleet.up)
        if self.world.broadcast(any_is_new) or self.rotation is None:
            return None
        return self.rotation.next_part()

    async def _finish(self, server: Server, part: Collection[str] | None) -> Reported:
        await self.route.finish(server)
        seconds = self.fleet.settings.start_seconds
        names = None if part is None else sorted(part)
        reply = await self.fleet.call(server, "weights_checker", seconds, action="raw_checksum", names=names)
        return [rank["checksums"] for rank in reply["ranks"]]

    async def _accept(
        self, server: Server, expected: Checksums, reported: Reported, part: set[str] | None, version: str
    ) -> None:
        if wrong := mismatches(expected, reported):
            raise RunError(
                f"after a weight sync, {len(wrong)} parameter(s) of {server} are not the trainer's: "
                + ", ".join(wrong[:5])
            )
        if part is None:
            server.checked_start = server.starts
        await self.fleet.flush(server)
        await self.fleet.call(server, "update_weight_version", new_version=version)
        server.version = version

    async def _reload(self, folder: Path, version: str, server: Server) -> None:
        """Give a server that restarted in mid-step the weights on disk, and check all of them against those files."""
        expected, reported = await asyncio.gather(
            asyncio.to_thread(self._hash_files, folder), self._finish(server, None)
        )
        await self._accept(server, expected, reported, None, version)

    def _hash_files(self, folder: Path) -> Checksums:
        hasher = Hasher(self.server_ranks, self.kv_heads, share=0, shares=1)
        for path in folder.glob("*.safetensors"):
            for name, tensor in load_file(path).items():
                hasher.add(name, tensor)
        return hasher.result()
