"""DAPO's dynamic sampling: a step trains only on questions that were answered both rightly and wrongly."""

import math
from collections.abc import Callable
from dataclasses import replace

from pppo_megatron.types import Group


def dynamic_sampling(sample: Callable[[int, int], list[Group]], wanted: int, rounds: int) -> list[Group]:
    """Every group that `sample(questions, round)` gave. At most `wanted` are kept; fewer if the rounds ran out."""
    groups: list[Group] = []
    kept = 0
    for number in range(rounds):
        # As many as should fill the batch at the yield so far, so that little is decoded in vain.
        count = min(wanted, math.ceil((wanted - kept) * len(groups) / kept)) if kept else wanted
        for group in sample(count, number):
            mixed = len({output.correct for output in group.outputs}) > 1
            groups.append(replace(group, kept=mixed and kept < wanted))
            kept += groups[-1].kept
        if kept == wanted:
            break
    return groups
