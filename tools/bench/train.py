"""One update, optimizer included: prompts and prefixes alone, against whole masked outputs.

The peer is the same Megatron model with full logits, as a GRPO stack would run PPPO. With one update a step neither
needs a pass for the old log-probs. Weights are random, lengths are real, and every output has an advantage, so
neither side drops a row.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import measure
import numpy as np
import torch
from masked import masked_update

from pppo_megatron.cluster.plan.shapes import Shape
from pppo_megatron.data.problem import Problem, Prompt
from pppo_megatron.methods import PPPO
from pppo_megatron.methods.prefix import prefix_length
from pppo_megatron.model.build import build_model, start_parallel
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.rewards.verdict import Verdict
from pppo_megatron.training.settings import OptimizerSettings
from pppo_megatron.training.step import learn
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.types import Group, Output
from pppo_megatron.world import joined_world

H100_FLOPS = 989e12
METHOD = PPPO(PPPO.Settings())


def random_groups(lengths: np.ndarray, prompt: int, vocabulary: int, eta: float) -> list[Group]:
    """Assessed groups of random tokens, in which every other output is right."""
    rng = np.random.default_rng(0)
    groups = []
    for question in lengths.tolist():
        outputs = []
        for number, length in enumerate(question):
            ids = rng.integers(vocabulary, size=length).tolist()
            right = number % 2 == 0
            verdict = Verdict(float(right), right)
            outputs.append(Output(ids, prefix_length(eta, length), [0.0] * length, verdict=verdict))
        asked = Prompt(Problem("-", "-", "-"), rng.integers(vocabulary, size=prompt).tolist())
        groups.append(METHOD.assess(Group(asked, outputs, max(question))))
    return groups


def model_flops(hf: Any, groups: list[Group]) -> float:
    """What the gradient needs, so no recomputation: layers on every token, the head on trained ones."""
    shape = Shape.of(hf)
    total = 0.0
    for group in groups:
        for output in group.outputs:
            tokens = len(group.prompt.ids) + output.prefix_length - 1
            attention = hf.num_hidden_layers * hf.num_attention_heads * hf.head_dim * tokens
            total += 6 * (
                tokens * (shape.active - shape.table + attention) + output.prefix_length * shape.table
            )
    return total


def main() -> None:
    parser = measure.parser(__doc__, "1.7B" if measure.GPU else "4B")
    parser.add_argument("--questions", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--recompute", action="store_true")
    parser.add_argument("--alone", action="store_true", help="leave out the peer, which does not fit at 4B")
    arguments = parser.parse_args()
    shrink = arguments.shrink
    hf = measure.qwen3(arguments.size, shrink)
    lengths = measure.lengths(arguments.workload, arguments.size, arguments.questions, shrink)[..., 0]
    model = ModelSettings.model_validate(
        {"path": "-", "dtype": measure.DTYPE, "recompute": arguments.recompute}
    )
    model = model.model_copy(update={"micro_batch_tokens": model.micro_batch_tokens // shrink})
    ratios = []
    utilisations = []
    with joined_world() as world:
        start_parallel(ParallelSettings())
        gpt = build_model(hf, model, ParallelSettings())
        for parameter in gpt.parameters():
            parameter.data.normal_(float(parameter.ndim == 1), 0.02)
        trainer = Trainer(gpt, hf, model, OptimizerSettings(lr=0), 1, world)
        measure.header("η", "system", "seconds", "gradient norm", "over ours", "MFU")
        for eta in (0.15, 0.35):
            groups = random_groups(lengths, measure.PROMPT // shrink, hf.vocab_size, eta)
            updates: dict[str, Callable] = {"ours": learn}
            if not arguments.alone:
                updates["whole masked outputs"] = masked_update
            work = {name: partial(update, trainer, groups, METHOD) for name, update in updates.items()}
            seconds, results = measure.in_turn(work, arguments.repeats)
            utilisations.append(model_flops(hf, groups) / seconds["ours"] / H100_FLOPS)
            for name, result in results.items():
                measure.require_close(
                    name, *torch.tensor([result["grad_norm"], results["ours"]["grad_norm"]])
                )
                ratio = seconds[name] / seconds["ours"]
                utilisation = f"{utilisations[-1] / ratio:.0%}" if measure.GPU else "-"
                cells = f"{seconds[name]:.2f}", f"{result['grad_norm']:.5f}", f"{ratio:.2f}×", utilisation
                measure.row(f"{eta:.0%}", name, *cells)
                if name != "ours":
                    ratios.append(ratio)
    measure.verdict(min(ratios, default=None), by_eta=ratios, mfu=min(utilisations) if measure.GPU else None)


if __name__ == "__main__":
    main()
