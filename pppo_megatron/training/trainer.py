"""The policy under training: a Megatron model with its DDP wrapper and distributed optimizer."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from pppo_megatron.algorithm.objective import Objective
from pppo_megatron.algorithm.rows import Row
from pppo_megatron.model.cpu import megatron_device
from pppo_megatron.model.loading import checkpoint_metadata
from pppo_megatron.model.settings import ModelSettings
from pppo_megatron.model.shards import export_weights
from pppo_megatron.training.offload import Offload
from pppo_megatron.training.passes import Passes
from pppo_megatron.training.settings import OptimizerSettings
from pppo_megatron.world import World


class Trainer:
    @megatron_device()
    def __init__(
        self,
        gpt: Any,
        hf: Any,
        model: ModelSettings,
        optimizer: OptimizerSettings,
        temperature: float,
        world: World,
    ) -> None:
        self.gpt, self.hf, self.world = gpt, hf, world
        gpt.config.finalize_model_grads_func = finalize_model_grads  # sums norm and tied-embedding gradients
        reduction = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.model = DistributedDataParallel(gpt.config, reduction, gpt)
        self.optimizer = get_megatron_optimizer(_optimizer_config(optimizer, gpt.config), [self.model])
        self.passes = Passes(self.model, model, temperature, world)
        # Without Transformer Engine, Megatron can neither save nor load an AdamW that has not yet stepped.
        for adam in self._torch_adams():
            for p in (p for group in adam.param_groups for p in group["params"]):
                adam.state[p] = {
                    "step": torch.zeros(()),
                    "exp_avg": p.new_zeros(p.shape),
                    "exp_avg_sq": p.new_zeros(p.shape),
                }

    @megatron_device()
    def update(self, rows: list[Row], objective: Objective) -> dict[str, float]:
        """One optimizer step. Returns the objective's sums and `grad_norm`; if that is not finite, nothing changed."""
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        sums = self.passes.add_gradients(rows, objective)
        self.optimizer.prepare_grads()
        norm = float(self.optimizer.get_grad_norm())
        if math.isfinite(norm):  # Megatron checks this only under fp16 loss scaling
            self.optimizer.step()
        return sums | {"grad_norm": norm}

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return export_weights(self.gpt, self.hf, self.world)

    def offload(self) -> Offload:
        """Free the device until the result's `restore`. Gradients are formed anew, so they are not kept."""
        buffers = self.model.buffers + self.model.expert_parallel_buffers
        kept = [buffer.param_data for buffer in buffers]
        for adam in self._adams():
            kept += [p for group in adam.param_groups for p in group["params"]]
            kept += [
                t for state in adam.state.values() for t in state.values() if torch.is_tensor(t) and t.ndim
            ]
        return Offload(kept, dropped=[buffer.grad_data for buffer in buffers])

    @megatron_device()
    def save(self, folder: Path) -> None:
        dist_checkpointing.save(self._sharded_state(loading=False), str(folder))

    @megatron_device()
    def load(self, folder: Path) -> None:
        state = dist_checkpointing.load(self._sharded_state(loading=True), str(folder))
        self.gpt.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        # Megatron gives all parameters one `step` tensor, which AdamW would then advance once for each.
        for adam in self._torch_adams():
            for moments in adam.state.values():
                moments["step"] = moments["step"].clone()

    def _sharded_state(self, loading: bool) -> dict[str, Any]:
        metadata = checkpoint_metadata()
        state = {"model": self.gpt.sharded_state_dict(metadata=metadata)}
        return state | {
            "optimizer": self.optimizer.sharded_state_dict(state, is_loading=loading, metadata=metadata)
        }

    def _adams(self) -> list[Any]:
        return [part.optimizer for part in self.optimizer.chained_optimizers if part.optimizer]

    def _torch_adams(self) -> list[torch.optim.AdamW]:
        return [adam for adam in self._adams() if isinstance(adam, torch.optim.AdamW)]


def _optimizer_config(settings: OptimizerSettings, config: Any) -> OptimizerConfig:
    return OptimizerConfig(
        lr=settings.lr,
        adam_beta1=settings.betas[0],
        adam_beta2=settings.betas[1],
        adam_eps=settings.eps,
        weight_decay=settings.weight_decay,
        clip_grad=settings.max_grad_norm,
        bf16=config.bf16,
        params_dtype=config.params_dtype,
        use_distributed_optimizer=True,
    )
