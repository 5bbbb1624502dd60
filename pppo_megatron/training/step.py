"""Algorithm 1, lines 12 to 15: from a step's graded groups to its optimizer updates."""

import logging
import math
from dataclasses import replace
from functools import partial
from typing import Any

from pppo_megatron.algorithm.groups import Group
from pppo_megatron.algorithm.objective import clipped_objective
from pppo_megatron.algorithm.rows import Row, prefix_rows
from pppo_megatron.algorithm.settings import AlgorithmSettings
from pppo_megatron.training.trainer import Trainer

log = logging.getLogger(__name__)


def learn(trainer: Trainer, groups: list[Group], settings: AlgorithmSettings) -> dict[str, Any]:
    """Returns the step's training metrics. Loss and gradient norm are means over its updates."""
    batches = [
        rows for first in range(settings.updates) if (rows := prefix_rows(groups[first :: settings.updates]))
    ]
    if not batches:
        log.warning("no update: no question had both a prefix to train and rewards that differ")
        return {"loss": 0.0, "grad_norm": 0.0, "trained_tokens": 0, "updates": 0}
    batches[1:] = [_with_old_log_probs(trainer, rows) for rows in batches[1:]]  # the first meets π_old itself
    results = [trainer.update(rows, partial(clipped_objective, settings)) for rows in batches]

    def total(name: str) -> float:
        return sum(result[name] for result in results)

    applied = sum(math.isfinite(result["grad_norm"]) for result in results)
    if applied < len(results):
        log.warning(
            "%d of %d updates skipped: the gradient was not finite", len(results) - applied, len(results)
        )
    tokens = sum(len(row.tokens) for rows in batches for row in rows)
    return {
        "loss": total("loss") / settings.updates,
        "grad_norm": total("grad_norm") / len(results),
        "trained_tokens": tokens,
        "updates": applied,
        "clip_fraction": total("clipped") / tokens,
        "log_prob_gap": total("gap") / tokens,
    }


def _with_old_log_probs(trainer: Trainer, rows: list[Row]) -> list[Row]:
    scores = trainer.passes.score(rows)
    return [replace(row, terms=row.terms | {"old": s.log_probs}) for row, s in zip(rows, scores, strict=True)]
