"""What FP8 KV does to a real model's samples: their length, their accuracy and their log-probs.

The embedded engine samples the same problems with the same random numbers, at training's temperature, once with KV
in bfloat16 and once in FP8. Intervals are of 95%, from a bootstrap over the problems. The log-prob gap is the mean
distance from `transformers` in float32, on each problem's first sample. `ratio` is bfloat16's tokens over FP8's.
"""

from contextlib import closing
from pathlib import Path
from typing import Literal

import measure
import numpy as np
import torch
from transformers import AutoModelForCausalLM

from pppo_megatron.data.problem import Prompt
from pppo_megatron.data.prompts import build_prompts
from pppo_megatron.data.reading import read_problems
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.data.splits import draw
from pppo_megatron.model.source import ModelSource, open_model
from pppo_megatron.model.stored import read_weights
from pppo_megatron.rewards.pool import Grader
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.rollout.engine import Sampling
from pppo_megatron.rollout.engines import start_engine
from pppo_megatron.rollout.handover import hand_over
from pppo_megatron.rollout.sampler import Plan, Sampler
from pppo_megatron.rollout.settings import RolloutSettings
from pppo_megatron.types import Group
from pppo_megatron.world import World, local_device


def sample(
    source: ModelSource, prompts: list[Prompt], plan: Plan, kv_dtype: Literal["auto", "fp8"]
) -> list[Group]:
    world = World(local_device())
    context = max(len(prompt.ids) for prompt in prompts) + plan.max_tokens
    engine = start_engine(RolloutSettings(kv_dtype=kv_dtype), source, torch.bfloat16, context, world, Path())
    with closing(engine), Grader(GradingSettings()) as grader:
        hand_over(engine, read_weights(source.folder, source.config))
        return Sampler(engine, grader, source.decode, world).sample(prompts, plan, seed=0)


@torch.no_grad()
def log_prob_gap(model: torch.nn.Module, groups: list[Group]) -> float:
    gaps = []
    for group in groups:
        output = group.outputs[0]
        ids = torch.tensor([group.prompt.ids + output.ids[:-1]], device=local_device())
        log_probs = model(ids, logits_to_keep=len(output.ids)).logits[0].log_softmax(-1).cpu()
        gaps.append(log_probs[range(len(output.ids)), output.ids] - torch.tensor(output.log_probs))
    return torch.cat(gaps).abs().mean().item()


def by_problem(groups: list[Group]) -> np.ndarray:
    """[problems, 2]: the mean length and the accuracy."""
    means = [
        np.mean([(len(output.ids), output.correct) for output in group.outputs], axis=0) for group in groups
    ]
    return np.array(means)


def main() -> None:
    parser = measure.parser(__doc__, workload=False)
    parser.add_argument("--data", required=True, help="a set of problems that the model often solves")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--instruction", default="Answer in one short sentence.")
    parser.add_argument("--problems", type=int, default=64)
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--cap", type=int, default=128)
    arguments = parser.parse_args()
    data = DataSettings(train=arguments.data, instruction=arguments.instruction)
    source = open_model(arguments.model)
    prompts = draw(build_prompts(read_problems(data, 0), source.tokenizer, data), 0, arguments.problems, 0)
    plan = Plan(arguments.samples, arguments.cap, Sampling(), log_probs=True)
    exact = sample(source, prompts, plan, "auto")
    rounded = sample(source, prompts, plan, "fp8")

    model = AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.float32).to(local_device())
    gaps = [log_prob_gap(model, exact), log_prob_gap(model, rounded)]
    measure.header("KV", "mean length", "accuracy", "log-prob gap")
    for name, groups, gap in zip(("bfloat16", "FP8"), (exact, rounded), gaps, strict=True):
        length, accuracy = by_problem(groups).mean(0)
        measure.row(name, f"{length:.1f}", f"{accuracy:.1%}", f"{gap:.4f}")

    resampled = np.random.default_rng(0).integers(len(prompts), size=(2000, len(prompts)))
    before = by_problem(exact)[resampled].mean(1)
    after = by_problem(rounded)[resampled].mean(1)
    length_change = np.quantile(after[:, 0] / before[:, 0] - 1, [0.025, 0.975]).tolist()
    accuracy_change = np.quantile(after[:, 1] - before[:, 1], [0.025, 0.975]).tolist()
    cells = ["{:+.1%} to {:+.1%}".format(*change) for change in (length_change, accuracy_change)]
    measure.row("change", *cells, "")
    ratio = by_problem(exact)[:, 0].sum() / by_problem(rounded)[:, 0].sum()
    measure.verdict(ratio, length_change=length_change, accuracy_change=accuracy_change, log_prob_gaps=gaps)


if __name__ == "__main__":
    main()
