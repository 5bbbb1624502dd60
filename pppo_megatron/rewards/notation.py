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
    (
        r"(\\\\)(?:\[\d\w+\])?|\\[,;:! ]|\\q?quad|\\displaystyle|\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])",
        r"\1 ",
    ),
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
    (r"\^ ?\\circ|\^ ?\{ ?\\circ ?\}|\\degree", "°"),
    (r"(sin|cos|tan|cot|sec|csc) ?(?:\( ?([\d.]+) ?° ?\)|([\d.]+) ?°)", r"\1(\\frac{\2\3\\pi}{180})"),
    (r"(?<=[\d}]) ?° ?[CF]?$", " deg"),
    ("°", ""),
    (r"\\varnothing|∅", r"\\emptyset"),
    (r" ?(?:\\?%|\bper ?cent\b)", "%"),
    (r"(?<=\d)_ ?\{ ?(\d+) ?\}", r"_\1"),
    (r"(?<=\d) ?\^?\{? ?(?:st|nd|rd|th) ?\}?$", ""),
    (r"(?<![\\a-zA-Z])pi\b", r"\\pi"),
    (r"\\binom ?(\d) ?(\d)", r"\\binom{\1}{\2}"),
    (r"(?<![\\a-zA-Z_])([a-eim-z]) ?\((?=[^(),]+[-+][^(),]+\))", r"\1 \\cdot ("),  # a product, not a call
]
_REPEATING = re.compile(r"(?<![\d.])(\d*)\.(\d*)\\(?:overline|bar) ?\{?(\d+)\}?")
_UPRIGHT = re.compile(r"\\(?:text|mathrm|mbox) ?\{ ?(?![ie]\})[^\W\d]")
_UNITS = [
    *("mm|millimet(?:er|re)", "cm|centimet(?:er|re)", "m|met(?:er|re)", "km|kilomet(?:er|re)", "mi|mile"),
    *("in|inch|inche", "ft|foot|feet", "yd|yard", "g|gram", "kg|kilogram", "lb|pound", "oz|ounce"),
    *("ml|millilit(?:er|re)", "l|lit(?:er|re)", "s|sec|second", "min|minute", "h|hr|hour", "day", "week"),
    *("month", "year", "cent", "dollar", "deg|degree", "rad|radian", r"a\.?m", r"p\.?m"),
]
_UNIT = re.compile(rf"(?:(?:square|sq\.?|cubic) )?(?:{'|'.join(f'({unit})' for unit in _UNITS)})s?\b", re.I)
_QUANTITY = re.compile(
    r"((?:\\[a-zA-Z]++|[a-zA-Z] ?=|[^a-zA-Z])+?)(?<=[\d}i%)])( ?[^\W\d_](?:[^\W\d_]|[ /.]|\^\{?\d\}?)*+)"
)
_CHANGES_VALUE = re.compile(
    r"\b(?:or|and|not|than|least|most|plus|minus|squared|cubed|factorial|dozen|hundred|thousand"
    r"|[mb]illion|trillion|half|halves|thirds?|fourths?|sin|cos|tan|log|ln|[a-z]{0,3}xy[a-z]?|abc)s?\b"
)
_GROUPED = re.compile(r"(?<![\d,.])[1-9]\d{0,2}(?:[, ]\d{3})+(?!,?\d)")
_NUMBER = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,4})?")
_IN_BASE = re.compile(r"\(?([0-9A-F]+)\)?(?:_\{?(\d+)\}?)?")
_CLOCK = re.compile(r"[012]?\d:[0-5]\d")
_WORDS = re.compile(r"[^\W\d_]{2,}(?:[ '-][^\W\d_]+)*")


def _as_fraction(repeating: re.Match[str]) -> str:
    whole, fixed, cycle = repeating.groups()
    numerator = int(whole + fixed + cycle) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(cycle)}{'0' * len(fixed)}}}"


@lru_cache(maxsize=4096)
def tidy(text: str) -> str:
    """Drops fonts, spacing, delimiters, currency and Markdown."""
    text = " ".join(text.translate(_SYMBOLS).split())
    for pattern, replacement in _LAYOUT:
        text = re.sub(pattern, replacement, text)
    return text


@lru_cache(maxsize=4096)
def normalize(text: str) -> tuple[str, int | None]:
    """The bare value, and which of the known units it came with."""
    upright = bool(_UPRIGHT.search(text))
    text = tidy(text)
    for pattern, replacement in _NOTATION:
        text = re.sub(pattern, replacement, text).strip()
    text, unit = _split_unit(_REPEATING.sub(_as_fraction, text), upright)
    if not re.search(r"[(\[]|\\\{", text):  # between brackets, commas separate entries
        text = _GROUPED.sub(lambda number: re.sub("[, ]", "", number[0]), text)
    return re.sub(r"^([-+]) ", r"\1", text), unit


def _split_unit(text: str, upright: bool) -> tuple[str, int | None]:
    """Letters after a number are a unit if they are a known one, a word, or set as text; else variables."""
    quantity = _QUANTITY.fullmatch(text)
    if not quantity or _CHANGES_VALUE.search(quantity[2]) or not re.search(r"\d|\\pi", quantity[1]):
        return text, None
    value, letters = quantity.groups()
    if len(letters.partition("^")[0]) > 1 and (known := _UNIT.match(letters.strip())):
        return value, known.lastindex
    return (value if upright or re.match(r" [a-zA-Z]{3}| ?[\u4e00-\u9fff]", letters) else text), None


def plain_verdict(gold: str, answer: str) -> bool | None:
    """Whether the two agree, or None where only algebra can tell."""
    if tidy(gold) and _squeeze(tidy(gold)) == _squeeze(tidy(answer)):
        return True
    as_text = _UPRIGHT.search(gold)
    (gold, gold_unit), (answer, unit) = normalize(gold), normalize(answer)
    if not gold or not answer or (gold_unit and unit and gold_unit != unit):
        return False
    if _NUMBER.fullmatch(gold) and _NUMBER.fullmatch(answer):
        return Decimal(gold) == Decimal(answer)
    if _squeeze(gold) == _squeeze(answer):
        return True
    # Letters in alphabetical order, such as "abc", are a product.
    if _WORDS.fullmatch(gold) and (as_text or _is_word(gold) or gold.casefold() == answer.casefold()):
        return _phrase(gold) == _phrase(answer)
    if _CLOCK.fullmatch(gold) and _CLOCK.fullmatch(answer):  # not a ratio
        return gold.lstrip("0") == answer.lstrip("0")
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
