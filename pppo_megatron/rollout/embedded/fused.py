"""The model's forward pass as a GPU decodes it: four matrix products a layer, and one kernel between each two."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pppo_megatron.kernels.layer_steps import add_and_norm, split_and_rotate, swiglu
from pppo_megatron.model.architectures import architecture

FusedAttend = Callable[[int, Tensor, Tensor, float], Tensor]
"""From a layer's number, its queries, its new KV and the scores' scale, to the attention's result."""


class JoinedLinear(NamedTuple):
    """Linear layers that have the same input, as one product."""

    weight: Tensor
    bias: Tensor | None

    @classmethod
    def of(cls, *layers: nn.Linear) -> "JoinedLinear":
        """The layers' parameters become views of the joined ones, so whatever loads or frees one does so to both."""
        weight = _join(layers, "weight")
        bias = None if layers[0].bias is None else _join(layers, "bias")
        return cls(weight, bias)

    def __call__(self, inputs: Tensor) -> Tensor:
        return F.linear(inputs, self.weight, self.bias)


def _join(layers: tuple[nn.Linear, ...], name: str) -> Tensor:
    parts = [getattr(layer, name) for layer in layers]
    joined = torch.cat(parts)
    for layer, view in zip(layers, joined.split([len(part) for part in parts]), strict=True):
        setattr(layer, name, nn.Parameter(view, requires_grad=False))
    return joined


class FusedModel:
    """Computes what the `transformers` model does for tokens that stand alone, from that model's own weights."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._family = architecture(model.config)
        self._qkv: list[JoinedLinear] = []
        self._gate_and_up: list[JoinedLinear] = []
        for layer in model.model.layers:
            attention = layer.self_attn
            self._qkv.append(JoinedLinear.of(attention.q_proj, attention.k_proj, attention.v_proj))
            if not self._family.moe:
                self._gate_and_up.append(JoinedLinear.of(layer.mlp.gate_proj, layer.mlp.up_proj))

    def logits(self, tokens: Tensor, positions: Tensor, attend: FusedAttend) -> Tensor:
        """[tokens, vocabulary]. Only `attend` knows which sequence a token belongs to."""
        body = self._model.model
        residual = body.embed_tokens(tokens)
        cos, sin = body.rotary_emb(residual, positions[None])
        angles = (cos[0].contiguous(), sin[0].contiguous())
        update = torch.zeros_like(residual)
        for number, layer in enumerate(body.layers):
            hidden = add_and_norm(residual, update, layer.input_layernorm)
            update = self._attention(number, layer.self_attn, hidden, angles, attend)
            hidden = add_and_norm(residual, update, layer.post_attention_layernorm)
            update = self._mlp(number, layer.mlp, hidden)
        return self._model.lm_head(add_and_norm(residual, update, body.norm))

    def _attention(
        self, number: int, attention: Any, hidden: Tensor, angles: tuple[Tensor, Tensor], attend: FusedAttend
    ) -> Tensor:
        norms = (attention.q_norm, attention.k_norm) if self._family.qk_norm else (None, None)
        kv_heads = self._model.config.num_key_value_heads
        query, kv = split_and_rotate(self._qkv[number](hidden), kv_heads, *angles, *norms)
        return attention.o_proj(attend(number, query, kv, attention.scaling).flatten(1))

    def _mlp(self, number: int, mlp: Any, hidden: Tensor) -> Tensor:
        if self._family.moe:
            return mlp(hidden[None])[0]
        return mlp.down_proj(swiglu(self._gate_and_up[number](hidden)))
