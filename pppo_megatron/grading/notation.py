"""Strips what is only notation from an answer, and settles the pairs that need no algebra."""

import re
from decimal import Decimal
from functools import lru_cache

_SYMBOLS = str.maketrans(
    {"−": "-", "×": r"\times ", "·": r"\cdot ", "π": r"\pi ", "∞": r"\infty ", "∪": r"\cup ", "±": r"\pm "}
    | {"≤": r"\le ", "≥": r"\ge ", "≈": r"\approx ", "²": "^2", "³": "^3", "，": ",", "。": ".", "~": " "}
)
_TEXT = r"\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|boldsymbol|boxed|fbox) ?\{([^{}]*)\}"
_LAYOUT = [
    (r"(?<=\d)(?:\{,\}|,\\! ?|\\[, ])(?=\d{3}(?!\d))", ""),
    (r"(\\\\)|\\[,;:! ]|\\q?quad|\\displaystyle|\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])", r"\1 "),
    (r"(\\\\)|\\?\$|\\[()\[\]]|[€£¥`\"✅]|\*\*(?!(?<=[\w)]\*\*)[\w(])", r"\1"),
    (r"\\[dtc]frac", r"\\frac"),
    (_TEXT, r" \1 "),
    (_TEXT, r" \1 "),
    (r"\s+", " "),
    (r"^[ *_]+|[ *_.]+$", ""),
]
_NOTATION = [
    (r"^(?i:(?:final )?answer ?: ?)|^\([A-E]\) (?=[-\d\\])|(?<=.) ?\\approx[^,]*$", ""),
    (r"^\\(?:boxed|fbox) ?\{(.*)\}$", r"\1"),
    (r"√ ?(?:\(([^()]*)\)|(\d+|\w))", r"\\sqrt{\1\2}"),
    (r"(?<![\d.])(\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
    (r"(?:\^ ?\\circ|\^ ?\{ ?\\circ ?\}|°|\\degree)(?: ?[CF]\b)?", ""),
    (r" ?(?:\\?%|\bper ?cent\b)", "%"),
    (r"(?<=\d)_ ?\{ ?(\d+) ?\}", r"_\1"),
    (r"(?<![\d.])(\d*)\.(\d*)\\(?:overline|bar) ?\{?(\d+)\}?", lambda m: _repeating(*m.groups())),
]
_UNITS = [
    *("mm|millimet(?:er|re)", "cm|centimet(?:er|re)", "m|met(?:er|re)", "km|kilomet(?:er|re)", "mi|mile"),
    *("in|inch|inche", "ft|foot|feet", "yd|yard", "g|gram", "kg|kilogram", "lb|pound", "oz|ounce"),
    *("ml|millilit(?:er|re)", "l|lit(?:er|re)", "s|sec|second", "min|minute", "h|hr|hour", "day", "week"),
    *("month", "year", "cent", "dollar", "deg|degree", "rad|radian"),
]
_UNIT = re.compile(rf"(?:(?:square|sq\.?|cubic) )?(?:{'|'.join(f'({unit})' for unit in _UNITS)})s?\b", re.I)
_QUANTITY = re.compile(r"((?:\\[a-zA-Z]++|[a-zA-Z] ?=|[^a-zA-Z])+?) ((?:[^\W\d_]|[ /.]|\^\{?\d\}?)+)")
_CHANGES_VALUE = re.compile(
    r"\b(?:or|and|not|than|least|most|plus|minus|squared|cubed|factorial|pi|dozen|hundred|thousand"
    r"|[mb]illion|trillion|half|halves|thirds?|fourths?|sin|cos|tan|log|ln|[a-z]{0,3}xy[a-z]?|abc)s?\b"
)
_GROUPED = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:[, ]\d{3})+(?!,?\d)")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,4})?")
_IN_BASE = re.compile(r"\(?([0-9A-F]+)\)?(?:_\{?(\d+)\}?)?")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*")


def _repeating(whole: str, fixed: str, cycle: str) -> str:
    numerator = int(whole + fixed + cycle) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(cycle)}{'0' * len(fixed)}}}"


def tidy(text: str) -> str:
    """Drops fonts, spacing, delimiters, currency and Markdown."""
    text = " ".join(text.translate(_SYMBOLS).split())
    for pattern, replacement in _LAYOUT:
        text = re.sub(pattern, replacement, text)
    return text


@lru_cache(maxsize=4096)
def normalize(text: str) -> tuple[str, int | None]:
    """The bare value, and which of the known units it came with."""
    text, unit = tidy(text), None
    for pattern, replacement in _NOTATION:
        text = re.sub(pattern, replacement, text).strip()  # type: ignore[call-overload]
    if (quantity := _QUANTITY.fullmatch(text)) and re.search(r"(?:\d|\\pi)[%})]*$", quantity[1]):
        known = _UNIT.match(quantity[2])
        if (known or re.match(r"[a-zA-Z]{3}|[\u4e00-\u9fff]", quantity[2])) and not _CHANGES_VALUE.search(
            quantity[2]
        ):
            text, unit = quantity[1], known.lastindex if known else None
    if not re.search(r"[(\[]|\\\{", text):  # between brackets, commas separate entries
        text = _GROUPED.sub(lambda number: re.sub("[, ]", "", number[0]), text)
    return re.sub(r"^([-+]) ", r"\1", text), unit


def plain_verdict(gold: str, answer: str) -> bool | None:
    """Whether the two agree, or None where only algebra can tell."""
    (gold, gold_unit), (answer, unit) = normalize(gold), normalize(answer)
    if not gold or not answer or (gold_unit and unit and gold_unit != unit):
        return False
    if _NUMBER.fullmatch(gold) and _NUMBER.fullmatch(answer):
        return Decimal(gold) == Decimal(answer)
    if _squeeze(gold) == _squeeze(answer):
        return True
    # Letters in alphabetical order, such as "abc", are a product.
    if _WORDS.fullmatch(gold) and (_is_word(gold) or gold.casefold() == answer.casefold()):
        return _phrase(gold) == _phrase(answer)
    ours, theirs = _IN_BASE.fullmatch(gold), _IN_BASE.fullmatch(answer)
    if ours and theirs and (ours[2] or theirs[2]):
        same_base = ours[2] == theirs[2] or not (ours[2] and theirs[2])
        return same_base and ours[1].lstrip("0") == theirs[1].lstrip("0")
    return None


def _squeeze(text: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _is_word(text: str) -> bool:
    return list(text) != sorted(set(text))


def _phrase(text: str) -> str:
    return re.sub(r"^(?:an?|the) ", "", text.casefold())
