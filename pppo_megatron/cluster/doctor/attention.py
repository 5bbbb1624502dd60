"""The same continuations through an SGLang server with its own decode attention, and through one with ours."""

import json
import random
import time
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from pppo_megatron.cluster.doctor.trials import CONTEXT, VOCABULARY, write_model
from pppo_megatron.cluster.plan.shapes import model_config
from pppo_megatron.config import Config
from pppo_megatron.model.source import open_model
from pppo_megatron.model.stored import read_weights
from pppo_megatron.rollout.engine import Engine, Request, Sample
from pppo_megatron.rollout.sglang.engine import SglangEngine
from pppo_megatron.world import World


def attention_trial(world: World, folder: Path, config: Config) -> None:
    """Writes each one's mean log-prob error against `transformers`, and its seconds."""
    gpu = world.device.type == "cuda"
    # On a GPU, Qwen3-4B's attention in a narrow model, so that reading KV is most of the time.
    shape = {"num_hidden_layers": 8, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    prefixes, length, tokens = (16, 1536, 256) if gpu else (1, 70, 3)
    write_model(folder, model_config(config), **shape if gpu else {})
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(world.device)
    rng, results = random.Random(0), []
    prompts = [rng.choices(range(VOCABULARY), k=length) for _ in range(prefixes)]
    one_server = {"servers": 1, "tensor_parallel": 1, "nodes": 0, "placement": "colocated", "sync": "auto"}
    for shared in (False, True):
        settings = config.rollout.sglang.model_copy(update=one_server | {"shared_reads": shared})
        dtype, ends = getattr(torch, config.model.dtype), [VOCABULARY - 1]
        with closing(SglangEngine(settings, folder, dtype, ends, CONTEXT, world, folder)) as engine:
            engine.sleep()
            engine.load_weights(read_weights(folder, open_model(str(folder)).config), 0)
            engine.wake()
            _sample(engine, prompts, 1, 2)  # caches the prefixes
            start = time.perf_counter()
            samples = _sample(engine, prompts, 8, tokens)
            seconds = (time.perf_counter() - start) / sum(len(sample.tokens) for sample in samples)
        results.append((torch.cat([_errors(reference, sample) for sample in samples]).mean().item(), seconds))
    (folder / "result.json").write_text(json.dumps(results))


def _sample(engine: Engine, prompts: list[list[int]], count: int, tokens: int) -> list[Sample]:
    for seed, prompt in enumerate(prompts):
        engine.submit(Request(prompt, count, tokens, seed, log_probs=True))
    return [sample for samples in iter(engine.poll, []) for sample in samples]


@torch.no_grad()
def _errors(model: Any, sample: Sample) -> torch.Tensor:
    ids = torch.tensor([sample.request.ids + sample.tokens[:-1]], device=model.device)
    log_probs = model(ids, logits_to_keep=len(sample.tokens)).logits[0].log_softmax(1).cpu()
    return (log_probs[range(len(log_probs)), sample.tokens] - torch.tensor(sample.log_probs)).abs()
