"""Transformer Engine's real Python and Triton code on a CPU, with plain torch in place of its compiled kernels.

    python te_on_cpu.py UNPACKED_WHEEL MODULE FUNCTION [ARGUMENT ...]

calls `FUNCTION(world, *ARGUMENTS)`. It needs a process of its own, as Megatron looks for the library on import.
This checks names, signatures, shapes and who adds which gradient. It says nothing about the CUDA kernels.
"""

import enum
import importlib
import importlib.util
import os
import sys
import types
from unittest.mock import MagicMock

os.environ |= {"TRITON_INTERPRET": "1", "NVTE_PROJECT_BUILDING": "1", "NVTE_TORCH_COMPILE": "0"}
os.environ |= {"CUDA_VISIBLE_DEVICES": "", "NVTE_MASKED_SOFTMAX_FUSION": "0"}

import torch

TYPES = "Byte Int32 Float32 Float16 BFloat16 Float8E4M3 Float8E5M2 Float8E8M0 Float4E2M1 Float8UE5M3"
DType = enum.IntEnum("DType", [f"k{name}" for name in TYPES.split()])
TORCH_TYPES = {DType.kFloat32: torch.float32, DType.kBFloat16: torch.bfloat16}


def generic_gemm(a, transa, b, transb, out, quantizer, dtype, *rest, **_):
    """cuBLAS's column-major convention: the result is op(b) @ op(a)."""
    left = b.flatten(0, -2).T if transb else b
    product = left.float() @ (a.T if transa else a.flatten(0, -2)).float()
    bias, is_backward, accumulate = rest[0], rest[4], rest[7]
    bias_gradient = None
    if bias is not None and is_backward:
        bias_gradient = b.flatten(0, -2).float().sum(0).to(bias.dtype)
    elif bias is not None:
        product += bias
    if out is None:
        return product.to(TORCH_TYPES.get(dtype, b.dtype)), bias_gradient, None, None
    return out.copy_(product + out if accumulate else product), bias_gradient, None, None


def te_general_grouped_gemm(a, transa, b, transb, out, dtype, splits, bias, bias_type, single, *rest):
    for matrices in zip(a, b, out[0].split(splits) if single else out, strict=True):
        generic_gemm(matrices[0], transa, matrices[1], transb, matrices[2], None, dtype, *[None] * 7, rest[4])
    return bias


def rmsnorm_fwd(x, weight, eps, *_):
    scale = (x.float().square().mean(-1) + eps).rsqrt()
    return (x * scale[..., None] * weight).to(x.dtype), None, scale


def rmsnorm_bwd(gradient, x, scale, weight, *_):
    normed, inner = x * scale[..., None], gradient.view_as(x).float() * weight
    below = scale[..., None] * (inner - normed * (inner * normed).mean(-1, keepdim=True))
    return below.to(x.dtype), (gradient.view_as(x) * normed).flatten(0, -2).sum(0).to(weight.dtype)


def fused_rope_forward(t, angles, starts, layout, interleaved, boundaries, *_):
    angles = torch.cat([angles[:length, 0] for length in boundaries.diff()])
    first, second = t.chunk(2, -1)
    return (t * angles.cos() + torch.cat([-second, first], -1) * angles.sin()).to(t.dtype)


def fused_rope_backward(gradient, angles, *rest):
    return fused_rope_forward(gradient, -angles, *rest)


def get_fused_attn_backend(_):
    """None, so that the library takes its own unfused attention."""
    return sys.modules["transformer_engine_torch"].NVTE_Fused_Attn_Backend.NVTE_No_Backend, "no GPU"


def convert_thd_to_bshd(packed, boundaries, count, longest):
    padded = packed.new_zeros(count, longest, *packed.shape[1:])
    padded[torch.arange(longest) < boundaries.diff()[:, None]] = packed
    return padded


def convert_bshd_to_thd(padded, boundaries, tokens):
    return padded[torch.arange(padded.shape[1]) < boundaries.diff()[:, None]]


def multi_tensor_adam(chunk, flag, tensors, lr, beta1, beta2, eps, step, decoupled, correct, decay):
    assert isinstance(step, int) and decoupled and correct
    for gradient, weight, mean, square in zip(*tensors, strict=True):
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square(), 1 - beta2)
        weight -= lr * (
            mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + eps) + decay * weight
        )


