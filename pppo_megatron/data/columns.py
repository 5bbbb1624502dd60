"""Which columns of a table make the question and the gold, as far as their names tell."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from pppo_megatron.data.settings import DataSettings
from pppo_megatron.data.tables import SourceTable
from pppo_megatron.data.template import Template, parse_template
from pppo_megatron.errors import InputError

# Each in order of preference.
QUESTIONS = (
    *("problem", "question", "prompt", "query", "problem_statement", "problem_text", "question_text"),
    *("question_content", "question.stem", "instruction", "input"),
)
ANSWERS = ("answer", "reward_model.ground_truth", "ground_truth", "final_answer", "correct_answer")
RARER_ANSWERS = (
    *("answers", "short_answer", "expected_answer", "gold_answer", "gt_answer", "answerkey", "answer_key"),
    *("label", "target", "correct"),
)
SOLUTIONS = ("solution",)
DIALOGUES = ("messages", "conversations")
SYSTEMS = ("system", "system_prompt")
CONTEXTS = ("context", "passage", "article", "story", "paragraph", "background", "body")
OPTIONS = ("options", "choices", "answer_choices", "question.choices")
ONE_OPTION = re.compile(r"(?:option|choice)_?[a-j\d]|(?:op|answer)?[a-j]|(?:sol|ending)\d")
WRONG_CHOICE = re.compile(r"incorrect_answer_\d")
DISTRACTOR = re.compile(r"distractor_?\d")

# Names of columns that may be part of the question: by a word in them, or as a whole.
PART_WORD = re.compile(
    r"(?:context|passage|article|story|paragraph|background|body|stem|premise|scenario|setup|preamble|intro"
    r"|introduction|statement|description|given|condition|fact|option|choice|alternative|candidate|ending"
    r"|table|image|picture|figure|diagram|document|subquestion|starter)s?"
)
PART_NAME = re.compile(
    r"(?:question|problem)_?(?:\d|part.*|prefix|suffix)|sub_questions?|(?:pre_|post_)?text"
)
# A word that makes the column a remark about such a part, as in `context_id`.
REMARK_WORD = re.compile(r"id|idx|index|type|name|title|source|url|is|has|correct|answer|gold|solution")


@dataclass(frozen=True)
class Needs:
    """What the caller wants of each row beside its question."""

    golds: bool = True
    """A table without golds is refused."""
    raw_golds: bool = False
    """A verifier reads the golds, so any cell will do."""
    columns: Sequence[str] = ()
    optional_columns: Sequence[str] = ()


@dataclass
class Layout:
    """The columns of one table, by their part in a problem."""

    question: str | None = None
    """None if a template makes the question."""
    template: Template | None = None
    system: str | None = None
    contexts: list[str] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    """One column that lists the options, or a column for each."""
    wrong_choices: list[str] = field(default_factory=list)
    answer: str | None = None
    asked: dict[str, str] = field(default_factory=dict)
    """The column for each name that a verifier asks for."""
    other_questions: list[str] = field(default_factory=list)
    """More columns that could be the question."""
    other_answers: list[str] = field(default_factory=list)
    """More columns that could be the gold."""
    suspects: list[str] = field(default_factory=list)
    """Unread columns that could be part of the question."""

    @property
    def shown(self) -> list[str]:
        """The columns that the model gets to see."""
        filled = self.template.columns if self.template else []
        columns = [self.system, *self.contexts, self.question, *filled, *self.options, *self.wrong_choices]
        return _distinct(columns)

    @property
    def read(self) -> list[str]:
        """The columns that the problems are made from."""
        return _distinct([*self.shown, self.answer, *self.asked.values()])

    @property
    def examined(self) -> list[str]:
        """Those too whose cells may show that the names misled."""
        return _distinct([*self.read, *self.other_questions, *self.other_answers, *self.suspects])


def _distinct(columns: Sequence[str | None]) -> list[str]:
    return [column for column in dict.fromkeys(columns) if column]


def plain_name(column: str) -> str:
    """`Correct Answer` is `correct_answer`."""
    return "_".join(column.lower().replace("-", " ").split())


def layout_by_names(table: SourceTable, settings: DataSettings, needs: Needs) -> Layout:
    if not table.columns:
        raise InputError("it holds no rows.")
    if settings.template and settings.question_column:
        raise InputError("data.template and data.question_column both say what the question is. Keep one.")
    questions = [] if settings.template else _question_columns(table, settings)
    answers = _answer_columns(table, settings, needs)
    layout = Layout(question=_first(questions), answer=_first(answers), asked=_asked_columns(table, needs))
    if settings.template:
        layout.template = _template(settings.template, table, layout.answer, needs)
    if layout.answer:
        layout.wrong_choices = _matching(table.columns, WRONG_CHOICE)
    if not settings.as_written:
        layout.other_questions = [column for column in questions[1:] if column not in layout.read]
        layout.other_answers = [column for column in answers[1:] if column not in layout.shown]
        _add_other_parts(layout, table)
    return layout


def _first(columns: list[str]) -> str | None:
    return columns[0] if columns else None


def _find(columns: Sequence[str], names: Sequence[str], role: str) -> list[str]:
    """The columns that have one of `names`, in the order of those."""
    found = []
    for name in names:
        same = [column for column in columns if plain_name(column) == plain_name(name)]
        if len(same) > 1:
            raise InputError(f"the columns {same} could each hold the {role}. Rename all but one.")
        found += same
    return found


def _named(table: SourceTable, name: str) -> str | None:
    """The column that a template or a verifier means by `name`. There `a` and `A` may be two columns."""
    columns = _with_objects(table)
    return name if columns.count(name) == 1 else _first(_find(columns, [name], name))


def _with_objects(table: SourceTable) -> list[str]:
    return table.columns + sorted(set(table.objects) - set(table.columns))


def _matching(columns: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    return [column for column in columns if pattern.fullmatch(plain_name(column))]


def _listed(table: SourceTable) -> list[str]:
    return [column[:60] for column in table.columns[:30] if column]


def _not_found(table: SourceTable, role: str, names: Sequence[str]) -> InputError:
    or_template = " or data.template" if role == "question" else ""
    return InputError(
        f"no {role} column ({', '.join(names)}) among {_listed(table)}. "
        f"Name it with data.{role}_column=NAME{or_template}, and remove any title above a header."
    )


def _question_columns(table: SourceTable, settings: DataSettings) -> list[str]:
    names = [settings.question_column] if settings.question_column else QUESTIONS
    found = _find(table.columns, names, "question")
    if not found and not settings.question_column:
        found = _find(table.columns, DIALOGUES, "question")
    if not found:
        raise _not_found(table, "question", names[:3])
    return found


def _answer_columns(table: SourceTable, settings: DataSettings, needs: Needs) -> list[str]:
    columns = _with_objects(table) if needs.raw_golds else table.columns
    names = [settings.answer_column] if settings.answer_column else ANSWERS
    found = _find(columns, names, "answer")
    if not settings.answer_column and not settings.as_written:
        rarer = _find(columns, RARER_ANSWERS, "answer")
        if not found and len(rarer) > 1 and not needs.raw_golds:
            raise InputError(f"the columns {rarer} could each hold the answer. Set data.answer_column.")
        found = found + rarer or _find(columns, SOLUTIONS + DIALOGUES, "answer")[:1]
    if not found and (settings.answer_column or needs.golds):
        raise _not_found(table, "answer", names)
    return found


def _asked_columns(table: SourceTable, needs: Needs) -> dict[str, str]:
    asked = {}
    for name in (*needs.columns, *needs.optional_columns):
        column = _named(table, name)
        if column:
            asked[name] = column
        elif name in needs.columns:
            raise InputError(f"the verifier asks for the column {name!r}, which is not in {_listed(table)}.")
    return asked


def _template(text: str, table: SourceTable, answer: str | None, needs: Needs) -> Template:
    try:
        template = parse_template(text, lambda name: _named(table, name), answer)
    except InputError as error:
        raise InputError(f"{error} The columns are {_listed(table)}.") from None
    if answer and answer in template.columns and plain_name(answer) not in DIALOGUES and not needs.raw_golds:
        raise InputError(f"data.template would show the model the gold, {answer!r}. Take it out.")
    return template


def _add_other_parts(layout: Layout, table: SourceTable) -> None:
    """A template says all that the question holds. Without one, contexts and options are found by name."""
    taken = {layout.question, layout.answer, *layout.other_questions}
    free = [column for column in _with_objects(table) if column not in taken]
    layout.system = _first(
        [column for column in _find(free, SYSTEMS, "system message") if column not in layout.shown]
    )
    option_lists = _find(free, OPTIONS, "options")[:1]
    if layout.template:
        layout.options = [column for column in option_lists if column in layout.template.columns]
        return

    layout.contexts = _find(free, CONTEXTS, "context")
    if layout.answer:
        layout.wrong_choices += _matching(free, DISTRACTOR)
    if not layout.wrong_choices:
        layout.options = option_lists or _separate_options(free)

    taken.update(layout.read)
    inside_taken = tuple(f"{column}." for column in layout.read)
    unread = [
        column for column in table.columns if column not in taken and not column.startswith(inside_taken)
    ]
    layout.suspects = [column for column in unread if _may_be_a_part(column)]


def _separate_options(columns: list[str]) -> list[str]:
    """A run such as `A`, `B`, `C` or `choice_1`, `choice_2`."""
    found = sorted(_matching(columns, ONE_OPTION), key=plain_name)
    for first in found:
        name = plain_name(first)
        run = [column for column in found if plain_name(column)[:-1] == name[:-1]]
        if name[-1] in "a01" and len(run) > 1:
            return run
    return []


def _may_be_a_part(column: str) -> bool:
    name = plain_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column))
    words = re.findall("[a-z]+", name)
    if any(map(REMARK_WORD.fullmatch, words)):
        return False
    return any(map(PART_WORD.fullmatch, words)) or PART_NAME.fullmatch(name) is not None
