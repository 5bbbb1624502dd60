"""`pppo data`: show what is read from a problem set."""

import json
from argparse import ArgumentParser, Namespace

from pppo_megatron.cli.arguments import add_overrides
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.parsing import load_settings

SHOWN = 3


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="FILE_OR_ID", help="a parquet, JSONL, JSON, CSV or TSV file, or a Hub id"
    )
    add_overrides(parser, "data.answer_column=gold")
    parser.add_argument("--json", action="store_true", help="print one line for each kept problem")


def run(arguments: Namespace) -> None:
    overrides = [override.removeprefix("data.") for override in arguments.overrides]
    show(load_settings(DataSettings, overrides, {"train": arguments.source}), arguments.json)


def show(settings: DataSettings, as_json: bool) -> None:
    problems = read_problems(settings)
    if as_json:
        for problem in problems:
            print(json.dumps({"question": problem.question, "answer": problem.answer}))
        return
    print(f"{len(problems):,} problems in {settings.train}")
    for problem in problems[:SHOWN]:
        print(f"\n[{problem.id}] {problem.question}\nGold ({problem.answer_type}): {problem.answer}")
    if len(problems) > SHOWN:
        print(f"\n... and {len(problems) - SHOWN:,} more; --json prints them all.")
