"""`pppo grade FILE`: one verdict for each line of a JSONL file."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, StrictStr, ValidationError

from pppo_megatron.cli.arguments import add_overrides
from pppo_megatron.data.cells import JsonNumber, as_value, with_backslashes_restored
from pppo_megatron.data.golds import untouched
from pppo_megatron.data.problem import Problem
from pppo_megatron.data.tables import bounded_lines
from pppo_megatron.errors import InputError
from pppo_megatron.parsing import load_settings
from pppo_megatron.rewards.choice import letter
from pppo_megatron.rewards.extraction import MAX_ANSWER
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.rewards.verdict import Verdict, with_lowest_scores

log = logging.getLogger(__name__)


class _Fields(BaseModel):
    """The fields of a line that have a fixed type."""

    response: StrictStr
    question: StrictStr | None = None
    truncated: bool | None = None
    answer_type: Literal["math", "choice"] | None = None


class _Line(NamedTuple):
    number: int
    problem: Problem
    response: str
    truncated: bool


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file",
        help="JSONL of `gold`, `response` and optionally `question`, `truncated`, `answer_type` "
        "and the columns that your verifier takes",
    )
    add_overrides(parser, "grading.verifier=rewards.py:check")


def run(arguments: Namespace) -> None:
    overrides = [override.removeprefix("grading.") for override in arguments.overrides]
    grade_file(arguments.file, load_settings(GradingSettings, overrides))


def grade_file(file: str, settings: GradingSettings) -> None:
    """Prints `correct`, `score` and any figures of the verifier's as one JSON object for each line."""
    with Grader(settings) as grader:
        # Every line is read before any is graded, so that a bad one is refused before a verifier has run.
        lines = list(_read(file, grader))
        if not lines:
            raise InputError(f"{file} is empty. Write one JSON object on each line.")
        futures = [grader.submit(line.problem, line.response, line.truncated) for line in lines]
        verdicts = _scored_by_question(lines, [future.result() for future in futures])
    for line, verdict in zip(lines, verdicts, strict=True):
        if verdict.exhausted:
            log.warning(
                "The response on line %d ran into the time or memory limit, and is wrong.", line.number
            )
        printed: dict[str, Any] = {"correct": verdict.correct, "score": verdict.score}
        if verdict.figures:
            printed["figures"] = verdict.figures
        print(json.dumps(printed))


def _scored_by_question(lines: list[_Line], verdicts: list[Verdict]) -> list[Verdict]:
    """As in training, an unfinished response gets the lowest score among those to its question."""
    places = defaultdict(list)
    for place, line in enumerate(lines):
        problem = line.problem
        places[repr((problem.question, problem.gold, problem.columns))].append(place)
    scored = list(verdicts)
    for group in places.values():
        for place, verdict in zip(group, with_lowest_scores([verdicts[i] for i in group]), strict=True):
            scored[place] = verdict
    return scored


def _read(file: str, grader: Grader) -> Iterator[_Line]:
    try:
        with open(file, encoding="utf-8-sig") as lines:
            for number, text in enumerate(bounded_lines(lines), 1):
                if not text.strip():
                    continue
                try:
                    yield _parse(number, text, grader)
                except InputError as error:
                    raise InputError(f"{file}, line {number}: {error}") from None
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def _parse(number: int, text: str, grader: Grader) -> _Line:
    try:
        # Numbers stay as they were typed: a float would lose the digits of a long gold.
        row = json.loads(text, parse_int=JsonNumber, parse_float=JsonNumber)
        fields = _Fields.model_validate(row)
        columns = {
            name: as_value(row[name]) for name in grader.columns + grader.optional_columns if name in row
        }
        gold = untouched(row.get("gold"))
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"`{fault['loc'][0]}`: {fault['msg']}" if fault["loc"] else "not an object"
        raise InputError(f"{cause}. Each line is an object with `gold` and `response`.") from None
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "a value is too long or nested too deeply")
        raise InputError(
            f"not JSON ({cause}). Write one JSON object on each line, with LaTeX's backslashes doubled."
        ) from None
    if missing := [name for name in grader.columns if name not in row]:
        raise InputError(f"there is no `{missing[0]}`, which the verifier takes as a keyword-only parameter.")
    question = fields.question or ""
    problem = Problem(
        f"on line {number}", question, "", fields.answer_type or "math", gold=gold, columns=columns
    )
    response = fields.response
    if grader.needs_gold:
        answer, *other_answers = _answers(row.get("gold"), is_choice=problem.answer_type == "choice")
        problem = replace(problem, answer=answer, other_answers=tuple(other_answers))
        response = with_backslashes_restored(response)
    return _Line(number, problem, response, bool(fields.truncated))


def _answers(gold: Any, is_choice: bool) -> list[str]:
    """The gold, or each of a list of them, as the built-in rewards need it."""
    answers = gold if isinstance(gold, list) and gold else [gold]
    for answer in answers:
        if not isinstance(answer, str) or not 0 < len(answer.strip()) <= MAX_ANSWER:
            raise InputError(
                f"`gold` must be the answer alone, as a number or in 1 to {MAX_ANSWER} characters."
            )
        if is_choice and not letter(answer):
            raise InputError("the `gold` of a choice must be the right option's letter.")
    if len(answers) > 1 and any(isinstance(answer, JsonNumber) for answer in answers):
        raise InputError(
            '`gold` is a list of numbers. Write "1, 2" if all are needed, or ["1", "2"] if any of them is right.'
        )
    return [str(with_backslashes_restored(answer, is_formula=True)) for answer in answers]
