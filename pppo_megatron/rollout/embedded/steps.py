"""What the engine needs of a decode pass, and the pass on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pppo_megatron.rollout.embedded.attention import Decode
from pppo_megatron.rollout.embedded.decoder import Decoder
from pppo_megatron.rollout.embedded.draw import draw
from pppo_megatron.rollout.embedded.pool import PagePool
from pppo_megatron.rollout.embedded.scheduler import Generation

Step = Callable[[np.ndarray, np.ndarray], Tensor]
"""One pass. It takes each row's last token and drafts, [rows, queries], and two uniform numbers for each of those.
The rows' own segments already count these inputs.

It returns [2, rows, queries] in float32: the token drawn after each input, and that token's log-prob. A GPU may still
be working on the result, which holds until the next pass."""


class Steps(Protocol):
    def begin(self, rows: list[Generation]) -> Step:
        """The pass over these rows. It holds until one of them leaves or the pool moves a page."""

    def close(self) -> None:
        """Let go of anything that refers to the pool."""


def positions(rows: list[Generation], queries: int) -> np.ndarray:
    """[rows, queries]: where a pass's input tokens stand in their sequences."""
    ends = np.array([row.prefix.length + row.own.length for row in rows])
    return ends[:, None] + np.arange(-queries, 0)


@dataclass
class PagedSteps:
    """Passes in plain torch."""

    decoder: Decoder
    pool: PagePool

    def begin(self, rows: list[Generation]) -> Step:
        return partial(self._step, rows)

    def close(self) -> None:
        pass

    def _step(self, rows: list[Generation], tokens: np.ndarray, uniforms: np.ndarray) -> Tensor:
        queries = tokens.shape[1]
        prefixes = [row.prefix for row in rows]
        own = [row.own for row in rows]
        attend = Decode(self.pool, self.decoder.config.num_attention_heads, prefixes, own, queries)
        places = torch.from_numpy(positions(rows, queries))
        logits = self.decoder.logits(torch.from_numpy(tokens).flatten(), places.flatten(), attend)
        drawn, log_probs = draw(logits, torch.from_numpy(uniforms).flatten(0, 1), rows[0].request.sampling)
        return torch.stack([drawn.float(), log_probs]).view(2, *tokens.shape)
