"""How Hugging Face's tensors make up Megatron's parameters. One table serves both directions."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pppo_megatron.model.architectures import architecture
from pppo_megatron.model.layout import expert_count

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
HF_EMBEDDING = "model.embed_tokens.weight"
HF_OUTPUT = "lm_head.weight"

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Weight:
    """One of Megatron's parameters, before tensor parallelism divides it."""

    name: str
    """Megatron's name in the local spec, with layers and experts numbered over the whole model."""
    parts: Shapes
    """The Hugging Face tensors that are joined in it, and their shapes."""
    split: int | None = None
    """The dimension that tensor parallelism divides."""
    groups: int = 1
    """Q, K and V are interleaved, one KV group after another."""

    def shard_count(self, ranks: int) -> int:
        """How many different shards the tensor-parallel ranks hold."""
        return 1 if self.split is None else ranks

    def shard_shape(self, ranks: int) -> list[int]:
        """The shape of the parameter on each of so many tensor-parallel ranks."""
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
        pieces = zip(*(self._separate(shard, len(shards)) for shard in shards), strict=True)
        return {
            name: torch.cat(piece, self.split or 0) for name, piece in zip(self.parts, pieces, strict=True)
        }

    def _separate(self, shard: Tensor, ranks: int) -> list[Tensor]:
        """One rank's piece of each Hugging Face tensor."""
        if len(self.parts) == 1:
            return [shard]
        groups = max(1, self.groups // ranks)
        rows = [shape[0] // ranks // groups for shape in self.parts.values()]
        return [piece.flatten(0, 1) for piece in shard.unflatten(0, (groups, -1)).split(rows, 1)]


def fused_norms(moe: bool) -> dict[str, str]:
    """Transformer Engine keeps a norm's weight in the linear layer after it. Checkpoints use those names."""
    names = {"input_layernorm.": "self_attention.linear_qkv.layer_norm_"}
    if not moe:
        names["pre_mlp_layernorm."] = "mlp.linear_fc1.layer_norm_"
    return names


def weight_map(config: Any) -> list[Weight]:
    """Every parameter of the model once: a tied output layer is the embedding."""
    table = (config.vocab_size, config.hidden_size)
    one_layer = _attention(config) + _feed_forward(config)
    weights = [Weight(EMBEDDING, {HF_EMBEDDING: table}, split=0)]
    for layer in range(config.num_hidden_layers):
        for weight in one_layer:
            parts = {f"model.layers.{layer}.{name}": shape for name, shape in weight.parts.items()}
            weights.append(replace(weight, name=f"decoder.layers.{layer}.{weight.name}", parts=parts))
    weights.append(Weight("decoder.final_layernorm.weight", {"model.norm.weight": (config.hidden_size,)}))
    if not config.tie_word_embeddings:
        weights.append(Weight(OUTPUT, {HF_OUTPUT: table}, split=0))
    return weights


def tensor_shapes(config: Any) -> Shapes:
    """The name and shape of every Hugging Face tensor, in the order of the weight map."""
    shapes: Shapes = {}
    for weight in weight_map(config):
        shapes |= weight.parts
    return shapes


def _attention(config: Any) -> list[Weight]:
    family = architecture(config)
    hidden = config.hidden_size
    groups = config.num_key_value_heads
    queries = config.num_attention_heads * config.head_dim
    keys = groups * config.head_dim
    rows = {"q": queries, "k": keys, "v": keys}
    qkv: Shapes = {f"self_attn.{x}_proj.weight": (rows[x], hidden) for x in "qkv"}
    weights = [
        Weight("input_layernorm.weight", {"input_layernorm.weight": (hidden,)}),
        Weight("self_attention.linear_qkv.weight", qkv, split=0, groups=groups),
        Weight("self_attention.linear_proj.weight", {"self_attn.o_proj.weight": (hidden, queries)}, split=1),
    ]
    if family.qkv_bias:
        biases: Shapes = {f"self_attn.{x}_proj.bias": (rows[x],) for x in "qkv"}
        weights.append(Weight("self_attention.linear_qkv.bias", biases, split=0, groups=groups))
    if family.qk_norm:
        for x in "qk":
            norm: Shapes = {f"self_attn.{x}_norm.weight": (config.head_dim,)}
            weights.append(Weight(f"self_attention.{x}_layernorm.weight", norm))
    return weights


def _feed_forward(config: Any) -> list[Weight]:
    hidden = config.hidden_size
    norm = Weight("pre_mlp_layernorm.weight", {"post_attention_layernorm.weight": (hidden,)})
    experts = expert_count(config)
    if not experts:
        return [norm, *_mlp("mlp", "mlp", hidden, config.intermediate_size)]
    weights = [norm, Weight("mlp.router.weight", {"mlp.gate.weight": (experts, hidden)})]
    for expert in range(experts):
        names = f"mlp.experts.local_experts.{expert}", f"mlp.experts.{expert}"
        # An expert is small, so it stays whole on one rank.
        weights += [replace(w, split=None) for w in _mlp(*names, hidden, config.moe_intermediate_size)]
    return weights


def _mlp(megatron_name: str, hf_name: str, hidden: int, units: int) -> list[Weight]:
    gate_and_up: Shapes = {f"{hf_name}.{x}_proj.weight": (units, hidden) for x in ("gate", "up")}
    down: Shapes = {f"{hf_name}.down_proj.weight": (hidden, units)}
    return [
        Weight(f"{megatron_name}.linear_fc1.weight", gate_and_up, split=0),
        Weight(f"{megatron_name}.linear_fc2.weight", down, split=1),
    ]
