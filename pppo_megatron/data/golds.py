"""From a gold's cell to the answers that the built-in graders compare with."""

import json
import re
from collections.abc import Sequence
from typing import Any

from pppo_megatron.data.cells import (
    as_chat,
    as_text,
    as_value,
    is_chat,
    unquoted_list,
)
from pppo_megatron.errors import InputError

MAX_ANSWER_WORDS = 6

# What a set or a spreadsheet writes where there is no answer.
PLACEHOLDER = re.compile(
    r"(?i:proof|not[ _]?found|n/a|nan|tbd|todo)|#N/[AD]|#NV|#[¡¿]?[A-ZÄÖÜ][A-ZÄÖÜ/0_ ]*[!?]|#{2,}|Err:\d{3}"
    r"|\d\d?-(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"  # what Excel makes of the fraction 1/2
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?P<unbraced>[^\s${]+))")
_STATED = re.compile(r"(?i:answer is|answer:):?\s*(?P<answer>[^\n]+?)\.?\s*\Z")
_PROSE = re.compile(r"(?<![\\\w{])[^\W\d_]{2,}\s+[^\W\d_]{2,}|\n")
_COUNT_OF_THINGS = re.compile(
    r"(?P<count>-?[\d./]+) \((?!mod\b)[A-Za-z][A-Za-z ]{2,}\)"
)  # as ASDiv's `9 (apples)`
_COMMA_NUMBER = re.compile(r"[-−+]?(?:\d+|\d{1,3}(?:[. \xa0\u202f]\d{3})+),\d+(?:[eE][-+]?\d+)?\s?%?")
_OTHER_USE_OF_MARKS = re.compile(r"[-−+]?\d*\.\d+|-?\d+(?:,-?\d+){2,}")  # `0.5` or `1,2,3`
_GROUPED_DIGITS = re.compile(r"[-−+]?[1-9]\d{0,2}(?:[.\s]\d{3})+")
_MAYBE_THOUSANDS = re.compile(r"[-−+]?[1-9]\d{0,2},\d{3}")


def dialogue_gold(cell: Any) -> Any:
    """The gold in a chat whose last message is the assistant's: its `ground_truth`, or else its text."""
    if not is_chat(cell) or as_chat(cell)[-1].role != "assistant":
        return None
    truth = cell[-1].get("ground_truth") or as_chat(cell)[-1].content
    return truth.get("value") if isinstance(truth, dict) else truth


def untouched(cell: Any) -> Any:
    """The gold as a user's verifier gets it: a number as its text, a list or an object as a Python value."""
    if isinstance(cell, list | dict | bytes | bool):
        return as_value(cell)
    if isinstance(cell, str):
        return str(cell)
    return as_text(cell) or None


def written_answer(cell: Any) -> str:
    """The cell's text, after GSM8K's mark `####` if it has one."""
    return as_text(cell).rpartition("####")[2].strip()


def answers_in(cell: Any, is_solution: bool) -> list[str]:
    """The answers in a gold's cell, any of which is right. A worked solution that states none gives none."""
    cell = unquoted_list(cell)
    # A list of numbers alone may as well be one answer, such as a point, and `as_text` refuses it.
    is_several = isinstance(cell, list) and any(type(item) is str for item in cell)
    items = cell if is_several else [cell]
    answers = [_answer(as_text(item), is_solution) for item in items]
    return list(dict.fromkeys(answer for answer in answers if answer))


def states_no_answer(text: str) -> bool:
    """Whether a cell is empty, or an explanation in which no answer is marked."""
    return not text or (len(text.split()) > MAX_ANSWER_WORDS and not _answer(text, is_solution=True))


def as_shown(cell: Any) -> str:
    """Any cell as text: a list or an object in JSON."""
    if isinstance(cell, list | dict | bytes):
        return json.dumps(as_value(cell), ensure_ascii=False, default=str)
    return as_text(cell)


def _answer(text: str, is_solution: bool) -> str:
    if "####" in text:
        return written_answer(text)
    is_prose = _PROSE.search(text) is not None
    if is_solution or is_prose:
        boxed = _last_box(text)
        if boxed is not None:
            return boxed
    if is_solution and is_prose:
        stated = _STATED.search(text[-1000:])
        if stated:
            return stated["answer"]
        if text.endswith(".") or len(text.split()) > MAX_ANSWER_WORDS:
            return ""
    counted = _COUNT_OF_THINGS.fullmatch(text)
    return counted["count"] if counted else text


def _last_box(text: str) -> str | None:
    boxes = list(_BOX.finditer(text))
    if not boxes:
        return None
    if boxes[-1]["unbraced"]:
        return boxes[-1]["unbraced"].rstrip(".,")
    inside = text[boxes[-1].end() :]
    depth = 1
    for token in re.finditer(r"\\.|[{}]", inside):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if depth == 0:
            return inside[: token.start()].strip()
    return None


def has_decimal_commas(answers: Sequence[str]) -> bool:
    """For the golds of a file divided by semicolons. Stops if they could be read either way."""
    commas = [answer for answer in answers if _COMMA_NUMBER.fullmatch(answer)]
    others = [answer for answer in answers if _OTHER_USE_OF_MARKS.fullmatch(answer)]
    if not commas:
        return False
    if not others and not all(_MAYBE_THOUSANDS.fullmatch(answer) for answer in commas):
        return True
    beside = f", beside {others[0]!r}," if others else ""
    raise InputError(
        f"the gold {commas[0]!r}{beside} may or may not have a decimal comma. "
        "Set data.decimal_comma to true or false."
    )


def with_decimal_point(answer: str) -> str:
    """`1.234,5` is `1234.5`, and `1.234` and `1 234` are `1234`."""
    if _COMMA_NUMBER.fullmatch(answer) or _GROUPED_DIGITS.fullmatch(answer):
        return re.sub(r"[.\s]", "", answer).replace(",", ".")
    return answer
