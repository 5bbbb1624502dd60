"""The built-in reward for mathematics."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pppo_megatron.rewards.choice import chosen_letter, letter
from pppo_megatron.rewards.extraction import MAX_ANSWER, accepted_golds, final_reply, stated_answer
from pppo_megatron.rewards.notation import plain_verdict

_OPTION = re.compile(r"[^(]{0,12}\([A-E]\)[ }$]*")


class Comparison(NamedTuple):
    """What is left for algebra to decide. Equal comparisons have equal outcomes."""

    golds: tuple[str, ...]
    text: str
    is_stated: bool
    """Whether `text` is a stated answer. If not, it is the end of a reply that states none."""


def math_reward(question: str, response: str, gold: str | Sequence[str]) -> float:
    r"""1 if the response's final answer equals the gold, otherwise 0.

    Your own verifier may call it. It sets no time limit itself: the grader's workers do.

    Args:
        question: Not read.
        response: The whole response. Only the text after the last `</think>` counts.
        gold: The right answer as LaTeX or plain text, or several answers of which any is right.

    Example:
        >>> math_reward("", r"So it is $\boxed{0.375}$.", r"\frac38")
        1.0
    """
    reply = final_reply(response)
    if reply is None:
        return 0.0
    outcome = without_algebra(reply, accepted_golds(gold))
    if isinstance(outcome, bool):
        return float(outcome)
    from pppo_megatron.rewards import algebra  # sympy takes a second to import

    matches = algebra.answer_matches if outcome.is_stated else algebra.reply_matches
    return float(any(matches(gold, outcome.text) for gold in outcome.golds))


def without_algebra(reply: str, golds: Sequence[str]) -> bool | Comparison:
    """The verdict where the text alone gives it, or else the comparison that will."""
    answer = stated_answer(reply)
    undecided = []
    for gold in golds:
        verdict = _plain_verdict(gold, reply, answer)
        if verdict:
            return True
        if verdict is None:
            undecided.append(gold)
    if not undecided:
        return False
    if answer is None:
        return Comparison(tuple(undecided), reply[-MAX_ANSWER:], is_stated=False)
    return Comparison(tuple(undecided), answer, is_stated=True)


def _plain_verdict(gold: str, reply: str, answer: str | None) -> bool | None:
    if not 0 < len(gold) <= MAX_ANSWER or not reply.strip():
        return False
    if _OPTION.fullmatch(gold) and (option := letter(gold)):
        return chosen_letter(reply) == option
    return None if answer is None else plain_verdict(gold, answer)
