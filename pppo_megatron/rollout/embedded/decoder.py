"""The `transformers` model, with our attention and a way to replace its weights."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedConfig
from transformers.initialization import no_init_weights

from pppo_megatron.model.offload import Offload
from pppo_megatron.rollout.embedded.attention import Prefill
from pppo_megatron.rollout.engine import NamedTensors

Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    scaling: float,
    attend: Attend,
    **_: Any,
) -> tuple[Tensor, None]:
    return attend(module.layer_idx, query, key, value, scaling), None


AttentionInterface.register("pppo", _attention)


class PackedLinear(nn.Module):
    """A CPU layer whose weight is stored in oneDNN's layout. `nn.Linear` repacks it on every call."""

    bias: Tensor | None = None

    def load(self, kind: str, tensor: Tensor) -> None:
        """`kind` is `weight` or `bias`."""
        if kind == "bias":
            self.bias = tensor.clone()
        else:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(tensor.contiguous(), 64)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")


class Decoder:
    def __init__(self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device) -> None:
        if device.type == "cpu" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
            dtype = torch.float32  # holds the same weights exactly, and is several times faster there
        self.config, self.dtype, self.device = config, dtype, device
        with device, no_init_weights():
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=dtype, attn_implementation="pppo"
            )
        model.tie_weights()
        packs = device.type == "cpu" and torch.backends.mkldnn.is_available()
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Linear) and packs:
                model.set_submodule(name, PackedLinear())
            elif name.endswith("norm"):  # one kernel in place of six
                model.set_submodule(
                    name, nn.RMSNorm(module.weight.shape, config.rms_norm_eps, True, device, dtype)
                )
        self.model = model.eval().requires_grad_(False)
        self._dropped: Offload | None = None

    def unload(self) -> None:
        self._dropped = self._dropped or Offload(list(self.model.parameters()), keep=False)

    def load(self, tensors: NamedTensors) -> None:
        if self._dropped:
            self._dropped.restore()
            self._dropped = None
        for name, tensor in tensors:
            self._load(name, tensor.detach().to(self.device, self.dtype))
            if name == "model.embed_tokens.weight" and self.config.tie_word_embeddings:
                self._load("lm_head.weight", self.model.get_parameter(name))

    def prefill(self, ids: list[int]) -> Tensor:
        """The KV of one sequence: [layers, 2, KV heads, tokens, head size]."""
        attend = Prefill()
        self.model.model(torch.tensor([ids], device=self.device), use_cache=False, attend=attend)
        return torch.stack(attend.layers)

    def logits(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        ids, places = tokens[:, None], positions[:, None]
        hidden = self.model.model(ids, position_ids=places, use_cache=False, attend=attend).last_hidden_state
        return self.model.lm_head(hidden[:, 0])

    def _load(self, name: str, tensor: Tensor) -> None:
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
            # Experts are saved one by one but held stacked, with gate and up joined.
            stack, index = self.model.get_submodule(expert[1]), int(expert[2])
            gate, up = stack.gate_up_proj[index].chunk(2)
            {"gate": gate, "up": up, "down": stack.down_proj[index]}[expert[3]].copy_(tensor)
            return
        owner, _, kind = name.rpartition(".")
        module = self.model.get_submodule(owner)
        if isinstance(module, PackedLinear):
            module.load(kind, tensor)
        else:
            getattr(module, kind).copy_(tensor)
