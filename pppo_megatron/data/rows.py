"""From one table's rows to problems."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from string import ascii_uppercase
from typing import Any

from pppo_megatron.data import choices, golds
from pppo_megatron.data.cells import as_chat, as_text, as_value, digest, is_chat, with_backslashes_restored
from pppo_megatron.data.columns import (
    DIALOGUES,
    SOLUTIONS,
    Layout,
    Needs,
    layout_by_names,
    plain_name,
    refuse_unread_parts,
    settle,
)
from pppo_megatron.data.instructions import (
    has_instruction,
    without_any_instruction,
    without_stock_instructions,
)
from pppo_megatron.data.overlap import loose_key
from pppo_megatron.data.problem import Message, Problem
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.data.tables import Table
from pppo_megatron.errors import InputError

EMPTY = "with an empty question or answer"


@dataclass(slots=True)
class DistinctRow:
    """A row and its copies, and what became of them."""

    number: int
    """Where it first stands, from 1."""
    cells: dict[str, Any]
    copies: int = 0
    options: choices.Options | None = None
    answers: list[str] = field(default_factory=list)
    problem: Problem | None = None
    dropped: str = ""
    """Why it gives no problem, in words that follow "dropped 3 rows"."""


def read_rows(
    table: Table, settings: DataSettings, needs: Needs, seed: int
) -> tuple[list[DistinctRow], Layout]:
    """The table's distinct rows, each with its problem or the reason why it has none."""
    layout = layout_by_names(table, settings, needs)
    everything = _distinct_rows(table, layout.read + layout.suspects)
    for row in everything:
        if _repeats_the_header(row, layout):
            row.dropped = "that repeat the header"
    rows = [row for row in everything if not row.dropped]
    settle(layout, [row.cells for row in rows], settings)

    for row in rows:
        with _blaming(row):
            if table.is_json and not settings.as_written:
                _restore_backslashes(row, layout)
            if layout.options:
                row.options = choices.read_options([row.cells[column] for column in layout.options])
            row.answers = _answers(row, layout, settings, needs, table.is_json)
    _read_decimal_commas(rows, table, settings, needs)
    _letter_the_golds(rows, layout, needs)

    if layout.answer and plain_name(layout.answer) in SOLUTIONS + DIALOGUES:
        _check_solutions(rows, layout, needs)
    for row in rows:
        with _blaming(row):
            problem = _problem(row, layout, settings, needs, seed)
        row.dropped = _reason_to_drop(problem, layout, settings, needs)
        if not row.dropped:
            row.problem = problem
    return everything, layout


def _distinct_rows(table: Table, columns: list[str]) -> list[DistinctRow]:
    """Copies cost no memory and little time: DAPO has 100 of every row."""
    rows: dict[bytes, DistinctRow] = {}
    for number, cells in enumerate(table.select(columns), 1):
        key = pickle.dumps(cells)  # a cell may be a list, which has no hash
        row = rows.get(key)
        if row is None:
            row = rows[key] = DistinctRow(number, dict(zip(columns, cells, strict=True)))
        row.copies += 1
    return list(rows.values())


@contextmanager
def _blaming(row: DistinctRow) -> Iterator[None]:
    try:
        yield
    except (InputError, UnicodeError) as error:
        raise InputError(f"row {row.number}: {error}") from error


def _repeats_the_header(row: DistinctRow, layout: Layout) -> bool:
    """As in files that were joined end to end."""
    for column in layout.read:
        cell = row.cells[column]
        if not isinstance(cell, str) or plain_name(cell[:200].lstrip("\ufeff")) != plain_name(column):
            return False
    return True


def _restore_backslashes(row: DistinctRow, layout: Layout) -> None:
    filled = layout.template.columns if layout.template else []
    for column in {*layout.questions, *layout.contexts, *layout.options, *layout.wrong_choices, *filled}:
        row.cells[column] = with_backslashes_restored(row.cells[column])


