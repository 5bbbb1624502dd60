"""Finds what a response gives as its answer. Runs in the trainer's process, so it is linear in the text."""

import re
from collections import deque
from collections.abc import Sequence

MAX_ANSWER = 1000
"""Characters. Nothing longer is an answer, which bounds the cost of every later step."""
_MAX_STATEMENTS = 32

_END_TOKEN = re.compile(r"<[|｜][\w▁]{1,30}[|｜]>|</s>|</answer>")
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]")
_UNBRACED = re.compile(r"[^\s$]*")
_LABEL = re.compile(r"(?:answer|Answer|ANSWER|答案)(?:>|[*_\"'} ]{0,4}[:：])(?:[\s*_}]|\$\$|\\\[)*+")
_LINE = re.compile(r"(?:.*(?::|\bis) *\n(?:\s|\$\$|\\\[)*+)?(.*)")  # "It is:" leads on to the next line
_JSON_VALUE = re.compile(r'"[^"]*"|[^,}]*')
_OPENS_LINE = re.compile(r"(?:^|[\n.{<>])[\W_]*(?:(?:so|the|my|final|correct),? )*\Z", re.I)
_REMARK = re.compile(
    r"\.\s|,? \(?(?:because|since|which|where|i\.e\.)\W| \((?:(?!or )[a-z]{2,} |[-\d +*/×=]+\)\.?$)"
)
_LEAD_IN = re.compile(r"^.*\b(?:is|are|equals|be) (?=.*[\d$\\])")
_LAYOUT = re.compile(r"\\(?:text|q?quad|[,;: ()\[\]])|[\s${}*]|\b[a-zA-Z](?:_\{?\d\}?)? ?=")
_JOINER = re.compile(r",|,?and|[,(]?or(?!rather)[a-z,]{0,20}")


def accepted_golds(gold: str | Sequence[str]) -> tuple[str, ...]:
    """A built-in reward's `gold` argument, which is one answer or several, as a tuple."""
    return (gold,) if isinstance(gold, str) else tuple(gold)


def final_reply(response: str) -> str | None:
    """The text after the thinking, or None if the thinking never ends."""
    reply = response.rpartition("</think>")[2]
    return None if "<think>" in reply else _END_TOKEN.sub("", reply)


def statements(reply: str) -> list[tuple[str, bool]]:
    """The last boxes and "Answer:" lines as (text, is a box), latest first."""
    boxes = _boxes(reply)
    found = [(end, text, True) for _, end, text in boxes]
    for label in deque(_LABEL.finditer(reply), _MAX_STATEMENTS):
        start = label.start()
        # "Let us check the answer: ..." states nothing.
        if reply[start] == "a" and not _OPENS_LINE.search(reply[max(0, start - 30) : start]):
            continue
        if line := _LINE.findall(reply[label.end() : label.end() + MAX_ANSWER + 1])[0].strip():
            if '"' in label[0]:
                line = _JSON_VALUE.findall(line)[0]
            found.append((start, line if len(line) <= MAX_ANSWER else "", False))
    return [(text, boxed) for _, text, boxed in sorted(found, reverse=True)]


def stated_answer(reply: str) -> str | None:
    """The last statement's value: None if there is no statement, empty if it cannot be read."""
    for text, boxed in statements(reply):
        return text if boxed else _LEAD_IN.sub("", _REMARK.split(text, maxsplit=1)[0])
    return None


def _boxes(reply: str) -> list[tuple[int, int, str]]:
    """(start, end, content). Boxes joined by "and", "or" or a comma are one list, so a hedge is no answer."""
    boxes: list[tuple[int, int, str]] = []
    for opening in deque(_BOX.finditer(reply), _MAX_STATEMENTS):
        start = opening.start()
        text, length = _argument(reply[opening.end() : opening.end() + MAX_ANSWER])
        if length and not text:  # an echo of the instruction's empty box
            continue
        if boxes and start < boxes[-1][1]:  # of nested boxes, the outer one counts
            continue
        if boxes and _joins(reply[boxes[-1][1] : start]):
            start, _, earlier = boxes.pop()
            text = text if text == earlier else f"{earlier}, {text}"
        boxes.append((start, opening.end() + length, text if len(text) <= MAX_ANSWER else ""))
    return boxes


def _joins(gap: str) -> bool:
    return len(gap) < 60 and bool(_JOINER.fullmatch(_LAYOUT.sub("", gap)))


def _argument(text: str) -> tuple[str, int]:
    """The LaTeX argument that opens `text`, and its length; ("", 0) if it never closes."""
    if not text.startswith("{"):
        word = _UNBRACED.findall(text)[0]
        return word, len(word)
    depth = 0
    for brace in _BRACE.finditer(text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[1 : brace.start()].strip(), brace.end()
    return "", 0
