"""Which samples are decoded together, within a KV budget. Nothing here depends on timing."""

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from pppo_megatron.rollout.drafts import Text
from pppo_megatron.rollout.embedded.pool import PagePool, Segment
from pppo_megatron.rollout.embedded.routers import Routers
from pppo_megatron.rollout.engine import Request, Sample

HEADROOM = 0.1
"""A row is admitted if every row could still grow by this share of a sample's expected length."""


@dataclass(eq=False, slots=True)
class Generation:
    """A sample in progress. While it runs, it is one row of each pass."""

    request: Request
    index: int
    text: Text
    """The request's ids and the sampled tokens. The last token has no KV yet: it is the next pass's input."""
    uniforms: np.ndarray
    """Two random numbers for each position, so that a token does not depend on the pass that draws it."""
    prefix: Segment
    """The KV of all the request's ids but the last, which the request's samples share."""
    own: Segment
    """The KV of the rest."""
    log_probs: list[float] = field(default_factory=list)
    routes: list[np.ndarray] = field(default_factory=list)
    """Those of the prefix, and then of each pass. Empty if none are wanted."""

    @property
    def sampled(self) -> int:
        return len(self.log_probs)

    def to_sample(self, truncated: bool) -> Sample:
        tokens = self.text.tokens[len(self.request.ids) :]
        log_probs = self.log_probs if self.request.log_probs else None
        # Accepted drafts may run past the sample's end.
        routes = np.concatenate(self.routes)[: len(self.text.tokens) - 1] if self.routes else None
        return Sample(self.request, self.index, tokens, truncated, log_probs, routes)


@dataclass(slots=True)
class _Waiting:
    request: Request
    index: int
    preempted: Generation | None = None

    @property
    def sampled(self) -> int:
        return self.preempted.sampled if self.preempted else 0


