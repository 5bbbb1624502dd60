"""Drafts and FP8 KV in a tensor-parallel MoE server, whose ranks must each guess the same drafts."""

import torch
from fleets import NEEDS_SERVERS, PROMPT, sample, saved, started, sync
from tiny import log_probs, tiny_model

from pppo_megatron.rollout.engine import Decoding, Request, Sampling

pytestmark = NEEDS_SERVERS


def test_two_ranks_draft_alike_over_fp8_kv(tmp_path):
    model = tiny_model("qwen3_moe", tied=False, moe_intermediate_size=64, num_hidden_layers=2)
    with started(model, tmp_path, Decoding(drafts=2, kv_dtype="fp8"), tensor_parallel=2) as engine:
        sync(engine, saved(model, tmp_path / "weights"))
        samples = sample(engine, Request(PROMPT, 16, 24, 0, Sampling(top_k=2), log_probs=True))
        assert engine.levers == ["drafts", "FP8 KV"] and engine.take_metrics()["tokens_per_pass"] > 1.1
    errors = torch.cat([log_probs(model, PROMPT, s.tokens) - torch.tensor(s.log_probs) for s in samples])
    assert errors.abs().mean() < 0.05
