"""Algorithm 1, lines 4 to 11: outputs, their prefixes' continuations, and the grades of both.

The sampler knows no method. A `Plan` tells it how many samples to draw and where to cut them.
"""

import gc
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from tqdm import tqdm

from pppo_megatron.arrays import with_arrays, with_lists
from pppo_megatron.data.problem import Prompt
from pppo_megatron.errors import RunError
from pppo_megatron.interrupts import unless_interrupted
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rewards.verdict import UNFINISHED, Verdict, with_lowest_scores
from pppo_megatron.rollout.engine import Engine, Request, Sample, Sampling
from pppo_megatron.types import Continuation, Group, Output
from pppo_megatron.world import World


@dataclass(frozen=True)
class Plan:
    """What to sample for each question."""

    outputs: int
    max_tokens: int
    sampling: Sampling
    continuations: int = 0
    """For each prefix."""
    cut: Callable[[list[int], list[float]], int] | None = None
    """From an output's tokens and log-probs to the length of its prefix. By default nothing is cut."""
    log_probs: bool = False
    """Whether outputs come with the engine's log-probs."""
    allot: Callable[[list[Group]], list[int]] | None = None
    """If given, continuations wait for all the graded outputs, from which this gives each question's count."""
    keep_continuations: bool = False
    """Keep every continuation's tokens and log-probs. Otherwise only the tokens of each prefix's first are kept."""
    prefix_routes_only: bool = False
    """Forget an MoE model's routes past each prefix, which take a byte for each expert of each layer."""


def stream_seed(*name: object) -> int:
    """Streams with different names are independent. One that shared its parent's would repeat the parent."""
    return int.from_bytes(hashlib.blake2b(repr(name).encode(), digest_size=8).digest()) >> 1


