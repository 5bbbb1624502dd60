"""A step as it would be written on `transformers` or run in TRL."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from measure import G, N, timed
from transformers import (
    AutoModelForCausalLM,
    ContinuousBatchingConfig,
    GenerationConfig,
    PrinterCallback,
    TrainerCallback,
)

from pppo_megatron.data.problem import Prompt
from pppo_megatron.data.splits import draw
from pppo_megatron.methods.prefix import prefix_length
from pppo_megatron.run import Run

Generate = Callable[[list[list[int]], list[int]], list[list[int]]]
"""From rows of ids, and the most tokens that each may have, to the new tokens."""


class Timing(NamedTuple):
    """One step."""

    seconds: float
    samples: int
    tokens: int
    """Decoded, up to each sample's end."""
    trained: int


class Bench(NamedTuple):
    """What the peers share with our run."""

    run: Run
    steps: int
    our_turn: Callable[[], list[Prompt]]
    """Takes our next step, and returns its questions. A peer calls it before each of its own."""

    def model(self) -> tuple[Any, torch.optim.Optimizer]:
        """The model and a fused AdamW, whose state has been allocated by a step that changed nothing."""
        dtype = getattr(torch, self.run.config.model.dtype)
        model = AutoModelForCausalLM.from_pretrained(self.run.source.folder, dtype=dtype)
        model.to(self.run.world.device)
        adam = torch.optim.AdamW(model.parameters(), lr=0, fused=True)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        adam.step()
        adam.zero_grad()
        return model, adam

    def grade(self, prompt: Prompt, responses: list[list[int]]) -> list[bool]:
        ends = self.run.source.end_ids
        futures = [self.run.sampler.grade(prompt, ids, ids[-1] not in ends) for ids in responses]
        return [future.result().correct for future in futures]

    def padded(self, rows: list[list[int]], side: str) -> Any:
        batch = self.run.source.tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt")
        return batch.to(self.run.world.device)

    @property
    def cap(self) -> int:
        return self.run.config.rollout.max_response_tokens

    @property
    def sampling(self) -> dict[str, Any]:
        ends = self.run.source.end_ids
        return {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": ends}


def plain(bench: Bench) -> list[Timing]:
    """Batched `generate` for the outputs and again for the continuations, then an update on the prefixes."""
    model, adam = bench.model()
    ends = bench.run.source.end_ids

    def generate(rows: list[list[int]], rooms: list[int]) -> list[list[int]]:
        batch = bench.padded(rows, "left")
        whole = model.generate(**batch, max_new_tokens=max(rooms), **bench.sampling)
        responses = []
        for row, room in zip(whole[:, batch.input_ids.shape[1] :].tolist(), rooms, strict=True):
            length = next((place + 1 for place, token in enumerate(row) if token in ends), len(row))
            responses.append(row[: min(length, room)])
        return responses

    timings = []
    for _ in range(bench.steps):
        prompts = bench.our_turn()
        sampling_seconds, rollout = timed(partial(_sample, bench, prompts, generate))
        timings.append(_finish(bench, model, adam, rollout, sampling_seconds))
    return timings


def continuous(bench: Bench) -> list[Timing]:
    """The same through its continuous batching, which is started and stopped outside the clock."""
    model, adam = bench.model()
    sampling = GenerationConfig(**bench.sampling, max_new_tokens=bench.cap)

    def generate(manager: Any, rows: list[list[int]], rooms: list[int]) -> list[list[int]]:
        names = [manager.add_request(row, max_new_tokens=room) for row, room in zip(rows, rooms, strict=True)]
        results = [manager.get_result() for _ in names]
        tokens = {result.request_id: result.generated_tokens for result in results}
        return [tokens[name] for name in names]

    timings = []
    for _ in range(bench.steps):
        prompts = bench.our_turn()
        blocks = sum(N * (1 + G) * (1 + (len(prompt.ids) + bench.cap) // 256) for prompt in prompts)
        settings = ContinuousBatchingConfig(num_blocks=2 * blocks, max_batch_tokens=2048)
        with ExitStack() as stack:
            batching = model.continuous_batching_context_manager(
                sampling, continuous_batching_config=settings
            )
            manager = stack.enter_context(batching)
            sampling_seconds, rollout = timed(partial(_sample, bench, prompts, partial(generate, manager)))
        timings.append(_finish(bench, model, adam, rollout, sampling_seconds))
    return timings


class _Rollout(NamedTuple):
    """A step's samples. Each question has N outputs in a row, and each output G continuations."""

    prompts: list[Prompt]
    outputs: list[list[int]]
    prefixes: list[list[int]]
    continuations: list[list[int]]


def _sample(bench: Bench, prompts: list[Prompt], generate: Generate) -> _Rollout:
    asked = [prompt.ids for prompt in prompts for _ in range(N)]
    outputs = generate(asked, [bench.cap] * len(asked))
    eta = bench.run.progress.schedule.eta
    prefixes = [output[: prefix_length(eta, len(output))] for output in outputs]
    starts = [ids + prefix for ids, prefix in zip(asked, prefixes, strict=True) for _ in range(G)]
    rooms = [bench.cap - len(prefix) for prefix in prefixes for _ in range(G)]
    return _Rollout(prompts, outputs, prefixes, generate(starts, rooms))


def _finish(bench: Bench, model: Any, adam: Any, rollout: _Rollout, sampling_seconds: float) -> Timing:
    seconds, _ = timed(partial(_update, bench, model, adam, rollout))
    samples = rollout.outputs + rollout.continuations
    return Timing(
        sampling_seconds + seconds, len(samples), sum(map(len, samples)), sum(map(len, rollout.prefixes))
    )


def _update(bench: Bench, model: Any, adam: Any, rollout: _Rollout) -> None:
    """Grade, then Eq. 2 with a micro-batch for each question. As in ours, nothing after a prefix is computed."""
    for number, prompt in enumerate(rollout.prompts):
        mine = slice(number * N, (number + 1) * N)
        counts = []
        for index in range(mine.start, mine.stop):
            endings = rollout.continuations[index * G : (index + 1) * G]
            responses = [rollout.outputs[index], *(rollout.prefixes[index] + ending for ending in endings)]
            counts.append(sum(bench.grade(prompt, responses)))
        rewards = torch.tensor(counts, dtype=torch.float32, device=model.device)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)

        batch = bench.padded([prompt.ids + prefix for prefix in rollout.prefixes[mine]], "right")
        targets = batch.input_ids[:, len(prompt.ids) :]
        logits = model(batch.input_ids[:, :-1], use_cache=False, logits_to_keep=targets.shape[1]).logits
        log_probs = -F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        gains = (log_probs - log_probs.detach()).exp().view(N, -1) * advantages[:, None]
        total = gains[batch.attention_mask[:, len(prompt.ids) :].bool()].sum()
        (-total / sum(map(len, rollout.outputs[mine])) / len(rollout.prompts)).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    adam.step()
    adam.zero_grad()


def trl_grpo(bench: Bench) -> list[Timing]:
    """TRL's `GRPOTrainer`, with no KL term, on the questions that our steps draw."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    config = bench.run.config
    questions = config.rollout.questions_per_step
    prompts = draw(bench.run.inputs.train, 0, questions * bench.steps, config.seed)
    lengths: list[int] = []
    timings: list[Timing] = []

    def reward(completion_ids: list[list[int]], number: list[int], **_: Any) -> list[float]:
        lengths.extend(map(len, completion_ids))
        pairs = zip(number, completion_ids, strict=True)
        return [float(bench.grade(prompts[question], [ids])[0]) for question, ids in pairs]

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            bench.our_turn()
            lengths.clear()
            self.start = perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            timed(lambda: None)  # waits for the device
            timings.append(Timing(perf_counter() - self.start, len(lengths), sum(lengths), sum(lengths)))

    settings = GRPOConfig(
        output_dir=config.output_dir + "/trl",
        max_steps=bench.steps,
        num_generations=config.algorithm.outputs,
        per_device_train_batch_size=N,
        gradient_accumulation_steps=questions * config.algorithm.outputs // N,
        max_completion_length=bench.cap,
        beta=0,
        shuffle_dataset=False,
        bf16=False,  # no autocast: the weights' own type, as for the others
        gradient_checkpointing=False,  # faster than its default
        use_cpu=bench.run.world.device.type == "cpu",
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"prompt": bench.run.source.decode(prompt.ids), "number": n} for n, prompt in enumerate(prompts)]
    model, adam = bench.model()
    trainer = GRPOTrainer(
        model,
        reward,
        settings,
        train_dataset=Dataset.from_list(rows),
        processing_class=bench.run.source.tokenizer,
        callbacks=[Clock()],
        optimizers=(adam, None),
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return timings


PEERS = {"transformers": plain, "continuous batching": continuous, "TRL": trl_grpo}
