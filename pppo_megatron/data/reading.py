"""From a table's rows to distinct problems, with every row accounted for."""

import hashlib
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import date, time
from decimal import Decimal
from numbers import Real
from typing import Any, NamedTuple

from pppo_megatron.data.instructions import without_stock_instructions
from pppo_megatron.data.problem import Problem
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.data.tables import open_table
from pppo_megatron.errors import InputError

log = logging.getLogger(__name__)

# In order of preference.
QUESTION_COLUMNS = ("problem", "question", "prompt")
ANSWER_COLUMNS = ("answer", "reward_model.ground_truth", "ground_truth", "final_answer", "correct_answer")
WRONG_CHOICE_COLUMN = re.compile(r"incorrect_answer_\d")
MAX_CELL_CHARACTERS = 1_000_000


class Row(NamedTuple):
    system: str
    question: str
    answer: str
    wrong_choices: tuple[str, ...]


def read_problems(settings: DataSettings, seed: int = 0, need_golds: bool = True) -> list[Problem]:
    """The distinct problems, in the order of their first rows. `seed` shuffles multiple choices."""
    try:
        with open_table(settings) as table:
            columns = _choose_columns(table.columns, settings, need_golds)
            counts, first_rows = _count_rows(table.select(columns))
    except InputError as error:
        raise InputError(f"{settings.train}: {error}") from error
    log.info("%s: read %d rows from the columns %s", settings.train, counts.total(), ", ".join(columns))

    problems, merged, dropped = _merge(counts, columns, settings, seed)
    for reason, rows in dropped.items():
        total, examples = sum(counts[row] for row in rows), ", ".join(str(first_rows[r]) for r in rows[:5])
        log.warning("%s: dropped %d rows %s (such as row %s)", settings.train, total, reason, examples)
    if not problems:
        raise InputError(f"{settings.train}: none of its {counts.total()} rows holds a usable problem.")
    log.info("%s: merged %d duplicate rows, kept %d problems", settings.train, merged, len(problems))
    return problems


def _merge(
    counts: Counter[Row], columns: list[str], settings: DataSettings, seed: int
) -> tuple[list[Problem], int, dict[str, list[Row]]]:
    """The problems, how many rows were merged into them, and the dropped rows by reason."""
    groups: dict[str, dict[Row, Problem]] = defaultdict(dict)
    dropped: dict[str, list[Row]] = defaultdict(list)
    for row in counts:
        problem = _problem(row, settings, seed)
        if not problem.question or (columns[1:] and not problem.answer):
            dropped["with an empty question or answer"].append(row)
        elif all(_name(cell) == _name(name) for cell, name in zip(row[1:3], columns, strict=False)):
            dropped["that repeat the header"].append(row)
        else:
            groups[problem.id][row] = problem

    problems, merged = [], 0
    for group in groups.values():
        if len({_squeeze(problem.answer) for problem in group.values()}) > 1:
            dropped["that give one question conflicting answers"] += group
        else:
            problems.append(next(iter(group.values())))
            merged += sum(counts[row] for row in group) - 1
    return problems, merged, dropped


def _choose_columns(columns: list[str], settings: DataSettings, need_golds: bool) -> list[str]:
    """The question's column, the answer's, then those of any wrong choices."""
    if not columns:
        raise InputError("it holds no rows.")

    def find(role: str, named: str | None, usual: Sequence[str]) -> str:
        for wanted in [named] if named else usual:
            found = [column for column in columns if _name(column) == _name(wanted)]
            if len(found) > 1:
                raise InputError(f"the columns {found} could each hold the {role}. Rename all but one.")
            if found:
                return found[0]
        raise InputError(
            f"no {role} column ({named or ', '.join(usual)}) among {[c[:60] for c in columns[:30]]}. "
            f"Name it with data.{role}_column=NAME, and remove any title above a header."
        )

    question = find("question", settings.question_column, QUESTION_COLUMNS)
    if not (need_golds or settings.answer_column or {*map(_name, columns)} & {*ANSWER_COLUMNS}):
        return [question]
    return [
        question,
        find("answer", settings.answer_column, ANSWER_COLUMNS),
        *(column for column in columns if WRONG_CHOICE_COLUMN.fullmatch(_name(column))),
    ]


def _count_rows(cells: Iterable[Sequence[Any]]) -> tuple[Counter[Row], dict[Row, int]]:
    """How often each row stands, and where first. Copies cost no memory: DAPO has 100 of every row."""
    counts: Counter[Row] = Counter()
    first_rows: dict[Row, int] = {}
    for number, (question, *answers) in enumerate(cells, 1):
        answer, *wrong = answers or [None]
        try:
            row = Row(*_messages(question), _text(answer), tuple(map(_text, wrong)))
            if first_rows.setdefault(row, number) == number:
                "".join([*row[:3], *row.wrong_choices]).encode()  # JSON can spell half of a character
        except (InputError, UnicodeError) as error:
            raise InputError(f"row {number}: {error}") from error
        counts[row] += 1
    return counts, first_rows


def _messages(cell: Any) -> tuple[str, str]:
    """The system message, if any, and the question."""
    match cell:
        case [{"role": "user", "content": question}]:
            return "", _text(question)
        case [{"role": "system", "content": system}, {"role": "user", "content": question}]:
            return _text(system), _text(question)
        case [dict(), *_]:
            raise InputError("a chat must be one user message, with at most one system message before it.")
    return "", _text(cell)


def _text(cell: Any) -> str:
    match cell:
        case str() if len(cell) > MAX_CELL_CHARACTERS:
            raise InputError(f"a cell is over the limit of {MAX_CELL_CHARACTERS:,} characters.")
        case str():
            return cell.strip()
        case None | []:
            return ""
        case [str() | Real() as only]:
            return _text(only)
        case bool():
            return str(cell).lower()
        case Real() | Decimal():  # NaN marks a missing number; an exponent's "e" would read as Euler's
            return "" if cell != cell else format(Decimal(str(cell)), "f")
        case date() | time():
            return cell.isoformat()
    raise InputError(f"expected one text or number, but found {str(cell)[:80]}.")


def _problem(row: Row, settings: DataSettings, seed: int) -> Problem:
    bare = without_stock_instructions(row.question)
    # Our instruction takes the place of a stock one, so that all sets are put to the model alike.
    question = bare if settings.instruction or not bare else row.question
    answer, answer_type = row.answer.rpartition("####")[2].strip(), settings.answer_type  # GSM8K's mark
    if any(row.wrong_choices) and bare and answer:
        choices = sorted({answer, *row.wrong_choices} - {""}, key=lambda c: _digest(f"{seed}:{bare}{c}"))
        letters = dict(zip(choices, "ABCDEFGHIJK", strict=False))
        listing = "".join(f"\n({letter}) {choice}" for choice, letter in letters.items())
        listing = f"\n{listing}\n\nAnswer with the letter of the right choice."
        question, answer, answer_type = question + listing, letters[answer], "choice"
        bare = "|".join([bare, *sorted(choices)])  # the id is the same for every seed
    if row.system and question:
        question = f"{row.system}\n\n{question}"
    return Problem(_digest(bare), question, answer, answer_type)


def _name(column: str) -> str:
    return "_".join(column.lower().replace("-", " ").split())


def _squeeze(text: str) -> str:
    return unicodedata.normalize("NFC", "".join(text.split()))


def _digest(text: str) -> str:
    return hashlib.sha256(_squeeze(text).encode()).hexdigest()[:16]
