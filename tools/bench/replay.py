"""One GPU's share of a paper step, in which each sample replays real text in place of the model's draw.

Four questions of rising length get 8 outputs and 64 continuations each. No real sample is shown to the drafter
twice: when a question's are used up, they are used again under new token ids, which match nothing before them.
"""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from measure import CAP, PROMPT, G, N
from torch import Tensor

from pppo_megatron.methods.prefix import prefix_length
from pppo_megatron.rollout.embedded.engine import EmbeddedEngine
from pppo_megatron.rollout.embedded.scheduler import Generation
from pppo_megatron.rollout.engine import Decoding, Request

QUESTIONS = 4
END = 0
LEVERS = {
    "stock": (False, Decoding(0)),
    "shared reads": (True, Decoding(0)),
    "drafts": (False, Decoding(None)),
    "exact": (True, Decoding(None)),
    "FP8": (True, Decoding(None, "fp8")),
}
"""Whether reads are shared, and the rest. `exact` is shared reads with drafts, and `FP8` adds to that."""

Scripts = dict[tuple[int, int], list[int]]
"""The tokens that each sample will draw, by its request's seed and its index."""


def continuation_seed(question: int, output: int) -> int:
    return QUESTIONS + question * N + output


class Texts:
    """Deals out one question's real samples. No token is dealt twice under the same id."""

    def __init__(self, samples: list[list[int]], rng: np.random.Generator) -> None:
        self._samples = self._endless(samples, rng.permutation(len(samples)))
        self._rest: list[int] = []

    def script(self, start: int, length: int) -> list[int]:
        """Tokens `start` to `length` of a response: what the last script left over, then samples from `start` on."""
        count = max(1, length - start)
        while len(self._rest) < count:
            sample = next(self._samples)
            self._rest += sample[min(start, len(sample) // 2) :].tolist()
        tokens = self._rest[:count]
        del self._rest[:count]
        if length < CAP:
            tokens[-1] = END
        return tokens

    @staticmethod
    def _endless(samples: list[list[int]], order: np.ndarray) -> Iterator[np.ndarray]:
        """The samples again and again, each time under ids of their own, from 1 up."""
        known = np.unique(np.concatenate(samples))
        for repeat in itertools.count():
            for number in order:
                yield 1 + repeat * len(known) + np.searchsorted(known, samples[number])


def write_scripts(
    texts: list[list[list[int]]], workload: list[dict], eta: float, seed: int, shorten: int = 1
) -> Scripts:
    """Real text for every sample of the step, to a real length divided by `shorten`."""
    rng = np.random.default_rng(seed)
    by_length = sorted((question["length_quantiles"] for question in workload), key=sum)
    scripts = {}
    for question in range(QUESTIONS):
        quantiles = by_length[int((question + 0.5) / QUESTIONS * len(by_length))]
        lengths = (np.minimum(rng.choice(quantiles, (N, 1 + G)), CAP) // shorten).tolist()
        dealer = Texts(texts[(question + seed) % len(texts)], rng)
        for output in range(N):
            scripts[question, output] = dealer.script(0, lengths[output][0])
        for output, (own_length, *others) in enumerate(lengths):
            cut = prefix_length(eta, own_length)
            for index, length in enumerate(others):
                scripts[continuation_seed(question, output), index] = dealer.script(cut, length)
    return scripts


def vocabulary(scripts: Scripts) -> int:
    return 1 + max(map(max, scripts.values()))


def scripted_draws(scripts: Scripts, rows: list[Generation], size: int, queries: int) -> Tensor:
    """What a pass over `size` rows returns, with each row's next tokens taken from its script."""
    drawn = np.zeros((2, size, queries), np.float32)
    for number, row in enumerate(rows):
        coming = scripts[row.request.seed, row.index][row.sampled : row.sampled + queries]
        drawn[0, number, : len(coming)] = coming
    return torch.from_numpy(drawn)


def sample_step(engine: EmbeddedEngine, scripts: Scripts, eta: float) -> None:
    """Ask as the sampler does: for a prefix's continuations the moment its output ends."""
    for question in range(QUESTIONS):
        engine.submit(Request([END] * PROMPT, N, CAP, question, keep=True))
    sampled: Scripts = {}
    while len(sampled) < len(scripts):
        for sample in engine.poll():
            request = sample.request
            sampled[request.seed, sample.index] = sample.tokens
            if request.keep:
                prefix = sample.tokens[: prefix_length(eta, len(sample.tokens))]
                seed = continuation_seed(request.seed, sample.index)
                engine.submit(Request(request.ids + prefix, G, CAP - len(prefix), seed, parent=sample))
                engine.release(sample)
    if sampled != scripts:
        raise SystemExit("the engine did other work: its samples are not the scripted ones")
