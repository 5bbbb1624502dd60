"""`pppo grade FILE`: one verdict for each line of a JSONL file."""

import json
import logging
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, StrictStr, ValidationError

from pppo_megatron.cli.arguments import add_overrides
from pppo_megatron.data.problem import Problem
from pppo_megatron.data.tables import bounded_lines
from pppo_megatron.errors import InputError
from pppo_megatron.parsing import load_settings
from pppo_megatron.rewards.choice import letter
from pppo_megatron.rewards.extraction import MAX_ANSWER
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rewards.settings import GradingSettings

logger = logging.getLogger(__name__)


class _Row(BaseModel):
    gold: StrictStr
    response: StrictStr
    question: StrictStr | None = None
    truncated: bool | None = None
    answer_type: Literal["math", "choice"] | None = None


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "file", help="JSONL of `gold`, `response` and optionally `truncated` and `answer_type`"
    )
    add_overrides(parser, "grading.workers=8")


def run(arguments: Namespace) -> None:
    overrides = [override.removeprefix("grading.") for override in arguments.overrides]
    grade_file(arguments.file, load_settings(GradingSettings, overrides))


def grade_file(file: str, settings: GradingSettings) -> None:
    with Grader(settings) as grader:
        futures = [
            grader.submit(
                Problem("", row.question or "", row.gold, row.answer_type or "math"),
                row.response,
                bool(row.truncated),
            )
            for row in _read(file, check_gold=not settings.verifier)
        ]
        if not futures:
            raise InputError(f"{file} is empty. Write one JSON object on each line.")
        for number, future in enumerate(futures, 1):
            verdict = future.result()
            if verdict.exhausted:
                logger.warning("Response %d ran into the time or memory limit and counts as wrong.", number)
            print(json.dumps({"correct": verdict.correct}))


def _read(file: str, check_gold: bool) -> Iterator[_Row]:
    try:
        with open(file, encoding="utf-8-sig") as lines:
            for number, line in enumerate(bounded_lines(lines), 1):
                if line.strip():
                    yield _parse(line, f"{file}, line {number}", check_gold)
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def _parse(line: str, place: str, check_gold: bool) -> _Row:
    try:
        # Numbers stay as they were typed: a float would lose the digits of a long gold.
        row = _Row.model_validate(json.loads(line, parse_int=str, parse_float=str))
    except ValidationError as error:
        fault = error.errors()[0]
        cause = f"`{fault['loc'][0]}`: {fault['msg']}" if fault["loc"] else "not an object"
        raise InputError(f"{place}: {cause}. Each line is an object with `gold` and `response`.") from None
    except (json.JSONDecodeError, RecursionError) as error:
        cause = getattr(error, "msg", "nested too deeply")
        raise InputError(f"{place} is not JSON ({cause}). Write one JSON object on each line.") from None
    if check_gold and not 0 < len(row.gold.strip()) <= MAX_ANSWER:
        raise InputError(f"{place}: `gold` must be the answer alone, in 1 to {MAX_ANSWER} characters.")
    if check_gold and row.answer_type == "choice" and not letter(row.gold):
        raise InputError(f"{place}: the `gold` of a choice must be the right option's letter.")
    return row