def multi_tensor_l2norm(chunk, flag, tensors, each):
    return torch.cat([t.flatten() for t in tensors[0]]).norm()[None], None


def multi_tensor_scale_tensor(chunk, flag, tensors, scale):
    for source, target in zip(*tensors, strict=True):
        target.copy_(source * scale)


class Unknown(type):
    """The rest of the extension: its names exist, and calling one fails."""

    def __getattr__(cls, name):
        if name == "__members__":
            return [member for member in vars(cls) if member[0] != "_"]
        if name.startswith("_"):
            raise AttributeError(name)
        setattr(cls, name, len(vars(cls)))
        return getattr(cls, name)

    def __call__(cls, *_, **__):
        raise NotImplementedError(f"no stand-in for {cls.__name__}")


def install(wheel):
    extension = sys.modules["transformer_engine_torch"] = types.ModuleType("transformer_engine_torch")
    kernels = [DType, generic_gemm, te_general_grouped_gemm, rmsnorm_fwd, rmsnorm_bwd]
    kernels += [fused_rope_forward, fused_rope_backward, convert_thd_to_bshd, convert_bshd_to_thd]
    kernels += [get_fused_attn_backend, multi_tensor_adam, multi_tensor_l2norm, multi_tensor_scale_tensor]
    vars(extension).update({kernel.__name__: kernel for kernel in kernels}, __file__=__file__)
    vars(extension).update(get_cudnn_version=lambda: 91800, get_num_cublas_streams=lambda: 1)
    extension.__all__ = [name for name in vars(extension) if name[0] != "_"] + [
        "layernorm_fwd",
        "layernorm_bwd",
    ]
    extension.__getattr__ = lambda name: vars(extension).setdefault(name, Unknown(name, (), {}))
    extension.__path__ = []
    sys.modules["fused_weight_gradient_mlp_cuda"] = types.ModuleType("apex")  # Megatron only looks for it
    h100 = types.SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    torch.cuda.get_device_properties = lambda *_: h100
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor

    sys.path.insert(0, wheel)
    spec = importlib.util.find_spec("transformer_engine")
    package = sys.modules["transformer_engine"] = importlib.util.module_from_spec(spec)
    importlib.import_module("transformer_engine.common").load_framework_extension = lambda _: None
    sys.modules["einops"] = sys.modules["transformer_engine.pytorch.onnx_extensions"] = MagicMock()
    spec.loader.exec_module(package)
    importlib.import_module("transformer_engine.pytorch")
    del sys.modules["einops"]
    for kernel in vars(sys.modules["transformer_engine.common.triton.permutation"]).values():
        if type(kernel).__name__ == "Autotuner":  # choosing among several would time them on a GPU
            kernel.configs = kernel.configs[:1]

    # The library refuses tensors that are not on a GPU, so it is told that all are. Nothing else is.
    torch.Tensor.is_cuda = property(lambda _: sys._getframe(1).f_code.co_filename.startswith(wheel))

    class Cuda:
        def __getattr__(self, name):
            return {"is_available": lambda: True, "current_device": lambda: 0}.get(name) or getattr(
                torch.cuda, name
            )

    class Torch:
        cuda = Cuda()

        def __getattr__(self, name):
            if name in ("empty", "zeros", "full"):  # a backward pass runs outside `megatron_device`
                return lambda *sizes, **options: getattr(torch, name)(*sizes, **options | {"device": "cpu"})
            return getattr(torch, name)

    for name in ("module.base", "utils", "triton.permutation"):  # these ask for a GPU
        sys.modules[f"transformer_engine.pytorch.{name}"].torch = Torch()

    from pppo_megatron.model.cpu import megatron_device

    # A recomputed forward pass runs inside the backward one, and the attention's masks ask for a GPU.
    attention = sys.modules["transformer_engine.pytorch.attention.dot_product_attention.backends"]
    unfused = attention.UnfusedDotProductAttention
    unfused.forward = megatron_device()(unfused.forward)


if __name__ == "__main__":
    install(sys.argv[1])
    from pppo_megatron.world import joined_world

    with joined_world() as world:
        getattr(importlib.import_module(sys.argv[2]), sys.argv[3])(world, *sys.argv[4:])