def _answers(
    row: DistinctRow, layout: Layout, settings: DataSettings, needs: Needs, is_json: bool
) -> list[str]:
    if not layout.answer:
        return []
    cell = row.cells[layout.answer]
    try:
        if settings.as_written:
            return [golds.written_answer(cell)]
        is_solution = plain_name(layout.answer) in SOLUTIONS or (
            is_chat(cell) and not cell[-1].get("ground_truth")
        )
        if is_json:
            cell = with_backslashes_restored(cell, is_formula=not is_solution)
        return golds.answers_in(golds.gold_cell(cell), is_solution)
    except InputError as error:
        if needs.raw_golds:
            return [golds.as_shown(cell)]
        raise InputError(
            f"{error} Such a gold needs grading.verifier, or another data.answer_column."
        ) from None


def _read_decimal_commas(rows: list[DistinctRow], table: Table, settings: DataSettings, needs: Needs) -> None:
    rows = [row for row in rows if row.answers and not row.options]
    decimal_comma = settings.decimal_comma
    if decimal_comma is None and table.semicolons and not settings.as_written and not needs.raw_golds:
        decimal_comma = golds.has_decimal_commas([row.answers[0] for row in rows])
    if decimal_comma:
        for row in rows:
            row.answers = [golds.with_decimal_point(answer) for answer in row.answers]


def _letter_the_golds(rows: list[DistinctRow], layout: Layout, needs: Needs) -> None:
    rows = [row for row in rows if row.options and row.answers]
    questions = [(row.options, row.answers[0]) for row in rows if row.options]
    letters = choices.gold_letters(questions) if questions else []
    if letters is None and not needs.raw_golds:
        raise InputError(
            f"the golds in {layout.answer!r}, such as {rows[0].answers[0][:60]!r}, do not plainly name one of the "
            f"options in {', '.join(map(repr, layout.options))}. Write them as letters, or leave the options out "
            "of the question with data.template."
        )
    for row, letter in zip(rows, letters or [], strict=False):
        row.answers = [letter]


def _check_solutions(rows: list[DistinctRow], layout: Layout, needs: Needs) -> None:
    """Worked solutions or chats that never state an answer are no golds."""
    if needs.raw_golds or any(row.answers for row in rows):
        return
    if needs.golds:
        raise InputError(
            f"it has no answer column, and no row of {layout.answer!r} states an answer in \\boxed{{}}. "
            "Name the golds' column with data.answer_column=NAME."
        )
    layout.answer = None


def _reason_to_drop(problem: Problem, layout: Layout, settings: DataSettings, needs: Needs) -> str:
    if not problem.question:
        return EMPTY
    if needs.raw_golds or not layout.answer:
        return ""
    if not problem.answer:
        return EMPTY
    if golds.PLACEHOLDER.fullmatch(problem.answer) and not settings.as_written:
        return "whose gold is a placeholder, such as `proof` or `#N/A`"
    return ""


