"""PPPO that also trains each continuation, on its score less the mean score of its prefix's continuations.

pppo train quickstart algorithm.name=train_continuations.py:TrainContinuations output_dir=runs/continuations
"""

from statistics import fmean

from pppo_megatron import Group, Output, Row
from pppo_megatron.methods import PPPO


class TrainContinuations(PPPO):
    trains_continuations = True  # the sampler keeps their tokens and log-probs

    def rows(self, groups: list[Group]) -> list[Row]:
        rows = super().rows(groups)
        for group in groups:
            for output in group.outputs:
                if output.continuations:
                    # Together, a prefix's continuations weigh as much as the rest of one output would.
                    weight = 1 / (len(groups) * self.normaliser(group, output) * len(output.continuations))
                    rows += continuation_rows(group.prompt.ids, output, weight)
        return rows


def continuation_rows(prompt: list[int], output: Output, weight: float) -> list[Row]:
    context = prompt + output.ids[: output.prefix_length]
    baseline = fmean(continuation.score for continuation in output.continuations)
    rows = []
    for continuation in output.continuations:
        if continuation.ids and continuation.score != baseline:
            terms: dict = {
                "advantage": continuation.score - baseline,
                "weight": weight,
                "mask": True,
                "sampled": continuation.log_probs,
            }
            rows.append(Row(context, continuation.ids, terms))
    return rows