@contextmanager
def _without_full_collections() -> Iterator[None]:
    """Let the garbage collector look only at young objects.

    A full collection walks every token sampled so far, and the number of collections grows with the requests too.
    Together they would cost the square of the requests.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 2**31 - 1)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


@dataclass
class Sampler:
    engine: Engine
    grader: Grader
    decode: Callable[[list[int]], str]
    world: World
    stop: tuple[str, ...] = ()
    """The stop strings with which the engine was started."""

    @_without_full_collections()
    def sample(self, prompts: list[Prompt], plan: Plan, seed: int, label: str = "sampling") -> list[Group]:
        """One graded group for each prompt, in order, on the leader. Other ranks get none.

        `label` names the progress bar.
        """
        mine = {number: prompts[number] for number in self.engine.share(len(prompts))}
        with tqdm(desc=label, total=0, leave=False, disable=None if self.world.leads else True) as bar:
            rollout = _Rollout(self, plan, mine, bar)
            groups = self._on_leader(lambda: rollout.sample_outputs(seed), prompts, plan)
            if plan.allot:
                counts = self.world.lead(partial(plan.allot, groups))
                groups = self._on_leader(lambda: rollout.sample_continuations(counts), prompts, plan)
        return groups

    def grade(self, prompt: Prompt, response: list[int], truncated: bool) -> Future[Verdict]:
        """Begin to grade a response: all the tokens after the prompt, with the end token if it has one."""
        # A method that needs no grades may train on problems without an answer.
        if not prompt.problem.answer and self.grader.needs_gold:
            return _settled(Verdict(0.0, correct=False))
        if truncated and not self.grader.reads_unfinished:
            return _settled(UNFINISHED)
        return self.grader.submit(prompt.problem, self.text(prompt, response, truncated), truncated)

    def text(self, prompt: Prompt, response: list[int], truncated: bool) -> str:
        """What a grader reads: the response less its end token, or up to the end of its stop string."""
        opening = "<think>" if prompt.opens_thinking else ""
        if truncated:
            return opening + self.decode(response)
        if self.stop:
            whole = self.decode(response)
            if ends := [whole.index(stop) + len(stop) for stop in self.stop if stop in whole]:
                return opening + whole[: min(ends)]
        return opening + self.decode(response[:-1])

    def _on_leader(
        self, work: Callable[[], dict[int, list[Output]]], prompts: list[Prompt], plan: Plan
    ) -> list[Group]:
        """Do each rank's `work`, which gives outputs by their question's number, and bring them to the leader."""
        outputs = unless_interrupted(work, self.world)
        to_send = {}
        if not self.world.leads:
            to_send = {number: list(map(with_arrays, own)) for number, own in outputs.items()}
        for share in self.world.gather_on_leader(to_send):
            outputs |= {number: list(map(with_lists, theirs)) for number, theirs in share.items()}
        if not self.world.leads:
            return []
        return [Group(prompt, outputs[number], plan.max_tokens) for number, prompt in enumerate(prompts)]


def _settled(verdict: Verdict) -> Future[Verdict]:
    future: Future[Verdict] = Future()
    future.set_result(verdict)
    return future


class _Pending[R: (Output, Continuation)](NamedTuple):
    """A response while it is being graded."""

    response: R
    """With a stand-in for its verdict."""
    verdict: Future[Verdict]


class _Rollout:
    """One rank's share of a call to the sampler. A question is known by its number among the call's prompts."""

    def __init__(self, sampler: Sampler, plan: Plan, prompts: dict[int, Prompt], bar: tqdm) -> None:
        self.sampler = sampler
        self.engine = sampler.engine
        self.plan = plan
        self.prompts = prompts
        self.bar = bar
        self.question_of: dict[Request, int] = {}
        self.samples: dict[int, dict[int, Sample]] = defaultdict(dict)
        """Each question's finished outputs, by their index."""
        self.outputs: dict[Sample, _Pending[Output]] = {}
        self.continuations: dict[Sample, dict[int, _Pending[Continuation]]] = defaultdict(dict)
        self.unanswered = 0

    def sample_outputs(self, seed: int) -> dict[int, list[Output]]:
        """Unless the plan allots them, continuations too: they are sent the moment their parent ends."""
        plan = self.plan
        # Longest expected work first. Before a question is answered, its length is the only sign of that.
        for number, prompt in sorted(self.prompts.items(), key=lambda item: -len(item[1].ids)):
            request = Request(
                prompt.ids + prompt.opening,
                plan.outputs,
                plan.max_tokens - len(prompt.opening),
                stream_seed(seed, number),
                plan.sampling,
                log_probs=plan.log_probs,
                keep=plan.continuations > 0,
            )
            self.question_of[request] = number
            self._submit(request)
        samples_an_output = 1 if plan.allot else 1 + plan.continuations
        self.bar.reset(self.unanswered * samples_an_output)
        return self._finish()

    def sample_continuations(self, counts: list[int]) -> dict[int, list[Output]]:
        """`counts` has one entry for each of the call's prompts."""
        for parent in self.outputs:
            self._continue(parent, counts[self.question_of[parent.request]])
        self.bar.reset(self.unanswered)
        return self._finish()

    def _submit(self, request: Request) -> None:
        self.engine.submit(request)
        self.unanswered += request.n

    def _finish(self) -> dict[int, list[Output]]:
        """Take samples from the engine until none is left, then wait for their grades."""
        while self.unanswered:
            samples = self.engine.poll()
            for sample in samples:
                if sample.request.parent:
                    self._take_continuation(sample, sample.request.parent)
                else:
                    self._take_output(sample)
            self.unanswered -= len(samples)
            self.bar.update(len(samples))
        return {number: self._graded(number) for number in self.prompts}

    def _take_output(self, sample: Sample) -> None:
        prefix_length = self._prefix_length(sample)
        if sample.routes is not None and self.plan.prefix_routes_only:
            sample.routes = sample.routes[: len(sample.request.ids) + prefix_length - 1].copy()
        output = Output(
            sample.tokens,
            prefix_length,
            sample.log_probs,
            verdict=UNFINISHED,
            truncated=sample.truncated,
            routes=sample.routes,
        )
        self.samples[self.question_of[sample.request]][sample.index] = sample
        self.outputs[sample] = _Pending(output, self._grade(sample))
        if self.plan.continuations and not self.plan.allot:
            self._continue(sample, self.plan.continuations)

    def _take_continuation(self, sample: Sample, parent: Sample) -> None:
        keep_tokens = self.plan.keep_continuations or sample.index == 0
        continuation = Continuation(
            len(sample.tokens),
            sample.tokens if keep_tokens else None,
            sample.log_probs,
            verdict=UNFINISHED,
            truncated=sample.truncated,
            routes=sample.routes,
        )
        self.continuations[parent][sample.index] = _Pending(continuation, self._grade(sample))

    def _prefix_length(self, sample: Sample) -> int:
        if self.plan.cut is None:
            return len(sample.tokens)
        length = self.plan.cut(sample.tokens, sample.log_probs or [])
        if length not in range(len(sample.tokens) + 1):
            raise RunError(f"the method's cut gave {length!r} for an output of {len(sample.tokens)} tokens")
        return int(length)

    def _continue(self, parent: Sample, count: int) -> None:
        """Eq. 8 and 9."""
        output, verdict = self.outputs[parent]
        prefix = parent.tokens[: output.prefix_length]
        if len(prefix) == len(parent.tokens):  # nothing is left to sample: each shares the output's grade
            empty = Continuation(0, [], [], verdict=UNFINISHED, truncated=parent.truncated)
            self.continuations[parent] = dict.fromkeys(range(count), _Pending(empty, verdict))
        elif count:
            request = Request(
                parent.request.ids + prefix,
                count,
                parent.request.max_tokens - len(prefix),
                stream_seed(parent.request.seed, parent.index),
                self.plan.sampling,
                log_probs=self.plan.keep_continuations,
                parent=parent,
            )
            self._submit(request)
        self.engine.release(parent)

    def _grade(self, sample: Sample) -> Future[Verdict]:
        """A prefix and its continuation are graded as one text."""
        prompt = self.prompts[self.question_of[sample.request.root]]
        response = sample.request.ids[len(prompt.ids) :] + sample.tokens
        return self.sampler.grade(prompt, response, sample.truncated)

    def _graded(self, number: int) -> list[Output]:
        """A question's outputs. Waits for their grades."""
        families = []
        for _, sample in sorted(self.samples[number].items()):
            continuations = [pending for _, pending in sorted(self.continuations[sample].items())]
            families.append((self.outputs[sample], continuations))
        graded = []
        for output, continuations in families:
            graded += [output.verdict.result(), *(c.verdict.result() for c in continuations)]
        verdicts = iter(with_lowest_scores(graded))
        outputs = []
        for output, continuations in families:
            own = next(verdicts)
            endings = [replace(pending.response, verdict=next(verdicts)) for pending in continuations]
            outputs.append(replace(output.response, verdict=own, continuations=endings))
        return outputs
