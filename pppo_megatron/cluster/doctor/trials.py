"""A small random model, and what the ranks measure on it. Results pass through files beside the model."""

import json
import random
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from pppo_megatron.config import Config
from pppo_megatron.model.build import start_parallel
from pppo_megatron.model.loading import load_model
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.model.source import open_model, read_config
from pppo_megatron.model.stored import read_weights
from pppo_megatron.rollout.engine import Engine, Request, Sample, Sampling
from pppo_megatron.rollout.engines import start_engine
from pppo_megatron.toy.make import toy_tokenizer
from pppo_megatron.training.settings import OptimizerSettings
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.types import Row
from pppo_megatron.world import World

VOCABULARY, CONTEXT, TEMPERATURE, LOG_PROBS = 256, 2048, 0.8, "log-probs"
# With so large an ε, Adam's step is −GAIN × the gradient, which is thus read as the optimizer applies it.
GAIN = 1e4
REVEALING = OptimizerSettings(lr=GAIN * 1e10, eps=1e10, betas=(0, 0), weight_decay=0, max_grad_norm=1e9)


def write_model(folder: Path, like: Any, **changes: int) -> None:
    """Of the same architecture. Each token goes to every expert, so that rounding cannot change its route."""
    shape: dict[str, Any] = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "head_dim": 64,
    }
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "eos_token_id": 1}
    shape |= {"max_position_embeddings": 2 * CONTEXT, "tie_word_embeddings": like.tie_word_embeddings}
    if like.model_type == "qwen3_moe":
        shape |= {
            "num_experts": 4,
            "num_experts_per_tok": 4,
            "moe_intermediate_size": 128,
            "norm_topk_prob": True,
        }
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(like.model_type, initializer_range=0.05, **shape | changes)
    )
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms of all ones would hide a mix-up between them
            parameter.data.uniform_(0.5, 1.5)
    model.bfloat16().save_pretrained(folder)  # so that either type holds the same numbers
    toy_tokenizer().save_pretrained(folder)


def rows() -> list[Row]:
    rng = random.Random(0)
    return [
        Row(
            rng.choices(range(VOCABULARY), k=5 + n),
            rng.choices(range(VOCABULARY), k=9 + 7 * n),
            {"sign": (-1) ** n},
        )
        for n in range(6)
    ]


def objective(log_probs: Tensor, terms: dict[str, Any]) -> dict[str, Tensor]:
    return {"loss": (terms["sign"] * log_probs).sum()}


def reference(folder: Path) -> dict[str, Tensor]:
    """The log-probs and gradients from `transformers`, in float32 on the CPU."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    scores = []
    for row in rows():
        logits = model(torch.tensor([row.prompt + row.tokens])).logits[0, len(row.prompt) - 1 : -1]
        scores.append((logits / TEMPERATURE).log_softmax(1)[range(len(row.tokens)), row.tokens])
        objective(scores[-1], row.terms)["loss"].backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(folder.with_name("gradients"))  # which gives them the names of saved weights
    return dict(read_weights(folder.with_name("gradients"), model.config)) | {
        LOG_PROBS: torch.cat(scores).detach()
    }


def trainer_trial(
    world: World, folder: Path, model: ModelSettings, parallel: ParallelSettings, result: Path
) -> None:
    """The same from the trainer."""
    trainer = _trainer(world, folder, model, parallel, REVEALING)
    before = {name: tensor.cpu().float() for name, tensor in trainer.weights()}
    log_probs = torch.from_numpy(
        np.concatenate([scores.log_probs for scores in trainer.passes.score(rows())])
    )
    trainer.update(rows(), objective)
    gradients = {name: (before[name] - tensor.cpu()) / GAIN for name, tensor in trainer.weights()}
    world.lead(lambda: save_file(gradients | {LOG_PROBS: log_probs}, result))


def engine_trial(world: World, folder: Path, config: Config, result: Path) -> None:
    """Two turns each, as in a run. The update between them is large, so that stale weights would show."""
    gpu = world.device.type == "cuda"

    def free() -> int:
        return torch.cuda.mem_get_info()[0] if gpu else 0

    torch.cuda.empty_cache()
    dtype, at_first, gaps = getattr(torch, config.model.dtype), free(), []
    with closing(
        start_engine(config.rollout, open_model(str(folder)), dtype, CONTEXT, world, folder.parent)
    ) as engine:
        engine.sleep()
        trainer = _trainer(world, folder, config.model, ParallelSettings(), OptimizerSettings(lr=0.01))
        for version in range(2):
            engine.load_weights(trainer.weights(), version)
            allocated = torch.cuda.memory_allocated()
            offload = trainer.offload()
            released = allocated - torch.cuda.memory_allocated()
            engine.wake()
            samples, awake = _sample(engine), free()
            engine.sleep()
            asleep = free()
            offload.restore()
            scores = trainer.passes.score([Row(sample.request.ids, sample.tokens) for sample in samples])
            differences = [
                ours.log_probs - sample.log_probs for ours, sample in zip(scores, samples, strict=True)
            ]
            gaps.append(float(np.abs(np.concatenate(differences)).mean()))
            trainer.update(rows(), objective)
    state = 12 * sum(
        parameter.numel() for parameter in trainer.gpt.parameters()
    )  # fp32 weights and two moments
    memory = {"engine": (asleep - awake, at_first - awake), "trainer": (released, state)}
    result.write_text(json.dumps({"gaps": gaps, "memory": memory}))


def _trainer(
    world: World, folder: Path, model: ModelSettings, parallel: ParallelSettings, optimizer: OptimizerSettings
) -> Trainer:
    hf = read_config(folder)
    model = model.model_copy(update={"micro_batch_tokens": 96, "head_chunk_tokens": 32})  # several of each
    start_parallel(parallel)
    return Trainer(load_model(folder, hf, model, parallel), hf, model, optimizer, TEMPERATURE, world)


def _sample(engine: Engine) -> list[Sample]:
    """Outputs, and continuations of each one's first half."""
    sampling, expected = Sampling(TEMPERATURE), 2 + 2 * 2
    samples: list[Sample] = []
    engine.submit(Request(rows()[0].prompt, 2, 16, 0, sampling, log_probs=True, keep=True))
    while len(samples) < expected:
        for sample in engine.poll():
            samples.append(sample)
            if sample.request.keep:
                ids = sample.request.ids + sample.tokens[: len(sample.tokens) // 2]
                engine.submit(Request(ids, 2, 8, len(samples), sampling, log_probs=True, parent=sample))
                engine.release(sample)
    return samples
