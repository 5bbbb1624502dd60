"""Counting the benchmark questions that a run has trained on, from its `rollouts/`."""

import json
import logging
from collections.abc import Callable

from pppo_megatron.data.overlap import loose_key, question_key
from pppo_megatron.data.problem import Prompt
from pppo_megatron.training.folder import RunFolder

log = logging.getLogger(__name__)


def count_trained_questions(
    benchmarks: dict[str, list[Prompt]], run: RunFolder, step: int, decode: Callable[[list[int]], str]
) -> dict[str, int]:
    """For each benchmark, how many of its questions the run drew up to `step`, in any spelling.

    The mapping is empty if a step's rollouts are gone, as a count would then be too low.
    """
    try:
        drawn = _drawn_questions(run, step, decode)
    except (OSError, ValueError, LookupError, TypeError) as error:
        log.warning("cannot tell which questions the run in %s trained on: %s", run.path, error)
        return {}

    def was_drawn(prompt: Prompt) -> bool:
        keys = (prompt.problem.question_id, question_key(prompt.problem), loose_key(decode(prompt.ids)))
        return not drawn.isdisjoint(keys)

    return {name: sum(map(was_drawn, prompts)) for name, prompts in benchmarks.items()}


def _drawn_questions(run: RunFolder, step: int, decode: Callable[[list[int]], str]) -> set[str]:
    """Their ids and their keys. Format 1 stored no keys, so there the whole prompt serves as one."""
    ids: set[str] = set()
    keys: set[str] = set()
    for number in range(1, step + 1):
        with run.rollouts_of(number).open("rb") as file:
            for record in map(json.loads, file):
                if record["question_id"] in ids:
                    continue
                ids.add(record["question_id"])
                if "question_keys" in record:
                    keys.update(record["question_keys"])
                elif record["prompt_ids"]:
                    keys.add(loose_key(decode(record["prompt_ids"])))
    return ids | keys
