"""The engine protocol on a fleet of SGLang servers, which the leading rank drives."""

import asyncio
import atexit
import gc
import logging
import os
import resource
import socket
from collections.abc import Awaitable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from pathlib import Path

import torch

from pppo_megatron.errors import InputError, RunError
from pppo_megatron.rollout.engine import STOCK, Decoding, NamedTensors, Request, Sample, check_request
from pppo_megatron.rollout.sglang import node, roster, routes
from pppo_megatron.rollout.sglang.background import Background
from pppo_megatron.rollout.sglang.fleet import Fleet
from pppo_megatron.rollout.sglang.generate import Generator
from pppo_megatron.rollout.sglang.levers import Levers, check_attached
from pppo_megatron.rollout.sglang.model_config import server_config
from pppo_megatron.rollout.sglang.plan import (
    FleetSetup,
    find_python,
    is_loopback,
    leader_host,
    server_flags,
    write_model_folder,
)
from pppo_megatron.rollout.sglang.scheduler import Dispatcher
from pppo_megatron.rollout.sglang.server import Server
from pppo_megatron.rollout.sglang.settings import SglangSettings
from pppo_megatron.rollout.sglang.sync import WeightSync
from pppo_megatron.world import World

logger = logging.getLogger(__name__)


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
        self.settings = settings
        self.context = context
        self.world = world
        self.decoding = decoding
        self.config = server_config(model_dir)
        self.cuda = world.device.type == "cuda"
        self.shares_gpus = self.cuda and settings.colocated
        self.start_with = Levers() if settings.urls else Levers.choose(settings, decoding, self.cuda)
        self.levers = self.start_with.names
        """From the first `load_weights` on, those that the servers report."""
        self.unanswered = 0
        self.loaded = False
        self.closed = False
        self.homes: dict[Sample, Server] = {}
        """Where each kept sample ran."""

        host = leader_host(settings, world)
        prepare_process(settings, host, self.cuda)
        work_dir = work_dir.absolute()
        self.background = Background()
        self.fleet = Fleet(settings, str(dtype).removeprefix("torch."), context, decoding.routes)
        self.scheduler = Dispatcher(Generator(self.fleet, end_ids, decoding, self.config))
        parts = self.fleet, self.background, world
        self.route: routes.Route = {
            "shared": routes.Shared(*parts),
            "broadcast": routes.Broadcast(*parts, host),
            "disk": routes.Disk(*parts, work_dir / "sglang" / "weights"),
        }[settings.route]
        self.sync = WeightSync(self.route, dtype, self.config["num_key_value_heads"])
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
        self.sync.load(tensors, str(version))
        if self.world.leads and not self.fleet.up:
            raise self.fleet.lost()
        self.loaded = True
        reported = [name for server in self.fleet.up for name in server.levers.names]
        self.levers = self.world.broadcast(list(dict.fromkeys(reported)))
        self.world.barrier()

    def wake(self) -> None:
        self._wait_for_trainer_memory()
        self.background.run(self._wake())
        self.world.barrier()  # after the last step, a node would otherwise end its servers while they wake

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.fleet.on_change = lambda: None
            self.background.cancel_all()
            self.route.close()
            self.background.run(self.fleet.close())
            self.background.close()

    def _start(self, host: str, end_ids: list[int], work_dir: Path) -> list[Future]:
        """Begin to bring up the fleet and, on a node's first rank, that node's servers."""
        settings = self.settings
        world = self.world
        starting = []
        if settings.urls:
            if world.leads:
                starting.append(self.background.start(self._open(roster.attached_servers(settings.urls))))
            return starting

        python = find_python(settings, self.cuda)
        placement = [] if settings.nodes else node.node_gpus(settings, self.cuda, world.local_size)
        setup = None
        if world.leads:
            model = write_model_folder(work_dir / "sglang" / "model", self.config, end_ids)

            def flags() -> list[str]:
                dtype = self.fleet.dtype
                routed = self.decoding.routes
                return server_flags(settings, model, dtype, self.context, self.cuda, self.start_with, routed)

            listener = socket.create_server((host, 0))
            setup = FleetSetup(
                settings=settings, python=python, cuda=self.cuda, leader=listener.getsockname()
            )
            nodes = settings.nodes or world.size // world.local_size
            offered = roster.offered_servers(setup, flags, listener, nodes, work_dir)
            starting.append(self.background.start(self._open(offered)))
        setup = world.broadcast(setup)
        assert setup
        if placement and world.local_rank == 0:
            starting.append(self.background.start(node.supervise(setup, placement, world.rank)))
        return starting

    async def _open(self, finding: Awaitable[list[Server]]) -> None:
        """A kernel that does not compile, or a missing plug-in, shows when a server starts. Then go without."""
        servers = await finding
        try:
            await self.fleet.open(servers)
        except RunError as error:
            if not self.start_with.names:
                raise
            levers = " and ".join(self.start_with.names)
            logger.warning("With %s, %s\nTrying again with stock decoding.", levers, error)
            self.start_with = Levers()
            await self.fleet.open(servers)
        if self.settings.urls:
            for server in servers:
                check_attached(str(server), server.levers, self.decoding)
        self.watchers = [asyncio.create_task(self.scheduler.watch(server)) for server in servers]

    def _await_start(self) -> None:
        """Every rank but the leader then waits at a barrier. A node's supervisor ends only if it fails."""
        seconds = None if self.world.leads else 0
        for done in wait(self.starting, seconds, FIRST_COMPLETED).done:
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

    async def _wake(self) -> None:
        if self.settings.colocated:
            await self.fleet.post("resume_memory_occupation")
        await self.fleet.revive()
        self.fleet.may_start = True


def prepare_process(settings: SglangSettings, host: str, cuda: bool) -> None:
    """Set what this process needs to drive a fleet, and refuse an allocator that the route cannot work with."""
    gc.freeze()  # or each full collection would walk all that is imported
    atexit.register(gc.unfreeze)  # or Triton's bindings report all that is frozen as leaked
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # each request in flight holds a socket
    if settings.route == "broadcast":
        os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")  # as SGLang sets it: the two ends must agree
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            if is_loopback(host):
                os.environ.setdefault(name, "lo")
            elif os.environ.get(name) == "lo":
                del os.environ[name]  # a one-node trainer keeps to loopback, but must reach its fleet
    allocator = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") + os.environ.get("PYTORCH_ALLOC_CONF", "")
    if cuda and settings.route == "shared" and "expandable_segments:True" in allocator:
        raise InputError(
            "CUDA cannot reliably share expandable segments between processes: remove that option from "
            "PYTORCH_CUDA_ALLOC_CONF, or set rollout.sglang.sync=disk"
        )
