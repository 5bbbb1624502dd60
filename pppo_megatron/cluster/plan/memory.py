"""Estimated bytes on the fullest GPU, for the trainer and for the engine."""

import math
from argparse import ArgumentParser
from dataclasses import dataclass

from pppo_megatron.cluster.plan.shapes import Shape
from pppo_megatron.config import Config
from pppo_megatron.errors import InputError
from pppo_megatron.model.layout import check_layout, stage_layers
from pppo_megatron.rollout.sglang.plan import assign_gpus

GIB = 2**30
NODE_GPUS = 8
GPU_BYTES = 79 * GIB  # what CUDA sees of an 80 GB H100
RESERVE = 6 * GIB  # for CUDA contexts, the default process group, a sleeping server and fragmentation
NCCL_GROUP_BYTES = 230 * 2**20  # as others report it
# An engine's share of a GPU, for weights and KV. SGLang's own rule gives 0.81 to 0.83 on an H100.
ENGINE_SHARE = {"embedded": 0.8, "sglang": 0.81}


@dataclass(frozen=True)
class Footprint:
    """What a recipe puts on its GPUs. The figures hold for a layout that passes `check`."""

    config: Config
    shape: Shape

    @property
    def ranks(self) -> int:
        """The trainer's ranks. Where `parallel.data` is left open, the fewest that the layout allows."""
        return self.config.parallel.ranks()

    @property
    def engine_width(self) -> int:
        """The GPUs of one engine."""
        return self.config.rollout.sglang.tensor_parallel if self.config.rollout.engine == "sglang" else 1

    @property
    def engines(self) -> int:
        """How many copies of the model sample."""
        settings = self.config.rollout.sglang
        if self.config.rollout.engine == "embedded":
            return self.ranks
        if settings.urls:
            return len(settings.urls)
        if settings.nodes:
            return settings.nodes * len(assign_gpus(settings, NODE_GPUS, 0))
        on_a_node = assign_gpus(settings, NODE_GPUS, min(self.ranks, NODE_GPUS))
        return math.ceil(self.ranks / NODE_GPUS) * len(on_a_node)

    @property
    def gpus(self) -> int:
        """The trainer's and the engines' together."""
        if self.config.rollout.colocated:
            return self.ranks
        return self.ranks + self.engines * self.engine_width

    @property
    def item(self) -> int:
        """The bytes of one weight."""
        return 2 if self.config.model.dtype == "bfloat16" else 4

    @property
    def engine_weights(self) -> float:
        """The bytes of an engine's weights on each of its GPUs."""
        return self.shape.total * self.item / self.engine_width

    @property
    def engine_share(self) -> float:
        """The share of its GPUs that an engine takes for weights and KV."""
        rollout = self.config.rollout
        if rollout.engine == "embedded":
            return ENGINE_SHARE["embedded"]
        flags = ArgumentParser(add_help=False)
        flags.add_argument("--mem-fraction-static", type=float, default=ENGINE_SHARE["sglang"])
        return flags.parse_known_args(rollout.sglang.flags)[0].mem_fraction_static

    @property
    def kv_token(self) -> float:
        """One token's bytes of KV on one GPU. With more GPUs than KV heads, each head is held several times."""
        hf = self.shape.hf
        heads = max(1, hf.num_key_value_heads / self.engine_width)
        value_bytes = 1 if self.config.rollout.kv_dtype == "fp8" else self.item
        return 2 * hf.num_hidden_layers * heads * hf.head_dim * value_bytes

    @property
    def kv_bytes(self) -> float:
        """The size of an engine's KV pool on each of its GPUs."""
        rollout = self.config.rollout
        if rollout.engine == "embedded" and rollout.embedded.kv_gib:
            return rollout.embedded.kv_gib * GIB
        return max(0, self.engine_share * GPU_BYTES - self.engine_weights)

    @property
    def etas(self) -> tuple[float, float]:
        """η at the first step, and the most that it can become."""
        return self.config.algorithm.method.etas

    @property
    def trained_shares(self) -> tuple[float, float]:
        """How much of each output goes through the trainer, at each of `etas`."""
        method = self.config.algorithm.method
        first, last = method.etas
        return method.trained_share(first), method.trained_share(last)

    @property
    def nccl_groups(self) -> int:
        """How many of Megatron's process groups join a rank to others. Each has buffers on the GPU."""
        parallel = self.config.parallel
        stage = self.ranks // parallel.pipeline
        sizes_and_counts = [
            (self.ranks, 1),  # the optimizer's
            (stage, 2),
            (stage // parallel.tensor, 2),
            (stage // parallel.expert, 1),
            (parallel.tensor, 2),
            (parallel.pipeline, 2),  # one of them joins the embedding to the head
            (parallel.expert, 2),
            (parallel.tensor * parallel.pipeline, 1),
            (parallel.expert * parallel.pipeline, 2),
        ]
        return sum(count for size, count in sizes_and_counts if size > 1)

    def trainer(self) -> dict[str, float]:
        """The trainer's bytes by use, on the stage that needs most: the first for activations, or the last."""
        stages = {0, self.config.parallel.pipeline - 1}
        return max(map(self._stage, stages), key=lambda parts: sum(parts.values()))

    @property
    def lasting_state(self) -> float:
        """The trainer's bytes between updates. A colocated trainer moves them to the host while the engine samples."""
        parts = self.trainer()
        return parts["weights"] + parts["optimizer"] + parts.get("reference", 0)

    def peaks(self) -> dict[str, float]:
        """The most bytes on a GPU in each phase of a step."""
        nccl = self.nccl_groups * NCCL_GROUP_BYTES
        training = sum(self.trainer().values()) + nccl
        sync = self.lasting_state + nccl
        sampling = self.engine_weights + self.kv_bytes
        if self.config.rollout.colocated:
            sync += self.engine_weights
            sampling += nccl  # the groups are made after the engine has sized its KV, and are never offloaded
        return {"training": training + RESERVE, "weight sync": sync + RESERVE, "sampling": sampling + RESERVE}

    def check(self) -> None:
        """Raise an `InputError` if the layout does not divide the model, or does not fit."""
        hf = self.shape.hf
        check_layout(self.config.parallel, hf, self.ranks)
        if self.ranks > NODE_GPUS and self.ranks % NODE_GPUS:
            raise InputError(f"{self.ranks} ranks do not fill whole nodes of {NODE_GPUS} GPUs")
        width = self.engine_width
        kv_heads = hf.num_key_value_heads
        if hf.num_attention_heads % width or (kv_heads % width and width % kv_heads):
            raise InputError(f"rollout.sglang.tensor_parallel={width} does not divide the model's heads")
        for phase, size in self.peaks().items():
            if size > GPU_BYTES:
                raise InputError(
                    f"{phase} needs an estimated {size / GIB:.0f} GiB a GPU, and an H100 has {GPU_BYTES // GIB}"
                )
        if self.engines and self.kv_bytes < self.kv_token * self.longest_row(1):
            raise InputError(
                "beside its weights, the engine has no room for the KV of one full-length sequence"
            )

    def longest_row(self, share: float) -> float:
        """The tokens of the longest prompt with this share of the longest response."""
        tokens = self.config.data.max_prompt_tokens + share * self.config.rollout.max_response_tokens
        return min(tokens, self.shape.hf.max_position_embeddings)

    def _stage(self, stage: int) -> dict[str, float]:
        parallel = self.config.parallel
        shape = self.shape
        layers = stage_layers(shape.hf.num_hidden_layers, parallel.pipeline)[stage]
        tables = 2 if parallel.pipeline == 1 and not shape.hf.tie_word_embeddings else 1
        dense = layers * shape.layer + tables * shape.table
        experts = layers * shape.experts
        held = dense / parallel.tensor + experts / parallel.expert
        # Two moments and, below float32, a master copy. The ranks of a stage share them evenly.
        optimizer_item = 8 if self.item == 4 else 12
        parts = {
            "weights": held * self.item,
            "gradients": held * 4,
            "optimizer": (dense + experts) * optimizer_item * parallel.pipeline / self.ranks,
            "activations": self._activations(layers * (parallel.pipeline - stage)),
        }
        if self.config.algorithm.method.needs_reference:
            parts["reference"] = held * self.item
        return parts

    def _activations(self, layers_in_flight: int) -> float:
        """`layers_in_flight` counts a layer once for each micro-batch that awaits its backward pass."""
        model = self.config.model
        hf = self.shape.hf
        # What one layer keeps of a token: its inputs and their norms, Q, K and V before and after RoPE, the MLP's.
        layer = 4 * hf.hidden_size + (3 * hf.num_attention_heads + 4 * hf.num_key_value_heads) * hf.head_dim
        if self.shape.experts:
            layer += hf.num_experts_per_tok * (2 * hf.hidden_size + 3 * hf.moe_intermediate_size)
        else:
            layer += 3 * hf.intermediate_size
        kept = layers_in_flight * hf.hidden_size + layer if model.recompute else layers_in_flight * layer
        tokens = max(model.micro_batch_tokens, self.longest_row(self.trained_shares[1]))
        head = 10 * min(model.head_chunk_tokens, tokens) * hf.vocab_size + self.item * self.shape.table
        return (tokens * kept * self.item + head) / self.config.parallel.tensor
