"""Settings under `model` and `parallel`."""

import math
from typing import Literal

from pydantic import Field

from pppo_megatron.section import Section


class ModelSettings(Section):
    path: str = Field(min_length=1)
    """A Hub id, a Hugging Face folder or a Megatron checkpoint, of a Qwen3, Qwen2.5, Qwen2 or Llama model."""
    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    """For computing and for the exported model. The optimizer's master weights are always float32."""
    recompute: bool = False
    """Compute each layer's activations again in the backward pass, which saves most of their memory."""
    micro_batch_tokens: int = Field(default=8192, ge=1)
    """Sequences are packed into micro-batches of at most this many tokens. A longer one goes alone."""
    head_chunk_tokens: int = Field(default=1024, ge=1)
    """Tokens whose logits exist at one time."""
    transformer_engine: bool = True
    """Use Transformer Engine's layers and cross-entropy kernel where it is installed. Never in float32."""
    fp8: bool = False
    """Multiply in FP8 inside the trainer's layers. Needs Transformer Engine. The weights stay in bfloat16."""


class ParallelSettings(Section):
    tensor: int = Field(default=1, ge=1)
    """Ranks that split each layer. Above 1, sequence parallelism is on too."""
    pipeline: int = Field(default=1, ge=1)
    """Stages that split the layers. Where they do not divide evenly, the last stages get one fewer."""
    data: int | None = Field(default=None, ge=1)
    """Copies of the model. By default, as many as the ranks or GPUs allow."""
    expert: int = Field(default=1, ge=1)
    """Ranks that split an MoE model's experts, out of each stage's tensor × data ranks."""

    def copies(self, gpus: int) -> int:
        """`data` or, where it is left open, as many as fit on `gpus` and at least as many as the experts need."""
        return self.data or max(gpus // (self.tensor * self.pipeline), math.ceil(self.expert / self.tensor))

    def ranks(self, gpus: int = 0) -> int:
        """The ranks of a run on a machine with `gpus` GPUs. With 0, the fewest that the layout allows."""
        return self.tensor * self.pipeline * self.copies(gpus)
