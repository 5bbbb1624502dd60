"""Algorithm 1, lines 4 to 11: outputs, their prefixes' continuations, and the grades of both."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from tqdm import tqdm

from pppo_megatron.data.problem import Prompt
from pppo_megatron.methods.budget import continuation_counts
from pppo_megatron.methods.prefix import prefix_length
from pppo_megatron.rewards.pool import Grader, Verdict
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
    eta: float = 1.0
    log_probs: bool = False
    budget: float = 1.0

    @property
    def budgeted(self) -> bool:
        return self.budget < 1 and self.branches > 0

    @property
    def branches(self) -> int:
        """Continuations that need decoding. At η = 1 each is empty, and shares its output's grade."""
        return self.continuations if self.eta < 1 else 0


def stream_seed(*name: object) -> int:
    """Streams with different names are independent. One that shared its parent's would repeat the parent."""
    return int.from_bytes(hashlib.blake2b(repr(name).encode(), digest_size=8).digest()) >> 1


class _Branch(NamedTuple):
    """A continuation while it is being graded. Its tokens are no longer needed."""

    length: int
    truncated: bool
    verdict: Future[Verdict]


@dataclass
class Sampler:
    engine: Engine
    grader: Grader
    decode: Callable[[list[int]], str]
    world: World

    def sample(self, prompts: list[Prompt], plan: Plan, seed: int, label: str = "sampling") -> list[Group]:
        """One graded group for each prompt, in order, on every rank."""
        mine = {number: prompts[number] for number in self.engine.share(len(prompts))}
        with tqdm(desc=label, total=0, leave=False, disable=None if self.world.leads else True) as bar:
            rollout = _Rollout(self, plan, mine, bar)
            rollout.sample_outputs(seed)
            if plan.budgeted:
                rollout.sample_continuations(
                    continuation_counts(self._all(rollout.groups()), plan.branches, plan.budget)
                )
        return [Group(*pair) for pair in zip(prompts, self._all(rollout.groups()), strict=True)]

    def _all(self, mine: dict[int, list[Output]]) -> list[list[Output]]:
        groups = {number: group for share in self.world.gather(mine) for number, group in share.items()}
        return [groups[number] for number in sorted(groups)]


class _Rollout:
    """One rank's share of a call to the sampler. Questions are known by their number."""

    def __init__(self, sampler: Sampler, plan: Plan, prompts: dict[int, Prompt], bar: tqdm) -> None:
        self.sampler, self.engine, self.plan, self.prompts, self.bar = (
            sampler,
            sampler.engine,
            plan,
            prompts,
            bar,
        )
        self.asked: dict[Request, int] = {}
        self.outputs: dict[tuple[int, int], tuple[Sample, Future[Verdict]]] = {}
        self.branches: dict[Sample, dict[int, _Branch]] = defaultdict(dict)
        self.unanswered = 0

    def sample_outputs(self, seed: int) -> None:
        """Without a budget, their continuations too: each is sent the moment its parent ends."""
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
                keep=plan.branches > 0,
            )
            self.asked[request] = number
            self._submit(request)
        self._drain(len(self.prompts) * plan.outputs * (0 if plan.budgeted else plan.branches))

    def sample_continuations(self, counts: list[int]) -> None:
        for (number, _), (parent, _) in self.outputs.items():
            self._continue(parent, counts[number])
        self._drain(0)

    def groups(self) -> dict[int, list[Output]]:
        """Waits for the grades."""
        indices = range(self.plan.outputs)
        return {number: [self._output(*self.outputs[number, i]) for i in indices] for number in self.prompts}

    def _submit(self, request: Request) -> None:
        self.engine.submit(request)
        self.unanswered += request.n

    def _drain(self, still_to_submit: int) -> None:
        self.bar.reset(self.unanswered + still_to_submit)
        while self.unanswered:
            samples = self.engine.poll()
            for sample in samples:
                parent = sample.request.parent
                number = self.asked[(parent or sample).request]
                verdict = self._grade(self.prompts[number], sample)
                if parent:
                    self.branches[parent][sample.index] = _Branch(
                        len(sample.tokens), sample.truncated, verdict
                    )
                else:
                    self.outputs[number, sample.index] = sample, verdict
                    if self.plan.branches and not self.plan.budgeted:
                        self._continue(sample, self.plan.branches)
            self.unanswered -= len(samples)
            self.bar.update(len(samples))

    def _continue(self, parent: Sample, count: int) -> None:
        """Eq. 8 and 9."""
        if count:
            prefix = parent.tokens[: prefix_length(self.plan.eta, len(parent.tokens))]
            seed = stream_seed(parent.request.seed, parent.index)
            ids, room = parent.request.ids + prefix, parent.request.max_tokens - len(prefix)
            self._submit(Request(ids, count, room, seed, self.plan.sampling, parent=parent))
        self.engine.release(parent)

    def _grade(self, prompt: Prompt, sample: Sample) -> Future[Verdict]:
        """Prefix and continuation are graded as one text, less the end token."""
        text, wrong = "", sample.truncated or not prompt.problem.answer  # whatever it says
        if not wrong:
            response = sample.request.ids[len(prompt.ids) :] + sample.tokens[:-1]
            text = "<think>" * prompt.opens_thinking + self.sampler.decode(response)
        return self.sampler.grader.submit(prompt.problem, text, wrong)

    def _output(self, sample: Sample, graded: Future[Verdict]) -> Output:
        branches = [branch for _, branch in sorted(self.branches[sample].items())]
        if not self.plan.branches:
            branches = [_Branch(0, sample.truncated, graded)] * self.plan.continuations
        continuations = [
            Continuation(length, future.result().correct, truncated, future.result().exhausted)
            for length, truncated, future in branches
        ]
        cut, verdict = prefix_length(self.plan.eta, len(sample.tokens)), graded.result()
        return Output(
            sample.tokens,
            cut,
            verdict.correct,
            sample.truncated,
            verdict.exhausted,
            sample.log_probs,
            continuations,
        )
