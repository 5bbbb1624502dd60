"""The policy under training: a Megatron model with its DDP wrapper and distributed optimizer."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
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
from pppo_megatron.training import sharded_state
from pppo_megatron.training.passes import Passes
from pppo_megatron.training.settings import OptimizerSettings
from pppo_megatron.types import Row
from pppo_megatron.world import World

MOMENTS = ("exp_avg", "exp_avg_sq")


class Trainer:
    """Updates, saves and exports the policy. Every rank makes one, and calls its methods in the same order."""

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
        self.gpt = gpt
        self.hf = hf
        self.world = world
        gpt.config.finalize_model_grads_func = finalize_model_grads  # sums norm and tied-embedding gradients
        reduction = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.model = DistributedDataParallel(gpt.config, reduction, gpt)
        self.optimizer = get_megatron_optimizer(_optimizer_config(optimizer, gpt.config), [self.model])
        self.passes = Passes(self.model, model, temperature, world)
        self._buffers = self.model.buffers + self.model.expert_parallel_buffers
        self._gradients = self._drop_gradients()
        # An MoE model's experts have an optimizer of their own.
        self._parts = [part for part in self.optimizer.chained_optimizers if part.optimizer]
        # Adam would make its state only at the first update. Offloads and checkpoints need it before.
        for adam, master in self._masters():
            adam.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
        self._count_updates_from(0)
        self._shards = sharded_state.own_shards(
            gpt, self._parts
        )  # now, as an offloaded tensor gives no views
        self._offload: Offload | None = None

    @megatron_device()
    def update(self, rows: list[Row], objective: Objective, entropy: bool = False) -> dict[str, float]:
        """Take one optimizer step on `rows`.

        Args:
            rows: All of them, on the leader, which sends each rank its share. The other ranks' are not read.
            objective: From log-probs and the rows' terms to named sums, of which `loss` is minimised.
            entropy: Give the objective each token's policy entropy as the term `entropy`, with its gradient.

        Returns:
            The objective's sums and `grad_norm`. If that is not finite, no weight has changed.
        """
        self._gradients.restore()
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        sums = self.passes.add_gradients(rows, objective, entropy)
        self.optimizer.prepare_grads()
        norm = float(self.optimizer.get_grad_norm())
        if math.isfinite(norm):  # Megatron checks this only under fp16 loss scaling
            self.optimizer.step()
            self._updates += 1
        self._gradients = self._drop_gradients()
        return sums | {"grad_norm": norm}

    def set_learning_rate(self, rate: float) -> None:
        """Set the learning rate of all later updates."""
        for part in self._parts:
            for group in part.optimizer.param_groups:
                group["lr"] = rate

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """The whole model's weights, under their Hugging Face names."""
        return export_weights(self.gpt, self.hf, self.world)

    def offload(self) -> Offload:
        """Move the weights and the optimizer's state to the host, until the result's `restore` is called."""
        tensors = [buffer.param_data for buffer in self._buffers]
        for adam, master in self._masters():
            tensors += [master, *(adam.state[master][name] for name in MOMENTS)]
        self._offload = Offload(tensors)
        return self._offload

    def save(self, folder: Path, world: World | None = None) -> None:
        """Write the weights and the optimizer's state as a Megatron distributed checkpoint, offloaded or not.

        Another thread may call this, with a `world` of its own. The state is not copied first, so until it returns
        there must be no update, offload or restore.
        """
        common = {"updates": self._updates}
        read = self._offload.read if self._offload else Tensor.detach
        sharded_state.write(self._shards, common, folder, world or self.world, read)

    @megatron_device()
    def load(self, folder: Path) -> None:
        """Read what `save` wrote, in this parallel layout or any other."""
        common = sharded_state.fill(self._shards, folder)
        self.model.start_param_sync(force_sync=True)  # each rank has read only its slice of the weights
        self._count_updates_from(common["updates"])

    def _drop_gradients(self) -> Offload:
        """Gradients exist only during an update, which leaves room for the engine's weights at a sync."""
        return Offload([buffer.grad_data for buffer in self._buffers], keep=False)

    def _masters(self) -> list[tuple[Any, Tensor]]:
        """This rank's slices of the fp32 weights, each with its Adam."""
        masters = []
        for part in self._parts:
            for group in part.optimizer.param_groups:
                masters += [(part.optimizer, master) for master in group["params"]]
        return masters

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
