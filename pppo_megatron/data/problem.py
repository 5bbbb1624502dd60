"""One question with its gold answer."""

from dataclasses import dataclass, field
from typing import Literal

AnswerType = Literal["math", "choice"]


@dataclass(frozen=True, slots=True)
class Problem:
    id: str
    """Derived from the question's text, so that it is the same in every file and run."""
    question: str
    answer: str
    """Empty only in a set without golds, on which INTUITOR can train."""
    answer_type: AnswerType = "math"


@dataclass(frozen=True, slots=True)
class Prompt:
    """A problem as the model reads it: instruction and chat template applied."""

    problem: Problem
    ids: list[int]
    opens_thinking: bool = False
    """The template ends inside a `<think>` block, which the response must therefore close."""
    opening: list[int] = field(default_factory=list)
    """The start of the response, where a probe has fixed it. It counts towards the cap, and is graded."""
