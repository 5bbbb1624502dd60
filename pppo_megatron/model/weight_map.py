"""How Hugging Face's tensors make up Megatron's parameters. One table serves both directions."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pppo_megatron.model.layout import expert_count

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"


@dataclass(frozen=True)
class Weight:
    name: str
    """Megatron's name in the local spec, with layers and experts numbered over the whole model."""
    parts: dict[str, tuple[int, ...]]
    """The Hugging Face tensors that are joined in it, and their shapes."""
    split: int | None = None
    """The dimension that tensor parallelism divides."""
    groups: int = 1
    """Q, K and V are interleaved, one KV group after another."""

    def shard_count(self, ranks: int) -> int:
        return 1 if self.split is None else ranks

    def shard_shape(self, ranks: int) -> list[int]:
        shapes = list(self.parts.values())
        shape = [sum(shape[0] for shape in shapes), *shapes[0][1:]]
        shape[self.split or 0] //= self.shard_count(ranks)
        return shape

    def shard(self, parts: list[Tensor], rank: int = 0, ranks: int = 1) -> Tensor:
        """A tensor-parallel rank's parameter. Each part is divided first, and the pieces are then joined."""
        if self.split is not None:
            parts = [part.chunk(ranks, self.split)[rank] for part in parts]
        if len(parts) == 1:
            return parts[0]
        groups = max(1, self.groups // ranks)
        return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)

    def unshard(self, shards: list[Tensor]) -> dict[str, Tensor]:
        """The Hugging Face tensors, from all `shard_count` shards."""
        pieces = [[shard] for shard in shards]
        if len(self.parts) > 1:
            groups = max(1, self.groups // len(shards))
            rows = [shape[0] // len(shards) // groups for shape in self.parts.values()]
            pieces = [[p.flatten(0, 1) for p in s.unflatten(0, (groups, -1)).split(rows, 1)] for s in shards]
        return {
            name: torch.cat([piece[i] for piece in pieces], self.split or 0)
            for i, name in enumerate(self.parts)
        }


def fused_norms(mixture: bool) -> dict[str, str]:
    """Transformer Engine keeps a norm's weight in the linear layer after it. Checkpoints use those names."""
    names = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
    return names if mixture else names | {"pre_mlp_layernorm.": "mlp.linear_fc1.layer_norm_"}


def weight_map(config: Any) -> list[Weight]:
    """Every parameter once: a tied output layer is the embedding."""
    table = (config.vocab_size, config.hidden_size)
    weights = [Weight(EMBEDDING, {"model.embed_tokens.weight": table}, split=0)]
    for layer in range(config.num_hidden_layers):
        for weight in _layer(config):
            parts = {f"model.layers.{layer}.{name}.weight": shape for name, shape in weight.parts.items()}
            weights.append(
                Weight(f"decoder.layers.{layer}.{weight.name}.weight", parts, weight.split, weight.groups)
            )
    weights.append(Weight("decoder.final_layernorm.weight", {"model.norm.weight": (config.hidden_size,)}))
    if not config.tie_word_embeddings:
        weights.append(Weight(OUTPUT, {"lm_head.weight": table}, split=0))
    return weights


def _layer(config: Any) -> list[Weight]:
    hidden, head = config.hidden_size, config.head_dim
    queries, keys = config.num_attention_heads * head, config.num_key_value_heads * head
    qkv = {f"self_attn.{x}_proj": (rows, hidden) for x, rows in (("q", queries), ("k", keys), ("v", keys))}
    weights = [
        Weight("input_layernorm", {"input_layernorm": (hidden,)}),
        Weight("self_attention.linear_qkv", dict(qkv), split=0, groups=config.num_key_value_heads),
        Weight("self_attention.linear_proj", {"self_attn.o_proj": (hidden, queries)}, split=1),
        Weight("pre_mlp_layernorm", {"post_attention_layernorm": (hidden,)}),
    ]
    if config.model_type != "llama":
        weights += [Weight(f"self_attention.{x}_layernorm", {f"self_attn.{x}_norm": (head,)}) for x in "qk"]

    def mlp(ours: str, theirs: str, units: int, divided: bool) -> list[Weight]:
        gate_and_up = dict.fromkeys((f"{theirs}.gate_proj", f"{theirs}.up_proj"), (units, hidden))
        return [
            Weight(f"{ours}.linear_fc1", dict(gate_and_up), 0 if divided else None),
            Weight(f"{ours}.linear_fc2", {f"{theirs}.down_proj": (hidden, units)}, 1 if divided else None),
        ]

    if not (experts := expert_count(config)):
        return weights + mlp("mlp", "mlp", config.intermediate_size, divided=True)
    weights.append(Weight("mlp.router", {"mlp.gate": (experts, hidden)}))
    for e in range(experts):  # an expert is small, so it stays whole on one rank
        weights += mlp(
            f"mlp.experts.local_experts.{e}", f"mlp.experts.{e}", config.moe_intermediate_size, False
        )
    return weights
