"""Sends each sample to a server as a request of its own, and again to another if that server fails."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from heapq import heappop, heappush
from queue import SimpleQueue
from typing import Any

import numpy as np

from pppo_megatron.errors import RunError
from pppo_megatron.rollout.engine import Request, Sample
from pppo_megatron.rollout.sglang.fleet import Fleet
from pppo_megatron.rollout.sglang.server import Server, ServerFault, is_ready


@dataclass(eq=False)
class Job:
    request: Request
    index: int
    seed: int
    """Kept over retries. Drawing again would favour short samples, which are the ones a fault misses."""
    priority: int
    order: int
    failures: int = 0

    def __lt__(self, other: "Job") -> bool:
        return (other.priority, self.order) < (self.priority, other.order)


@dataclass
class Lane:
    waiting: list[Job] = field(default_factory=list)
    """A heap of the continuations whose prefix this server has cached."""
    running: dict[Job, asyncio.Task] = field(default_factory=dict)
    heard: float = 0.0


def priority(request: Request) -> int:
    """Continuations go before outputs, the longest first, going by what their parent had left to say."""
    if parent := request.parent:
        return 1 + len(parent.request.ids) + len(parent.tokens) - len(request.ids)
    return 0


class Scheduler:
    """Lives on the background loop, and hands samples, or the error that ends the run, to `results`."""

    def __init__(self, fleet: Fleet, end_ids: list[int]) -> None:
        self.fleet, self.end_ids, self.settings = fleet, end_ids, fleet.settings
        self.results: SimpleQueue[tuple[Sample, Server] | Exception] = SimpleQueue()
        self.waiting: list[Job] = []
        self.lanes: defaultdict[Server, Lane] = defaultdict(Lane)
        self.order = itertools.count()
        self.counts: Counter[str] = Counter()
        self.idle_seconds: defaultdict[Server, float] = defaultdict(float)
        self.idle: list[Server] = []
        self.idle_since = 0.0
        fleet.on_change = self.dispatch

    def submit(self, request: Request, home: Server | None) -> None:
        heap = self.lanes[home].waiting if home else self.waiting
        seeds = np.random.SeedSequence(request.seed).generate_state(request.n, np.uint64) >> 1
        for index, seed in enumerate(seeds.tolist()):
            heappush(heap, Job(request, index, seed, priority(request), next(self.order)))
        self.dispatch()

    def dispatch(self) -> None:
        room, serving = self.settings.requests_per_server, []
        for server in self.fleet.servers:
            lane = self.lanes[server]
            if server.version is None:
                self._evacuate(lane)
                continue
            serving.append(server)
            while lane.waiting and len(lane.running) < room:
                self._send(server, heappop(lane.waiting))
        while self.waiting and serving:
            server = min(serving, key=lambda server: len(self.lanes[server].running))
            if len(self.lanes[server].running) >= room:
                break
            self._send(server, heappop(self.waiting))
        if self.waiting and not serving and not (self.fleet.reload and self.fleet.switching):
            self.results.put(self.fleet.lost())
        self._count_idleness()

    async def watch(self, server: Server) -> None:
        """A long sample is silent too, so ask a silent server whether tokens are still coming out."""
        lane, patience = self.lanes[server], self.settings.hang_seconds
        while True:
            await asyncio.sleep(patience / 4)
            if lane.running and time.monotonic() - lane.heard > patience / 4:
                if await is_ready(server.url, "health_generate", patience / 2):
                    lane.heard = time.monotonic()
                elif lane.running and time.monotonic() - lane.heard > patience:
                    self.fleet.drop(server, ServerFault(f"no sign of life for {patience:g} s"))

    async def take_metrics(self) -> dict[str, float]:
        metrics = {
            f"server_{server.index}_idle_seconds": self.idle_seconds[server] for server in self.fleet.servers
        }
        metrics["retried_requests"] = self.counts["retried"]
        if self.counts["prefill"]:
            metrics["radix_hit_rate"] = self.counts["cached"] / self.counts["prefill"]
        self.counts.clear()
        self.idle_seconds.clear()
        return metrics

    def _count_idleness(self) -> None:
        """A server is idle while it has no request and another has some."""
        now = time.monotonic()
        for server in self.idle:
            self.idle_seconds[server] += now - self.idle_since
        idle = [server for server in self.fleet.servers if not self.lanes[server].running]
        self.idle, self.idle_since = idle if len(idle) < len(self.fleet.servers) else [], now

    def _evacuate(self, lane: Lane) -> None:
        while lane.running:
            job, task = lane.running.popitem()
            task.cancel()
            self._retry(job, self.fleet.last_fault)
        while lane.waiting:
            heappush(self.waiting, lane.waiting.pop())

    def _retry(self, job: Job, cause: str) -> None:
        job.failures += 1
        self.counts["retried"] += 1
        if job.failures > self.settings.retries:
            self.results.put(RunError(f"a request failed {job.failures} time(s). Last, {cause}"))
        else:
            heappush(self.waiting, job)

    def _send(self, server: Server, job: Job) -> None:
        lane = self.lanes[server]
        if not lane.running:
            lane.heard = time.monotonic()
        lane.running[job] = asyncio.create_task(self._run(server, job))

    async def _run(self, server: Server, job: Job) -> None:
        lane = self.lanes[server]
        try:
            reply = await server.call(self.fleet.session, "generate", self._body(job), None)
            if (
                reply["meta_info"]["finish_reason"]["type"] == "abort"
            ):  # which is a 200 with part of an output
                self._retry(job, f"{server} aborted it")
            else:
                self.results.put((self._sample(server, job, reply), server))
        except ServerFault as fault:
            return self.fleet.drop(server, fault)
        except Exception as error:
            self.results.put(error)
        del lane.running[job]
        lane.heard = time.monotonic()
        self.dispatch()

    def _body(self, job: Job) -> dict[str, Any]:
        request, sampling = job.request, job.request.sampling
        parameters = {
            "max_new_tokens": request.max_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "stop_token_ids": self.end_ids,
            "sampling_seed": job.seed,
        }
        body = {"input_ids": request.ids, "sampling_params": parameters, "priority": job.priority}
        return body | {"return_logprob": request.log_probs}

    def _sample(self, server: Server, job: Job, reply: dict[str, Any]) -> Sample:
        request, tokens, meta = job.request, reply["output_ids"], reply["meta_info"]
        if meta["weight_version"] != server.version:
            raise ServerFault(f"it sampled from weights {meta['weight_version']!r}, not {server.version!r}")
        finish = meta["finish_reason"]
        ended = (
            finish.get("matched") in self.end_ids
        )  # not so for "NaN happened", whose token is an end token
        if not ended and (finish["type"] != "length" or len(tokens) != request.max_tokens):
            raise RunError(f"{server} ended a sample at neither an end token nor the cap: {finish}")
        log_probs = [entry[0] for entry in meta["output_token_logprobs"]] if request.log_probs else None
        if request.parent:  # the last token is always computed again, for its logits
            self.counts.update(cached=meta["cached_tokens"], prefill=len(request.ids) - 1)
        return Sample(request, job.index, tokens, not ended, log_probs)
