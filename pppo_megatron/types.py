"""The values that pass between the sampler, a method and the trainer.

The sampler turns each question into a `Group` of graded `Output`s, each with the `Continuation`s of its prefix.
A method gives each output a reward and an advantage, and turns the groups into `Row`s, which the trainer packs.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pppo_megatron.data.problem import Prompt
from pppo_megatron.rewards.verdict import Verdict


class Scores(NamedTuple):
    """What the trainer's pass without gradients says of a sequence: one value for each of its tokens."""

    log_probs: np.ndarray
    entropy: np.ndarray
    self_certainty: np.ndarray
    """KL(uniform ‖ policy)."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Response:
    """What outputs and continuations have in common: the model's text has been graded."""

    verdict: Verdict
    truncated: bool = False
    """The response cap cut it off."""

    @property
    def score(self) -> float:
        """What the reward function gave. The built-in graders give 1 or 0."""
        return self.verdict.score

    @property
    def correct(self) -> bool:
        return self.verdict.correct


@dataclass(frozen=True, slots=True)
class Continuation(Response):
    """Another ending of an output's prefix, graded together with that prefix."""

    length: int
    """Tokens after the prefix."""
    ids: list[int] | None = None
    """Those tokens. Continuations are most of a step's tokens, so few are kept unless the method trains them."""
    log_probs: list[float] | None = None
    """The engine's, one for each of `ids`, if the method trains continuations."""
    routes: np.ndarray | None = field(default=None, compare=False)
    """As an output's, through the prefix and these tokens, if the method trains continuations."""


@dataclass(frozen=True, slots=True)
class Output(Response):
    """One of the N responses that are sampled from a question's prompt."""

    ids: list[int]
    """Its tokens, with the end token if it reached one."""
    prefix_length: int
    """How many of its first tokens are the prefix. For a method that cuts nothing, all of them."""
    log_probs: list[float] | None = None
    """The engine's, one for each of `ids`. Only training asks for them."""
    continuations: list[Continuation] = field(default_factory=list)
    scores: Scores | None = None
    """The trainer's, for the whole output, if the method needs them."""
    reward: float = 0.0
    """Set by `Method.assess`, as is the advantage."""
    advantage: float = 0.0
    routes: np.ndarray | None = field(default=None, compare=False)
    """An MoE model's experts in the engine, as [tokens, layers, experts a token], from the start of the prompt to the
    last token that a row may read."""

    @property
    def decoded_tokens(self) -> int:
        """Its own and its continuations'."""
        return len(self.ids) + sum(continuation.length for continuation in self.continuations)


@dataclass(frozen=True, slots=True)
class Group:
    """A question's outputs, among which advantages are taken."""

    prompt: Prompt
    outputs: list[Output]
    cap: int
    """The most tokens that an output was allowed."""
    kept: bool = True
    """False if the method set it aside. It is then logged, but not trained on."""


@dataclass(frozen=True)
class Row:
    """One sequence for the trainer."""

    prompt: list[int]
    """The tokens that are only read."""
    tokens: list[int]
    """The tokens whose log-probs are wanted. Never empty."""
    terms: dict[str, ArrayLike] = field(default_factory=dict)
    """What the loss needs besides log-probs: for each name, one value, or one for each token."""
    routes: np.ndarray | None = field(default=None, compare=False)
    """The experts to use, laid out as an output's. The step fills these in. Tokens past their end are routed afresh."""
