"""Whole PPPO steps: ours, the same written plainly on `transformers`, and TRL's GRPO at the same sample budget.

    python tools/bench/step.py --data gsm8k_test.jsonl

All three get the same model, questions, dtype, threads and grader, and start from the same weights. Loading is
not timed. TRL comes with the `bench` extra.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from pppo_megatron.algorithm.prefix import prefix_length
from pppo_megatron.config import Config, load_config
from pppo_megatron.console import start_logging
from pppo_megatron.data.problem import Prompt
from pppo_megatron.data.settings import DataSettings
from pppo_megatron.data.splits import draw
from pppo_megatron.grading.pool import Grader
from pppo_megatron.loop import step
from pppo_megatron.model.source import ModelSource
from pppo_megatron.run import Run
from pppo_megatron.world import joined_world

N = G = 8
# Asked to reason, the model runs nearly every sample into the cap, which is the best case for a fixed batch.
# Asked to be brief, as in its recipe, its samples end at very different lengths.
STYLES = {"reasoning": [f"data.instruction={DataSettings(train='-').instruction}"], "brief": []}
CASES = ["reasoning-160-2", "reasoning-384-1", "brief-64-1", "brief-160-1"]


class Timing(NamedTuple):
    seconds: float
    samples: int
    tokens: int
    """Decoded, up to each sample's end."""
    trained: int


class Bench(NamedTuple):
    """What the peers share with our run."""

    config: Config
    source: ModelSource
    prompts: list[Prompt]
    grader: Grader
    device: torch.device

    def model(self) -> Any:
        dtype = getattr(torch, self.config.model.dtype)
        return AutoModelForCausalLM.from_pretrained(self.source.folder, dtype=dtype).to(self.device)

    def grade(self, prompt: Prompt, responses: list[list[int]]) -> list[bool]:
        ends = self.source.end_ids
        futures = [
            self.grader.submit(prompt.problem, self.source.decode(r[:-1]), r[-1] not in ends)
            for r in responses
        ]
        return [future.result().correct for future in futures]


def timed[T](work: Callable[[], T]) -> tuple[float, T]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def ours(run: Run) -> Timing:
    seconds, (groups, metrics) = timed(lambda: step(run))
    samples = sum(1 + len(output.continuations) for group in groups for output in group.outputs)
    return Timing(seconds, samples, metrics["decoded_tokens"], metrics["trained_tokens"])


