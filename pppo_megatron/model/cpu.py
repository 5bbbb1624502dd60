"""All that Megatron-Core needs to run on a CPU. It is in force only inside `megatron_device`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.models.common.embeddings import RotaryEmbedding
from megatron.core.tensor_parallel import random
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

from pppo_megatron.model import gloo


class _CudaMeansCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if kwargs and str(kwargs.get("device")).startswith("cuda"):
            kwargs = kwargs | {"device": "cpu"}
        result = func(*args, **kwargs or {})
        if func is torch.Tensor.type and isinstance(result, str):  # the optimizers compare type names
            return result.replace("torch.", "torch.cuda.")
        return result


def _splits_to_numpy(dispatcher: Any, point: str, tokens_per_expert: Any = None) -> Any:
    """Stands in for a copy to the host on a side stream."""
    for name in ("input_splits", "output_splits", "output_splits_tp"):
        if torch.is_tensor(splits := getattr(dispatcher, name)):
            setattr(dispatcher, name, splits.numpy())
    return tokens_per_expert


_STAND_INS: list[tuple[Any, str, Any]] = [
    (torch.cuda, "current_device", lambda: torch.device("cpu")),
    (torch.cuda, "current_stream", torch.cpu.current_stream),
    (torch.cuda, "synchronize", torch.cpu.synchronize),
    (torch.cuda, "is_current_stream_capturing", lambda: False),
    (torch.cuda, "get_rng_state", lambda *_, **__: torch.get_rng_state()),
    (random, "_get_cuda_rng_state", lambda *_, **__: torch.get_rng_state()),
    (random, "_set_cuda_rng_state", lambda state, *_, **__: torch.set_rng_state(state)),
    (RotaryEmbedding, "forward", lambda self, length, offset=0, **_: self.get_emb(length, offset)),
    (MoEAlltoAllTokenDispatcher, "cuda_dtoh_stream", "unused"),
    (MoEAlltoAllTokenDispatcher, "_maybe_dtoh_and_synchronize", _splits_to_numpy),
    (param_and_grad_buffer, "dist_reduce_scatter_func", gloo.reduce_scatter),
    (param_and_grad_buffer, "dist_all_gather_func", gloo.all_gather),
]


@contextmanager
def megatron_device() -> Iterator[None]:
    """Wraps every call into Megatron, and nothing else: it slows each torch call. With a GPU it does nothing."""
    if torch.cuda.is_available():
        yield
        return
    originals = [(owner, name, getattr(owner, name)) for owner, name, _ in _STAND_INS]
    for stand_in in _STAND_INS:
        setattr(*stand_in)
    try:
        # Megatron compiles small element-wise functions, which on a CPU takes a C++ compiler and minutes.
        with torch.compiler.set_stance("force_eager"), _CudaMeansCpu():
            yield
    finally:
        for original in originals:
            setattr(*original)
