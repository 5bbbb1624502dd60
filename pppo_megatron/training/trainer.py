"""The policy under training: a Megatron model with its DDP wrapper and distributed optimizer."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from torch import Tensor

from pppo_megatron.methods.objective import Objective
from pppo_megatron.model.cpu import megatron_device
from pppo_megatron.model.offload import Offload
from pppo_megatron.model.settings import ModelSettings
from pppo_megatron.model.shards import export_weights
from pppo_megatron.training.passes import Passes
from pppo_megatron.training.settings import OptimizerSettings
from pppo_megatron.types import Row
from pppo_megatron.world import World

MOMENTS = ("exp_avg", "exp_avg_sq")
# torch unpickles a checkpoint's non-tensor entries without restriction, unless its environment forbids that.
NO_PICKLES = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}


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
        self._buffers = self.model.buffers + self.model.expert_parallel_buffers
        self._gradients = self._drop_gradients()
        # A mixture's experts have an optimizer of their own.
        self._parts = [part for part in self.optimizer.chained_optimizers if part.optimizer]
        # Megatron can neither save nor load an Adam that has no state yet.
        for adam, master in self._masters():
            adam.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
        self._count_updates_from(0)

    @megatron_device()
    def update(self, rows: list[Row], objective: Objective) -> dict[str, float]:
        """One optimizer step. Returns the objective's sums and `grad_norm`; if that is not finite, nothing changed."""
        self._gradients.restore()
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        sums = self.passes.add_gradients(rows, objective)
        self.optimizer.prepare_grads()
        norm = float(self.optimizer.get_grad_norm())
        if math.isfinite(norm):  # Megatron checks this only under fp16 loss scaling
            self.optimizer.step()
            self._updates += 1
        self._gradients = self._drop_gradients()
        return sums | {"grad_norm": norm}

    def set_learning_rate(self, rate: float) -> None:
        """For the updates from now on."""
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["lr"] = rate

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return export_weights(self.gpt, self.hf, self.world)

    def offload(self) -> Offload:
        """Free the device until the result's `restore`."""
        tensors = [buffer.param_data for buffer in self._buffers]
        for adam, master in self._masters():
            tensors += [master, *(adam.state[master][name] for name in MOMENTS)]
        return Offload(tensors)

    @megatron_device()
    def save(self, folder: Path) -> None:
        dist_checkpointing.save(self._sharded_state(loading=False) | {"updates": self._updates}, str(folder))

    @megatron_device()
    def load(self, folder: Path) -> None:
        with patch.dict(os.environ, NO_PICKLES):
            state = dist_checkpointing.load(self._sharded_state(loading=True), str(folder))
        self.gpt.load_state_dict(state["model"], strict=False)  # only `_extra_state` can be missing
        for number, part in enumerate(self._parts):
            part.load_parameter_state_from_fully_reshardable(state["optimizer"][number])
        self._count_updates_from(state["updates"])

    def _sharded_state(self, loading: bool) -> dict[str, Any]:
        """Tensors alone, each under its parameter's name, so that any layout, layer spec and Adam can load them.

        The rest of Megatron's state names the optimizer's class and its parts, and the layers' empty `_extra_state`.
        """
        metadata = {
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
            # Otherwise every data-parallel rank gathers the whole optimizer, and through its GPU.
            "distrib_optim_fully_reshardable_mem_efficient": True,
        }
        model = self.gpt.sharded_state_dict(metadata=metadata)
        model = {name: value for name, value in model.items() if "_extra_state" not in name}
        parts = (part.sharded_param_state_fully_reshardable(model, loading, metadata) for part in self._parts)
        return {"model": model, "optimizer": {number: part for number, part in enumerate(parts) if part}}

    def _drop_gradients(self) -> Offload:
        """They exist only during an update, which leaves room for the engine's weights at a sync."""
        return Offload([buffer.grad_data for buffer in self._buffers], keep=False)

    def _masters(self) -> list[tuple[Any, Tensor]]:
        """This rank's slices of the fp32 weights, each with its Adam."""
        adams = (part.optimizer for part in self._parts)
        return [(adam, master) for adam in adams for group in adam.param_groups for master in group["params"]]

    def _count_updates_from(self, updates: int) -> None:
        """torch's Adam counts by parameter; Transformer Engine's and apex's count by group."""
        self._updates = updates
        for adam in (part.optimizer for part in self._parts):
            for group in adam.param_groups:
                if isinstance(adam, torch.optim.AdamW):
                    group["fused"] = True  # one pass, and no temporary copy of the weights
                    for master in group["params"]:
                        adam.state[master]["step"] = master.new_tensor(float(updates))
                else:
                    group["step"] = updates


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
