"""What a rollout yields: for each question, a group of graded outputs."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from pppo_megatron.data.problem import Prompt


@dataclass(frozen=True, slots=True)
class Continuation:
    length: int
    """Tokens after the prefix."""
    correct: bool
    truncated: bool = False
    exhausted: bool = False
    """The answer ran into the grader's time or memory limit."""


@dataclass(frozen=True, slots=True)
class Output:
    ids: list[int]
    prefix_length: int
    correct: bool
    truncated: bool = False
    exhausted: bool = False
    log_probs: list[float] | None = None
    """The engine's, one for each of `ids`."""
    continuations: list[Continuation] = field(default_factory=list)
    reward: float | None = None
    """In place of Eq. 10's count, for a method with a reward of its own."""
    entropy: np.ndarray | None = None
    """The trainer's, one for each of `ids`, where the method has had the whole output scored."""
    old_log_probs: np.ndarray | None = None
    """From the same pass, if later updates will need them."""


@dataclass(frozen=True, slots=True)
class Group:
    prompt: Prompt
    outputs: list[Output]
    kept: bool = True
    """False if dynamic sampling set it aside."""


@dataclass(frozen=True)
class Row:
    prompt: list[int]
    tokens: list[int]
    """The tokens whose log-probs are wanted. Never empty."""
    terms: dict[str, ArrayLike] = field(default_factory=dict)
    """What the objective needs besides log-probs: for each name, one value, or one for each token."""
