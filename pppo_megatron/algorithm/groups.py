"""What a rollout yields: for each question, a group of graded outputs."""

from dataclasses import dataclass, field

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


@dataclass(frozen=True, slots=True)
class Group:
    prompt: Prompt
    outputs: list[Output]
