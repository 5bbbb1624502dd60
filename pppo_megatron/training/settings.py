"""Settings under `optimizer`, `checkpoint` and `logging`."""

import math
from typing import Annotated, Literal

from pydantic import Field

from pppo_megatron.section import Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Section):
    lr: float = Field(default=1e-6, ge=0)
    """AdamW's learning rate, after the warm-up and before any decay."""
    warmup_steps: int = Field(default=0, ge=0)
    """The rate rises in a straight line, and reaches `lr` at this step."""
    decay: Literal["constant", "cosine", "linear"] = "constant"
    """How the rate falls after the warm-up. It would reach `min_lr` one step after the last."""
    min_lr: float = Field(default=0, ge=0)
    """Where the decay ends."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: float = Field(default=1e-8, gt=0)
    """AdamW's ε."""
    weight_decay: float = Field(default=0.01, ge=0)
    """AdamW's decay, on every parameter."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """A gradient with a larger norm is scaled down to this."""
    max_nonfinite_steps: int = Field(default=3, ge=1)
    """The run stops when this many steps since its last update have had no finite gradient."""
    max_idle_steps: int = Field(default=20, ge=1)
    """The run stops when this many steps in a row have made no update."""

    def rate(self, step: int, steps: int) -> float:
        """The learning rate of `step`, which counts from 1 to `steps`."""
        if step <= self.warmup_steps:
            return self.lr * step / self.warmup_steps
        if self.decay == "constant":
            return self.lr
        elapsed = (step - 1 - self.warmup_steps) / (steps - self.warmup_steps)
        remaining = 1 - elapsed if self.decay == "linear" else (1 + math.cos(math.pi * elapsed)) / 2
        lowest = min(self.min_lr, self.lr)
        return lowest + remaining * (self.lr - lowest)


class CheckpointSettings(Section):
    every: int = Field(default=10, ge=1)
    """Steps between checkpoints. The last step and each best validation are saved too."""
    keep: int = Field(default=2, ge=1)
    """How many of the latest stay, besides the best."""
    keep_every: int | None = Field(default=None, ge=1)
    """Save each step that is a multiple of this, and keep it for good."""

    def is_permanent(self, step: int) -> bool:
        return self.keep_every is not None and step % self.keep_every == 0


class LoggingSettings(Section):
    tensorboard: bool = True
    """Write TensorBoard events into the run's folder."""
    rollout_tokens: int | None = Field(default=400_000, ge=0)
    """The most token ids that are kept of a step's samples, and of a validation's: about 2.5 MB. `null` keeps all."""
    wandb_project: str | None = None
    """Log to this Weights & Biases project too. Needs the `wandb` extra."""
