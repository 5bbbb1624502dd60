"""From one table's rows to problems."""

import logging
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

from pppo_megatron.data import choices, golds
from pppo_megatron.data.cells import as_text, as_value, digest, with_backslashes_restored
from pppo_megatron.data.columns import DIALOGUES, SOLUTIONS, Needs, layout_by_names, plain_name
from pppo_megatron.data.doubts import refuse_unread_parts, settle
from pppo_megatron.data.instructions import without_stock_instructions
from pppo_megatron.data.overlap import contains
from pppo_megatron.data.problem import AnswerType, Message, Problem
from pppo_megatron.data.questions import read_question, with_system_settings
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.data.tables import SourceTable
from pppo_megatron.errors import InputError

log = logging.getLogger(__name__)

EMPTY = "with an empty question or answer"


@dataclass(slots=True)
class DistinctRow:
    """A row with its copies, and what became of them."""

    number: int
    """Where it first stands, counted from its table's `first_row`."""
    cells: dict[str, Any]
    copies: int = 0
    options: choices.Options | None = None
    answers: list[str] = field(default_factory=list)
    problem: Problem | None = None
    dropped: str = ""
    """Why it gives no problem, in words that follow "dropped 3 rows"."""


class RowReader:
    """Reads one table. Some choices, such as whether a gold counts options from 0, need all of its rows."""

    def __init__(self, table: SourceTable, settings: DataSettings, needs: Needs, seed: int) -> None:
        self.table = table
        self.settings = settings
        self.needs = needs
        self.seed = seed
        self.layout = layout_by_names(table, settings, needs)
        self.restores_backslashes = table.is_json and not settings.as_written

    def read(self) -> list[DistinctRow]:
        """The distinct rows, each with its problem or with the reason why it has none."""
        distinct = self._distinct_rows()
        self._drop_repeated_headers(distinct)
        rows = [row for row in distinct if not row.dropped]
        settle(self.layout, [row.cells for row in rows], self.settings)
        if self.restores_backslashes:
            self._restore_backslashes(rows)
        if self.layout.options:
            _for_each(rows, self._read_options)
        if self.layout.answer:
            _for_each(rows, self._read_answers)
            self._read_decimal_commas([row for row in rows if row.answers and not row.options])
            self._letter_the_golds([row for row in rows if row.answers and row.options])
            self._check_solutions(rows)
        _for_each(rows, self._make_problem)
        return distinct

    @property
    def _answer_name(self) -> str:
        return plain_name(self.layout.answer or "")

    def _distinct_rows(self) -> list[DistinctRow]:
        """Copies cost no memory and little time: DAPO has 100 of every row."""
        columns = self.layout.examined
        rows: dict[bytes, DistinctRow] = {}
        for number, cells in enumerate(self.table.select(columns), self.table.first_row):
            key = pickle.dumps(cells)  # a cell may be a list, which has no hash
            row = rows.get(key)
            if row is None:
                row = DistinctRow(number, dict(zip(columns, cells, strict=True)))
                rows[key] = row
            row.copies += 1
        return list(rows.values())

    def _drop_repeated_headers(self, rows: list[DistinctRow]) -> None:
        """Files that were joined end to end have them."""
        columns = self.layout.read
        for row in rows:
            if all(_is_its_name(row.cells[column], column) for column in columns):
                row.dropped = "that repeat the header"

    def _restore_backslashes(self, rows: list[DistinctRow]) -> None:
        for column in self.layout.shown:
            for row in rows:
                row.cells[column] = with_backslashes_restored(row.cells[column])

    def _read_options(self, row: DistinctRow) -> None:
        try:
            row.options = choices.read_options([row.cells[column] for column in self.layout.options])
        except InputError as error:
            if not self.layout.template:
                advice = f"Say how {self.layout.options[0]!r} belongs in the question with data.template."
                raise InputError(f"{error} {advice}") from None

    def _gold_cell(self, row: DistinctRow) -> Any:
        cell = row.cells[self.layout.answer] if self.layout.answer else None
        return golds.dialogue_gold(cell) if self._answer_name in DIALOGUES else cell

    def _read_answers(self, row: DistinctRow) -> None:
        cell = self._gold_cell(row)
        is_solution = self._answer_name in SOLUTIONS + DIALOGUES
        if self.restores_backslashes:
            cell = with_backslashes_restored(cell, is_formula=not is_solution)
        try:
            if self.settings.as_written:
                row.answers = [golds.written_answer(cell)]
            else:
                row.answers = golds.answers_in(cell, is_solution)
        except InputError as error:
            if not self.needs.raw_golds:
                advice = "Such a gold needs grading.verifier, or another data.answer_column."
                raise InputError(f"{error} {advice}") from None
            row.answers = [golds.as_shown(cell)]

    def _read_decimal_commas(self, rows: list[DistinctRow]) -> None:
        decimal_comma = self.settings.decimal_comma
        may_guess = self.table.semicolons and not self.settings.as_written and not self.needs.raw_golds
        if decimal_comma is None and may_guess:
            decimal_comma = golds.has_decimal_commas([row.answers[0] for row in rows])
        if decimal_comma:
            log.info("reading a comma in a gold as a decimal mark (data.decimal_comma)")
            for row in rows:
                row.answers = [golds.with_decimal_point(answer) for answer in row.answers]

    def _letter_the_golds(self, rows: list[DistinctRow]) -> None:
        questions = [(row.options, " ".join(row.answers)) for row in rows if row.options]
        if not questions:
            return
        if self.layout.template and choices.golds_are_values(questions):
            for row in rows:  # the template does not ask for a letter, so the options get none
                row.options = None
            return
        letters = choices.gold_letters(questions)
        if self.needs.raw_golds and letters is None:
            return
        if letters is None:
            raise InputError(
                f"the golds in {self.layout.answer!r}, such as {rows[0].answers[0][:60]!r}, do not plainly name "
                f"one of the options in {', '.join(map(repr, self.layout.options))}. Write the golds as letters, "
                "or say what the question is with data.template."
            )
        for row, letter in zip(rows, letters, strict=True):
            if letter:
                row.answers = [letter]
            elif not self.needs.raw_golds:
                row.dropped = "whose gold does not name one of its options"

    def _check_solutions(self, rows: list[DistinctRow]) -> None:
        """Worked solutions that never state an answer are no golds."""
        is_solution = self._answer_name in SOLUTIONS + DIALOGUES
        if not is_solution or self.needs.raw_golds or any(row.answers for row in rows):
            return
        if self.needs.golds:
            raise InputError(
                f"it has no answer column, and no row of {self.layout.answer!r} states an answer in \\boxed{{}}. "
                "Name the golds' column with data.answer_column=NAME."
            )
        self.layout.answer = None

    def _reason_to_drop(self, row: DistinctRow, question: str) -> str:
        if not question:
            return EMPTY
        if self.needs.raw_golds or not self.layout.answer:
            return ""
        if not any(row.answers):
            return EMPTY
        if (
            golds.PLACEHOLDER.fullmatch(row.answers[0])
            and not self.settings.as_written
            and not self._wrong(row)
        ):
            return "whose gold is a placeholder, such as `proof` or `#N/A`"
        return ""

    def _wrong(self, row: DistinctRow) -> list[str]:
        wrong = [as_text(row.cells[column]) for column in self.layout.wrong_choices]
        return [choice for choice in wrong if choice]

    def _make_problem(self, row: DistinctRow) -> None:
        written = read_question(row.cells, self.layout, row.options)
        bare = without_stock_instructions(written.text)
        row.dropped = row.dropped or self._reason_to_drop(row, bare)
        if row.dropped:
            return
        # Our instruction takes the place of a stock one, so that all sets are put to the model alike.
        question = bare if self.settings.instruction else written.text
        identity = bare
        answer, *other_answers = row.answers or [""]
        answer_type: AnswerType = "choice" if row.options else self.settings.answer_type
        gold = golds.untouched(self._gold_cell(row)) if self.settings.gold == "cell" else answer or None

        wrong = self._wrong(row)
        if wrong and bare and answer:
            shuffled = choices.shuffled_options(bare, answer, wrong, self.seed)
            question = shuffled.after(question)
            identity = "|".join([bare, *sorted(shuffled.texts)])  # the same for every seed
            answer = ascii_uppercase[shuffled.texts.index(answer)]
            answer_type = "choice"
            gold = answer
        elif row.options and not self.layout.template and not contains(bare, row.options.listing):
            question = row.options.after(question)
            identity = f"{bare}\n{row.options.listing}"

        earlier_texts = [message.content for message in written.earlier]
        refuse_unread_parts(self.layout, row.cells, "\n".join([*earlier_texts, question]))
        _refuse_half_characters([*earlier_texts, *row.answers])
        turns = [message.content for message in written.earlier if message.role != "system"]
        *earlier, last = with_system_settings([*written.earlier, Message("user", question)], self.settings)
        row.problem = Problem(
            id=digest("|".join([*turns, identity])),
            question=last.content,
            answer=answer,
            answer_type=answer_type,
            other_answers=tuple(other_answers),
            gold=gold,
            columns={name: as_value(row.cells[column]) for name, column in self.layout.asked.items()},
            earlier=tuple(earlier),
            bare_forms=tuple(form for form in (bare, *written.cells) if form != last.content),
        )


def _for_each(rows: list[DistinctRow], step: Callable[[DistinctRow], None]) -> None:
    for row in rows:
        try:
            step(row)
        except (InputError, UnicodeError) as error:
            raise InputError(f"row {row.number}: {error}") from error


def _is_its_name(cell: Any, column: str) -> bool:
    return (
        isinstance(cell, str) and len(cell) < 200 and plain_name(cell.lstrip("\ufeff")) == plain_name(column)
    )


def _refuse_half_characters(texts: list[str]) -> None:
    """JSON can spell half of a surrogate pair, which no tokenizer takes. Raises UnicodeError."""
    "".join(texts).encode()