class Scheduler:
    """Admits rows by their expected length, and pre-empts the newest when the pool runs out.

    KV that no running row reads is a cache, which gives way first: that of kept parents, and of the prefixes of
    waiting requests. Whatever was dropped is computed again when it is needed, so no sample changes.

    Args:
        prefill: from token ids to their encoded KV.
        max_queries: the most tokens that a pass may take from one row.
        routers: an MoE model's, if samples with log-probs are to have routes.
    """

    def __init__(
        self,
        pool: PagePool,
        prefill: Callable[[list[int]], Tensor],
        max_rows: int,
        max_queries: int,
        routers: Routers | None = None,
    ) -> None:
        self.pool = pool
        self.running: list[Generation] = []
        self._prefill = prefill
        self._max_rows = max_rows
        self._max_queries = max_queries
        self._routers = routers
        self._prefix_routes: dict[Request, np.ndarray] = {}
        self._waiting: deque[_Waiting] = deque()
        self._unfinished: Counter[Request] = Counter()
        self._prefixes: dict[Request, Segment] = {}
        self._kept: dict[Sample, list[Segment]] = {}
        self._forks: list[tuple[Request, list[Segment]]] = []
        self._finished_samples = 0
        self._finished_tokens = 0

    @property
    def idle(self) -> bool:
        """Every request is answered, and no sample is kept."""
        return not self._unfinished and not self._kept

    def submit(self, request: Request) -> None:
        """Queue a request. Continuations go first, while their parent's KV is still there."""
        if self.idle:  # a step must run the same after a resume, whatever was sampled before it
            self._finished_samples = 0
            self._finished_tokens = 0
        self._unfinished[request] = request.n
        samples = [_Waiting(request, index) for index in range(request.n)]
        if request.parent is None or not self._kept[request.parent]:
            self._waiting.extend(samples)
            return
        if self._routers and request.log_probs:
            if request.parent.routes is None:  # KV is of no use without the routes that made it
                self._waiting.extend(samples)
                return
            self._prefix_routes[request] = request.parent.routes[: len(request.ids) - 1]
        self._waiting.extendleft(reversed(samples))
        for segment in self._kept[request.parent]:
            segment.users += 1
        self._forks.append((request, self._kept[request.parent]))

    def release(self, sample: Sample) -> None:
        for segment in self._kept.pop(sample):
            self.pool.drop(segment)

    def copy_prefixes(self) -> int:
        """Copy the prefix of each new request out of its parent, and return how many tokens that was.

        This waits until just before `admit`, when the parent is usually released and leaves the room.
        """
        copied = 0
        for request, segments in self._forks:
            tokens = len(request.ids) - 1
            kv = self.pool.read(segments, tokens)
            for segment in segments:
                self.pool.drop(segment)
            if self.pool.pages_for(tokens) <= self.pool.free:
                self._prefixes[request] = self.pool.store(kv, shared=True)
                copied += tokens
        self._forks.clear()
        return copied

    def admit(self) -> None:
        """Start waiting samples, in order, while they are expected to fit. One always fits."""
        if not self._waiting or len(self.running) == self._max_rows:
            return
        in_use = {row.prefix for row in self.running}
        claimed = sum(len(prefix.pages) for prefix in in_use)
        claimed += sum(max(len(row.own.pages), self._claim(row.request, row.sampled)) for row in self.running)
        while self._waiting and len(self.running) < self._max_rows:
            request = self._waiting[0].request
            claimed += self._claim(request, self._waiting[0].sampled)
            if self._prefixes.get(request) not in in_use:
                claimed += self.pool.pages_for(len(request.ids) - 1)
            if self.running and claimed > self.pool.size:
                return
            if self.running and request.sampling != self.running[0].request.sampling:
                return
            row = self._start(self._waiting.popleft())
            self.running.append(row)
            in_use.add(row.prefix)

    def make_room(self, tokens: int) -> bool:
        """Free enough pages for each row to take `tokens` more. Returns whether rows left or pages moved."""
        if self.pool.free >= len(self.running) * self.pool.pages_for(tokens):
            return False
        changed = False
        while self.pool.free < self.pool.shortfall([row.own for row in self.running], tokens):
            changed = True
            if not self._evict():
                row = self.running.pop()
                self.pool.drop(row.own)
                self._waiting.appendleft(_Waiting(row.request, row.index, row))
        return changed

    def finish(self, ended: dict[Generation, Sample]) -> None:
        """Take these rows out of the batch, and keep or free their KV."""
        self.running = [row for row in self.running if row not in ended]
        for row, sample in ended.items():
            self._finished_samples += 1
            self._finished_tokens += row.sampled
            if row.request.keep:
                row.prefix.users += 1
                self._kept[sample] = [row.prefix, row.own]
            else:
                self.pool.drop(row.own)
            self._unfinished[row.request] -= 1
            if not self._unfinished[row.request]:
                del self._unfinished[row.request]
                self.pool.drop(self._prefixes.pop(row.request))
                self._prefix_routes.pop(row.request, None)

    def _claim(self, request: Request, sampled: int) -> int:
        """The own pages to count on for a row: what it holds, and some of what a sample is expected to need.

        Rows of mixed ages free pages about as fast as they take them, so a small share is enough.
        """
        expected = request.max_tokens
        if self._finished_samples:
            expected = self._finished_tokens // self._finished_samples
        return self.pool.pages_for(min(sampled + 1 + int(HEADROOM * expected), request.max_tokens))

    def _start(self, waiting: _Waiting) -> Generation:
        """Give a sample its KV, computing whatever is not in the pool."""
        request = waiting.request
        row = waiting.preempted
        shared_tokens = len(request.ids) - 1
        pages = self.pool.pages_for(waiting.sampled)
        if request not in self._prefixes:
            pages += self.pool.pages_for(shared_tokens)
        while self.pool.free < pages:
            evicted = self._evict(spare=request)
            assert evicted, "admission counts every page that is not a cache"

        own = Segment(shared=False)
        if waiting.sampled or request not in self._prefixes:
            kv = self._compute_kv(request, row)
            if request not in self._prefixes:
                self._prefixes[request] = self.pool.store(kv[:, :, :, :shared_tokens], shared=True)
            if waiting.sampled:
                own = self.pool.store(kv[:, :, :, shared_tokens:-1], shared=False)
        if row:
            row.prefix = self._prefixes[request]
            row.own = own
            return row

        # A stream for each sample, so that its draws depend on neither the cap nor the number of samples.
        random = np.random.default_rng([request.seed, waiting.index])
        uniforms = 1 - random.random((request.max_tokens + self._max_queries, 2), np.float32)
        text = Text(request.root.seed % 2**63, list(request.ids))
        if request.parent or waiting.index:  # the drafter meets these ids in another sample
            text.learned = len(request.ids)
        row = Generation(request, waiting.index, text, uniforms, self._prefixes[request], own)
        if request in self._prefix_routes:
            row.routes.append(self._prefix_routes[request])
        return row

    def _compute_kv(self, request: Request, preempted: Generation | None) -> Tensor:
        """The KV of a request's ids, or of all that a pre-empted row has.

        A token that was routed before goes to the same experts, so that one set of routes describes the whole sample.
        """
        ids = preempted.text.tokens if preempted else request.ids
        if not (self._routers and request.log_probs):
            return self._prefill(ids)
        earlier = np.concatenate(preempted.routes) if preempted else self._prefix_routes.get(request)
        with self._routers.following(earlier):
            kv = self._prefill(ids)
        if earlier is None:
            self._prefix_routes[request] = self._routers.latest()[:-1]
        return kv

    def _evict(self, spare: Request | None = None) -> bool:
        """Drop the oldest cached KV, other than the prefix of `spare`. Returns False if there is none."""
        for sample, segments in self._kept.items():
            if segments:
                self._kept[sample] = []
                for segment in segments:
                    self.pool.drop(segment)
                return True
        in_use = {row.request for row in self.running}
        for request in self._prefixes:
            if request not in in_use and request is not spare:
                self.pool.drop(self._prefixes.pop(request))
                return True
        return False
