"""Algorithm 1, lines 12 to 15: from a step's graded groups to its optimizer updates."""

import logging
import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pppo_megatron.methods.objective import clipped_objective
from pppo_megatron.methods.rewards import self_certainty_reward, shaped_reward
from pppo_megatron.methods.rows import prefix_rows, token_masks
from pppo_megatron.methods.settings import AlgorithmSettings
from pppo_megatron.training.passes import Passes
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.types import Group, Output, Row

log = logging.getLogger(__name__)


def assess(policy: Passes, groups: list[Group], settings: AlgorithmSettings, cap: int) -> list[Group]:
    """Add what a baseline needs besides grades: a reward of its own, and the policy's scores of whole outputs."""
    method = settings.method
    if method.reward == "accumulated":
        return groups
    scored = method.reward == "self_certainty" or method.tokens == "forking"
    rows = [Row(g.prompt.ids, output.ids) for g in groups if scored and g.kept for output in g.outputs]
    remaining = iter(policy.score(rows) if rows else ())

    def assessed(output: Output, kept: bool) -> Output:
        if method.reward == "shaped":
            output = replace(output, reward=shaped_reward(output, cap, settings.overlong_share))
        if scored and kept:
            scores = next(remaining)
            old = scores.log_probs if settings.updates > 1 else None
            output = replace(output, entropy=scores.entropy, old_log_probs=old)
            if method.reward == "self_certainty":
                output = replace(output, reward=self_certainty_reward(scores.self_certainty))
        return output

    return [replace(g, outputs=[assessed(output, g.kept) for output in g.outputs]) for g in groups]


def learn(
    trainer: Trainer, groups: list[Group], settings: AlgorithmSettings, reference: Passes | None = None
) -> dict[str, Any]:
    """Returns the step's training metrics. Loss and gradient norm are means over its updates."""
    kept = [group for group in groups if group.kept]
    shares = [kept[first :: settings.updates] for first in range(settings.updates)]
    batches = [rows for share in shares if (rows := prefix_rows(share, settings))]
    if not batches:
        log.warning("no update: no question had both a prefix to train and rewards that differ")
        return {"loss": 0.0, "grad_norm": 0.0, "trained_tokens": 0, "updates": 0}
    # The first update meets π_old itself.
    batches[1:] = [_with_log_probs("old", trainer.passes, rows) for rows in batches[1:]]
    if reference:
        batches = [_with_log_probs("reference", reference, rows) for rows in batches]
    results = [trainer.update(rows, partial(clipped_objective, settings)) for rows in batches]

    def total(name: str) -> float:
        return sum(result[name] for result in results)

    applied = sum(math.isfinite(result["grad_norm"]) for result in results)
    if applied < len(results):
        log.warning(
            "%d of %d updates skipped: the gradient was not finite", len(results) - applied, len(results)
        )
    rows = [row for batch in batches for row in batch]
    tokens = sum(len(row.tokens) for row in rows)
    trained = tokens if settings.kl else int(sum(np.count_nonzero(row.terms["advantage"]) for row in rows))
    return {
        "loss": total("loss") / settings.updates,
        "grad_norm": total("grad_norm") / len(results),
        "trained_tokens": trained,
        "optimized_share": _optimized_share(shares, settings),
        "updates": applied,
        "clip_fraction": total("clipped") / trained,
        "log_prob_gap": total("gap") / tokens,
    } | ({"kl": total("kl") / tokens} if settings.kl else {})


def _with_log_probs(name: str, model: Passes, rows: list[Row]) -> list[Row]:
    if name in rows[0].terms:
        return rows
    scores = model.score(rows)
    return [replace(row, terms=row.terms | {name: s.log_probs}) for row, s in zip(rows, scores, strict=True)]


def _optimized_share(shares: list[list[Group]], settings: AlgorithmSettings) -> float:
    """Table 2's POT for one step: the tokens that the method does not mask, whatever their advantage."""
    if settings.kl or settings.suffix_weight:
        return 1.0
    masks = [mask for share in shares for group in token_masks(share, settings) for mask in group]
    return float(np.concatenate(masks).mean())
