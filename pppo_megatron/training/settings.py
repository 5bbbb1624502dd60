"""Settings under `optimizer`, `checkpoint` and `logging`."""

from typing import Annotated

from pydantic import Field

from pppo_megatron.section import Section

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Section):
    lr: float = Field(default=1e-6, ge=0)
    """AdamW's learning rate, which is constant."""
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    """AdamW's decay rates."""
    eps: float = Field(default=1e-8, gt=0)
    """AdamW's ε."""
    weight_decay: float = Field(default=0.01, ge=0)
    """AdamW's decay, on every parameter."""
    max_grad_norm: float = Field(default=1.0, gt=0)
    """A gradient with a larger norm is scaled down to this."""


class CheckpointSettings(Section):
    every: int = Field(default=10, ge=1)
    """Steps between checkpoints. The last step and each best validation are saved too."""
    keep: int = Field(default=2, ge=1)
    """How many of the latest stay, besides the best."""


class LoggingSettings(Section):
    tensorboard: bool = True
    """Write TensorBoard events into the run's folder."""
    wandb_project: str | None = None
    """Log to this Weights & Biases project too. Needs the `wandb` extra."""
