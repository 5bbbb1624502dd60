"""Compiles our Triton kernels for an H100, as their own launches would, and prints what each takes. Needs no GPU."""

import itertools
import json
import os
import re
import subprocess
import tempfile

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from pppo_megatron.kernels import layer_steps, logit_rows, shared_attention
from pppo_megatron.kernels.fp8_kv import FP8

H100 = GPUTarget("cuda", 90, 32)


def compile_only(kernel, *arguments, grid, warmup, **settings):
    backend = make_backend(H100)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, *source = kernel._pack_args(backend, settings, *bind(*arguments, **settings))
    compiled = triton.compile(ASTSource(kernel, *source), H100, options.__dict__)
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    figures = {name.lower(): int(value) for name, value in re.findall(r"(REG|STACK):(\d+)", usage)}
    figures |= {"shared": compiled.metadata.shared, "tensor_cores": "mma" in compiled.asm["ptx"]}
    figures["wide_loads"] = bool(re.search(r"cp\.async\.cg|ld\.global\S*\.v4", compiled.asm["ptx"]))
    figures |= {name: settings[name] for name in ("SHARED", "VECTORS") if name in settings}
    print(json.dumps({"kernel": kernel.__name__, "dtype": str(arguments[0].dtype)} | figures))


triton.JITFunction.run = compile_only


def compile_attention(heads_per_kv, queries, dtype, kv_dtype, size=128):
    table = torch.zeros((64, 11000), dtype=torch.int32)
    reads = shared_attention.plan_reads(table, torch.ones(64), True, queries, heads_per_kv)
    query = torch.zeros((64 * queries, 8 * heads_per_kv, size), dtype=dtype)
    pool = torch.zeros((1, 8, size), dtype=kv_dtype)
    scales = torch.ones(2) if kv_dtype == FP8 else None
    shared_attention.shared_attention(query, pool, pool, 1.0, reads, scales)


# Qwen3 has 2 query heads a KV head at 0.6B and 1.7B, 4 at 4B and 8B, 5 at 14B, 8 at 32B and 30B-A3B, 16 at 235B.
for heads_per_kv, queries, kv_dtype in itertools.product((2, 4, 5, 8, 16), (1, 4), (torch.bfloat16, FP8)):
    compile_attention(heads_per_kv, queries, torch.bfloat16, kv_dtype)
compile_attention(16, 16, torch.bfloat16, torch.bfloat16)
compile_attention(8, 4, torch.float32, torch.float32)
logits = torch.zeros((2, 151936), dtype=torch.bfloat16)
logit_rows.into_gradient(logits, 1.0, logit_rows.log_sum_exp(logits, 1.0), torch.arange(2), torch.zeros(2))
logit_rows.log_sum_exp(logits.view(-1, 128), 1.0)

hidden = torch.zeros((2, 2560), dtype=torch.bfloat16)
layer_steps.add_and_norm(hidden, hidden, torch.nn.RMSNorm(2560, 1e-6, dtype=torch.bfloat16))
layer_steps.swiglu(hidden.new_zeros((2, 2 * 9728)))
angles = hidden.new_zeros((2, 128))
for norm in (None, torch.nn.RMSNorm(128, 1e-6, dtype=torch.bfloat16)):
    layer_steps.split_and_rotate(hidden.new_zeros((2, 56 * 128)), 8, angles, angles, norm, norm)
