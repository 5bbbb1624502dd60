"""The policy under training: a Megatron model with its DDP wrapper and distributed optimizer."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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
        if world.device.type == "cpu":
            _keep_freed_memory()
        gpt.config.finalize_model_grads_func = finalize_model_grads  # sums norm and tied-embedding gradients
        reduction = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
        self.model = DistributedDataParallel(gpt.config, reduction, gpt)
        self.optimizer = get_megatron_optimizer(_optimizer_config(optimizer, gpt.config), [self.model])
        self.passes = Passes(self.model, model, temperature, world)
        self._buffers = self.model.buffers + self.model.expert_parallel_buffers
        self._gradients = self._drop_gradients()
        # An MoE model's experts have an optimizer of their own.
        self._parts = [part for part in self.optimizer.chained_optimizers if part.optimizer]
        # Megatron can neither save nor load an Adam that has no state yet.
        for adam, master in self._masters():
            adam.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
        self._count_updates_from(0)

    @megatron_device()
    def update(self, rows: list[Row], objective: Objective, entropy: bool = False) -> dict[str, float]:
        """Take one optimizer step on `rows`.

        Args:
            rows: The same on every rank. Each rank works on its share.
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
        return Offload(tensors)

    @megatron_device()
    def save(self, folder: Path) -> None:
        """Write the weights and the optimizer's state as a Megatron distributed checkpoint."""
        dist_checkpointing.save(self._sharded_state(loading=False) | {"updates": self._updates}, str(folder))

    @megatron_device()
    def load(self, folder: Path) -> None:
        """Read what `save` wrote, in this parallel layout or any other."""
        with _environment(NO_PICKLES):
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


def _keep_freed_memory() -> None:
    """Have glibc reuse large blocks, as a GPU's allocator does.

    By default it maps each large tensor anew, and the page faults take a sixth of a SmolLM2-135M run.
    """
    trim_threshold, mmap_max = -1, -4  # mallopt's parameters, from malloc.h
    libc = ctypes.CDLL(None)
    libc.mallopt(mmap_max, 0)
    libc.mallopt(trim_threshold, 2**31 - 1)


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set environment variables for the length of a `with` block."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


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
