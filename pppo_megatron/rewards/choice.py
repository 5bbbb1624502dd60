"""The built-in reward for multiple choice: which letter a reply picks."""

import re
from collections.abc import Sequence
from functools import lru_cache

from pppo_megatron.rewards.extraction import MAX_ANSWER, accepted_golds, final_reply, statements
from pppo_megatron.rewards.tokens import without_layout

_FONT = re.compile(
    r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|boxed|fbox) ?\{([^{}]*)\}"
)
_PICK = re.compile(
    r"""(?i:(?:the\ )?(?:(?:correct|best|final)\ )?(?:option|choice|letter|answer)(?:\ is)?:?\ )?
    (?: [(\[]?\ ?([A-Za-z])\ ?[)\]]         # (B), B) or [b]
      | ([A-Za-z])$                         # the letter alone
      | ([A-Z])(?=[.:,;](?:\ |$)            # B. 12 J
               |\ [-–—(]\ ?\w{2}|\ \(       # B - the ring is flat
               |\ (?:is|because|since)\b)
      | ([B-H])(?=\ [a-z]{2}|\ \d)          # B 12 J. "A" and "I" before a word are English.
    )""",
    re.X,
)
# What follows a pick in a hedge: " or C", ", C", "/C".
_SECOND_PICK = re.compile(r"(?:[ ,;/&(]|\b(?:or|and|maybe|possibly|perhaps|option)\b)+[A-J](?:[).,]|$| or )")
# A reply that is one option and its text, with no other option after it.
_LONE_PICK = re.compile(r"\(?[A-J][).](?!.*\b[A-J][).]).*")
_ANNOUNCEMENT = re.compile(
    r"""(?i: (?:answer|(?:correct|best)\ (?:option|choice))\ (?:is|would\ be|must\ be)
           | I\ (?:choose|pick)
           | final\ answer\**(?=\n)
        )[:\s]+
    | (?=[Oo]ption\ \W{0,3}[A-Z]\W{0,3}\ is\ (?:the\ )?correct)""",
    re.X,
)
# "(D) 36" or "D. 36", but not the start of a formula such as "(A) + 1".
_OPTION_AND_VALUE = re.compile(
    r"(?:\( ?([A-E]) ?\)|([A-E])[).])(?::? (?![+*/^=,]|or |and |\\cdot|\\times)|(?=\d))(.+)"
)
_ANOTHER_OPTION = re.compile(r"(?:^|[ ,;])\(?[A-E][).]")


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
    text = plain_text(text)
    pick = _PICK.match(text)
    if not pick or _SECOND_PICK.match(text, pick.end()):
        return None
    return "".join(filter(None, pick.groups())).upper()


@lru_cache(maxsize=4096)
def split_option(text: str) -> tuple[str | None, str]:
    r"""The letter and the value of `\textbf{(D)} 36`. A text of any other form comes back with no letter."""
    if ")" not in text and "." not in text:
        return None, text
    option = _OPTION_AND_VALUE.fullmatch(plain_text(text))
    if option is None or letter(text) is None or _ANOTHER_OPTION.search(option[3]):
        return None, text
    # The value keeps its fonts, which tell its units from variables, unless they enclose the letter too.
    value = re.split(r"[A-E]\}? ?[).]:? ?\}?", without_layout(text), maxsplit=1)[-1]
    return option[1] or option[2], value if value.count("{") == value.count("}") else option[3]


def chosen_letter(reply: str) -> str | None:
    """The letter of the last box or "Answer:" line, or else of a phrase such as "the answer is B"."""
    for statement in statements(reply):
        # A box may hold a formula on the way to the choice. Any other statement is final.
        if not statement.is_boxed or letter(statement.text) or _is_hedge(statement.text):
            return letter(statement.text)
    *before, last = _ANNOUNCEMENT.split(reply[-MAX_ANSWER:].strip())
    lines = last.split("\n")
    if before:
        return letter(lines[0])
    # With no phrase either, only a lone pick counts: the last of several lines may end a review of options.
    is_lone_pick = _LONE_PICK.fullmatch(plain_text(last)) or len(plain_text(lines[-1])) <= 3
    return letter(lines[-1]) if is_lone_pick else None


@lru_cache(maxsize=4096)
def plain_text(text: str) -> str:
    """The text without fonts (up to two deep), spacing, the delimiters of formulas and Markdown."""
    return without_layout(_FONT.sub(r" \1 ", _FONT.sub(r" \1 ", without_layout(text))))


def _is_hedge(text: str) -> bool:
    after_first_letter = plain_text(text).lstrip("(")[1:].lstrip(")")
    return bool(_SECOND_PICK.fullmatch(after_first_letter))
