"""Whole PPPO steps: ours, the same written on `transformers`, and TRL's GRPO at the same sample budget.

A case is STYLE-CAP-QUESTIONS. `reasoning` and `brief` run SmolLM2-135M on GSM8K. Asked to reason, it runs nearly
every sample into the cap, which is the best case for a fixed batch; asked to be brief, its samples end at very
different lengths. `qwen3` runs random weights of a Qwen3's shape, with real lengths scaled to the cap and a coin
for a grader.

All get the same model, questions, dtype, threads and grader. Loading is not timed. TRL comes with the `bench` extra.
"""

import argparse
import json
import random
import tempfile
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import measure
import numpy as np
import step_peers
import torch
from measure import G, N
from step_peers import Bench, Timing
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from pppo_megatron.config import load_config
from pppo_megatron.console import start_logging
from pppo_megatron.data.settings import FormatSettings
from pppo_megatron.data.splits import draw
from pppo_megatron.loop import step
from pppo_megatron.rewards.pool import Grader, Verdict
from pppo_megatron.rollout.embedded.scheduler import Generation
from pppo_megatron.rollout.engine import Request, Sample
from pppo_megatron.run import Run
from pppo_megatron.types import Group
from pppo_megatron.world import joined_world, local_device

CASES = ["reasoning-160-2", "reasoning-384-1", "brief-64-1", "brief-160-1"]


class Coin:
    def submit(self, *_: object) -> Future[Verdict]:
        future: Future[Verdict] = Future()
        future.set_result(Verdict(random.random() < 0.5))
        return future


