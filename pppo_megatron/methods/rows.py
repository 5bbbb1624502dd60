"""The sequences that reach the trainer, and how much each of their tokens counts."""

import math

import numpy as np
from numpy.typing import ArrayLike

from pppo_megatron.methods.prefix import exact
from pppo_megatron.methods.rewards import advantages, group_advantages
from pppo_megatron.methods.settings import AlgorithmSettings
from pppo_megatron.types import Group, Output, Row

PPPO = AlgorithmSettings()


def prefix_rows(groups: list[Group], settings: AlgorithmSettings = PPPO) -> list[Row]:
    """The terms of Eq. 2's sum, or a baseline's, that are not zero.

    Attention is causal, so ending each row at its last token with an advantage changes no gradient. What is
    left out still counts in the normaliser. A KL term needs every token.
    """
    rows = []
    for group, masks in zip(groups, token_masks(groups, settings), strict=True):
        own_grades = advantages([output.correct for output in group.outputs])
        parts = group.outputs, masks, group_advantages(group), own_grades, normalisers(group, settings)
        for output, mask, advantage, own, normaliser in zip(*parts, strict=True):
            values = np.where(mask, advantage, settings.suffix_weight * own)
            if length := len(values) if settings.kl else len(np.trim_zeros(values, "b")):
                assert output.log_probs is not None
                terms: dict[str, ArrayLike] = {
                    "advantage": values[:length],
                    "weight": 1 / (len(groups) * normaliser),
                    "sampled": np.array(output.log_probs[:length]),
                }
                if output.old_log_probs is not None:
                    terms["old"] = output.old_log_probs[:length]
                rows.append(Row(group.prompt.ids, output.ids[:length], terms))
    return rows


def normalisers(group: Group, settings: AlgorithmSettings) -> list[int]:
    """What divides each output's sum over tokens: Σ|o_k| in Eq. 2 and DAPO, N·|o_i| in GRPO."""
    lengths = [len(output.ids) for output in group.outputs]
    if settings.method.normaliser == "question":
        return [sum(lengths)] * len(lengths)
    return [len(lengths) * length for length in lengths]


def token_masks(groups: list[Group], settings: AlgorithmSettings) -> list[list[np.ndarray]]:
    """For each output, the tokens that take its advantage."""
    if settings.method.tokens == "forking" and groups:
        threshold = forking_threshold(groups, settings.forking_share)
        return [[np.asarray(output.entropy) >= threshold for output in group.outputs] for group in groups]
    return [[prefix_mask(output) for output in group.outputs] for group in groups]


def prefix_mask(output: Output) -> np.ndarray:
    """Eq. 5. A baseline's η is 1."""
    return np.arange(len(output.ids)) < output.prefix_length


def forking_threshold(groups: list[Group], share: float) -> float:
    """DAPO-FT's τ: the least entropy among the top `share` of an update's tokens."""
    entropies = np.concatenate([np.asarray(output.entropy) for group in groups for output in group.outputs])
    return np.sort(entropies)[-math.ceil(exact(share) * len(entropies))]
