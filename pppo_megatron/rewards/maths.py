"""The built-in reward for mathematics."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from pppo_megatron.rewards.choice import chosen_letter, plain_text, split_option
from pppo_megatron.rewards.extraction import MAX_ANSWER, accepted_golds, final_reply, stated_answer
from pppo_megatron.rewards.notation import plain_verdict

_OPTION_IN_BRACKETS = re.compile(r"\( ?([A-E]) ?\)")
_LETTER_OR_VALUE = re.compile(r"\W*[A-E]\W+or ")  # a hedge
_OPTION_LETTERS = ("A", "B", "C", "D", "E")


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
    if not reply.strip():
        return False
    stated = stated_answer(reply)
    option, answer = (None, None) if stated is None else split_option(stated)
    undecided = []
    for gold in golds:
        if not 0 < len(gold) <= MAX_ANSWER:
            continue
        gold_option, gold_value = split_option(gold)
        verdict = _verdict_by_letter(gold, reply, stated)
        if gold_option is not None and option not in (None, gold_option):
            verdict = False
        if verdict is None and answer is not None:
            verdict = plain_verdict(gold_value, answer)
        if verdict:
            return True
        if verdict is None:
            undecided.append(gold_value)
    if not undecided:
        return False
    if answer is None:
        return Comparison(tuple(undecided), reply[-MAX_ANSWER:], is_stated=False)
    return Comparison(tuple(undecided), answer, is_stated=True)


def _verdict_by_letter(gold: str, reply: str, stated: str | None) -> bool | None:
    """For the multiple-choice questions in a maths set, whose golds are `(D)`, `(D) 36` or `D`.

    None where the letter does not decide: the gold has none, or there are values to compare.
    """
    if not any(option in gold for option in _OPTION_LETTERS):
        return None
    if stated is not None and _LETTER_OR_VALUE.match(plain_text(stated)):
        return None
    text = plain_text(gold)
    if bracketed := _OPTION_IN_BRACKETS.fullmatch(text):
        return chosen_letter(reply) == bracketed[1]
    if text in _OPTION_LETTERS:
        # It may also be a variable, which its lower case is not.
        is_other_variable = stated is not None and plain_text(stated) == text.lower()
        return (chosen_letter(reply) == text and not is_other_variable) or None
    gold_option, _ = split_option(gold)
    if gold_option is None or (stated is not None and split_option(stated)[0] is not None):
        return None
    chosen = chosen_letter(reply)
    return None if chosen not in _OPTION_LETTERS else chosen == gold_option
