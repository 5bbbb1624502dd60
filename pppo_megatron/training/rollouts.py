"""Samples on disk: one file a step, one line an output. Every output has its line, but not all keep their tokens."""

import json
from pathlib import Path
from typing import Any

from pppo_megatron.data.overlap import known_keys
from pppo_megatron.training.folder import replace_text
from pppo_megatron.types import Continuation, Group, Output, Response

Place = tuple[int, int]
"""A group's number in the step, and an output's index in the group."""


def write_rollouts(path: Path, groups: list[Group], token_limit: int | None) -> None:
    """Write the groups, with the token ids of as many outputs as fit in `token_limit`."""
    with_tokens = _outputs_that_keep_their_tokens(groups, token_limit)
    lines = []
    for number, group in enumerate(groups):
        for index, output in enumerate(group.outputs):
            record = _record(group, index, output, (number, index) in with_tokens)
            lines.append(json.dumps(record, separators=(",", ":")) + "\n")
    path.parent.mkdir(exist_ok=True)
    replace_text(path, "".join(lines))


def _outputs_that_keep_their_tokens(groups: list[Group], limit: int | None) -> set[Place]:
    """Those whose grading timed out come first, as they are rare and need looking at. Then whole questions in order."""
    outputs: dict[Place, Output] = {}
    for number, group in enumerate(groups):
        outputs |= {(number, index): output for index, output in enumerate(group.outputs)}
    if limit is None:
        return set(outputs)
    kept = set()
    for place in sorted(outputs, key=lambda place: not outputs[place].verdict.exhausted):
        output = outputs[place]
        limit -= len(groups[place[0]].prompt.ids) + len(output.ids)
        if output.continuations:
            limit -= output.continuations[0].length
        if limit < 0:
            break
        kept.add(place)
    return kept


def _record(group: Group, index: int, output: Output, with_tokens: bool) -> dict[str, Any]:
    problem = group.prompt.problem
    record: dict[str, Any] = {"question_id": problem.id, "index": index}
    if index == 0:
        record |= {"question": problem.question, "gold": problem.answer, "answer_type": problem.answer_type}
        record["question_keys"] = sorted(known_keys([problem]))  # by which an evaluation knows it
    continuations = [
        _continuation_record(continuation, with_tokens and number == 0)
        for number, continuation in enumerate(output.continuations)
    ]
    return record | {
        "prompt_ids": group.prompt.ids if with_tokens else None,
        "output_ids": output.ids if with_tokens else None,
        "length": len(output.ids),
        "prefix_length": output.prefix_length,
        **_grade(output),
        "continuations": continuations,
        "reward": output.reward,
        "advantage": output.advantage,
        "kept": group.kept,
    }


def _continuation_record(continuation: Continuation, with_tokens: bool) -> dict[str, Any]:
    record = {"length": continuation.length, **_grade(continuation)}
    if with_tokens and continuation.ids:
        record["ids"] = continuation.ids
    return record


def _grade(response: Response) -> dict[str, Any]:
    grade = {"score": response.score, "correct": response.correct, "truncated": response.truncated}
    if response.verdict.exhausted:
        grade["timed_out"] = True
    return grade
