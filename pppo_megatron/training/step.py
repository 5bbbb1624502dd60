"""Algorithm 1, lines 12 to 15: from a step's graded groups to its optimizer updates.

All ranks call `assess` and `learn`. Only the leader's groups are read, so only the leader's method is asked about them.
"""

import logging
import math
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from pppo_megatron.methods import Method
from pppo_megatron.methods.objective import old_log_probs
from pppo_megatron.training.passes import Passes
from pppo_megatron.training.routes import with_routes
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.types import Group, Row

log = logging.getLogger(__name__)


def assess(policy: Passes, groups: list[Group], method: Method) -> list[Group]:
    """Give every output its reward and advantage, after the trainer's scores if the method needs those."""
    if not policy.world.leads:
        groups = []
    if method.needs_scores:
        groups = _with_scores(policy, groups)
    return [method.assess(group) for group in groups]


def learn(
    trainer: Trainer, groups: list[Group], method: Method, reference: Passes | None = None
) -> dict[str, Any]:
    """Make the step's updates from assessed groups, and return their metrics."""
    updates = method.settings.updates
    world = trainer.world
    kept = [group for group in groups if group.kept] if world.leads else []
    shares = [kept[first::updates] for first in range(min(updates, len(kept)))]
    batches = [rows for share in shares if (rows := method.rows(share))]
    count = world.broadcast(len(batches))
    if not world.leads:
        batches = [[] for _ in range(count)]
    if not batches:
        log.warning("no update: no question had both a prefix to train and rewards that differ")
        return {"loss": 0.0, "grad_norm": 0.0, "trained_tokens": 0, "updates": 0}
    batches = [with_routes(rows, kept) for rows in batches]
    # The first update meets π_old itself. The later ones need its log-probs, taken before any update.
    batches[1:] = [_with_log_probs("old", trainer.passes, rows) for rows in batches[1:]]
    if reference:  # another model than the one that sampled, so it chooses its own experts
        batches = [_with_log_probs("reference", reference, rows, replay=False) for rows in batches]

    results = [trainer.update(rows, partial(_objective, method), method.needs_entropy) for rows in batches]
    rows = [row for batch in batches for row in batch]
    return world.lead(
        lambda: _metrics(results, rows, method) | {"optimized_share": _optimized_share(shares, method)}
    )


def _objective(method: Method, log_probs: Tensor, terms: dict[str, Tensor]) -> dict[str, Tensor]:
    """The method's loss and, whatever that is, the distance between the trainer's log-probs and the engine's."""
    gap = (old_log_probs(log_probs, terms) - terms["sampled"]).abs().sum()
    return method.loss(log_probs, terms) | {"log_prob_gap": gap}


def _with_scores(policy: Passes, groups: list[Group]) -> list[Group]:
    rows = []
    for group in groups:
        if group.kept:
            rows += [Row(group.prompt.ids, output.ids, routes=output.routes) for output in group.outputs]
    scores = iter(policy.score(rows) if policy.world.broadcast(bool(rows)) else ())
    scored = []
    for group in groups:
        if group.kept:
            outputs = [replace(output, scores=next(scores)) for output in group.outputs]
            group = replace(group, outputs=outputs)
        scored.append(group)
    return scored


def _with_log_probs(name: str, model: Passes, rows: list[Row], replay: bool = True) -> list[Row]:
    """The rows with `model`'s log-probs as their term `name`. With `replay`, it follows their routes."""
    if model.world.broadcast(all(name in row.terms for row in rows)):
        return rows
    scores = model.score(rows if replay else [replace(row, routes=None) for row in rows])
    return [replace(row, terms=row.terms | {name: s.log_probs}) for row, s in zip(rows, scores, strict=True)]


def _metrics(results: list[dict[str, float]], rows: list[Row], method: Method) -> dict[str, Any]:
    """Loss and gradient norm are means over the updates. The objective's other sums become means over tokens."""
    applied = sum(math.isfinite(result["grad_norm"]) for result in results)
    if skipped := len(results) - applied:
        log.warning("%d of %d updates skipped: the gradient was not finite", skipped, len(results))
    totals: Any = Counter()
    for result in results:
        totals.update(result)
    tokens = sum(len(row.tokens) for row in rows)
    trained = sum(_tokens_with_a_gradient(row, method) for row in rows)
    metrics = {
        "loss": totals.pop("loss") / method.settings.updates,
        "grad_norm": totals.pop("grad_norm") / len(results),
        "trained_tokens": trained,
        "updates": applied,
    }
    if "clipped" in totals:
        metrics["clip_fraction"] = totals.pop("clipped") / max(trained, 1)
    return metrics | {name: total / tokens for name, total in totals.items()}


def _tokens_with_a_gradient(row: Row, method: Method) -> int:
    if method.needs_reference:
        return len(row.tokens)
    counted = row.terms.get("mask" if method.needs_entropy else "advantage", 1)
    return int(np.count_nonzero(np.broadcast_to(counted, len(row.tokens))))


def _optimized_share(shares: list[list[Group]], method: Method) -> float:
    """Table 2's POT for one step: the outputs' tokens that the method does not mask, whatever their advantage."""
    if method.needs_reference:
        return 1.0
    masks = [np.concatenate(of_group) for share in shares for of_group in method.token_masks(share)]
    return float(np.concatenate(masks).mean())
