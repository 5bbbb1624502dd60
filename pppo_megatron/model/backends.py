"""Which of NVIDIA's optional libraries a model runs on."""

import logging
from functools import cache

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.tensor_parallel import layers
from megatron.core.utils import is_te_min_version

from pppo_megatron.errors import InputError
from pppo_megatron.kernels.fused_head import RowKernel, torch_rows, transformer_engine_rows, triton_rows
from pppo_megatron.model import te_guard
from pppo_megatron.model.settings import ModelSettings

log = logging.getLogger(__name__)


def why_not_transformer_engine(settings: ModelSettings) -> str | None:
    """None if the model runs on Transformer Engine's layers."""
    if not settings.transformer_engine:
        return "model.transformer_engine is false"
    if error := te_guard.load_error():
        return f"Transformer Engine cannot be loaded ({error})"
    if not HAVE_TE:
        return "Transformer Engine is not installed"
    if settings.dtype == "float32":
        return "model.dtype is float32, which Transformer Engine would multiply in TF32"
    return None


def uses_transformer_engine(settings: ModelSettings) -> bool:
    """Raises `InputError` if the settings ask for FP8, which only it provides, and it cannot be used."""
    reason = why_not_transformer_engine(settings)
    if reason and settings.fp8:
        raise InputError(f"model.fp8 needs Transformer Engine, but {reason}")
    if settings.transformer_engine and te_guard.load_error():
        _warn_once(f"using Megatron's own layers, because {reason}")
    return reason is None


def uses_its_cross_entropy(settings: ModelSettings) -> bool:
    """From the release whose kernel is tested here. Older ones get ours."""
    return uses_transformer_engine(settings) and is_te_min_version("2.21.0.dev0")


def row_kernel(settings: ModelSettings) -> RowKernel:
    """What turns a chunk of logits into log-probs and their gradient."""
    if uses_its_cross_entropy(settings):
        return transformer_engine_rows
    return triton_rows if torch.cuda.is_available() else torch_rows


def uses_apex_fusion(settings: ModelSettings) -> bool:
    """Weight gradients are added to `main_grad` by their own matrix product."""
    return uses_transformer_engine(settings) and layers._grad_accum_fusion_available


@cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)
