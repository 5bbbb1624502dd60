"""From hidden states to both gradients of a loss on log-probs: our fused head against three others.

All get the mean log-prob as their loss, as Liger's takes no weight for each token, and add the weight's gradient
to a float32 buffer. A peer that is not installed is left out, and named. Without a GPU, TRITON_INTERPRET=1 lets
the Triton kernels run; their times then mean nothing.
"""

import importlib.util
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import measure
import torch
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
from torch import Tensor

from pppo_megatron.kernels.fused_head import FusedHead, accumulate, torch_rows, triton_rows
from pppo_megatron.model.build import start_parallel
from pppo_megatron.model.cpu import megatron_device
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.world import joined_world

TRITON = measure.GPU or os.environ.get("TRITON_INTERPRET") == "1"


def full_logits(cross_entropy: Callable, hidden: Tensor, weight: Any, targets: Tensor) -> Tensor:
    """With the weight's gradient added by its own product, as with apex's fusion."""
    logits = (hidden @ weight.T).requires_grad_()
    with megatron_device():
        (gradient,) = torch.autograd.grad(cross_entropy(logits[None], targets[None]).mean(), logits)
    accumulate(weight.main_grad, gradient.T, hidden)
    return gradient @ weight


def liger(hidden: Tensor, weight: Any, targets: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    gradients = torch.autograd.grad(liger_fused_linear_cross_entropy(*leaves, targets), leaves)
    weight.main_grad += gradients[1]
    return gradients[0]


def bare_products(hidden: Tensor, weight: Any, targets: Tensor) -> Tensor:
    logits = hidden @ weight.T
    accumulate(weight.main_grad, logits.T, hidden)
    return logits @ weight


def transformer_engine_kernel(wheel: Path | None) -> Callable | None:
    """From the installed library or, as the kernel is pure Triton, from its unpacked Python wheel."""
    if wheel:
        for package in ("", ".common", ".common.triton", ".pytorch", ".pytorch.triton"):
            name = f"transformer_engine{package}"
            module = sys.modules[name] = ModuleType(name)  # its own __init__ would load compiled code
            vars(module).update(__path__=[str(wheel.joinpath(*name.split(".")))])
        vars(sys.modules["transformer_engine"])["TE_DEVICE_TYPE"] = "cuda" if measure.GPU else "cpu"
        jit: Any = SimpleNamespace(no_torch_dynamo=lambda *_, **__: lambda function: function)
        sys.modules["transformer_engine.pytorch.jit"] = jit
    elif not importlib.util.find_spec("transformer_engine"):
        return None
    kernel = importlib.import_module("transformer_engine.pytorch.cross_entropy").parallel_cross_entropy
    return partial(kernel, overwrite_input=True)


def main() -> None:
    parser = measure.parser(__doc__, "4B", workload=False)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 8192])
    parser.add_argument("--chunk", type=int, default=ModelSettings(path="-").head_chunk_tokens)
    parser.add_argument("--te-wheel", type=Path, help="an unpacked wheel of transformer-engine")
    arguments = parser.parse_args()
    hf = measure.qwen3(arguments.size, arguments.shrink)
    ratios = []
    with joined_world() as world:
        start_parallel(ParallelSettings())
        head = FusedHead(
            torch.distributed.group.WORLD, 1, arguments.chunk, triton_rows if TRITON else torch_rows
        )
        kernel = transformer_engine_kernel(arguments.te_wheel) if TRITON else None
        systems: dict[str, Any] = {
            "ours": lambda h, w, t: head.train(h, w, t, lambda log_probs, _: -log_probs.sum() / len(t)),
            "Megatron": partial(full_logits, vocab_parallel_cross_entropy),
            "Transformer Engine": kernel and partial(full_logits, kernel),
            "Liger": measure.GPU and importlib.util.find_spec("liger_kernel") and liger,
            "three bare products": bare_products,
        }
        like: dict[str, Any] = {"device": world.device, "dtype": getattr(torch, measure.DTYPE)}
        weight: Any = 0.02 * torch.randn(hf.vocab_size, hf.hidden_size, **like)
        weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
        measure.header("tokens", "system", "ms", "over ours", "peak MiB above its inputs")
        for tokens in arguments.tokens:
            hidden = torch.randn(tokens, hf.hidden_size, **like)
            targets = torch.randint(hf.vocab_size, (tokens,), device=world.device)
            times = {}
            want = None
            for name, system in systems.items():
                if not system:
                    continue
                weight.main_grad.zero_()
                got = system(hidden, weight, targets), weight.main_grad.clone()
                want = want or got
                if system is not bare_products:  # which computes no loss
                    for pair in zip(got, want, strict=True):
                        measure.require_close(name, *pair)
                before = torch.cuda.memory_allocated()
                if measure.GPU:
                    torch.cuda.reset_peak_memory_stats()
                times[name], _ = measure.median_seconds(partial(system, hidden, weight, targets), 5)
                peak = (torch.cuda.max_memory_allocated() - before) >> 20 if measure.GPU else "-"
                measure.row(
                    tokens, name, f"{1000 * times[name]:.2f}", f"{times[name] / times['ours']:.2f}×", peak
                )
            peers = [
                seconds for name, seconds in times.items() if name not in ("ours", "three bare products")
            ]
            ratios.append(min(peers) / times["ours"])
    measure.verdict(min(ratios), left_out=[name for name, system in systems.items() if not system])


if __name__ == "__main__":
    main()