def _problem(row: DistinctRow, layout: Layout, settings: DataSettings, needs: Needs, seed: int) -> Problem:
    earlier, written, parts = _question(row, layout)
    bare = without_stock_instructions(written)
    # Our instruction takes the place of a stock one, so that all sets are put to the model alike.
    question = bare if settings.instruction or not bare else written
    identity = bare
    answer, *other_answers = row.answers or [""]
    answer_type = settings.answer_type
    gold = answer or None
    if layout.answer and settings.gold == "cell":
        gold = golds.untouched(golds.gold_cell(row.cells[layout.answer]))

    wrong = [as_text(row.cells[column]) for column in layout.wrong_choices]
    if any(wrong) and bare and answer:
        options = choices.shuffled_options(bare, answer, wrong, seed)
        question = f"{question}\n\n{options.listing}\n\n{choices.INSTRUCTION}"
        identity = "|".join([bare, *sorted(options.texts)])  # the same for every seed
        answer = gold = ascii_uppercase[options.texts.index(answer)]
        answer_type = "choice"
    elif row.options and bare:
        if not layout.template and loose_key(row.options.listing) not in loose_key(bare):
            question = f"{question}\n\n{row.options.listing}\n\n{choices.INSTRUCTION}"
            identity = f"{bare}\n{row.options.listing}"
        answer_type = "choice"
    if question:
        refuse_unread_parts(layout, row.cells, "\n".join([*(turn.content for turn in earlier), question]))

    turns = [message.content for message in earlier if message.role != "system"]
    problem = Problem(
        id=digest("|".join([*turns, identity])),
        question=question,
        answer=answer,
        answer_type=answer_type,
        other_answers=tuple(other_answers),
        gold=gold,
        columns={name: as_value(row.cells[column]) for name, column in layout.asked.items()},
        earlier=tuple(earlier),
    )
    "".join(
        [answer, *other_answers, *(turn.content for turn in earlier)]
    ).encode()  # JSON can spell half a character
    problem = _with_system_message(problem, settings)
    if settings.as_written:
        return problem
    return replace(problem, bare_forms=_bare_forms(problem, [bare, *parts]))


def _question(row: DistinctRow, layout: Layout) -> tuple[list[Message], str, list[str]]:
    """The messages before the question, its text, and the cells' texts that a template made it from."""
    earlier: list[Message] = []
    texts = {}
    for column in layout.template.columns if layout.template else layout.questions:
        cell = row.cells[column]
        if is_chat(cell) or not layout.template:
            earlier, texts[column] = _split_chat(cell, column)
        elif column in layout.options:
            texts[column] = row.options.listing if row.options else ""
        else:
            texts[column] = golds.as_shown(cell)

    if layout.template:
        question = layout.template.fill(texts) if any(texts.values()) else ""
        return earlier, question, [" ".join(texts.values()), max(texts.values(), key=len)]
    question = texts[layout.questions[0]]
    for column in reversed(layout.contexts):
        context = _context(row.cells[column], column)
        if question and loose_key(context) not in loose_key(question):
            question = f"{context}\n{question}"
    return earlier, question, []


def _split_chat(cell: Any, column: str) -> tuple[list[Message], str]:
    """The messages before the last user message, and its text."""
    chat = as_chat(cell)
    if plain_name(column) in DIALOGUES and chat[-1].role == "assistant":
        chat.pop()  # the worked answer
    if not chat or chat[-1].role != "user":
        raise InputError(f"the chat in {column!r} must end with a user message, for the model to answer.")
    earlier = [message for message in chat[:-1] if message.content or message.role != "system"]
    return earlier, chat[-1].content


def _context(cell: Any, column: str) -> str:
    try:
        return "\n".join(map(as_text, cell)) if isinstance(cell, list) else as_text(cell)
    except InputError as error:
        raise InputError(f"{error} Say how {column!r} belongs in the question with data.template.") from None


def _with_system_message(problem: Problem, settings: DataSettings) -> Problem:
    """Applies `data.system` and `data.system_role`."""
    if not problem.question or (not problem.earlier and not settings.system):
        return problem
    chat = [*problem.earlier, Message("user", problem.question)]
    if settings.system is not None:
        chat = [message for message in chat if message.role != "system"]
    if settings.system:
        chat.insert(0, Message("system", settings.system))
    if not settings.system_role and chat[0].role == "system":
        system, first, *rest = chat
        chat = [Message(first.role, f"{system.content}\n\n{first.content}"), *rest]
    return replace(problem, earlier=tuple(chat[:-1]), question=chat[-1].content)


def _bare_forms(problem: Problem, texts: list[str]) -> tuple[str, ...]:
    forms = {with_backslashes_restored(text) for text in texts}
    forms |= {without_any_instruction(text) for text in forms if has_instruction(text)}
    if not problem.earlier:
        forms.discard(problem.question)
    return tuple(sorted(forms - {""}))
