"""What a decode pass costs on an H100, by a roofline. No rate here has been measured.

The embedded engine chooses its number of drafts by this model, `pppo plan` estimates a run with it, and
`tools/bench/rollout.py` prices its counts with it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pppo_megatron.kernels.reads import READERS

BANDWIDTH = 2.6e12
"""Bytes a second: 78% of the peak."""
LINEAR_FLOPS = {2: 600e12, 4: 40e12}
"""By the bytes of a weight: 60% of the peak in bfloat16, and in float32, which has no tensor cores."""
ATTENTION_SHARE = 0.5
"""Attention's rate of arithmetic, as a share of the linear layers'."""
LAYER_SECONDS = 55e-6
"""The fixed cost of each layer's small kernels."""
LOGIT_BYTES = 6
"""The head writes each logit in 2 bytes and the draw reads it once. The rest is for the draw's sums over blocks."""

DRAFT_COUNTS = (0, 1, 3, 5, 7)
"""The numbers of drafts to choose from. They are few, as each needs CUDA graphs of its own."""
MOST_DRAFTS = max(DRAFT_COUNTS)


class Batch(NamedTuple):
    """The rows of one decode pass."""

    rows: float
    own: float
    """How many tokens' KV is read for one row alone."""
    shared: float = 0
    """How many tokens' KV is read once for several rows."""


@dataclass(frozen=True)
class PassCost:
    """One GPU's part of a model, as far as the time of a pass depends on it."""

    layers: int
    weight_bytes: float
    kv_bytes: float
    """Of one token."""
    token_seconds: float
    """The linear layers' arithmetic for one token."""
    pair_seconds: float
    """Attention's arithmetic for one query token and one token that it attends to."""
    vocabulary: int

    @classmethod
    def of(
        cls, hf: Any, parameters: float, active: float, item_bytes: int, fp8: bool, gpus: int = 1
    ) -> "PassCost":
        """For a model with this Hugging Face config, split over `gpus`. Each token uses `active` parameters."""
        layers = hf.num_hidden_layers
        kv_heads = max(1, hf.num_key_value_heads / gpus)
        flops = gpus * LINEAR_FLOPS[item_bytes]
        return cls(
            layers=layers,
            weight_bytes=parameters * item_bytes / gpus,
            kv_bytes=2 * layers * kv_heads * hf.head_dim * (1 if fp8 else item_bytes),
            token_seconds=2 * active / flops,
            pair_seconds=4 * layers * hf.num_attention_heads * hf.head_dim / (ATTENTION_SHARE * flops),
            vocabulary=hf.vocab_size,
        )

    def seconds(self, batch: Batch, drafts: int = 0) -> float:
        """One pass. The linear layers and attention each take as long as their bytes or their arithmetic."""
        queries = 1 + drafts
        tokens = batch.rows * queries
        linear = max(self.weight_bytes / BANDWIDTH, tokens * self.token_seconds)
        # The kernel's tiles hold a power of two of queries, and a shared read has room for READERS rows.
        arithmetic = 2 ** math.ceil(math.log2(queries)) * self.pair_seconds
        read = self.kv_bytes / BANDWIDTH
        attention = batch.own * max(read, arithmetic) + batch.shared * max(read, READERS * arithmetic)
        draw = tokens * self.vocabulary * LOGIT_BYTES / BANDWIDTH
        return linear + attention + draw + self.layers * LAYER_SECONDS

    def prefill_seconds(self, tokens: int) -> float:
        """Computing the KV of one sequence."""
        linear = max(self.weight_bytes / BANDWIDTH, tokens * self.token_seconds)
        return linear + tokens**2 / 2 * self.pair_seconds + self.layers * LAYER_SECONDS

    def best_drafts(self, batch: Batch, gains: Sequence[float]) -> int:
        """The number of drafts that gives most tokens a second, if `n` drafts give a row `gains[n]` a pass.

        Drafts that cost under a twentieth of the pass are always taken, as `gains` may rise at any time.
        """
        seconds = {count: self.seconds(batch, count) for count in DRAFT_COUNTS}
        fastest = max(DRAFT_COUNTS, key=lambda count: gains[count] / seconds[count])
        nearly_free = max(count for count in DRAFT_COUNTS if seconds[count] < 1.05 * seconds[0])
        return max(fastest, nearly_free)
