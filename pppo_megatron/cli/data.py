"""`pppo data`: show what is read from a problem set."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from pppo_megatron.cli.arguments import add_overrides
from pppo_megatron.data.cells import printable
from pppo_megatron.data.problem import Problem
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.parsing import load_settings

SHOWN = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="FILE_OR_ID", help="a file, a folder, a quoted glob or a Hub id")
    add_overrides(parser, "data.answer_column=gold")
    parser.add_argument("--json", action="store_true", help="print one line for each kept problem")
    parser.add_argument(
        "--verifier",
        action="store_true",
        help="read the set as for your own verifier: any gold will do, or none",
    )


def run(arguments: Namespace) -> None:
    overrides = [override.removeprefix("data.") for override in arguments.overrides]
    settings = load_settings(DataSettings, overrides, {"train": arguments.source})
    show(settings, arguments.json, arguments.verifier)


def show(settings: DataSettings, as_json: bool, for_verifier: bool = False) -> None:
    problems = read_problems(settings, for_verifier=for_verifier)
    if as_json:
        for problem in problems:
            print(json.dumps(_fields(problem, for_verifier), default=str))
        return
    print(printable(f"{len(problems):,} problems in {settings.name}"))
    for problem in problems[:SHOWN]:
        print(f"\n{printable(_description(problem, for_verifier))}")
    if len(problems) > SHOWN:
        print(f"\n... and {len(problems) - SHOWN:,} more; --json prints them all.")


def _fields(problem: Problem, for_verifier: bool) -> dict[str, Any]:
    fields: dict[str, Any] = {"question": problem.question, "answer": problem.answer}
    if problem.other_answers:
        fields["other_answers"] = problem.other_answers
    if problem.earlier:
        fields["earlier"] = [message._asdict() for message in problem.earlier]
    if for_verifier:
        fields["gold"] = problem.gold
    return fields


def _description(problem: Problem, for_verifier: bool) -> str:
    lines = [f"({message.role}) {message.content}" for message in problem.earlier]
    lines.append(problem.question)
    if for_verifier:
        lines.append(f"Gold: {problem.gold!r}")
    else:
        lines.append(f"Gold ({problem.answer_type}): {' or '.join([problem.answer, *problem.other_answers])}")
    return f"[{problem.id}] " + "\n".join(lines)
