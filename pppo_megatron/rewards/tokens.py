"""Turns an answer's LaTeX or plain text into tokens, leaving out what is only layout.

The hard part is to tell words from products of variables: `18 apples` is 18, and `18 mgh` is not.
"""

import re
import string
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pppo_megatron.rewards import vocabulary


class Token(NamedTuple):
    kind: Literal["number", "letters", "word", "command", "symbol"]
    """`letters` are variables side by side. A `word` is prose or a unit."""
    text: str
    spaced: bool = False
    """White space stands before it."""


Tokens = Sequence[Token]

OPENING_BRACKETS = ("(", "[", "{", r"\{", r"\langle")
_CLOSING_BRACKETS = (")", "]", "}", r"\}", r"\rangle")

_UNICODE = str.maketrans(vocabulary.UNICODE_AS_LATEX)
_SUPERSCRIPTS = re.compile("[⁻⁰¹²³⁴-⁹]+")
_AS_DIGITS = str.maketrans("⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "-0123456789")
# In the next two, group 1 is a matrix's row break. It is kept, and must not be read as half of a command.
_SPACING = re.compile(
    r"(\\\\)(?:\[\d\w+\])?|\\[,;:! ]|\\q?quad|\\(?:display|text)style|\\(?:no)?limits"
    r"|\\(?:left|right|middle|[bB]igg?[lrm]?)(?![a-zA-Z])\.?"
)
_DECORATION = re.compile(
    r"""(\\\\)
    | \\?\$ | \\[()\[\]]                # delimiters of formulas, and dollars
    | [€£¥`"✅]
    | \*\*(?!(?<=[\w)]\*\*)[\w(])       # Markdown's bold, but not the power in 2**3""",
    re.X,
)
_THOUSANDS_SPACER = re.compile(r"(?<=\d)(?:\{,\}|,\\! ?|\\[, ])(?=\d{3}(?!\d))")
_GROUPED_NUMBER = re.compile(r"(?<![\d,.^_])[1-9]\d{0,2}(?:[, ]\d{3})+(?!,?\d)")
_LIST_BRACKET = re.compile(r"[(\[]|\\\{|\\langle")
_REPEATING_DECIMAL = re.compile(r"(?<![\d.])(\d*)\.(\d*)\\(?:overline|bar|dot) ?(?:\{(\d+)\}|(\d))")
_DEGREE_SIGN = re.compile(r"\^ ?\\circ|\^ ?\{ ?\\circ ?\}|(?:\^ ?\{ ?\})?\\(?:text)?degree")
_PRIMES = re.compile(r"\^ ?\{(?: ?\\prime)+ ?\}|\^? ?\\prime")
_DERIVATIVE = re.compile(r"\\frac ?\{ ?(?:d|\\mathrm\{d\}) ?([a-z]) ?\} ?\{ ?(?:d|\\mathrm\{d\}) ?[xt] ?\}")
_ORDINAL_ENDING = re.compile(r"(?<=\d)(?:\^\{?(?:\\\w+\{)?(?:st|nd|rd|th)\}*|\\text\{(?:st|nd|rd|th)\})")
_BARE_ORDINAL_ENDING = re.compile(r"(?:(?<=1)st|(?<=2)nd|(?<=3)rd|(?<=\d)th)\b")
_LETTER_AS_TIMES = re.compile(r"(?<=\d) x (?=\d)|(?<=\d)x(?=\d)")
_OLD_UPRIGHT_FONT = re.compile(r"\{ ?\\rm\b|\\rm ?\{")
_POWER_BEFORE_SUBSCRIPT = re.compile(r"(?<=[a-zA-Z])(\^(?:\w|\{[^{}]*\}))(_(?:\w|\{[^{}]*\}))")
_COLOUR = re.compile(r"\\(?:text)?color\{\w+\}")
_LETTER_AS_UNION = re.compile(r"(?<=[)\]]) ?U ?(?=[(\[])")
_PYTHON_MODULE = re.compile(r"\b(?:np|math)\.(?=[a-z])")
_TOKEN = re.compile(
    r"""(?P<space>\ ?)(?:
      (?P<font>\\(?:text(?:bf|it|rm|normal|sf|tt)?|math(?:rm|bf|it|sf)|mbox|operatorname|boldsymbol|bm
                 |boxed|fbox|underline)\ ?\{)
    | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:(?!e\+[0-9](?![0-9]))[eE][-+]?[0-9]{1,4})?)  # 2e+1 has Euler's e
    | (?P<command>\\mathbb\ ?(?:\{\ ?[A-Z]\ ?\}|[A-Z])|\\(?:begin|end)\ ?\{\w+\*?\}|\\[a-zA-Z]+|\\.)
    | (?P<letters>[ap]\.m\b\.?|[a-zA-Z]{2,}['’](?:s|t)\b|[a-zA-Z]+)
    | (?P<word>[或和且]|[^\W\d_a-zA-Z或和且]+)
    | (?P<symbol><=|>=|!=|\*\*|[^ ])
    )""",
    re.X,
)
_UPRIGHT_FONT = re.compile(r"\\(?:text|mathrm|mbox|operatorname)")
_WORD_SHAPE = re.compile(
    r"""(?=(?i:[aeiou] | .[aeiouy] | .[hlr][aeiouy] | [cpt]hr | s[ckmnpqtw] | [dt]w | kn))  # starts as English does
        (?=.*[aeiouAEIOU]) [A-Za-z][a-z'’]+
    | [A-Z]{2,}s                                                                            # DVDs""",
    re.X,
)
_FEW_CONSONANTS = re.compile(r"[^aeiouyA-Z]{1,2}[^aeiouysA-Z]")  # mgh, but not the plural pts


def without_layout(text: str) -> str:
    """Drops spacing, the delimiters of formulas, currency signs and Markdown, and spells Unicode as LaTeX."""
    text = _SUPERSCRIPTS.sub(lambda power: f"^{{{power[0].translate(_AS_DIGITS)}}}", text)
    text = " ".join(text.translate(_UNICODE).split())
    text = _THOUSANDS_SPACER.sub("", text)
    text = _SPACING.sub(r"\1 ", text)
    text = _DECORATION.sub(r"\1", text)
    return " ".join(text.split()).lstrip(" *_").rstrip(" *_.")


def tokenize(text: str, group_thousands: bool = True) -> tuple[Token, ...]:
    """The tokens of an answer. With `group_thousands`, `1,200` is one number unless there are brackets."""
    text = _respell(without_layout(text))
    if group_thousands and not _LIST_BRACKET.search(text):
        text = _GROUPED_NUMBER.sub(lambda number: re.sub("[, ]", "", number[0]), text)
    tokens = _scan(text)
    while tokens and tokens[-1].text == ".":
        tokens.pop()
    return tuple(_with_words_marked(tokens))


def spelling(tokens: Tokens) -> str:
    """The tokens as one text, the same whatever the fonts, the spacing and the braces round one character."""
    parts: list[str] = []
    for token in tokens:
        if token.text == "}" and len(parts) > 1 and parts[-2] == "{" and _is_one_character(parts[-1]):
            del parts[-2]
        else:
            parts.append(token.text)
    text = ""
    for part in parts:
        if text[-1:].isdigit() and part[0].isdigit():
            text += " "
        text += part
    return text


def top_level(tokens: Tokens) -> Iterator[tuple[int, Token]]:
    """The tokens that no bracket encloses, with their places. Outer brackets themselves are among them."""
    depth = 0
    for index, token in enumerate(tokens):
        if token.text in _CLOSING_BRACKETS or token.text.startswith(r"\end"):
            depth -= 1
        if depth == 0:
            yield index, token
        if token.text in OPENING_BRACKETS or token.text.startswith(r"\begin"):
            depth += 1


def is_enclosed(tokens: Tokens) -> bool:
    """Whether the first token is a bracket that the last one closes."""
    return len(tokens) > 2 and [index for index, _ in top_level(tokens)] == [0, len(tokens) - 1]


def _is_one_character(text: str) -> bool:
    return len(text) == 1 or text in vocabulary.GREEK_LETTERS or text in (r"\pi", r"\infty")


def _respell(text: str) -> str:
    """Gives one spelling to each notation that spans several tokens."""
    text = _BARE_ORDINAL_ENDING.sub("", text)
    text = _LETTER_AS_TIMES.sub(" * ", text)
    text = _LETTER_AS_UNION.sub(r"\\cup ", text)
    text = _PYTHON_MODULE.sub("", text)
    if "\\" not in text and "^" not in text:
        return text
    text = _OLD_UPRIGHT_FONT.sub(r"\\mathrm{", _COLOUR.sub("", text))
    text = _ORDINAL_ENDING.sub("", text)
    text = _REPEATING_DECIMAL.sub(_as_fraction, text)
    text = _DEGREE_SIGN.sub("°", text)
    text = _PRIMES.sub(lambda primes: "'" * primes[0].count("prime"), text)
    text = _POWER_BEFORE_SUBSCRIPT.sub(r"\2\1", text)
    return _DERIVATIVE.sub(r"\1'", text)


def _as_fraction(repeating: re.Match[str]) -> str:
    whole, fixed = repeating[1], repeating[2]
    cycle = repeating[3] or repeating[4]
    numerator = int(whole + fixed + cycle) - int(whole + fixed or 0)
    return rf"\frac{{{numerator}}}{{{'9' * len(cycle)}{'0' * len(fixed)}}}"


def _scan(text: str) -> list[Token]:
    """Font commands vanish with their braces. What they set upright is a word, if it can be one."""
    tokens = []
    open_braces: list[str] = []  # a plain brace, or the font command that opened it
    upright_fonts = 0
    spaced = False
    for match in _TOKEN.finditer(text):
        kind = match.lastgroup
        assert kind is not None
        piece = match[kind]
        spaced = spaced or bool(match["space"])
        if kind == "font" or piece == "{":
            open_braces.append(piece)
            if _UPRIGHT_FONT.match(piece):
                upright_fonts += 1
            if kind == "font":
                continue
        elif piece == "}" and open_braces and (opening := open_braces.pop()) != "{":
            if _UPRIGHT_FONT.match(opening):
                upright_fonts -= 1
            continue
        tokens.append(_token(kind, piece, spaced, is_upright=upright_fonts > 0))
        spaced = False
    return tokens


def _token(kind: str, text: str, spaced: bool, is_upright: bool) -> Token:
    if kind == "number":
        return Token("number", text.removesuffix("."), spaced)
    if kind == "command":
        text = re.sub("[ {}]", "", text) if text.startswith(r"\mathbb") else text.replace(" ", "")
    text = vocabulary.SYNONYMS.get(text, text)
    if text.startswith("\\"):
        return Token("command", text, spaced)
    if not text[0].isalpha():
        return Token("symbol", text, spaced)
    if kind != "letters" or (is_upright and _can_be_word(text)) or text.casefold() in vocabulary.SHORT_WORDS:
        return Token("word", text, spaced)
    return Token("letters", text, spaced)


def _can_be_word(upright_letters: str) -> bool:
    r"""Some sets put variables in an upright font too, as in `2 \mathrm{mgh}`."""
    if upright_letters in vocabulary.UNITS or upright_letters in ("sq", *vocabulary.TWO_LETTER_WORDS):
        return True
    is_product = _is_alphabet_run(upright_letters) or _FEW_CONSONANTS.fullmatch(upright_letters)
    return len(upright_letters) > 1 and not is_product


def _is_alphabet_run(letters: str) -> bool:
    """`abc`, `yx` and the like."""
    return "".join(sorted(letters)) in string.ascii_lowercase


def _with_words_marked(tokens: list[Token]) -> list[Token]:
    """Finds the words among letters that no font marks as text: by their shape, then by their neighbours."""
    for index, token in enumerate(tokens):
        if token.kind == "letters" and len(token.text) > 1 and _is_word_alone(tokens, index):
            tokens[index] = token._replace(kind="word")
    for index in [*range(len(tokens)), *reversed(range(len(tokens)))]:
        if tokens[index].kind == "letters" and _is_word_in_context(tokens, index):
            tokens[index] = tokens[index]._replace(kind="word")
    return tokens


def _is_word_alone(tokens: Tokens, index: int) -> bool:
    token = tokens[index]
    before = tokens[index - 1] if index else None
    if before is not None and before.text in ("_", "^"):
        return False
    if token.text in vocabulary.UNITS_WITHOUT_FONT and before is not None:
        has_exponent = index + 1 < len(tokens) and tokens[index + 1].text == "^"
        if (has_exponent or before.text == r"\pi") and token.text not in vocabulary.UNITS_WITH_POWERS:
            return False
        is_in_brackets = before.text == "(" and before.spaced
        follows_value = before.kind in ("number", "word") or before.text in ("}", "/", r"\pi")
        return follows_value or is_in_brackets
    stands_apart = before is None or token.spaced or before.text in ("(", ",", "-", "/")
    # Three letters are enough for a whole answer ("Bob"), and two beside three more ("He ran").
    shortest = 3 if len(tokens) == 1 else 4
    if index + 1 < len(tokens) and tokens[index + 1].spaced and _has_word_shape(tokens[index + 1].text, 3):
        shortest = 2 if token.text[0].isupper() else 3
    return stands_apart and _has_word_shape(token.text, shortest)


def _is_word_in_context(tokens: Tokens, index: int) -> bool:
    token = tokens[index]
    before = tokens[index - 1] if index else Token("symbol", "")
    after = tokens[index + 1] if index + 1 < len(tokens) else Token("symbol", "")
    follows_prose = token.spaced and _is_prose(before)
    precedes_prose = after.spaced and _is_prose(after)
    if token.text in ("a", "A", "I"):
        return precedes_prose and (follows_prose or index == 0)
    if token.text in ("m", "s") and token.spaced and before.text in ("kg", "mol", "rad"):
        return before.kind == "word"
    if token.text in ("m", "s", "h"):  # the speeds m/s and km/h
        is_metres = token.text == "m" and token.spaced and spelling(tokens[index + 1 : index + 3]) == "/s"
        return is_metres or (before.text == "/" and index > 1 and tokens[index - 2].kind == "word")
    if token.text in ("k", "M") and after.text == r"\Omega":
        return before.kind == "number"
    if token.text in ("Mr", "Mrs", "Ms", "Dr"):
        return after.text == "."
    if token.text in ("C", "F"):
        return before.text == "°"
    looks_like_word = token.text.casefold() in vocabulary.TWO_LETTER_WORDS or _has_word_shape(token.text, 3)
    return looks_like_word and (follows_prose or precedes_prose)


def _is_prose(token: Token) -> bool:
    return token.kind == "word" and token.text not in ("or", "and") and len(token.text) > 1


def _has_word_shape(text: str, shortest: int) -> bool:
    return len(text) >= shortest and bool(_WORD_SHAPE.fullmatch(text)) and not _is_alphabet_run(text)
