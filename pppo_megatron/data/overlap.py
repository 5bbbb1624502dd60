"""Finding one set's questions in another, whatever their spelling."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from pppo_megatron.data.cells import digest, squeezed, with_backslashes_restored
from pppo_megatron.data.instructions import (
    has_instruction,
    without_any_instruction,
    without_stock_instructions,
)
from pppo_megatron.data.problem import Problem

OPENING_CHARACTERS = 50

_LAYOUT = re.compile(
    r"\\(?:left|right|text\w*|math\w+|displaystyle|[lc]?dots\w?|q?quad)(?![a-z])|(?<=\\)[dt](?=frac)"
)
_SPELLING = re.compile(r"[^\w+\-*/^=<>!|.]|_|(?<!\d)\.|\.(?!\d)")  # all but words, operators, decimals


def loose_key(question: str) -> str:
    """The same for `z^5` and `$z^{5}$`, but not for `x+1` and `x-1`."""
    text = unicodedata.normalize("NFKC", without_stock_instructions(question)).replace("−", "-")
    return _SPELLING.sub("", _LAYOUT.sub("", text).lower())


def question_key(problem: Problem) -> str:
    """16 hex digits that stand for the question in any spelling. Look it up among a set's `known_keys`."""
    return digest(loose_key(_all_turns(problem)))


def known_keys(problems: Iterable[Problem]) -> set[str]:
    """The `question_key` of every question that these problems ask, with or without what surrounds it."""
    keys: set[str] = set()
    for problem in problems:
        keys.update(digest(loose_key(form)) for form in _forms(problem))
    return keys


def opening_key(question: str, answer: str) -> str:
    """The same for questions that begin alike and have one answer, as a problem and its rewording do."""
    return digest(f"{loose_key(question)[:OPENING_CHARACTERS]}|{answer.removesuffix('.0')}")


def rewording_keys(problem: Problem) -> set[str]:
    """Keys that find a contest problem whose end a training set has reworded, or to which it added a sentence.

    They are too coarse for generated tasks, whose questions may all begin alike.
    """
    keys: set[str] = set()
    for form in _forms(problem):
        keys.add(opening_key(form, problem.answer))
        asked, mark, added = form.rpartition("?")
        if mark and added:
            keys.add(digest(loose_key(asked)))
    return keys


def _forms(problem: Problem) -> set[str]:
    """The texts that may be this problem's question as another set has it."""
    forms = {with_backslashes_restored(form) for form in (problem.question, *problem.bare_forms)}
    forms |= {without_any_instruction(form) for form in forms if has_instruction(form)}
    return {_all_turns(problem), *forms} - {""}


def _all_turns(problem: Problem) -> str:
    turns = [message.content for message in problem.earlier if message.role != "system"]
    return " ".join([*turns, problem.question])


def without_problems(problems: Sequence[Problem], others: Sequence[Problem]) -> list[Problem]:
    """`problems`, less those whose question is also in `others`."""
    ids = {other.question_id for other in others}
    # Puzzles that differ only in punctuation, such as mazes, share one key, which then identifies none of them.
    askers = Counter(key for key, _ in {(question_key(other), other.question_id) for other in others})
    keys = {key for key, count in askers.items() if count == 1}
    return [p for p in problems if p.question_id not in ids and keys.isdisjoint(known_keys([p]))]


def contains(text: str, part: str) -> bool:
    """Whether `part` stands in `text`, in any spelling."""
    if squeezed(part) in squeezed(text):
        return True
    return bool(loose_key(part)) and loose_key(part) in loose_key(text)
