"""Settles the pairs of gold and answer that need no algebra: numbers, words, times, dates and other bases."""

import math
import re
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache

from pppo_megatron.rewards.labels import as_phrase, split_label
from pppo_megatron.rewards.tokens import Tokens, is_enclosed, spelling, tokenize

_INTEGER = re.compile(r"-?[0-9]+")
_ANSWER_LABEL = re.compile(r"^\s*(?:\\text(?:bf)?\{\s*)?(?:final )?answer ?: ?\}?", re.I)
_NAME = re.compile(r"^[a-zA-Z]+=")
_CLOCK = re.compile(r"[012]?\d(?::[0-5]\d){1,2}")
_IN_BASE = re.compile(r"\(?([0-9A-F]+)\)?(?:_\{?\(?(\d+)\)?\}?)?")
# A date, a range or a score. No set would leave such a difference or quotient in its gold unsimplified.
_JOINED_NUMBERS = re.compile(r"\d+(?:-\d+)+|\d+(?:/\d+){2,}|\d+(?:\.\d+){2,}")
_DATE_IN_DIGITS = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{4}|\d\d/\d\d/\d\d")
_DATE_FORMATS = ("%Y-%m-%d", "%Y/%m/%d", "%B%d,%Y", "%b%d,%Y", "%d%B%Y", "%d%b%Y")
_SETS_IN_WORDS = {
    r"\emptyset": re.compile(r"no(?:real)?(?:solution|root)s?|emptyset"),
    r"\mathbb{R}": re.compile(r"(?:all|any)?real(?:number)?s?"),
}


@lru_cache(maxsize=4096)
def answer_tokens(text: str) -> Tokens:
    """The tokens of a gold or an answer, without an "Answer:" inside it, and with sets in words as symbols."""
    tokens = tokenize(_ANSWER_LABEL.sub("", text))
    if is_enclosed(tokens) and tokens[0].text == "{" and all(token.text != "," for token in tokens):
        tokens = tokens[1:-1]
    if phrase := as_phrase(tokens):
        for symbol, in_words in _SETS_IN_WORDS.items():
            if in_words.fullmatch(phrase):
                return tokenize(symbol)
    return tokens


@lru_cache(maxsize=8192)
def plain_verdict(gold: str, answer: str) -> bool | None:
    """Whether the two agree, or None where only algebra can tell."""
    if _INTEGER.fullmatch(gold) and _INTEGER.fullmatch(answer):
        return int(gold) == int(answer)
    gold_tokens = answer_tokens(gold)
    tokens = answer_tokens(answer)
    if not gold_tokens or not tokens:
        return False
    if spelling(gold_tokens) == spelling(tokens) or ("," in gold and _same_as_lists(gold, answer)):
        return True
    if (gold_phrase := as_phrase(gold_tokens)) and not _lists_several(gold_tokens):
        if gold_phrase in (as_phrase(tokens), spelling(tokens).casefold()):
            return True
        return None if any(token.text == "=" for token in tokens) else False
    if (gold_date := _as_date(gold_tokens)) and (other_date := _as_date(tokens)):
        return gold_date == other_date
    gold_value, gold_label = split_label(gold_tokens)
    value, label = split_label(tokens)
    same = _same_value(gold_value, value)
    return None if same is None else same and gold_label.agrees_with(label)


def as_decimal(tokens: Tokens) -> Decimal | None:
    """The number, if the tokens are one number with or without a sign."""
    is_signed = len(tokens) == 2 and tokens[0].text in ("+", "-")
    if (len(tokens) == 1 or is_signed) and tokens[-1].kind == "number":
        return Decimal("".join(token.text for token in tokens))
    return None


def _same_value(gold_tokens: Tokens, tokens: Tokens) -> bool | None:
    gold_number = as_decimal(gold_tokens)
    number = as_decimal(tokens)
    if gold_number is not None and number is not None:
        return gold_number == number
    gold = spelling(gold_tokens)
    answer = spelling(tokens)
    if gold == answer:
        return True
    if _CLOCK.fullmatch(gold) and (_CLOCK.fullmatch(answer) or _has_common_factor(gold)):
        # A time. As a ratio, 10:30 would have been given in its lowest terms.
        return gold.lstrip("0") == _NAME.sub("", answer).lstrip("0")
    gold_digits = "".join(token.text for token in gold_tokens)
    digits = "".join(token.text for token in tokens)
    if _JOINED_NUMBERS.fullmatch(gold_digits) or _DATE_IN_DIGITS.fullmatch(digits):
        return _without_padding(gold_digits) == _without_padding(_NAME.sub("", digits))
    gold_in_base = _IN_BASE.fullmatch(gold)
    in_base = _IN_BASE.fullmatch(answer)
    if gold_in_base and in_base and (gold_in_base[2] or in_base[2]) and re.search(r"\d", gold_in_base[1]):
        same_base = gold_in_base[2] == in_base[2] or not (gold_in_base[2] and in_base[2])
        return same_base and gold_in_base[1].lstrip("0") == in_base[1].lstrip("0")
    return None


def _same_as_lists(gold: str, answer: str) -> bool:
    """`100,200` may be two numbers."""
    return spelling(tokenize(gold, group_thousands=False)) == spelling(
        tokenize(answer, group_thousands=False)
    )


def _has_common_factor(clock: str) -> bool:
    return math.gcd(*map(int, clock.split(":"))) > 1


def _lists_several(tokens: Tokens) -> bool:
    return any(token.text in ("and", "or") for token in tokens)


def _without_padding(numbers: str) -> str:
    return re.sub(r"(?<!\d)0+(?=\d)", "", numbers)


def _as_date(tokens: Tokens) -> date | None:
    """A date with its year, in a form that leaves no doubt which number is the month."""
    if 3 <= len(tokens) <= 5 and any(len(token.text) == 4 and token.text.isdigit() for token in tokens):
        for form in _DATE_FORMATS:
            with suppress(ValueError):
                return datetime.strptime(spelling(tokens), form).date()
    return None
