"""A small random model, and what the ranks measure on it."""

import random
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from pppo_megatron.config import Config
from pppo_megatron.model.build import start_parallel
from pppo_megatron.model.layout import expert_count
from pppo_megatron.model.loading import load_model
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.model.source import open_model, read_config
from pppo_megatron.model.stored import read_weights
from pppo_megatron.rollout.engine import Engine, Sampling
from pppo_megatron.rollout.engines import start_engine
from pppo_megatron.rollout.handover import sample_family
from pppo_megatron.toy.make import toy_tokenizer
from pppo_megatron.training.settings import OptimizerSettings
from pppo_megatron.training.trainer import Trainer
from pppo_megatron.types import Row
from pppo_megatron.world import World

VOCABULARY = 256
CONTEXT = 3072
TEMPERATURE = 0.8
# With so large an ε, Adam's step is −GAIN × the gradient, which is thus read as the optimizer applies it.
GAIN = 1e4
REVEALING = OptimizerSettings(lr=GAIN * 1e10, eps=1e10, betas=(0, 0), weight_decay=0, max_grad_norm=1e9)


@dataclass(frozen=True)
class Update:
    """What one update on `rows()` computed."""

    log_probs: Tensor
    gradients: dict[str, Tensor]


@dataclass(frozen=True)
class Turns:
    """What was seen while an engine and a trainer took turns. Sizes are in bytes, on the first rank's GPU."""

    gaps: list[float]
    """The mean distance between their log-probs, before an update and after it."""
    engine_took: int
    engine_freed: int
    optimizer_state: int
    trainer_freed: int


def write_model(folder: Path, like: Any, **changes: Any) -> None:
    """Save a small model of the architecture that the config `like` describes."""
    shape: dict[str, Any] = {
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "vocab_size": VOCABULARY,
        "eos_token_id": 1,
        "max_position_embeddings": 2 * CONTEXT,
        "tie_word_embeddings": like.tie_word_embeddings,
    }
    if expert_count(like):  # each token goes to every expert, so that rounding cannot change its route
        shape |= {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
        shape["norm_topk_prob"] = True
    torch.manual_seed(0)
    config = AutoConfig.for_model(like.model_type, initializer_range=0.05, **shape | changes)
    model = AutoModelForCausalLM.from_config(config)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms of all ones would hide a mix-up between them
            parameter.data.uniform_(0.5, 1.5)
    model.bfloat16().save_pretrained(folder)  # so that either type holds the same numbers
    toy_tokenizer().save_pretrained(folder)


def rows() -> list[Row]:
    """Random sequences of several lengths, for `objective`."""
    rng = random.Random(0)
    result = []
    for number in range(6):
        prompt = rng.choices(range(VOCABULARY), k=5 + number)
        tokens = rng.choices(range(VOCABULARY), k=9 + 7 * number)
        result.append(Row(prompt, tokens, {"sign": (-1) ** number}))
    return result


def objective(log_probs: Tensor, terms: dict[str, Any]) -> dict[str, Tensor]:
    return {"loss": (terms["sign"] * log_probs).sum()}


def reference(folder: Path) -> Update:
    """The update by `transformers`, in float32 on the CPU."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    scores = []
    for row in rows():
        logits = model(torch.tensor([row.prompt + row.tokens])).logits[0, len(row.prompt) - 1 : -1]
        scores.append((logits / TEMPERATURE).log_softmax(1)[range(len(row.tokens)), row.tokens])
        objective(scores[-1], row.terms)["loss"].backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    saved = folder.with_name("gradients")
    model.save_pretrained(saved)  # which gives them the names of saved weights
    return Update(torch.cat(scores).detach(), dict(read_weights(saved, model.config)))


def trainer_trial(world: World, folder: Path, model: ModelSettings, parallel: ParallelSettings) -> Update:
    """The update by the trainer."""
    trainer = _trainer(world, folder, model, parallel, REVEALING)
    before = {name: tensor.to("cpu", torch.float32, copy=True) for name, tensor in trainer.weights()}
    scored = world.broadcast(trainer.passes.score(rows()))
    log_probs = np.concatenate([scores.log_probs for scores in scored])
    trainer.update(rows(), objective)
    gradients = {name: (before[name] - tensor.cpu()) / GAIN for name, tensor in trainer.weights()}
    return Update(torch.from_numpy(log_probs), gradients)


def engine_trial(world: World, folder: Path, config: Config) -> Turns:
    """Two turns each, as in a run. The update between them is large, so that stale weights would show."""

    def free_memory() -> int:
        return torch.cuda.mem_get_info()[0] if world.device.type == "cuda" else 0

    at_first = free_memory()
    dtype = getattr(torch, config.model.dtype)
    engine = start_engine(config.rollout, open_model(str(folder)), dtype, CONTEXT, world, folder.parent)
    gaps = []
    with closing(engine):
        engine.sleep()
        trainer = _trainer(world, folder, config.model, ParallelSettings(), OptimizerSettings(lr=0.01))
        for version in range(2):
            engine.load_weights(trainer.weights(), version)
            allocated = torch.cuda.memory_allocated()
            offload = trainer.offload()
            trainer_freed = allocated - torch.cuda.memory_allocated()
            engine.wake()
            sampled = world.broadcast(_sampled_rows(engine))
            awake = free_memory()
            engine.sleep()
            asleep = free_memory()
            offload.restore()
            scored = zip(sampled, world.broadcast(trainer.passes.score(sampled)), strict=True)
            differences = [scores.log_probs - row.terms["sampled"] for row, scores in scored]
            gaps.append(float(np.abs(np.concatenate(differences)).mean()))
            trainer.update(rows(), objective)
    parameters = sum(parameter.numel() for parameter in trainer.gpt.parameters())
    optimizer_state = 12 * parameters // world.size  # this rank's float32 weights and two moments
    return Turns(gaps, at_first - awake, asleep - awake, optimizer_state, trainer_freed)


def _trainer(
    world: World, folder: Path, model: ModelSettings, parallel: ParallelSettings, optimizer: OptimizerSettings
) -> Trainer:
    hf = read_config(folder)
    model = model.model_copy(update={"micro_batch_tokens": 96, "head_chunk_tokens": 32})  # several of each
    start_parallel(parallel)
    return Trainer(load_model(folder, hf, model, parallel), hf, model, optimizer, TEMPERATURE, world)


def _sampled_rows(engine: Engine) -> list[Row]:
    """On the first rank, outputs and their continuations, with the engine's log-probs as the term `sampled`."""
    if not engine.share(1):
        return []
    family = sample_family(engine, rows()[0].prompt, 16, Sampling(TEMPERATURE))
    return [Row(s.request.ids, s.tokens, {"sampled": np.array(s.log_probs)}) for s in family]
