"""Which experts an MoE model's routers choose for each token."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pppo_megatron.rollout.engine import route_type


class Routers:
    """Watches a `transformers` model. An MoE never runs as a CUDA graph, so hooks on its routers see every pass."""

    def __init__(self, model: Any) -> None:
        self._type = route_type(model.config.num_experts)
        self._chosen: dict[int, Tensor] = {}
        self._given: Tensor | None = None
        for number, layer in enumerate(model.model.layers):
            layer.mlp.gate.register_forward_hook(partial(self._after_router, number))

    def latest(self) -> np.ndarray:
        """The routes of the last pass: [tokens, layers, experts a token]."""
        return torch.stack(list(self._chosen.values()), dim=1).cpu().numpy().astype(self._type)

    @contextmanager
    def following(self, routes: np.ndarray | None) -> Iterator[None]:
        """Meanwhile, the first tokens of a pass take `routes`."""
        self._given = None if routes is None else torch.from_numpy(routes)
        try:
            yield
        finally:
            self._given = None

    def _after_router(
        self, layer: int, router: Any, inputs: tuple, output: tuple[Tensor, Tensor, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits, weights, experts = output
        if self._given is not None:
            experts[: len(self._given)] = self._given[:, layer].to(experts)
            chances = logits.softmax(-1, torch.float32).gather(1, experts)
            if router.norm_topk_prob:
                chances /= chances.sum(-1, keepdim=True)
            weights = chances.to(weights.dtype)
        self._chosen[layer] = experts
        return logits, weights, experts
