"""Routing replay: each token goes to the experts that it went to in the engine.

Rounding decides between experts whose scores nearly tie, so a trainer that chose for itself would score another
network than the one that sampled. Only the choice is replayed. The experts' weights still come from the trainer's
router, which keeps its gradient.

Megatron's `RouterReplay` holds one micro-batch's choices in a registry that all models share, needs switching
between the forward pass and its recomputation, and cannot leave a token to the router. Here the choices travel with
the micro-batch's `Boundaries`, which Megatron hands to the router in both.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from torch import Tensor


def enable_replay(gpt: GPTModel) -> None:
    """Have an MoE model's routers follow the routes of any micro-batch that has some."""
    for layer in gpt.decoder.layers:
        layer.mlp.router.register_forward_pre_hook(_set_replay, with_kwargs=True)


@dataclass
class _Replay:
    """What Megatron's router asks in place of its own top-k."""

    experts: Tensor
    """[tokens, experts a token]"""
    known: Tensor
    """[tokens]: false where the router chooses."""

    def get_replay_topk(
        self, scores: Tensor, topk: int, groups: None, group_topk: None, own_topk: Callable
    ) -> tuple[Tensor, Tensor]:
        """The chosen experts' scores, and their numbers."""
        _, own_choice = own_topk(scores.detach(), topk)
        experts = torch.where(self.known[:, None], self.experts.long(), own_choice)
        return scores.gather(1, experts), experts


def _set_replay(router: Any, arguments: tuple, keywords: dict[str, Any]) -> None:
    boundaries = keywords["packed_seq_params"]
    if boundaries is None or boundaries.routes is None:
        router.router_replay = None
        return
    # Sequence parallelism gives each tensor-parallel rank an equal run of the tokens.
    tokens = len(arguments[0])
    start = tokens * parallel_state.get_tensor_model_parallel_rank()
    own = slice(start, start + tokens)
    layer = router.layer_number - 1  # Megatron counts from 1, over all pipeline stages
    router.router_replay = _Replay(boundaries.routes[own, layer], boundaries.has_routes[own])
