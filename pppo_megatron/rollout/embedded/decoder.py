"""The `transformers` model, with our attention and a way to replace its weights."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, PreTrainedConfig
from transformers.initialization import no_init_weights

from pppo_megatron.kernels.fp8_kv import kv_scales
from pppo_megatron.model.layout import expert_count
from pppo_megatron.model.offload import Offload
from pppo_megatron.rollout.embedded.attention import Prefill
from pppo_megatron.rollout.embedded.fused import FusedModel
from pppo_megatron.rollout.engine import NamedTensors
from pppo_megatron.world import emulates_bfloat16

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

    packed: Tensor | None = None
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
    """The model that the engine samples from.

    Args:
        fp8: each `load` also works out the KV's scales.
        fused: also make `self.fused`, the form in which a GPU decodes.
    """

    def __init__(
        self, config: PreTrainedConfig, dtype: torch.dtype, device: torch.device, fp8: bool, fused: bool
    ) -> None:
        if emulates_bfloat16(device):
            dtype = torch.float32  # holds the same weights exactly, and is several times faster there
        self.config = config
        self.dtype = dtype
        self.device = device
        self.fp8 = fp8
        self.kv_scales: Tensor | None = None
        """[layers, key or value]"""
        with device, no_init_weights():
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), dtype=dtype, attn_implementation="pppo"
            )
        model.tie_weights()
        self.parameter_counts = _parameter_counts(model)
        packs = not fused and torch.backends.mkldnn.is_available()
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Linear) and packs:
                model.set_submodule(name, PackedLinear())
            elif name.endswith("norm"):  # one kernel in place of six
                model.set_submodule(
                    name, nn.RMSNorm(module.weight.shape, config.rms_norm_eps, True, device, dtype)
                )
        self.model = model.eval().requires_grad_(False)
        self.fused = FusedModel(self.model) if fused else None
        self._dropped: Offload | None = None

    def unload(self) -> None:
        """Free the weights' memory until the next `load`."""
        self._dropped = self._dropped or Offload(list(self.model.parameters()), keep=False)
        for module in self.model.modules():
            if isinstance(module, PackedLinear):  # a packed weight is not among `parameters()`
                module.packed = None

    def load(self, tensors: NamedTensors) -> None:
        """Take every weight from a stream of Hugging Face checkpoint tensors."""
        if self._dropped:
            self._dropped.restore()
            self._dropped = None
        kv_weights = {}
        for name, tensor in tensors:
            weight = tensor.detach().to(self.device, self.dtype)
            self._load(name, weight)
            if self.fp8 and re.search(r"\.(input_layernorm|k_proj|v_proj|k_norm)\.", name):
                kv_weights[name] = weight.clone()
            if name == "model.embed_tokens.weight" and self.config.tie_word_embeddings:
                self._load("lm_head.weight", self.model.get_parameter(name))
        if self.fp8:
            layers = range(self.config.num_hidden_layers)
            self.kv_scales = torch.stack([self._layer_scales(kv_weights, layer) for layer in layers])

    def prefill(self, ids: list[int]) -> list[Tensor]:
        """Each layer's KV for one sequence: [key or value, KV heads, tokens, head size]."""
        attend = Prefill()
        self.model.model(torch.tensor([ids], device=self.device), use_cache=False, attend=attend)
        return attend.layers

    def logits(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """[tokens, vocabulary]. The layers see each token alone; only `attend` knows their sequences."""
        output = self.model.model(
            tokens[:, None], position_ids=positions[:, None], use_cache=False, attend=attend
        )
        return self.model.lm_head(output.last_hidden_state[:, 0])

    def _layer_scales(self, weights: dict[str, Tensor], layer: int) -> Tensor:
        attention = f"model.layers.{layer}.self_attn"
        return kv_scales(
            weights[f"model.layers.{layer}.input_layernorm.weight"],
            weights[f"{attention}.k_proj.weight"],
            weights[f"{attention}.v_proj.weight"],
            self.config.head_dim,
            key_norm=weights.get(f"{attention}.k_norm.weight"),
            key_bias=weights.get(f"{attention}.k_proj.bias"),
            value_bias=weights.get(f"{attention}.v_proj.bias"),
        )

    def _load(self, name: str, tensor: Tensor) -> None:
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", name):
            # Experts are saved one by one but held stacked, with gate and up joined.
            stack = self.model.get_submodule(expert[1])
            index = int(expert[2])
            gate, up = stack.gate_up_proj[index].chunk(2)
            {"gate": gate, "up": up, "down": stack.down_proj[index]}[expert[3]].copy_(tensor)
            return
        owner, _, kind = name.rpartition(".")
        module = self.model.get_submodule(owner)
        if isinstance(module, PackedLinear):
            module.load(kind, tensor)
        else:
            getattr(module, kind).copy_(tensor)


def _parameter_counts(model: Any) -> tuple[float, float]:
    """All the model's parameters, and those that one token uses."""
    total = sum(parameter.numel() for parameter in model.parameters())
    experts = sum(parameter.numel() for name, parameter in model.named_parameters() if ".experts." in name)
    if not experts:
        return total, total
    unused_share = 1 - model.config.num_experts_per_tok / expert_count(model.config)
    return total, total - unused_share * experts
