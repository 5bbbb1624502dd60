"""Which columns of a table make the question and the gold.

Their names give a first `Layout`. Where names leave a doubt, such as two columns that could be the question, the
cells decide, or the reading stops: a question is never silently read in part.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pppo_megatron.data.cells import as_chat, as_text, is_chat
from pppo_megatron.data.instructions import without_any_instruction
from pppo_megatron.data.overlap import loose_key
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.data.tables import Table
from pppo_megatron.data.template import Template, parse_template
from pppo_megatron.errors import InputError

# Each in order of preference.
QUESTIONS = (
    *("problem", "question", "prompt", "query", "problem_statement", "problem_text", "question_text"),
    *("question.stem", "messages", "conversations", "instruction", "input"),
)
ANSWERS = ("answer", "reward_model.ground_truth", "ground_truth", "final_answer", "correct_answer")
RARER_ANSWERS = (
    *("answers", "short_answer", "expected_answer", "gold_answer", "gt_answer", "answerkey", "answer_key"),
    *("label", "target", "correct"),
)
SOLUTIONS = ("solution",)
DIALOGUES = ("messages", "conversations")
CONTEXTS = ("context", "passage", "article", "story", "paragraph", "background", "body")
OPTIONS = ("options", "choices", "answer_choices", "question.choices")
ONE_OPTION = re.compile(r"(?:option|choice|op)_?[a-j\d]|[a-j]")
WRONG_CHOICE = re.compile(r"incorrect_answer_\d")
DISTRACTOR = re.compile(r"distractor_?\d")

# A column with one of these words in its name may be part of the question, unless it also has one of the next.
PART_WORDS = {*CONTEXTS, "contexts", "options", "option", "choices", "choice", "stem", "premise", "scenario"}
PART_WORDS |= {"table", "image", "images", "figure", "diagram", "document", "documents", "subquestion"}
LABEL_WORDS = {
    "id",
    "idx",
    "index",
    "type",
    "name",
    "source",
    "url",
    "len",
    "length",
    "num",
    "count",
    "is",
    "has",
}
LABEL_WORDS |= {"correct", "answer", "gold", "solution", "title"}
NUMBERED_PART = re.compile(r"(?:sub_)?(?:question|problem)(?:_?\d|_part_?\w)|sub_question|(?:pre|post)_text")
IDENTIFIER = re.compile(r"(?:[A-Za-z]+\.? )?[\w.#/-]*\d[\w.#/-]*")
NUMBER = re.compile(r"#?\d+(?:\.0?)?")

type Cells = Mapping[str, Any]


@dataclass(frozen=True)
class Needs:
    """What the caller wants of each row beside its question. `read_problems` describes the fields."""

    golds: bool = True
    columns: Sequence[str] = ()
    optional_columns: Sequence[str] = ()
    raw_golds: bool = False


@dataclass
class Layout:
    questions: list[str] = field(default_factory=list)
    """Those that could be the question. `settle` leaves one."""
    template: Template | None = None
    contexts: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    """One column that lists the options, or a column for each."""
    wrong_choices: list[str] = field(default_factory=list)
    suspects: list[str] = field(default_factory=list)
    """Unread columns whose names say that they may be part of the question."""
    answer: str | None = None
    asked: dict[str, str] = field(default_factory=dict)
    """The column for each name that a verifier asks for."""

    @property
    def read(self) -> list[str]:
        """The columns that the problems are made from."""
        filled = self.template.columns if self.template else []
        answer = [self.answer] if self.answer else []
        names = [*self.contexts, *self.questions, *filled, *self.options, *answer, *self.wrong_choices]
        return list(dict.fromkeys([*names, *self.asked.values()]))


def plain_name(column: str) -> str:
    """`Correct Answer` is `correct_answer`."""
    return "_".join(column.lower().replace("-", " ").split())


def layout_by_names(table: Table, settings: DataSettings, needs: Needs) -> Layout:
    if not table.columns:
        raise InputError("it holds no rows.")
    layout = Layout()
    if settings.template and settings.question_column:
        raise InputError("data.template and data.question_column both say what the question is. Keep one.")
    if not settings.template:
        layout.questions = _question_columns(table, settings)
    layout.answer = _answer_column(table, settings, needs)
    layout.asked = _asked_columns(table, needs)
    if settings.template:
        layout.template = _template(settings.template, table, layout.answer, needs)
    if layout.answer:
        layout.wrong_choices = _matching(table.columns, WRONG_CHOICE)
    if not settings.as_written:
        _add_other_parts(layout, table)
    return layout


def _find(columns: Sequence[str], name: str, role: str) -> str | None:
    found = [column for column in columns if plain_name(column) == plain_name(name)]
    if len(found) > 1:
        raise InputError(f"the columns {found} could each hold the {role}. Rename all but one.")
    return found[0] if found else None


def _find_all(columns: Sequence[str], names: Sequence[str], role: str) -> list[str]:
    found = [_find(columns, name, role) for name in names]
    return [column for column in found if column]


def _find_exact_first(table: Table, name: str) -> str | None:
    """For names that a user wrote, where `a` and `A` may be two columns."""
    columns = _with_objects(table)
    return name if columns.count(name) == 1 else _find(columns, name, name)


def _with_objects(table: Table) -> list[str]:
    return table.columns + [column for column in table.objects if column not in table.columns]


def _matching(columns: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    return [column for column in columns if pattern.fullmatch(plain_name(column))]


def _listed(table: Table) -> list[str]:
    return [column[:60] for column in table.columns[:30]]


def _not_found(table: Table, role: str, names: Sequence[str]) -> InputError:
    template = " or data.template" if role == "question" else ""
    return InputError(
        f"no {role} column ({', '.join(names)}) among {_listed(table)}. "
        f"Name it with data.{role}_column=NAME{template}, and remove any title above a header."
    )


def _question_columns(table: Table, settings: DataSettings) -> list[str]:
    names = [settings.question_column] if settings.question_column else QUESTIONS
    found = _find_all(table.columns, names, "question")
    if not found:
        raise _not_found(table, "question", names[:3])
    return found[:1] if settings.as_written else found


def _answer_column(table: Table, settings: DataSettings, needs: Needs) -> str | None:
    columns = _with_objects(table) if needs.raw_golds else table.columns
    names = [settings.answer_column] if settings.answer_column else ANSWERS
    for name in names:
        if column := _find(columns, name, "answer"):
            return column

    if not settings.answer_column and not settings.as_written:
        rarer = _find_all(columns, RARER_ANSWERS, "answer")
        if len(rarer) > 1 and not needs.raw_golds:
            raise InputError(f"the columns {rarer} could each hold the answer. Set data.answer_column.")
        found = rarer or _find_all(columns, SOLUTIONS + DIALOGUES, "answer")
        if found:
            return found[0]
    if settings.answer_column or (needs.golds and not needs.raw_golds):
        raise _not_found(table, "answer", names)
    return None


def _asked_columns(table: Table, needs: Needs) -> dict[str, str]:
    asked = {}
    for name in (*needs.columns, *needs.optional_columns):
        column = _find_exact_first(table, name)
        if column:
            asked[name] = column
        elif name in needs.columns:
            raise InputError(
                f"the verifier asks for the column {name!r}, which is not among {_listed(table)}."
            )
    return asked


def _template(text: str, table: Table, answer: str | None, needs: Needs) -> Template:
    is_secret = answer and not needs.raw_golds and plain_name(answer) not in DIALOGUES
    try:
        template = parse_template(text, lambda name: _find_exact_first(table, name), answer)
    except InputError as error:
        raise InputError(f"{error} The columns are {_listed(table)}.") from None
    if is_secret and answer in template.columns:
        raise InputError(f"data.template would show the model the gold, {answer!r}. Take it out.")
    return template


def _add_other_parts(layout: Layout, table: Table) -> None:
    """A template says all that the question holds. Without one, contexts and options are found by name."""
    unread = [column for column in _with_objects(table) if column not in (*layout.questions, layout.answer)]
    lists = _find_all(unread, OPTIONS, "options")[:1]
    if layout.template:
        layout.options = [column for column in lists if column in layout.template.columns]
        return

    layout.contexts = _find_all(unread, CONTEXTS, "context")
    if layout.answer:
        layout.wrong_choices += _matching(unread, DISTRACTOR)
    separate = sorted(_matching(unread, ONE_OPTION), key=plain_name)
    is_a_run = len(separate) > 1 and plain_name(separate[0])[-1] in "a01"
    if not layout.wrong_choices:
        layout.options = lists or (separate if is_a_run else [])

    inside_read = tuple(f"{column}." for column in layout.read)
    for column in table.columns:
        if column not in layout.read and not column.startswith(inside_read) and _may_be_a_part(column):
            layout.suspects.append(column)


def _may_be_a_part(column: str) -> bool:
    name = plain_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column))
    words = set(re.findall("[a-z]+", name))
    return bool(NUMBERED_PART.fullmatch(name) or (words & PART_WORDS and not words & LABEL_WORDS))


def settle(layout: Layout, rows: Sequence[Cells], settings: DataSettings) -> None:
    """Leave the one column that holds the questions, or stop if the cells leave a doubt."""
    if layout.template or settings.as_written:
        return
    texts = {column: [_loose_text(row[column]) for row in rows] for column in layout.questions}
    filled = [column for column in texts if any(texts[column])] or layout.questions
    worded = [column for column in filled if not _all_match(IDENTIFIER, texts[column])] or filled
    question, *rivals = worded
    if any(texts[question]) and _all_match(NUMBER, texts[question]) and not settings.question_column:
        raise InputError(
            f"the column {question!r} holds only numbers. "
            "Name the questions' column with data.question_column or data.template."
        )

    for rival in rivals:
        for asked, other in zip(texts[question], texts[rival], strict=True):
            if other != asked and loose_key(without_any_instruction(other)) not in loose_key(asked):
                raise InputError(
                    f"the columns {question!r} and {rival!r} could each be the question, and they differ: "
                    f"{asked[:60]!r} and {other[:60]!r}. Say what to ask with data.template, as in "
                    f'data.template="{{{question}}} {{{rival}}}" or data.template="{{{question}}}".'
                )
    layout.questions = [question]


def refuse_unread_parts(layout: Layout, cells: Cells, question: str) -> None:
    """Stop if a suspect column of this row holds something that `question` lacks."""
    for column in layout.suspects:
        for text in _texts_inside(cells[column]):
            if loose_key(text) not in loose_key(question):
                asked = layout.questions[0]
                raise InputError(
                    f"the column {column!r} may be part of the question: it holds {text[:60]!r}. Put it in with "
                    f'data.template="{{{column}}} {{{asked}}}", or leave it out with data.template="{{{asked}}}".'
                )


def _texts_inside(cell: Any) -> list[str]:
    match cell:
        case str():
            return [cell]
        case bytes():
            return ["<binary data>"]
        case dict():
            return _texts_inside(list(cell.values()))
        case list():
            texts = []
            for item in cell:
                texts += _texts_inside(item)
            return texts
    return []


def _all_match(pattern: re.Pattern[str], texts: list[str]) -> bool:
    return all(pattern.fullmatch(text) for text in texts if text)


def _loose_text(cell: Any) -> str:
    """What a cell would ask, for comparing columns. A cell that cannot be a question is refused later, by row."""
    try:
        if is_chat(cell):
            asked = [message.content for message in as_chat(cell) if message.role == "user"]
            return asked[-1] if asked else ""
        return as_text(cell)
    except InputError:
        return str(cell)[:1000]
