"""Times an engine on continuations of shared prefixes, as one decoding lever after another is turned on."""

import random
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from pppo_megatron.cluster.doctor.trials import CONTEXT, VOCABULARY, write_model
from pppo_megatron.model.source import ModelSource, open_model
from pppo_megatron.model.stored import read_weights
from pppo_megatron.rollout.engine import Engine, Request, Sample
from pppo_megatron.rollout.engines import start_engine
from pppo_megatron.rollout.handover import hand_over
from pppo_megatron.rollout.settings import RolloutSettings
from pppo_megatron.world import World

LEVERS = ("shared reads", "drafts", "FP8 KV")
ATTENTION_SHAPE = ("num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim")
DRAFTS = 3


@dataclass(frozen=True)
class TimedLoad:
    prefixes: int
    prefix_tokens: int
    continuations: int
    tokens: int


ON_A_GPU = TimedLoad(prefixes=12, prefix_tokens=1536, continuations=8, tokens=1024)
ON_A_CPU = TimedLoad(prefixes=1, prefix_tokens=70, continuations=2, tokens=6)


@dataclass(frozen=True)
class Timing:
    levers: list[str]
    """Those that the engine says it used."""
    pass_seconds: float
    """The time in which every row went through the model once, whatever number of tokens that gave it."""
    log_prob_error: float
    """The mean distance from `transformers` in float32."""


def write_narrow_model(folder: Path, like: Any) -> None:
    """On a GPU it has the attention of the config `like`, so that reading KV is most of a pass, as in a run."""
    shape = {name: getattr(like, name) for name in ATTENTION_SHAPE}
    write_model(folder, like, **shape if torch.cuda.is_available() else {})


def with_levers(rollout: RolloutSettings, levers: tuple[str, ...]) -> RolloutSettings:
    """The recipe's engine on one device, with these levers and no others."""
    shared = {"shared_reads": "shared reads" in levers}
    alone = {
        "servers": 1,
        "tensor_parallel": 1,
        "nodes": 0,
        "urls": (),
        "placement": "colocated",
        "sync": "auto",
    }
    changes = {
        "drafts": (rollout.drafts or DRAFTS) if "drafts" in levers else 0,
        "kv_dtype": "fp8" if "FP8 KV" in levers else "auto",
        "embedded": rollout.embedded.model_copy(update=shared),
        "sglang": rollout.sglang.model_copy(update=shared | alone),
    }
    return rollout.model_copy(update=changes)


def lever_trial(world: World, folder: Path, rollout: RolloutSettings, dtype: torch.dtype) -> Timing:
    """Start an engine, time it on the workload, and check some of its log-probs."""
    on_gpu = world.device.type == "cuda"
    workload = ON_A_GPU if on_gpu else ON_A_CPU
    source = _Endless(**vars(open_model(str(folder))))
    with closing(start_engine(rollout, source, dtype, CONTEXT, world, folder.parent)) as engine:
        engine.sleep()
        hand_over(engine, read_weights(folder, source.config))
        if on_gpu:
            _sample(engine, workload, seed=1)  # compiles the kernels and records the graphs
        engine.take_metrics()
        start = time.perf_counter()
        samples = _sample(engine, workload, seed=0)
        seconds = time.perf_counter() - start
        passes = workload.tokens / engine.take_metrics()["tokens_per_pass"]
        levers = engine.levers
        engine.sleep()
    reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(world.device)
    errors = torch.cat([_errors(reference, sample) for sample in samples[:: workload.continuations]])
    return Timing(levers, seconds / passes, errors.mean().item())


class _Endless(ModelSource):
    """No token ends a sample, so that every engine decodes the same number."""

    @property
    def end_ids(self) -> list[int]:
        return []


def _sample(engine: Engine, workload: TimedLoad, seed: int) -> list[Sample]:
    rng = random.Random(seed)
    for _ in range(workload.prefixes):
        prefix = rng.choices(range(VOCABULARY), k=workload.prefix_tokens)
        engine.submit(
            Request(prefix, workload.continuations, workload.tokens, rng.getrandbits(30), log_probs=True)
        )
    samples: list[Sample] = []
    while len(samples) < workload.prefixes * workload.continuations:
        samples += engine.poll()
    return samples


@torch.no_grad()
def _errors(model: Any, sample: Sample) -> torch.Tensor:
    ids = torch.tensor([sample.request.ids + sample.tokens[:-1]], device=model.device)
    log_probs = model(ids, logits_to_keep=len(sample.tokens)).logits[0].log_softmax(1).cpu()
    return (log_probs[range(len(log_probs)), sample.tokens] - torch.tensor(sample.log_probs)).abs()
