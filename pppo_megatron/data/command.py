"""`pppo data`: show what is read from a problem set."""

import json

from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import DataSettings

SHOWN = 3


def run(settings: DataSettings, as_json: bool) -> None:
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
