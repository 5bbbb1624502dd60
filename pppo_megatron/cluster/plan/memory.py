"""Estimated bytes on the fullest GPU, for the trainer and for the engine."""

from dataclasses import dataclass

from pppo_megatron.cluster.plan.shapes import Shape
from pppo_megatron.config import Config
from pppo_megatron.errors import InputError
from pppo_megatron.model.layout import check_layout, stage_layers
from pppo_megatron.rollout.sglang.plan import assign_gpus

GIB, NODE_GPUS = 2**30, 8
GPU_BYTES = 79 * GIB  # what CUDA sees of an 80 GB H100
RESERVE = 6 * GIB  # for CUDA contexts, NCCL's buffers, a sleeping server and fragmentation
ENGINE_SHARE = {"embedded": 0.8, "sglang": 0.85}  # of a GPU, for weights and KV


@dataclass(frozen=True)
class Footprint:
    """The figures hold for a layout that passes `check`."""

    config: Config
    shape: Shape

    @property
    def ranks(self) -> int:
        """Where `parallel.data` is left open, the fewest that the layout allows."""
        return self.config.parallel.ranks()

    @property
    def engine_width(self) -> int:
        return self.config.rollout.sglang.tensor_parallel if self.config.rollout.engine == "sglang" else 1

    @property
    def engines(self) -> int:
        settings = self.config.rollout.sglang
        if self.config.rollout.engine == "embedded":
            return self.ranks
        if settings.urls:
            return len(settings.urls)
        on_a_node = assign_gpus(settings, NODE_GPUS, 0 if settings.nodes else min(self.ranks, NODE_GPUS))
        return len(on_a_node) * (settings.nodes or -(-self.ranks // NODE_GPUS))

    @property
    def gpus(self) -> int:
        return self.ranks + (0 if self.config.rollout.colocated else self.engines * self.engine_width)

    @property
    def item(self) -> int:
        return 2 if self.config.model.dtype == "bfloat16" else 4

    @property
    def engine_weights(self) -> float:
        return self.shape.total * self.item / self.engine_width

    @property
    def kv_token(self) -> float:
        """One token's bytes on one GPU. With more GPUs than KV heads, each head is held several times."""
        hf = self.shape.hf
        return (
            2
            * hf.num_hidden_layers
            * max(1, hf.num_key_value_heads / self.engine_width)
            * hf.head_dim
            * self.item
        )

    @property
    def kv_bytes(self) -> float:
        rollout = self.config.rollout
        if rollout.engine == "embedded" and rollout.embedded.kv_gib:
            return rollout.embedded.kv_gib * GIB
        return max(0, ENGINE_SHARE[rollout.engine] * GPU_BYTES - self.engine_weights)

    @property
    def trained_shares(self) -> tuple[float, float]:
        """Of each output, at the first step and at most."""
        algorithm = self.config.algorithm
        return (algorithm.prefix.start, algorithm.prefix.end) if algorithm.name == "pppo" else (1, 1)

    def trainer(self) -> dict[str, float]:
        """Of the stage that needs most. The first holds most activations; the last holds the head."""
        stages = {0, self.config.parallel.pipeline - 1}
        return max(map(self._stage, stages), key=lambda parts: sum(parts.values()))

    def peaks(self) -> dict[str, float]:
        rollout, parts = self.config.rollout, self.trainer()
        peaks = {
            "training": sum(parts.values()),
            "weight sync": parts["weights"] + parts["optimizer"] + self.engine_weights * rollout.colocated,
            "sampling": self.engine_weights + self.kv_bytes,
        }
        return {phase: size + RESERVE for phase, size in peaks.items()}

    def check(self) -> None:
        config, hf, width = self.config, self.shape.hf, self.engine_width
        check_layout(config.parallel, hf, self.ranks)
        if self.ranks > NODE_GPUS and self.ranks % NODE_GPUS:
            raise InputError(f"{self.ranks} ranks do not fill whole nodes of {NODE_GPUS} GPUs")
        kv_heads = hf.num_key_value_heads
        if hf.num_attention_heads % width or (kv_heads % width and width % kv_heads):
            raise InputError(f"rollout.sglang.tensor_parallel={width} does not divide the model's heads")
        for phase, size in self.peaks().items():
            if size > GPU_BYTES:
                raise InputError(
                    f"{phase} needs an estimated {size / GIB:.0f} GiB a GPU, and an H100 has {GPU_BYTES // GIB}"
                )
        if self.engines and self.kv_bytes < self.kv_token * self._longest(1):
            raise InputError(
                "beside its weights, the engine has no room for the KV of one full-length sequence"
            )

    def _longest(self, share: float) -> float:
        tokens = self.config.data.max_prompt_tokens + share * self.config.rollout.max_response_tokens
        return min(tokens, self.shape.hf.max_position_embeddings)

    def _stage(self, stage: int) -> dict[str, float]:
        model, parallel, shape, hf = self.config.model, self.config.parallel, self.shape, self.shape.hf
        layers = stage_layers(hf.num_hidden_layers, parallel.pipeline)[stage]
        tables = 2 if parallel.pipeline == 1 and not hf.tie_word_embeddings else 1
        shared, experts = layers * shape.layer + tables * shape.table, layers * shape.experts
        held = shared / parallel.tensor + experts / parallel.expert

        # What one layer keeps of a token: its inputs and their norms, Q, K and V before and after RoPE, the MLP's.
        kept = 4 * hf.hidden_size + (3 * hf.num_attention_heads + 4 * hf.num_key_value_heads) * hf.head_dim
        if shape.experts:
            kept += hf.num_experts_per_tok * (2 * hf.hidden_size + 3 * hf.moe_intermediate_size)
        else:
            kept += 3 * hf.intermediate_size
        in_flight = layers * (parallel.pipeline - stage)
        kept = in_flight * hf.hidden_size + kept if model.recompute else in_flight * kept
        tokens = max(model.micro_batch_tokens, self._longest(self.trained_shares[1]))
        head = 10 * min(model.head_chunk_tokens, tokens) * hf.vocab_size + self.item * shape.table
        return {
            "weights": held * self.item,
            "gradients": held * 4,
            # Two moments and, below float32, a master copy. The ranks of a stage share them evenly.
            "optimizer": (shared + experts) * (8 if self.item == 4 else 12) * parallel.pipeline / self.ranks,
            "activations": (tokens * kept * self.item + head) / parallel.tensor,
        }
