"""Decode steps on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from pppo_megatron.rollout.embedded.attention import Decode
from pppo_megatron.rollout.embedded.decoder import Decoder
from pppo_megatron.rollout.embedded.draw import draw
from pppo_megatron.rollout.embedded.pool import PagePool, Segment
from pppo_megatron.rollout.engine import Sampling

Step = Callable[[list[int], list[int], np.ndarray], tuple[list[int], list[float]]]
"""From each row's last token, its position and two uniform numbers, to its next token and that one's log-prob."""


@dataclass
class PagedSteps:
    decoder: Decoder
    pool: PagePool

    def begin(self, prefixes: list[Segment], own: list[Segment], sampling: Sampling) -> Step:
        """The step holds until a row ends."""

        def step(
            tokens: list[int], positions: list[int], uniforms: np.ndarray
        ) -> tuple[list[int], list[float]]:
            attend = Decode(self.pool, self.decoder.config.num_attention_heads, prefixes, own)
            logits = self.decoder.logits(torch.tensor(tokens), torch.tensor(positions), attend)
            drawn, log_probs = draw(logits, torch.from_numpy(uniforms), sampling)
            return drawn.tolist(), log_probs.tolist()

        return step

    def close(self) -> None:
        pass