def plain(bench: Bench) -> Timing:
    """Batched `generate` for the outputs, again for the continuations, then a masked loss on whole outputs."""
    model, cap, eta = (
        bench.model(),
        bench.config.rollout.max_response_tokens,
        bench.config.algorithm.prefix.start,
    )
    optimizer, ends = torch.optim.AdamW(model.parameters(), bench.config.optimizer.lr), bench.source.end_ids

    def padded(rows: list[list[int]], side: str) -> Any:
        return bench.source.tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt").to(
            bench.device
        )

    def generate(rows: list[list[int]], rooms: list[int]) -> list[list[int]]:
        batch = padded(rows, "left")
        options = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": ends}
        new = model.generate(**batch, max_new_tokens=max(rooms), **options)[
            :, batch.input_ids.shape[1] :
        ].tolist()
        lengths = [next((i + 1 for i, token in enumerate(row) if token in ends), len(row)) for row in new]
        return [row[: min(length, room)] for row, length, room in zip(new, lengths, rooms, strict=True)]

    def one_step() -> tuple[int, int, int]:
        asked = [prompt for prompt in bench.prompts for _ in range(N)]
        outputs = generate([prompt.ids for prompt in asked], [cap] * len(asked))
        prefixes = [output[: prefix_length(eta, len(output))] for output in outputs]
        starts = [
            prompt.ids + prefix for prompt, prefix in zip(asked, prefixes, strict=True) for _ in range(G)
        ]
        rests = generate(starts, [cap - len(prefix) for prefix in prefixes for _ in range(G)])
        texts = [
            [outputs[i]] + [prefixes[i] + rest for rest in rests[i * G : (i + 1) * G]]
            for i in range(len(asked))
        ]
        rewards = torch.tensor(
            [float(sum(bench.grade(*pair))) for pair in zip(asked, texts, strict=True)]
        ).view(-1, N)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
        for number, prompt in enumerate(bench.prompts):  # a micro-batch a question
            mine = slice(number * N, (number + 1) * N)
            ids = padded([prompt.ids + output for output in outputs[mine]], "right").input_ids
            logits = model(ids[:, :-1], use_cache=False, logits_to_keep=ids.shape[1] - len(prompt.ids)).logits
            targets = ids[:, len(prompt.ids) :]
            log_probs = -F.cross_entropy(
                logits.flatten(0, 1).float(), targets.flatten(), reduction="none"
            ).view(N, -1)
            kept = torch.arange(targets.shape[1]) < torch.tensor([[len(prefix)] for prefix in prefixes[mine]])
            weights = kept * advantages[number, :, None] / sum(map(len, outputs[mine])) / len(bench.prompts)
            (-((log_probs - log_probs.detach()).exp() * weights.to(bench.device)).sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return len(outputs + rests), sum(map(len, outputs + rests)), sum(map(len, outputs))

    seconds, work = timed(one_step)
    return Timing(seconds, *work)


def trl_grpo(bench: Bench) -> Timing:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    lengths: list[int] = []

    def reward(completion_ids: list[list[int]], number: list[int], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        return [
            float(bench.grade(bench.prompts[n], [ids])[0])
            for n, ids in zip(number, completion_ids, strict=True)
        ]

    rows = [
        {"prompt": bench.source.decode(prompt.ids), "number": n} for n, prompt in enumerate(bench.prompts)
    ]
    settings = GRPOConfig(
        output_dir=bench.config.output_dir + "/trl",
        max_steps=1,
        num_generations=N * G,
        per_device_train_batch_size=N,
        gradient_accumulation_steps=G * len(rows),
        max_completion_length=bench.config.rollout.max_response_tokens,
        learning_rate=bench.config.optimizer.lr,
        bf16=False,  # no autocast: the weights' own dtype, as for the others
        gradient_checkpointing=False,  # faster than its default
        use_cpu=bench.device.type == "cpu",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        bench.model(),
        reward,
        settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=bench.source.tokenizer,
    )
    seconds, _ = timed(trainer.train)
    return Timing(seconds, len(lengths), sum(lengths), sum(lengths))


def measure(arguments: argparse.Namespace, case: str) -> dict[str, Timing]:
    style, cap, questions = case.split("-")
    with ExitStack() as stack:
        world, folder = (
            stack.enter_context(joined_world()),
            stack.enter_context(tempfile.TemporaryDirectory()),
        )
        settings = [
            f"data.train={arguments.data}",
            f"output_dir={folder}",
            f"rollout.max_response_tokens={cap}",
        ]
        settings += [f"rollout.questions_per_step={questions}", "logging.tensorboard=false"]
        config = load_config("smollm2-135m", settings + STYLES[style] + arguments.overrides)
        run = Run(config, world, stack)
        prompts = draw(run.inputs.train, 0, config.rollout.questions_per_step, config.seed)
        bench = Bench(config, run.source, prompts, run.sampler.grader, world.device)
        bench.grade(
            prompts[0], [[*run.source.tokenizer.encode("It is 1 + 1."), run.source.end_ids[0]]]
        )  # starts it
        torch.manual_seed(config.seed)
        timings = {"ours": ours(run), "plain": plain(bench)}
        if case in arguments.trl:
            timings["TRL GRPO"] = trl_grpo(bench)
    for name, timing in timings.items():
        if timing.samples != len(prompts) * (N * G if name == "TRL GRPO" else N + N * G):
            raise SystemExit(f"{name} drew {timing.samples} samples")
    if not 2 / 3 < timings["ours"].tokens / timings["plain"].tokens < 3 / 2:
        raise SystemExit(f"the two decoded too unequal numbers of tokens to compare: {timings}")
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", default="../shared/data/sets/gsm8k_test.jsonl")
    parser.add_argument("--cases", nargs="+", default=CASES, metavar="STYLE-CAP-QUESTIONS")
    parser.add_argument("--trl", nargs="*", default=CASES[:1], help="the cases in which TRL runs too")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="changes to the smollm2-135m recipe"
    )
    arguments = parser.parse_args()
    start_logging()
    ratios: dict[str, list[float]] = {}
    print("| case | system | seconds | samples | decoded tokens | trained tokens | over ours |")
    print("| --- " * 7 + "|")
    for case in arguments.cases:
        timings = measure(arguments, case)
        for name, timing in timings.items():
            ratios.setdefault(name, []).append(ratio := timing.seconds / timings["ours"].seconds)
            counts = f"{timing.samples} | {timing.tokens} | {timing.trained}"
            print(
                f"| {case} | {name} | {timing.seconds:.1f} | {counts} | {ratio:.2f}× |",
                flush=True,
            )
    trl = min(ratios["TRL GRPO"]) if "TRL GRPO" in ratios else None
    print(json.dumps({"ratio": min(ratios["plain"]), "trl_ratio": trl, "threads": torch.get_num_threads()}))


if __name__ == "__main__":
    main()
