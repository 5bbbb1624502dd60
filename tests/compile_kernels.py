"""Compiles our Triton kernels for an H100, as their own launches would, and prints what each takes. Needs no GPU."""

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

from pppo_megatron.kernels import logit_rows, shared_attention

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
    print(json.dumps({"kernel": kernel.__name__, "dtype": str(arguments[0].dtype)} | figures))


triton.JITFunction.run = compile_only
reads = shared_attention.plan_reads(torch.zeros((64, 11000), dtype=torch.int32), torch.ones(64))
for heads, size, dtype in [*((h, 128, torch.bfloat16) for h in (16, 32, 64, 128)), (24, 16, torch.float32)]:
    pool = torch.zeros((1, 8, size), dtype=dtype)
    shared_attention.shared_attention(torch.zeros((64, heads, size), dtype=dtype), pool, pool, 1.0, reads)
logits = torch.zeros((2, 151936), dtype=torch.bfloat16)
logit_rows.into_gradient(logits, 1.0, logit_rows.log_sum_exp(logits, 1.0), torch.arange(2), torch.zeros(2))
