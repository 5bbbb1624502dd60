"""One question with its gold answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

AnswerType = Literal["math", "choice"]


class Message(NamedTuple):
    """One turn of a chat."""

    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Problem:
    """One distinct row of a problem set."""

    id: str
    """Derived from the question's text, so that it is the same in every file and run.

    Problems that share a question, and differ in a system message or in what a verifier reads, end in `-` and a suffix.
    """
    question: str
    """The last user message, before our instruction is added."""
    answer: str
    """The gold as the built-in graders read it. Empty in a set without golds."""
    answer_type: AnswerType = "math"
    other_answers: tuple[str, ...] = ()
    """More golds, where a set lists several and any of them is right."""
    gold: Any = field(default=None, hash=False)
    """The gold's cell as the set has it, for a user's verifier: a text, a list or a mapping. None if absent."""
    columns: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The row's cells in the columns that a user's verifier asks for."""
    earlier: tuple[Message, ...] = ()
    """The messages before the question: a system message, or the turns of a chat."""
    bare_forms: tuple[str, ...] = ()
    """The question without its template, options or system message. A benchmark's is also found by these."""

    @property
    def question_id(self) -> str:
        """The part of the id that is the same for all problems that ask this question."""
        return self.id.partition("-")[0]


@dataclass(frozen=True, slots=True)
class Prompt:
    """A problem as the model reads it: instruction and chat template applied."""

    problem: Problem
    ids: list[int]
    opens_thinking: bool = False
    """The template ends inside a `<think>` block, which the response must therefore close."""
    opening: list[int] = field(default_factory=list)
    """The start of the response, where a probe has fixed it. It counts towards the cap, and is graded."""
