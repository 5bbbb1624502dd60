"""Separates a value from the words round it: its unit, what it counts, or the sentence that states it."""

import re
from collections import Counter
from dataclasses import dataclass

from pppo_megatron.rewards import vocabulary
from pppo_megatron.rewards.tokens import Token, Tokens, spelling

_BETWEEN_UNITS = ("/", r"\cdot", "(", ")", "{", "}", ".", ",", "-", r"\frac", r"\mu")
_EXPONENT = re.compile(r"\^(?:\{(-?\d)\}|(-?\d))")
_POWER_WORDS = {"square": 2, "sq": 2, "cubic": 3}
_POWER_SUFFIXES = {"squared": 2, "cubed": 3}
_ARTICLES = ("a", "an", "the")


@dataclass(frozen=True)
class Label:
    units: frozenset[tuple[str, int]] = frozenset()
    """The known units, each with its power."""
    words: frozenset[str] = frozenset()
    """The other words, in the singular."""

    def agrees_with(self, other: "Label") -> bool:
        """Either may say less than the other. Units are not converted."""
        same_units = self.units == other.units or not self.units or not other.units
        return same_units and (self.words <= other.words or other.words <= self.words)


def split_label(tokens: Tokens) -> tuple[Tokens, Label]:
    """The value's own tokens and its label. Words that change the value, such as "million", stay with it."""
    if all(token.kind == "word" or token.text in (",", "-") for token in tokens):
        return tokens, Label()
    start = _end_of_lead_in(tokens)
    end = _start_of_tail(tokens, start)
    if start == 0 and end == len(tokens):
        return tokens, Label()
    units, words = _read_tail(tokens[end:])
    words.update(_singular(token.text) for token in tokens[:start] if token.kind == "word")
    words -= {*_ARTICLES, *vocabulary.APPROXIMATELY, "unit"}
    return tokens[start:end], Label(frozenset(units.items()), frozenset(words))


def as_phrase(tokens: Tokens) -> str | None:
    """An answer that is words alone, in lower case and without an article. None for any other."""
    if len(tokens) == 1 and tokens[0].kind == "letters" and re.fullmatch("[A-Z]{2,}", tokens[0].text):
        return tokens[0].text.casefold()  # an ordering or the name of a figure, and so no product
    words = [token for token in tokens if token.text not in ("-", "'")]
    if not words or tokens[0].text == "-" or any(token.kind != "word" for token in words):
        return None
    if len(words) == 1 and len(words[0].text) == 1 and words[0].text.isascii():
        return None
    if len(words) > 1 and words[0].text.casefold() in _ARTICLES:
        words = words[1:]
    return "".join(token.text.casefold() for token in words)


def _singular(word: str) -> str:
    return word.casefold().removesuffix("s")


def _is_droppable(token: Token) -> bool:
    forms = {token.text.casefold(), _singular(token.text)}
    return token.kind == "word" and forms.isdisjoint(vocabulary.CHANGES_THE_VALUE)


def _end_of_lead_in(tokens: Tokens) -> int:
    """Where the value starts in "Tom has 8", "about 8" or "Total: 8". One word, as in "May 8", is no lead-in."""
    end = 0
    while end < len(tokens) and (_is_droppable(tokens[end]) or (end and tokens[end].text in (",", ":", "."))):
        end += 1
    if end == 0 or end == len(tokens):
        return 0
    starts_value = tokens[end].kind in ("number", "command") or tokens[end].text in ("-", "(", "[")
    starts_named_value = end + 1 < len(tokens) and tokens[end + 1].text in ("=", r"\approx")
    if tokens[end - 1].text == "and" or tokens[end - 1].text.casefold() in vocabulary.BOUNDS:
        return 0
    is_lead_in = end > 1 or tokens[0].text.casefold() in vocabulary.APPROXIMATELY | vocabulary.EXTREMES
    return end if (starts_value or starts_named_value or end > 2) and is_lead_in else 0


def _start_of_tail(tokens: Tokens, start: int) -> int:
    """Where the units and words that end an answer begin. The number of tokens if there are none."""
    tail = index = len(tokens)
    depth = 0
    names_something = False
    while index > start + 1:
        if length := _exponent_ending_at(tokens, index):
            index -= length
            if tokens[index - 1].kind != "word" and tokens[index - 1].text not in (")", r"\Omega"):
                break
            continue
        index -= 1
        token = tokens[index]
        # An Ω after a plain number is a resistance. Anywhere else it is a variable.
        is_ohm = token.text == r"\Omega" and (tokens[index - 1].kind in ("number", "word"))
        is_unit_power = token.text in _POWER_SUFFIXES and tokens[index - 1].kind == "word"
        is_name = _is_droppable(token) or token.text == "°" or is_ohm or is_unit_power
        if not is_name and token.text not in _BETWEEN_UNITS:
            break
        names_something = names_something or is_name
        depth += {")": 1, "}": 1, "(": -1, "{": -1}.get(token.text, 0)
        can_open_tail = (is_name and token.text != "and") or token.text in ("(", r"\frac", r"\mu", "/")
        follows_value = tokens[index - 1].text not in ("_", "^", "+", "=", r"\frac", r"\sqrt")
        if names_something and can_open_tail and follows_value and depth == 0:
            tail = index
    is_angle = tail < len(tokens) and tokens[tail].text == "°"
    if is_angle and any(
        token.text in (r"\sin", r"\cos", r"\tan", r"\cot", r"\sec", r"\csc") for token in tokens
    ):
        return len(tokens)
    return tail


def _exponent_ending_at(tokens: Tokens, end: int) -> int:
    """How many tokens a unit's exponent, such as `^{-2}`, takes before `end`; 0 if there is none."""
    for length in range(2, min(6, end)):
        if tokens[end - length].text == "^" and _EXPONENT.fullmatch(spelling(tokens[end - length : end])):
            return length
    return 0


def _read_tail(tail: Tokens) -> tuple[Counter[str], set[str]]:
    units: Counter[str] = Counter()
    words = set()
    sign = 1
    power = 1
    prefix = ""
    for index, token in enumerate(tail):
        before = tail[index - 1].text if index else ""
        unit = vocabulary.UNITS.get(token.text)
        if unit is None and len(token.text) > 2:
            unit = vocabulary.UNITS.get(token.text.casefold()) or vocabulary.UNITS.get(_singular(token.text))
        if token.text in ("/", "per") or (before, token.text) == ("}", "{"):
            sign = -1
        elif token.text in _POWER_WORDS:
            power = _POWER_WORDS[token.text]
        elif token.text in (r"\mu", "k"):
            prefix = token.text
        elif before == "°" and token.text in ("C", "F"):
            words.add({"C": "celsiu", "F": "fahrenheit"}[token.text])  # as `_singular` leaves those words
        elif unit is not None and not (token.text == "in" and _is_preposition(tail, index)):
            if exponent := _EXPONENT.match(spelling(tail[index + 1 : index + 6])):
                power = int(exponent[1] or exponent[2])
            elif index + 1 < len(tail):
                power = _POWER_SUFFIXES.get(tail[index + 1].text, power)
            units[prefix + unit] += sign * power
            power = 1
            prefix = ""
        elif token.kind == "word" and token.text not in _POWER_SUFFIXES:
            words.add(_singular(token.text))
    return units, words


def _is_preposition(tail: Tokens, index: int) -> bool:
    """Tells "8 in total" from 8 inches."""
    following = tail[index + 1 : index + 2]
    return any(token.kind == "word" and token.text not in ("per", *_POWER_SUFFIXES) for token in following)
