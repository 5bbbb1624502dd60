"""A step's samples on disk: one line an output."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pppo_megatron.training.folder import replace_text
from pppo_megatron.types import Group


def write_rollouts(path: Path, groups: list[Group]) -> None:
    lines = []
    for group in groups:
        lines += [json.dumps(record, separators=(",", ":")) + "\n" for record in _records(group)]
    replace_text(path, "".join(lines))


def _records(group: Group) -> Iterator[dict[str, Any]]:
    for output in group.outputs:
        yield {
            "question_id": group.prompt.problem.id,
            "prompt_ids": group.prompt.ids,
            "output_ids": output.ids,
            "prefix_length": output.prefix_length,
            "score": output.score,
            "correct": output.correct,
            "truncated": output.truncated,
            "continuations": [
                {"length": c.length, "score": c.score, "correct": c.correct} for c in output.continuations
            ],
            "reward": output.reward,
            "advantage": output.advantage,
            "kept": group.kept,
        }
