"""Finds what a response gives as its answer. Runs in the trainer's process, so it is linear in the text."""

import re
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

MAX_ANSWER = 1000
"""Characters. Nothing longer is an answer, which bounds the cost of every later step."""
_MAX_STATEMENTS = 32

_END_TOKEN = re.compile(r"<[|｜][\w▁]{1,30}[|｜]>|</s>|</answer>")

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]")  # an escaped brace is matched so that it is not counted
_UNBRACED_ARGUMENT = re.compile(r"[^\s$]*")
# Two boxes are one list if, once layout and names such as "x_2 =" are gone, only a conjunction parts them.
_LAYOUT_BETWEEN_BOXES = re.compile(r"\\(?:text|q?quad|[,;: ()\[\]])|[\s${}*]|\b[a-zA-Z](?:_\{?\d\}?)? ?=")
_CONJUNCTION = re.compile(r",|,?and|[,(]?or(?!rather)[a-z,]{0,20}")
_NAME_BEFORE_BOX = re.compile(r"(?<![\w\\^+-])[a-zA-Z](?:_\{?\d\}?)? ?= ?\$?\Z")

_ANSWER_LABEL = re.compile(
    r"""(?:answer|Answer|ANSWER|答案)
    (?:>|[*_"'}\ ]{0,4}[:：])       # <answer>, **Answer**: or "answer":
    (?:[\s*_}]|\$\$|\\\[)*+         # whatever layout stands before the value""",
    re.X,
)
# What may stand before a lower-case "answer:" that states one. "Let us check the answer:" does not.
_START_OF_SENTENCE = re.compile(r"(?:^|[\n.{<>])[\W_]*(?:(?:so|the|my|final|correct),? )*\Z", re.I)
# The rest of the line. One that ends in a colon or "is" leads on to the next.
_ANSWER_LINE = re.compile(r"(?:.*(?::|\bis) *\n(?:\s|\$\$|\\\[)*+)?(.*)")
_JSON_VALUE = re.compile(r'"[^"]*"|[^,}]*')
_REMARK_AFTER_VALUE = re.compile(
    r"""(?<!\bMr)(?<!\bMrs)(?<!\bMs)(?<!\bDr)\.\s               # a new sentence
    | ,?\ \(?(?:because|since|which|where|i\.e\.)\W
    | \ \((?:(?!or\ )[a-z]{2,}\ |[-\d\ +*/×=]+[-+*/×=][\d\ ]+\)\.?$)  # (the sum of both), (25 + 33)""",
    re.X,
)
_WORDS_BEFORE_VALUE = re.compile(r"^.*\b(?:is|are|equals|be) (?=.*[\d$\\])")


class Statement(NamedTuple):
    """A box or an "Answer:" line. Its text is empty if it cannot be read."""

    position: int
    text: str
    is_boxed: bool


class _Box(NamedTuple):
    start: int
    end: int
    text: str


def accepted_golds(gold: str | Sequence[str]) -> tuple[str, ...]:
    """A built-in reward's `gold` argument, which is one answer or several, as a tuple."""
    return (gold,) if isinstance(gold, str) else tuple(gold)


def final_reply(response: str) -> str | None:
    """The text after the thinking, or None if the thinking never ends."""
    reply = response.rpartition("</think>")[2]
    return None if "<think>" in reply else _END_TOKEN.sub("", reply)


def statements(reply: str) -> list[Statement]:
    """The last boxes and "Answer:" lines, latest first."""
    found = [Statement(box.end, box.text, is_boxed=True) for box in _boxes(reply)]
    for label in deque(_ANSWER_LABEL.finditer(reply), _MAX_STATEMENTS):
        start = label.start()
        if reply[start] == "a" and not _START_OF_SENTENCE.search(reply[max(0, start - 30) : start]):
            continue
        line = _ANSWER_LINE.findall(reply[label.end() : label.end() + MAX_ANSWER + 1])[0].strip()
        if not line:
            continue
        if '"' in label[0]:
            line = _JSON_VALUE.findall(line)[0]
        found.append(Statement(start, line if len(line) <= MAX_ANSWER else "", is_boxed=False))
    return sorted(found, reverse=True)


def stated_answer(reply: str) -> str | None:
    """The last statement's value: None if there is no statement, empty if it cannot be read."""
    found = statements(reply)
    if not found:
        return None
    if found[0].is_boxed:
        return found[0].text
    sentence = _REMARK_AFTER_VALUE.split(found[0].text, maxsplit=1)[0]
    return _WORDS_BEFORE_VALUE.sub("", sentence)


def _boxes(reply: str) -> list[_Box]:
    """Boxes joined by "and", "or" or a comma are one list, so that a hedge is no answer."""
    boxes: list[_Box] = []
    for opening in deque(_BOX.finditer(reply), _MAX_STATEMENTS):
        start = opening.start()
        text, length = _argument(reply[opening.end() : opening.end() + MAX_ANSWER])
        if length and not text:  # an echo of the instruction's empty box
            continue
        if boxes and start < boxes[-1].end:  # of nested boxes, the outer one counts
            continue
        if boxes and (conjunction := _conjunction(reply[boxes[-1].end : start])):
            earlier = boxes.pop()
            if text != earlier.text:
                first = _with_name(reply, earlier.start, earlier.text)
                text = f"{first}{conjunction}{_with_name(reply, start, text)}"
            start = earlier.start
        boxes.append(_Box(start, opening.end() + length, text if len(text) <= MAX_ANSWER else ""))
    return boxes


def _conjunction(gap: str) -> str | None:
    """How the text between two boxes joins them, or None if it does not."""
    if len(gap) >= 60 or not (words := _CONJUNCTION.fullmatch(_LAYOUT_BETWEEN_BOXES.sub("", gap))):
        return None
    return r" \text{ or } " if "or" in words[0] else ", "


def _with_name(reply: str, start: int, text: str) -> str:
    r"""A box's text with the name that stands before the box, as in `y = \boxed{4}`, which fixes its place."""
    name = _NAME_BEFORE_BOX.search(reply, max(0, start - 12), start)
    return text if name is None or "=" in text else name[0].rstrip("$") + text


def _argument(text: str) -> tuple[str, int]:
    """The LaTeX argument that opens `text`, and its length; ("", 0) if it never closes."""
    if not text.startswith("{"):
        word = _UNBRACED_ARGUMENT.findall(text)[0]
        return word, len(word)
    depth = 0
    for brace in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[1 : brace.start()].strip(), brace.end()
    return "", 0
