"""Algorithm 1, lines 4 to 11: outputs, their prefixes' continuations, and the grades of both."""

import hashlib
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple

from tqdm import tqdm

from pppo_megatron.algorithm.groups import Continuation, Group, Output
from pppo_megatron.algorithm.prefix import prefix_length
from pppo_megatron.data.problem import Prompt
from pppo_megatron.grading.pool import Grader, Verdict
from pppo_megatron.rollout.engine import Engine, Request, Sample, Sampling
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
        shares = self.world.gather(self._sample_share(mine, plan, seed, label))
        outputs = {number: group for share in shares for number, group in share.items()}
        return [Group(prompt, outputs[number]) for number, prompt in enumerate(prompts)]

    def _sample_share(
        self, prompts: dict[int, Prompt], plan: Plan, seed: int, label: str
    ) -> dict[int, list[Output]]:
        asked: dict[Request, int] = {}
        # Longest expected work first. Before a question is answered, its length is the only sign of that.
        for number in sorted(prompts, key=lambda number: -len(prompts[number].ids)):
            request = Request(
                prompts[number].ids + prompts[number].opening,
                plan.outputs,
                plan.max_tokens - len(prompts[number].opening),
                stream_seed(seed, number),
                plan.sampling,
                log_probs=plan.log_probs,
                keep=plan.branches > 0,
            )
            asked[request] = number
            self.engine.submit(request)

        outputs: dict[tuple[int, int], tuple[Sample, Future[Verdict]]] = {}
        branches: dict[Sample, dict[int, _Branch]] = defaultdict(dict)
        total = len(prompts) * plan.outputs * (1 + plan.branches)
        with tqdm(desc=label, total=total, leave=False, disable=None if self.world.leads else True) as bar:
            while total:
                samples = self.engine.poll()
                for sample in samples:
                    parent = sample.request.parent
                    number = asked[(parent or sample).request]
                    verdict = self._grade(prompts[number], sample)
                    if parent:
                        branches[parent][sample.index] = _Branch(
                            len(sample.tokens), sample.truncated, verdict
                        )
                    else:
                        outputs[number, sample.index] = sample, verdict
                        if plan.branches:
                            self._continue(sample, plan)
                total -= len(samples)
                bar.update(len(samples))
        return {
            number: [_output(*outputs[number, i], branches, plan) for i in range(plan.outputs)]
            for number in prompts
        }

    def _continue(self, parent: Sample, plan: Plan) -> None:
        """Eq. 8 and 9. Sent the moment the parent ends, while its KV is still there."""
        prefix = parent.tokens[: prefix_length(plan.eta, len(parent.tokens))]
        seed = stream_seed(parent.request.seed, parent.index)
        ids, room = parent.request.ids + prefix, parent.request.max_tokens - len(prefix)
        self.engine.submit(Request(ids, plan.branches, room, seed, plan.sampling, parent=parent))
        self.engine.release(parent)

    def _grade(self, prompt: Prompt, sample: Sample) -> Future[Verdict]:
        """Prefix and continuation are graded as one text, less the end token."""
        text, wrong = "", sample.truncated or not prompt.problem.answer  # whatever it says
        if not wrong:
            response = sample.request.ids[len(prompt.ids) :] + sample.tokens[:-1]
            text = "<think>" * prompt.opens_thinking + self.decode(response)
        return self.grader.submit(prompt.problem, text, wrong)


def _output(
    sample: Sample, graded: Future[Verdict], branches: dict[Sample, dict[int, _Branch]], plan: Plan
) -> Output:
    continuations = []
    for index in range(plan.continuations):
        length, truncated, future = (
            branches[sample][index] if plan.branches else (0, sample.truncated, graded)
        )
        continuations.append(
            Continuation(length, future.result().correct, truncated, future.result().exhausted)
        )
    cut, verdict = prefix_length(plan.eta, len(sample.tokens)), graded.result()
    return Output(
        sample.tokens,
        cut,
        verdict.correct,
        sample.truncated,
        verdict.exhausted,
        sample.log_probs,
        continuations,
    )
