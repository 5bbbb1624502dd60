"""Multiple choice: which letter a reply picks."""

import re
from collections.abc import Sequence

from pppo_megatron.rewards.extraction import MAX_ANSWER, accepted_golds, final_reply, statements
from pppo_megatron.rewards.notation import tidy

_PICK = re.compile(
    r"""(?i:(?:the\ )?(?:(?:correct|best|final)\ )?(?:option|choice|letter|answer)(?:\ is)?:?\ )?
    (?: [(\[]?\ ?([A-Za-z])\ ?[)\]]
      | ([A-Za-z])$
      | ([A-Z])(?=[.:,;](?:\ |$)|\ [-–—(]\ ?\w{2}|\ \(|\ (?:is|because|since)\b)
      | ([B-H])(?=\ [a-z]{2}|\ \d)  # "A" and "I" before a word are English
    )""",
    re.X,
)
_SECOND_PICK = re.compile(r"(?:[ ,;/&(]|\b(?:or|and|maybe|possibly|perhaps|option)\b)+[A-J](?:[).,]|$| or )")
_LONE_PICK = re.compile(r"\(?[A-J][).](?!.*\b[A-J][).]).*")
_PHRASE = re.compile(
    r"(?i:(?:answer|(?:correct|best) (?:option|choice)) (?:is|would be|must be)"
    r"|I (?:choose|pick)|final answer\**(?=\n))[:\s]+"
    r"|(?=[Oo]ption \W{0,3}[A-Z]\W{0,3} is (?:the )?correct)"
)


def choice_reward(question: str, response: str, gold: str | Sequence[str]) -> float:
    """1 if the response picks the gold's letter and no other, otherwise 0.

    Args:
        question: Not read.
        response: The whole response. Only the text after the last `</think>` counts.
        gold: The right option's letter, or several letters of which any is right.

    Example:
        >>> choice_reward("", "The answer is (B).", "B")
        1.0
    """
    chosen = chosen_letter(final_reply(response) or "")
    return float(chosen is not None and any(letter(text) == chosen for text in accepted_golds(gold)))


def letter(text: str) -> str | None:
    """The one option that `text` opens with, as a capital."""
    text = tidy(text)
    pick = _PICK.match(text)
    if not pick or _SECOND_PICK.match(text, pick.end()):
        return None
    return "".join(filter(None, pick.groups())).upper()


def chosen_letter(reply: str) -> str | None:
    for text, boxed in statements(reply):
        # A box may hold a formula on the way to the choice. Any other statement is final.
        if not boxed or letter(text) or _SECOND_PICK.fullmatch(tidy(text).lstrip("(")[1:].lstrip(")")):
            return letter(text)
    *before, last = _PHRASE.split(reply[-MAX_ANSWER:].strip())
    lines = last.split("\n")
    if before:
        return letter(lines[0])
    # With no phrase either, only a lone pick counts: the last of several lines may end a review of options.
    return letter(lines[-1]) if _LONE_PICK.fullmatch(tidy(last)) or len(tidy(lines[-1])) <= 3 else None
