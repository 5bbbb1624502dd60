"""Writes the hashes by which training recognises the questions of the paper's four maths benchmarks.

    python tools/benchmark_keys.py aime24 aime25 math500 amc23

Each argument is a benchmark's name, which is read from the Hub, or a local copy such as `sets/aime24.jsonl`.
Give several copies of one benchmark to know each of their spellings.
"""

from argparse import ArgumentParser

from pppo_megatron.data.overlap import opening_key, question_key
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import FormatSettings
from pppo_megatron.evaluation.benchmarks import benchmark_data, benchmark_name
from pppo_megatron.evaluation.sets import SHIPPED_KEYS


def key_lines(sources: list[str]) -> list[str]:
    lines = set()
    for source in sources:
        for problem in read_problems(benchmark_data(source, FormatSettings())):
            opening = opening_key(problem.question, problem.answer)
            lines.add(f"{benchmark_name(source)} {question_key(problem)} {opening}")
    return sorted(lines)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", metavar="NAME_OR_FILE")
    lines = key_lines(parser.parse_args().sources)
    credit = [line for line in SHIPPED_KEYS.read_text(encoding="utf-8").splitlines() if line.startswith("#")]
    SHIPPED_KEYS.write_text("\n".join(credit + lines) + "\n", encoding="utf-8")
    print(f"{len(lines)} questions in {SHIPPED_KEYS}. Check that the credit at its top names these copies.")


if __name__ == "__main__":
    main()
