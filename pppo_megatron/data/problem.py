"""One question with its gold answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

AnswerType = Literal["math", "choice"]


@dataclass(frozen=True, slots=True)
class Problem:
    id: str
    """Derived from the question's text, so that it is the same in every file and run."""
    question: str
    answer: str
    """The gold as the built-in graders read it. Empty in a set without golds."""
    answer_type: AnswerType = "math"
    other_answers: tuple[str, ...] = ()
    """More golds, where a set lists several and any of them is right."""
    gold: Any = field(default=None, hash=False)
    """The gold's cell as the set has it, for a user's verifier: a text, a list or a mapping. None if absent."""
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The row's cells in the columns that a user's verifier asks for."""


@dataclass(frozen=True, slots=True)
class Prompt:
    """A problem as the model reads it: instruction and chat template applied."""

    problem: Problem
    ids: list[int]
    opens_thinking: bool = False
    """The template ends inside a `<think>` block, which the response must therefore close."""
    opening: list[int] = field(default_factory=list)
    """The start of the response, where a probe has fixed it. It counts towards the cap, and is graded."""
