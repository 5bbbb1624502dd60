"""The validation split and the order of training, both functions of the seed and the questions alone."""

import hashlib
import random
from collections.abc import Sequence

from pppo_megatron.data.problem import Prompt


def hold_out(prompts: Sequence[Prompt], size: int, seed: int) -> tuple[list[Prompt], list[Prompt]]:
    """Training and validation prompts. Validation gets `size`, or a tenth of the set if that is less.

    Problems that share a question stay on one side, so validation may get a few less.
    """

    def question_rank(prompt: Prompt) -> bytes:
        return hashlib.sha256(f"{seed}:{prompt.problem.question_id}".encode()).digest()

    ranked = sorted(prompts, key=lambda prompt: (question_rank(prompt), prompt.problem.id))
    size = min(size, len(ranked) // 10)
    while size and question_rank(ranked[size - 1]) == question_rank(ranked[size]):
        size -= 1
    return ranked[size:], ranked[:size]


def draw(prompts: Sequence[Prompt], position: int, count: int, seed: int) -> list[Prompt]:
    """`count` items from `position` on, in an endless stream of epochs that are each shuffled afresh."""
    drawn: list[Prompt] = []
    while len(drawn) < count:
        epoch, start = divmod(position + len(drawn), len(prompts))
        order = list(prompts)
        random.Random(f"{seed}:{epoch}").shuffle(order)
        drawn += order[start : start + count - len(drawn)]
    return drawn
