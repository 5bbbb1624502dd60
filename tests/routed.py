"""MoE models whose routing rounding can flip, and a reference that follows given routes."""

from contextlib import ExitStack

import numpy as np
import torch
from tiny import log_probs, tiny_model

from pppo_megatron.types import Row


def near_ties(noise_seed, spread=1e-6, **changes):
    """Two sets of four experts whose scores are equal but for noise, so each seed picks other experts of a set."""
    model = tiny_model("qwen3_moe", tied=False, num_experts=8, **changes)
    noise = torch.Generator().manual_seed(noise_seed)
    for layer in model.model.layers:
        weight = layer.mlp.gate.weight.data
        weight.copy_(weight[:2].repeat(4, 1) + spread * torch.randn(weight.shape, generator=noise))
    return model


def routed_log_probs(model, prompt, tokens, routes, temperature=1.0):
    """`tiny.log_probs`, with the first tokens sent to the experts in `routes`."""

    def follow(layer):
        def hook(router, inputs, output):
            logits, _, own = output
            given = own[:0] if routes is None else torch.tensor(routes[:, layer], dtype=torch.long)
            experts = torch.cat([given, own[len(given) :]])
            if router.norm_topk_prob:
                return logits, logits.gather(1, experts).softmax(1), experts
            return logits, logits.softmax(1).gather(1, experts), experts

        return hook

    with ExitStack() as hooks:
        for number, layer in enumerate(model.model.layers):
            hooks.enter_context(layer.mlp.gate.register_forward_hook(follow(number)))
        return log_probs(model, prompt, tokens, temperature)


@torch.no_grad()
def worst_gap(model, samples, replay=True):
    """Between the samples' log-probs and the model's."""
    gaps = []
    for sample in samples:
        request = sample.request
        assert sample.routes.dtype == np.uint8
        assert len(sample.routes) == len(request.ids) + len(sample.tokens) - 1
        routes = sample.routes if replay else None
        wanted = routed_log_probs(model, request.ids, sample.tokens, routes, request.sampling.temperature)
        gaps.append(np.abs(wanted.numpy() - sample.log_probs).max())
    return max(gaps)


def rows_of(samples):
    return [Row(s.request.ids, s.tokens, {"sampled": np.array(s.log_probs)}, s.routes) for s in samples]


def mean_gap(passes, rows):
    """Between the trainer's log-probs and the engine's."""
    scores = passes.world.broadcast(passes.score(rows))
    differences = [score.log_probs - row.terms["sampled"] for row, score in zip(rows, scores, strict=True)]
    return np.abs(np.concatenate(differences)).mean()
