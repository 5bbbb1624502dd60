"""A step as it would be written on `transformers` or run in TRL."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from measure import G, N, timed
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from pppo_megatron.config import Config
from pppo_megatron.data.problem import Prompt
from pppo_megatron.methods.prefix import prefix_length
from pppo_megatron.model.source import ModelSource

Generate = Callable[[list[list[int]], list[int]], list[list[int]]]
"""From rows of ids, and the most tokens that each may have, to the new tokens."""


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
    caps: np.ndarray
    """[questions, N, 1 + G]: where each output, and each prefix with its continuation, is cut off."""
    grader: Any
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

    def padded(self, rows: list[list[int]], side: str) -> Any:
        batch = self.source.tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt")
        return batch.to(self.device)

    @property
    def sampling(self) -> dict[str, Any]:
        return {
            "do_sample": True,
            "temperature": 1.0,
            "top_k": 0,
            "top_p": 1.0,
            "eos_token_id": self.source.end_ids,
        }


def plain(bench: Bench) -> Timing:
    """Batched `generate` for the outputs, and again for the continuations."""
    model, ends = bench.model(), bench.source.end_ids

    def generate(rows: list[list[int]], rooms: list[int]) -> list[list[int]]:
        batch = bench.padded(rows, "left")
        whole = model.generate(**batch, max_new_tokens=max(rooms), **bench.sampling)
        new = whole[:, batch.input_ids.shape[1] :].tolist()
        lengths = [next((i + 1 for i, token in enumerate(row) if token in ends), len(row)) for row in new]
        return [row[: min(length, room)] for row, length, room in zip(new, lengths, rooms, strict=True)]

    seconds, work = timed(partial(_pppo_step, bench, model, generate, lambda: None))
    return Timing(seconds, *work)


def continuous(bench: Bench) -> Timing:
    """The same through its continuous batching, which is started and warmed up before the clock is."""
    model, stack = bench.model(), ExitStack()
    room = int((bench.caps + max(len(prompt.ids) for prompt in bench.prompts) + 256).sum())
    settings = ContinuousBatchingConfig(num_blocks=room // 256, max_batch_tokens=2048)
    sampling = GenerationConfig(**bench.sampling, max_new_tokens=int(bench.caps.max()))
    manager = stack.enter_context(
        model.continuous_batching_context_manager(sampling, continuous_batching_config=settings)
    )

    def generate(rows: list[list[int]], rooms: list[int]) -> list[list[int]]:
        names = [manager.add_request(row, max_new_tokens=room) for row, room in zip(rows, rooms, strict=True)]
        results = {result.request_id: result for result in (manager.get_result() for _ in names)}
        return [results[name].generated_tokens for name in names]

    with stack:
        seconds, work = timed(partial(_pppo_step, bench, model, generate, stack.close))
    return Timing(seconds, *work)


def _pppo_step(
    bench: Bench, model: Any, generate: Generate, sampled: Callable[[], None]
) -> tuple[int, int, int]:
    asked, caps = (
        [prompt for prompt in bench.prompts for _ in range(N)],
        bench.caps.reshape(-1, 1 + G).tolist(),
    )
    outputs = generate([prompt.ids for prompt in asked], [cap[0] for cap in caps])
    prefixes = [
        output[: prefix_length(bench.config.algorithm.prefix.start, len(output))] for output in outputs
    ]
    starts = [prompt.ids + prefix for prompt, prefix in zip(asked, prefixes, strict=True) for _ in range(G)]
    rooms = [
        max(1, cap - len(prefix)) for prefix, some in zip(prefixes, caps, strict=True) for cap in some[1:]
    ]
    rests = generate(starts, rooms)
    sampled()
    texts = [
        [outputs[i]] + [prefixes[i] + rest for rest in rests[i * G : (i + 1) * G]] for i in range(len(asked))
    ]
    rewards = torch.tensor([float(sum(bench.grade(*pair))) for pair in zip(asked, texts, strict=True)])
    _masked_update(bench, model, outputs, [len(prefix) for prefix in prefixes], rewards.view(-1, N))
    return len(outputs + rests), sum(map(len, outputs + rests)), sum(map(len, outputs))


def _masked_update(
    bench: Bench, model: Any, outputs: list[list[int]], cuts: list[int], rewards: torch.Tensor
) -> None:
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    for number, prompt in enumerate(bench.prompts):  # a micro-batch a question
        mine = slice(number * N, (number + 1) * N)
        ids = bench.padded([prompt.ids + output for output in outputs[mine]], "right").input_ids
        logits = model(ids[:, :-1], use_cache=False, logits_to_keep=ids.shape[1] - len(prompt.ids)).logits
        targets = ids[:, len(prompt.ids) :]
        log_probs = -F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none").view(
            N, -1
        )
        kept = torch.arange(targets.shape[1]) < torch.tensor(cuts[mine])[:, None]
        weights = kept * advantages[number, :, None] / sum(map(len, outputs[mine])) / len(bench.prompts)
        (-((log_probs - log_probs.detach()).exp() * weights.to(bench.device)).sum()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    torch.optim.AdamW(model.parameters(), bench.config.optimizer.lr).step()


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
