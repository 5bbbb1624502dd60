"""Counting the benchmark questions that a run has trained on, from its `rollouts/`."""

import json
import logging
from collections.abc import Callable
from typing import Any

from pppo_megatron.data.overlap import loose_key, opening_key, question_key, rewording_keys
from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.evaluation.benchmarks import OPEN_BENCHMARKS
from pppo_megatron.training.folder import RunFolder

log = logging.getLogger(__name__)

type Decode = Callable[[list[int]], str]


def count_trained_questions(
    benchmarks: dict[str, list[Prompt]], run: RunFolder, step: int, decode: Decode
) -> dict[str, int]:
    """For each benchmark, how many of its questions the run drew up to `step`.

    Questions are matched as when they are kept out of training: in any spelling, and in the paper's four maths
    benchmarks reworded too. The mapping is empty if a step's rollouts are gone, as a count would then be too low.
    """
    try:
        records = _first_record_of_each_question(run, step)
        drawn = set()
        reworded = set()
        for record in records:
            drawn |= _keys(record, decode)
            if "question" in record:
                reworded |= rewording_keys(Problem(record["question_id"], record["question"], record["gold"]))
    except (OSError, ValueError, LookupError, TypeError) as error:
        log.warning("cannot tell which questions the run in %s trained on: %s", run.path, error)
        return {}

    counts = dict.fromkeys(benchmarks, 0)
    for name, prompts in benchmarks.items():
        known = drawn | reworded if name in OPEN_BENCHMARKS else drawn
        for prompt in prompts:
            problem = prompt.problem
            keys = {
                problem.question_id,
                question_key(problem),
                opening_key(problem.question, problem.answer),
                loose_key(decode(prompt.ids)),
            }
            if keys & known:
                counts[name] += 1
    return counts


def _first_record_of_each_question(run: RunFolder, step: int) -> list[dict[str, Any]]:
    """Less its sampled tokens, which are most of a file."""
    records: dict[str, dict[str, Any]] = {}
    for number in range(1, step + 1):
        with run.rollouts_of(number).open("rb") as file:
            for record in map(json.loads, file):
                records.setdefault(
                    record["question_id"], record | {"output_ids": None, "continuations": None}
                )
    return list(records.values())


def _keys(record: dict[str, Any], decode: Decode) -> set[str]:
    """Format 1 stored no keys, so there the id and the whole prompt serve."""
    if "question_keys" in record:
        return set(record["question_keys"])
    return {record["question_id"], loose_key(decode(record["prompt_ids"]))}
