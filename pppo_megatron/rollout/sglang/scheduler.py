"""Sends each sample to a server as a request of its own, and again to another if that server fails."""

import asyncio
import itertools
import time
from collections import defaultdict
from dataclasses import dataclass, field
from heapq import heappop, heappush
from queue import SimpleQueue

import numpy as np

from pppo_megatron.errors import RunError
from pppo_megatron.rollout.engine import Request, Sample
from pppo_megatron.rollout.sglang.generate import Aborted, Generator, WantedSample
from pppo_megatron.rollout.sglang.server import Server, ServerFault, is_ready


@dataclass
class Workload:
    """One server's samples."""

    waiting: list[WantedSample] = field(default_factory=list)
    """A heap of the continuations whose prefix this server has cached."""
    running: dict[WantedSample, asyncio.Task] = field(default_factory=dict)
    last_heard: float = 0.0


def priority(request: Request) -> int:
    """Continuations go before outputs, the longest first, going by what their parent had left to say."""
    if parent := request.parent:
        return 1 + len(parent.request.ids) + len(parent.tokens) - len(request.ids)
    return 0


class Dispatcher:
    """Lives on the background loop, and hands samples, or the error that ends the run, to `results`."""

    def __init__(self, generator: Generator) -> None:
        self.generator = generator
        self.fleet = generator.fleet
        self.settings = self.fleet.settings
        self.results: SimpleQueue[tuple[Sample, Server] | Exception] = SimpleQueue()
        self.waiting: list[WantedSample] = []
        """A heap of the samples that any server may take."""
        self.workloads: defaultdict[Server, Workload] = defaultdict(Workload)
        self.order = itertools.count()
        self.retried = 0
        self.idle_seconds: defaultdict[Server, float] = defaultdict(float)
        self.idle: list[Server] = []
        self.idle_since = 0.0
        self.fleet.on_change = self.dispatch

    def submit(self, request: Request, home: Server | None) -> None:
        """Queue a request's samples: for `home`, where their parent ran, or for any server."""
        heap = self.workloads[home].waiting if home else self.waiting
        # SGLang takes a seed as a signed 64-bit number.
        seeds = np.random.SeedSequence(request.seed).generate_state(request.n, np.uint64) >> 1
        for index, seed in enumerate(seeds.tolist()):
            heappush(heap, WantedSample(request, index, seed, priority(request), next(self.order)))
        self.dispatch()

    def dispatch(self) -> None:
        """Fill every server that holds the current weights: with its own continuations, then with other samples."""
        room = self.settings.requests_per_server
        serving = []
        for server in self.fleet.servers:
            workload = self.workloads[server]
            if server.version is None:
                self._hand_back(workload)
                continue
            serving.append(server)
            while workload.waiting and len(workload.running) < room:
                self._send(server, heappop(workload.waiting))
        while self.waiting and serving:
            server = min(serving, key=lambda server: len(self.workloads[server].running))
            if len(self.workloads[server].running) >= room:
                break
            self._send(server, heappop(self.waiting))
        a_server_may_return = self.fleet.reload and self.fleet.switching
        if self.waiting and not serving and not a_server_may_return:
            self.results.put(self.fleet.lost())
        self._count_idleness()

    async def watch(self, server: Server) -> None:
        """A long sample is silent too, so ask a silent server whether tokens are still coming out."""
        workload = self.workloads[server]
        patience = self.settings.hang_seconds
        while True:
            await asyncio.sleep(patience / 4)
            if workload.running and time.monotonic() - workload.last_heard > patience / 4:
                if await is_ready(server.url, "health_generate", patience / 2):
                    workload.last_heard = time.monotonic()
                elif workload.running and time.monotonic() - workload.last_heard > patience:
                    self.fleet.drop(server, ServerFault(f"no sign of life for {patience:g} s"))

    async def take_metrics(self) -> dict[str, float]:
        metrics = self.generator.take_metrics()
        for server in self.fleet.servers:
            metrics[f"server_{server.index}_idle_seconds"] = self.idle_seconds.pop(server, 0.0)
        metrics["retried_requests"] = self.retried
        self.retried = 0
        return metrics

    def _count_idleness(self) -> None:
        """A server is idle while it has no request and another has some."""
        now = time.monotonic()
        for server in self.idle:
            self.idle_seconds[server] += now - self.idle_since
        idle = [server for server in self.fleet.servers if not self.workloads[server].running]
        self.idle = idle if len(idle) < len(self.fleet.servers) else []
        self.idle_since = now

    def _hand_back(self, workload: Workload) -> None:
        """Offer a lost server's samples to the others."""
        while workload.running:
            wanted, task = workload.running.popitem()
            task.cancel()
            self._retry(wanted, self.fleet.last_fault)
        while workload.waiting:
            heappush(self.waiting, workload.waiting.pop())

    def _retry(self, wanted: WantedSample, cause: str) -> None:
        wanted.failures += 1
        self.retried += 1
        if wanted.failures > self.settings.retries:
            self.results.put(RunError(f"a request failed {wanted.failures} time(s). Last, {cause}"))
        else:
            heappush(self.waiting, wanted)

    def _send(self, server: Server, wanted: WantedSample) -> None:
        workload = self.workloads[server]
        if not workload.running:
            workload.last_heard = time.monotonic()
        workload.running[wanted] = asyncio.create_task(self._run(server, wanted))

    async def _run(self, server: Server, wanted: WantedSample) -> None:
        try:
            self.results.put((await self.generator.sample(server, wanted), server))
        except Aborted:
            self._retry(wanted, f"{server} aborted it")
        except ServerFault as fault:
            self.fleet.drop(server, fault)  # which hands back this sample with the server's others
            return
        except Exception as error:
            self.results.put(error)
        workload = self.workloads[server]
        del workload.running[wanted]
        workload.last_heard = time.monotonic()
        self.dispatch()
