"""Finding one set's questions in another, whatever their spelling."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from pppo_megatron.data.cells import digest
from pppo_megatron.data.instructions import without_stock_instructions
from pppo_megatron.data.problem import Problem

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
    turns = [message.content for message in problem.earlier if message.role != "system"]
    return digest(loose_key(" ".join([*turns, problem.question])))


def known_keys(problems: Iterable[Problem]) -> set[str]:
    """The `question_key` of every question that these problems ask, with or without a template around it."""
    keys = set()
    for problem in problems:
        keys.add(question_key(problem))
        keys.update(digest(loose_key(form)) for form in problem.bare_forms)
    return keys


def without_problems(problems: Sequence[Problem], others: Sequence[Problem]) -> list[Problem]:
    """`problems`, less those whose question is also in `others`."""
    ids = {other.id for other in others}
    keys = {question_key(other) for other in others}
    return [
        problem for problem in problems if problem.id not in ids and keys.isdisjoint(known_keys([problem]))
    ]