def write_random_model(folder: Path, arguments: argparse.Namespace, questions: int) -> list[str]:
    hf = measure.qwen3(arguments.size, arguments.shrink)
    with local_device():
        AutoModelForCausalLM.from_config(hf, dtype=torch.bfloat16).save_pretrained(folder / "model")
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(hf.vocab_size)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")
    tokenizer.save_pretrained(folder / "model")
    rows = [
        {"question": f"w{1 + n} " * (measure.PROMPT // arguments.shrink), "answer": "1"}
        for n in range(questions)
    ]
    (folder / "problems.json").write_text(json.dumps(rows))
    settings = [f"model.path={folder / 'model'}", f"data.train={folder / 'problems.json'}"]
    return [*settings, "data.instruction=", f"model.dtype={measure.DTYPE}", "validation.size=0"]


def impose(run: Any, bench: Bench) -> None:
    """Our engine ends each sample where the peers will."""
    numbers = {tuple(prompt.ids): number for number, prompt in enumerate(bench.prompts)}

    def limit(request: Request, index: int) -> int:
        if (parent := request.parent) is None:
            return bench.caps[numbers[tuple(request.ids)], index, 0]
        prompt = parent.request.ids
        return max(
            1, bench.caps[numbers[tuple(prompt)], parent.index, 1 + index] - len(request.ids) + len(prompt)
        )

    def sample_if_ended(row: Generation) -> Sample | None:
        at_limit = row.sampled >= limit(row.request, row.index)
        return row.to_sample(truncated=True) if at_limit else None

    run.engine._sample_if_ended = sample_if_ended


def floor_seconds(run: Any, groups: list[Group]) -> float:
    """To read, at the speed of a copy, the weights once a token of the longest chain, and each shared KV once."""
    hf, reads, chain = run.source.config, 0, 0
    for group in groups:
        reads += len(group.prompt.ids) * max(len(output.ids) for output in group.outputs)
        for output in group.outputs:
            rests = [continuation.length for continuation in output.continuations]
            reads += sum(length * (length + 1) // 2 for length in [len(output.ids), *rests])
            reads += (len(group.prompt.ids) + output.prefix_length) * max(rests)
            chain = max(chain, len(output.ids) + max(rests))
    weights = list(run.engine.decoder.model.parameters())
    token = 2 * hf.num_hidden_layers * hf.num_key_value_heads * hf.head_dim * weights[0].itemsize
    source, target = torch.zeros((2, 2**29), dtype=torch.uint8, device=run.world.device)
    bandwidth = 2 * source.nbytes / measure.median_seconds(lambda: target.copy_(source), 5)[0]
    return (reads * token + chain * sum(weight.nbytes for weight in weights)) / bandwidth


def time_case(arguments: argparse.Namespace, case: str, floors: list[float]) -> dict[str, Timing]:
    style, cap, count = case.split("-")
    with ExitStack() as stack:
        world = stack.enter_context(joined_world())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        settings = [
            f"data.train={arguments.data}",
            f"output_dir={folder / 'run'}",
            "logging.tensorboard=false",
        ]
        settings += [f"rollout.max_response_tokens={cap}", f"rollout.questions_per_step={count}"]
        settings += [f"data.instruction={FormatSettings().instruction}"] * (style == "reasoning")
        recipe, caps = "smollm2-135m", np.full((int(count), N, 1 + G), int(cap))
        if style == "qwen3":
            recipe, settings = "qwen3-0.6b", settings + write_random_model(folder, arguments, int(count))
            caps = (
                measure.lengths(arguments.workload, arguments.size, int(count), 1) * int(cap) // measure.CAP
                + 1
            )
        config = load_config(recipe, settings + arguments.overrides)
        run = Run(config, world, stack)
        prompts = draw(run.inputs.train, 0, int(count), config.seed)
        if style == "qwen3" or arguments.coin:
            run.sampler.grader = cast(Grader, Coin())
        bench = Bench(config, run.source, prompts, caps.clip(max=int(cap)), run.sampler.grader, world.device)
        if style == "qwen3":
            impose(run, bench)
            step(
                run
            )  # compiles the kernels, as only a run's first step does. Graphs are recorded in every step.
            run.clock.take()
        # Starts a grading process.
        bench.grade(prompts[0], [[*run.source.tokenizer.encode("It is 1 + 1."), run.source.end_ids[0]]])
        seconds, (groups, metrics) = measure.timed(lambda: step(run))
        samples = sum(1 + len(output.continuations) for group in groups for output in group.outputs)
        timings = {"ours": Timing(seconds, samples, metrics["decoded_tokens"], metrics["trained_tokens"])}
        if style == "qwen3":
            floors.append(floor_seconds(run, groups) / run.clock.take()["sample_seconds"])
        run.engine.sleep()
        torch.manual_seed(config.seed)
        timings["plain"] = step_peers.plain(bench)
        if style == "qwen3":
            timings["continuous batching"] = step_peers.continuous(bench)
        if case in arguments.trl:
            timings["TRL GRPO"] = step_peers.trl_grpo(bench)
    for name, timing in timings.items():
        if timing.samples != len(prompts) * (N * G if name == "TRL GRPO" else N + N * G):
            raise SystemExit(f"{name} drew {timing.samples} samples")
        if name != "TRL GRPO" and not 2 / 3 < timings["ours"].tokens / timing.tokens < 3 / 2:
            raise SystemExit(f"they decoded too unequal numbers of tokens to compare: {timings}")
    return timings


def main() -> None:
    parser = measure.parser(__doc__, "1.7B")
    parser.add_argument("--data", default="../shared/data/sets/gsm8k_test.jsonl")
    parser.add_argument("--cases", nargs="+", default=["qwen3-1280-1"] if measure.GPU else CASES)
    parser.add_argument("--trl", nargs="*", default=CASES[:1], help="the cases in which TRL runs too")
    parser.add_argument("--coin", action="store_true", help="grade by a coin, so that we drop no question")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="changes to our settings")
    arguments = parser.parse_args()
    start_logging()
    ratios: dict[str, list[float]] = {"peers": [], "TRL GRPO": []}
    floors: list[float] = []
    measure.header("case", "system", "seconds", "samples", "decoded tokens", "trained tokens", "over ours")
    for case in arguments.cases:
        timings = time_case(arguments, case, floors)
        for name, (seconds, *counts) in timings.items():
            ratio = seconds / timings["ours"].seconds
            ratios.get(name, ratios["peers"]).extend([ratio] * (name != "ours"))
            measure.row(case, name, f"{seconds:.1f}", *counts, f"{ratio:.2f}×")
    trl = min(ratios["TRL GRPO"], default=None)
    measure.verdict(min(ratios["peers"]), trl_ratio=trl, floor_share=min(floors, default=None))


if __name__ == "__main__":
    main()
