"""One paper-size step on a node of GPUs: PPPO as it would run in slime or verl, against ours.

    python tools/bench/cluster.py qwen3-4b [key=value ...]

The peer decodes with stock SGLang, and trains on whole outputs with their suffixes masked. In all else it is ours:
it starts continuations as their outputs end, sends them to the server that has the prefix cached, and has our fused
head and weight sync. Both start from the same weights and questions. The second step is timed, as the first
compiles kernels. Each run ends with a checkpoint in TMPDIR, which is removed.
"""

import tempfile
from typing import Any

import measure
import numpy as np
import yaml

import pppo_megatron
from pppo_megatron.methods import PPPO
from pppo_megatron.types import Group, Row

STOCK = {"rollout.drafts": 0, "rollout.kv_dtype": "auto", "rollout.sglang.shared_reads": False}


class MaskedPPPO(PPPO):
    """The same gradient, from rows that go on to each output's end."""

    def rows(self, groups: list[Group]) -> list[Row]:
        rows = []
        for group, masks in zip(groups, self.token_masks(groups), strict=True):
            for output, mask in zip(group.outputs, masks, strict=True):
                terms: dict = {
                    "advantage": output.advantage * mask,
                    "mask": mask,
                    "weight": 1 / (len(groups) * self.normaliser(group, output)),
                    "sampled": np.array(output.log_probs),
                }
                rows.append(Row(group.prompt.ids, output.ids, terms))
        return rows


def second_step(recipe: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The line that it logs."""
    with tempfile.TemporaryDirectory() as folder:
        fixed = {"rollout.engine": "sglang", "steps": 2, "validation.size": 0, "output_dir": f"{folder}/run"}
        return pppo_megatron.train(recipe, settings | fixed).metrics[-1]


def main() -> None:
    parser = measure.parser(__doc__, workload=False)
    parser.add_argument("recipe")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    settings = {}
    for override in arguments.overrides:
        key, _, value = override.partition("=")
        settings[key] = yaml.safe_load(value)
    ours = second_step(arguments.recipe, settings)
    peer = second_step(arguments.recipe, settings | STOCK | {"algorithm.name": f"{__file__}:MaskedPPPO"})
    if not 0.9 < ours["decoded_tokens"] / peer["decoded_tokens"] < 1.1:
        raise SystemExit(f"the two sampled too unequally to compare: {ours} and {peer}")
    measure.header("system", "seconds", "sampling", "training", "sync", "decoded tokens", "over ours")
    for name, line in {"ours": ours, "stock decoding, masked loss": peer}.items():
        times = [f"{line[f'{phase}_seconds']:.1f}" for phase in ("step", "sample", "train", "sync")]
        measure.row(
            name, *times, line["decoded_tokens"], f"{line['step_seconds'] / ours['step_seconds']:.2f}×"
        )
    measure.verdict(peer["step_seconds"] / ours["step_seconds"])


if __name__ == "__main__":
    main()
