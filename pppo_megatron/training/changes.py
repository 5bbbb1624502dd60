"""Which settings may differ when a run is resumed. A key that ends in a dot stands for its whole section."""

import os
from pathlib import Path
from typing import Any

from pppo_megatron.config import Config
from pppo_megatron.parsing import flatten

OPERATIONAL = (
    "steps",
    "output_dir",
    "deadline",
    "toy_task",
    "accept_changed_code",
    "overridden",
    "checkpoint.",
    "logging.",
    "parallel.",
    "model.recompute",
    "model.micro_batch_tokens",
    "model.head_chunk_tokens",
    "model.transformer_engine",
    "grading.workers",
    "grading.async_calls",
    "optimizer.max_nonfinite_steps",
    "optimizer.max_idle_steps",
    "rollout.engine",
    "rollout.drafts",
    "rollout.embedded.",
    "rollout.sglang.",
    "rollout.max_log_prob_gap",
    "evaluation.every",
    "evaluation.batch_samples",
)
"""These decide how the work is done, and not what is learnt. They change freely."""

TUNABLE = (
    "optimizer.",
    "algorithm.",
    "evaluation.",
    "model.fp8",
    "grading.time_limit_seconds",
    "grading.memory_limit_mb",
    "grading.timeout_is_wrong",
    "rollout.questions_per_step",
    "rollout.max_response_tokens",
    "rollout.kv_dtype",
    "rollout.replay_routing",
    "validation.every",
)
"""These may be changed on purpose. The change is recorded with its step."""

FIXED = ("algorithm.prefix.start",)
"""Exceptions within the tunable sections: a resumed run takes η from its checkpoint."""

PATHS = ("model.path", "data.train", "validation.data", "grading.verifier", "algorithm.name")
"""These name files, which are compared by their contents where a checkpoint has recorded those."""


def differences(before: Config, now: Config) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each setting that has changed and is not operational."""
    old = dict(flatten(before.model_dump(mode="json")))
    new = dict(flatten(now.model_dump(mode="json")))
    changed = {}
    for key in new:
        if key not in old or is_in(key, OPERATIONAL) or old[key] == new[key]:
            continue
        if key not in PATHS or _identity(old[key]) != _identity(new[key]):
            changed[key] = (old[key], new[key])
    return changed


def is_tunable(key: str) -> bool:
    return is_in(key, TUNABLE) and key not in FIXED + PATHS


def is_in(key: str, keys: tuple[str, ...]) -> bool:
    """Whether `key` is one of `keys`, or lies in a section among them."""
    return any(key == entry or (entry.endswith(".") and key.startswith(entry)) for entry in keys)


def _identity(value: Any) -> list[Any]:
    """What stays the same when a path is spelt another way, or when a launch runs its own copy of a user's code."""
    file, _, name = str(value).rpartition(":")
    if file.endswith(".py") and os.path.isfile(file):
        return [Path(file).read_bytes(), name]
    paths = value if isinstance(value, list) else [value]
    return [os.path.realpath(os.path.expanduser(str(path))) for path in paths]
