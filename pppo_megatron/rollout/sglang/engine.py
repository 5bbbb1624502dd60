"""The engine protocol on a fleet of SGLang servers, which the leading rank drives."""

import asyncio
import gc
import os
import resource
import socket
from collections.abc import Awaitable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from pathlib import Path

import torch

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rollout.engine import STOCK, Decoding, NamedTensors, Request, Sample, check_request
from pppo_megatron.rollout.sglang import node, roster, routes
from pppo_megatron.rollout.sglang.background import Background
from pppo_megatron.rollout.sglang.checksums import Checksums, Hasher, mismatches
from pppo_megatron.rollout.sglang.fleet import Fleet
from pppo_megatron.rollout.sglang.model_config import server_config
from pppo_megatron.rollout.sglang.plan import (
    Plan,
    find_python,
    is_loopback,
    leader_host,
    server_flags,
    write_model_folder,
)
from pppo_megatron.rollout.sglang.scheduler import Scheduler
from pppo_megatron.rollout.sglang.server import Server
from pppo_megatron.rollout.sglang.settings import SglangSettings
from pppo_megatron.world import World


class SglangEngine:
    """Build it and put it to sleep before the trainer loads: it sets NCCL's variables, and colocated servers
    size their cache by the memory that is free when they start."""

    def __init__(
        self,
        settings: SglangSettings,
        model_dir: Path,
        dtype: torch.dtype,
        end_ids: list[int],
        context: int,
        world: World,
        work_dir: Path,
        decoding: Decoding = STOCK,
    ) -> None:
        self.decoding = decoding
        self.levers: list[str] = []
        self.settings, self.dtype, self.context, self.world = settings, dtype, context, world
        self.config = server_config(model_dir)
        self.cuda = world.device.type == "cuda"
        self.shares_gpus = self.cuda and settings.colocated
        self.unanswered, self.loaded, self.closed = 0, False, False
        self.homes: dict[Sample, Server] = {}
        host = leader_host(settings, world)
        prepare_process(settings, host, self.cuda)
        self.background = Background()
        self.fleet = Fleet(settings, str(dtype).removeprefix("torch."), context)
        self.scheduler = Scheduler(self.fleet, end_ids)
        parts, work_dir = (self.fleet, self.background, world), work_dir.absolute()
        self.route: routes.Route = {
            "shared": routes.Shared(*parts),
            "broadcast": routes.Broadcast(*parts, host),
            "disk": routes.Disk(*parts, work_dir / "sglang" / "weights"),
        }[settings.route]
        try:
            self.starting = self._start(host, end_ids, work_dir)
        except BaseException:
            self.close()
            raise

    def share(self, count: int) -> range:
        return range(count if self.world.leads else 0)

    def submit(self, request: Request) -> None:
        check_request(request, self.config["vocab_size"], self.context)
        self.unanswered += request.n
        home = self.homes[request.parent] if request.parent else None
        self.background.loop.call_soon_threadsafe(self.scheduler.submit, request, home)

    def poll(self) -> list[Sample]:
        samples: list[Sample] = []
        results = self.scheduler.results
        while self.unanswered and not (samples and results.empty()):
            if isinstance(result := results.get(), Exception):
                raise result
            sample, server = result
            if sample.request.keep:
                self.homes[sample] = server
            samples.append(sample)
            self.unanswered -= 1
        return samples

    def release(self, sample: Sample) -> None:
        del self.homes[sample]

    def take_metrics(self) -> dict[str, float]:
        return self.background.run(self.scheduler.take_metrics()) if self.world.leads else {}

    def sleep(self) -> None:
        if self.loaded or self.shares_gpus:  # otherwise the trainer may load while the servers start
            self._await_start()
            self.background.run(self._sleep())
        self.world.barrier()

    def load_weights(self, tensors: NamedTensors, version: int) -> None:
        self._await_start()
        self._wait_for_trainer_memory()
        self.background.run(self._prepare_load())
        self.route.begin()
        kv_heads = self.config.get("num_key_value_heads") or self.config["num_attention_heads"]
        hasher = Hasher(self.settings.tensor_parallel, kv_heads, self.world.rank, self.world.size)
        for bucket in routes.buckets(tensors, self.dtype, self.settings.bucket_megabytes * 2**20):
            self.route.send(bucket)
            for name, tensor in bucket.items():
                hasher.add(name, tensor)
        expected = {
            name: sums for share in self.world.gather(hasher.result()) for name, sums in share.items()
        }
        commit = partial(self._commit, expected, str(version))
        self.background.run(self.fleet.each(commit))
        if self.world.leads and not self.fleet.up:
            raise self.fleet.lost()
        self.loaded = True
        self.fleet.reload = commit if self.settings.route == "disk" else None
        self.world.barrier()

    def wake(self) -> None:
        self._wait_for_trainer_memory()
        self.background.run(self._wake())
        self.world.barrier()  # after the last step, a node would otherwise end its servers while they wake

    def close(self) -> None:
        if not self.closed:
            self.closed, self.fleet.on_change = True, lambda: None
            self.background.cancel_all()
            self.route.close()
            self.background.run(self.fleet.close())
            self.background.close()

    def _start(self, host: str, end_ids: list[int], work_dir: Path) -> list[Future]:
        """Begin to bring up the fleet and, on a node's first rank, that node's servers."""
        settings, world = self.settings, self.world
        if settings.urls:
            return (
                [self.background.start(self._open(roster.attached_servers(settings.urls)))]
                if world.leads
                else []
            )
        python = find_python(settings, self.cuda)
        placement = [] if settings.nodes else node.node_gpus(settings, self.cuda, world.local_size)
        starting, plan = [], None
        if world.leads:
            model = write_model_folder(work_dir / "sglang" / "model", self.config, end_ids)
            flags = server_flags(settings, model, self.fleet.dtype, self.context, self.cuda)
            listener = socket.create_server((host, 0))
            plan = Plan(
                settings=settings, python=python, flags=flags, cuda=self.cuda, leader=listener.getsockname()
            )
            nodes = settings.nodes or world.size // world.local_size
            starting.append(
                self.background.start(self._open(roster.offered_servers(plan, listener, nodes, work_dir)))
            )
        if (plan := world.broadcast(plan)) and placement and world.local_rank == 0:
            starting.append(self.background.start(node.supervise(plan, placement, world.rank)))
        return starting

    async def _open(self, servers: Awaitable[list[Server]]) -> None:
        await self.fleet.open(await servers)
        self.watchers = [asyncio.create_task(self.scheduler.watch(server)) for server in self.fleet.servers]

    def _await_start(self) -> None:
        """Every rank but the leader then waits at a barrier. A node's supervisor ends only if it fails."""
        for done in wait(self.starting, None if self.world.leads else 0, FIRST_COMPLETED).done:
            done.result()

    def _wait_for_trainer_memory(self) -> None:
        if self.shares_gpus:
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()
        self.world.barrier()

    async def _sleep(self) -> None:
        self.fleet.may_start = False
        await self.fleet.settle()
        self.fleet.reload = None
        for server in self.fleet.servers:
            server.version = None  # until the next sync, as released weights are gone
        await self.fleet.each(self.fleet.flush)
        if self.settings.colocated:
            await self.fleet.post("release_memory_occupation")
        await self.fleet.settle()

    async def _prepare_load(self) -> None:
        """The weights' memory comes back now, and the cache's only once the trainer has made room."""
        fleet = self.fleet
        if self.settings.colocated:
            await fleet.post("resume_memory_occupation", tags=["weights"])
        else:
            await fleet.each(fleet.flush)  # finds those that died during training
        if not (self.shares_gpus and fleet.up):  # started beside the trainer, a server gets a small cache
            await fleet.revive()
        await fleet.settle()

    async def _commit(self, expected: Checksums, version: str, server: Server) -> None:
        await self.route.finish(server)
        reply = await self.fleet.call(
            server, "weights_checker", self.settings.start_seconds, action="raw_checksum"
        )
        if wrong := mismatches(expected, [rank["checksums"] for rank in reply["ranks"]]):
            raise RunError(
                f"after a weight sync, {len(wrong)} parameter(s) of {server} are not the trainer's: "
                + ", ".join(wrong[:5])
            )
        await self.fleet.flush(server)
        await self.fleet.call(server, "update_weight_version", new_version=version)
        server.version = version

    async def _wake(self) -> None:
        if self.settings.colocated:
            await self.fleet.post("resume_memory_occupation")
        await self.fleet.revive()
        self.fleet.may_start = True


def prepare_process(settings: SglangSettings, host: str, cuda: bool) -> None:
    gc.freeze()  # each reply's log-probs are thousands of lists, which set off scans of all that is imported
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each request in flight holds a socket
    if settings.route == "broadcast":
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # as SGLang sets it: the two ends must agree
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if is_loopback(host):
                os.environ.setdefault(name, "lo")
            elif (
                os.environ.get(name) == "lo"
            ):  # a one-node trainer keeps to loopback, but must reach its fleet
                del os.environ[name]
    allocator = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get("PYTORCH_ALLOC_CONF", "")
    if cuda and settings.route == "shared" and "expandable_segments:True" in allocator:
        raise InputError(
            "CUDA cannot reliably share expandable segments between processes: remove that option from "
            "PYTORCH_CUDA_ALLOC_CONF, or set rollout.sglang.sync=disk"
        )
