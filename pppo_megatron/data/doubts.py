"""Where columns' names leave a doubt, the cells settle it or the reading stops. No question is read in part."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from pppo_megatron.data.cells import as_chat, is_chat
from pppo_megatron.data.columns import Layout
from pppo_megatron.data.golds import as_shown, states_no_answer
from pppo_megatron.data.instructions import without_any_instruction
from pppo_megatron.data.overlap import contains
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.errors import InputError

NUMBER = re.compile(r"#?\d+(?:\.0?)?")
# `7`, `3.2`, `4b`, `Problem 7`, `P-7`, `2024-II-7`
IDENTIFIER = re.compile(
    r"#?\d+(?:\.\d+)*[a-z]?[.)]?|[A-Za-z]+[ ._#-]{0,2}\d+[a-z]?|\d{4}(?:[-_ ]\w{1,4}){1,3}"
)
NUMBER_OR_FLAG = re.compile(r"[-\d.]+|(?i:true|false)")

type Cells = Mapping[str, Any]


def settle(layout: Layout, rows: Sequence[Cells], settings: DataSettings) -> None:
    """Correct `layout` by what the table's distinct rows hold."""
    if settings.as_written:
        return
    if layout.question and not settings.question_column:
        layout.question = _question_column([layout.question, *layout.other_questions], rows)
    if layout.answer and layout.other_answers:
        layout.answer = _answer_column([layout.answer, *layout.other_answers], rows)
    if _are_variables(layout, rows):
        layout.options = []


def _question_column(columns: list[str], rows: Sequence[Cells]) -> str:
    """The first that holds more than the problems' numbers, provided that the others add nothing to it."""
    texts = {column: _texts(rows, column) for column in columns}
    filled = [column for column in columns if any(texts[column])] or columns
    worded = [column for column in filled if not _all_match(IDENTIFIER, texts[column])] or filled
    chosen, *others = worded
    if any(texts[chosen]) and _all_match(NUMBER, texts[chosen]):
        raise InputError(
            f"the column {chosen!r} holds only numbers. "
            "Name the questions' column with data.question_column or data.template."
        )

    for other in others:
        for question, text in zip(texts[chosen], texts[other], strict=True):
            if text != question and not contains(question, without_any_instruction(text)):
                raise InputError(
                    f"the columns {chosen!r} and {other!r} could each be the question, and they differ: "
                    f"{question[:60]!r} and {text[:60]!r}. Say what to ask with data.template, as in "
                    f'data.template="{{{chosen}}} {{{other}}}" or data.template="{{{chosen}}}".'
                )
    for other in others:  # the same questions, with a system message that would otherwise be lost
        has_more_messages = any(is_chat(row[other]) and len(row[other]) > 1 for row in rows)
        if has_more_messages and all(map(contains, texts[other], texts[chosen])):
            return other
    return chosen


def _answer_column(columns: list[str], rows: Sequence[Cells]) -> str:
    """The first, unless it is empty, or holds long explanations where another holds answers."""
    for column in columns:
        texts = _texts(rows, column)
        if not all(map(states_no_answer, texts)):
            return column
    return columns[0]


def _are_variables(layout: Layout, rows: Sequence[Cells]) -> bool:
    """Columns `a` and `b` are a question's numbers more often than its options, unless the golds name them."""
    names = [column.strip() for column in layout.options]
    if not names or len(names[0]) > 1 or (len(names) > 2 and names[0].isupper()):
        return False
    golds = {gold.strip("()").lower() for gold in _texts(rows, layout.answer)} if layout.answer else set()
    return golds.isdisjoint(name.lower() for name in names)


def refuse_unread_parts(layout: Layout, cells: Cells, shown: str) -> None:
    """Stop if a suspect column of this row holds something that the model is not `shown`."""
    for column in layout.suspects:
        if NUMBER_OR_FLAG.fullmatch(str(cells[column])):
            continue
        for text in _texts_inside(cells[column]):
            if not contains(shown, text):
                question = f"{{{layout.question}}}"
                raise InputError(
                    f"the column {column!r} may be part of the question: it holds {text[:60]!r}. Put it in with "
                    f'data.template="{{{column}}} {question}", or leave it out with data.template="{question}".'
                )


def _texts_inside(cell: Any) -> list[str]:
    if isinstance(cell, dict):
        cell = list(cell.values())
    if not isinstance(cell, list):
        return [] if cell is None else [str(cell)]
    texts = []
    for item in cell:
        texts += _texts_inside(item)
    return texts


def _all_match(pattern: re.Pattern[str], texts: list[str]) -> bool:
    return all(pattern.fullmatch(text) for text in texts if text)


def _texts(rows: Sequence[Cells], column: str) -> list[str]:
    """Each cell as text, for comparing columns. A cell that is unfit is refused later, with its row's number."""
    texts = []
    for row in rows:
        try:
            texts.append(_text(row[column]))
        except InputError:
            texts.append(str(row[column])[:1000])
    return texts


def _text(cell: Any) -> str:
    if is_chat(cell):
        return "\n".join(message.content for message in as_chat(cell) if message.role != "system")
    return "" if cell == [] else as_shown(cell)
