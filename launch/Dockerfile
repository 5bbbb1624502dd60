# SGLang's image with the trainer added. This recipe has not been built yet: see docs/clusters.md.
#
#   docker build -f launch/Dockerfile -t pppo .
#   enroot import -o pppo.sqsh dockerd://pppo
#
# The full image, as the -runtime one has no compiler. It brings CUDA 13, Python 3.12, torch and transformers.
FROM lmsysorg/sglang:v1.0.1

ARG MEGATRON_CORE=0.21.0
ARG TRANSFORMER_ENGINE=2.22.0
# NVIDIA's apex has no releases on PyPI, where that name is an unrelated package's.
ARG APEX_COMMIT=6424da3b4faa6c8f062da4a48c424fff3f02d42d
# Hopper.
ARG TORCH_CUDA_ARCH_LIST=9.0
ARG MAX_JOBS=8
ARG PIP_BREAK_SYSTEM_PACKAGES=1

# SGLang's kernels are built for these exact versions, so nothing below may replace them.
RUN python3 -m pip list --format=freeze | grep -iE '^(torch|triton|transformers|tokenizers|nvidia-nccl-cu13)==' > /opt/keep.txt
ENV PIP_CONSTRAINT=/opt/keep.txt

# Its PyTorch binding is compiled here, against the cuDNN and NCCL that torch loads.
RUN nvidia=$(python3 -c "import nvidia; print(list(nvidia.__path__)[0])") \
 && CPATH="$nvidia/cudnn/include:$nvidia/nccl/include" NVTE_FRAMEWORK=pytorch \
    python3 -m pip install --no-cache-dir --no-build-isolation \
      "transformer-engine[pytorch,core_cu13]==${TRANSFORMER_ENGINE}" "megatron-core==${MEGATRON_CORE}"

RUN APEX_CPP_EXT=1 APEX_CUDA_EXT=1 python3 -m pip install --no-cache-dir --no-build-isolation \
      "apex @ git+https://github.com/NVIDIA/apex.git@${APEX_COMMIT}"

# Without the `launch` extra, which conflicts with SGLang. A launch brings its own copy of the code; this brings
# the dependencies and the entry points.
COPY pyproject.toml README.md LICENSE /opt/pppo/
COPY configs /opt/pppo/configs
COPY pppo_megatron /opt/pppo/pppo_megatron
RUN python3 -m pip install --no-cache-dir "/opt/pppo[wandb]"

# A build has no GPU driver, so the toolkit's stub stands in for it.
RUN mkdir /tmp/driver && ln -s /usr/local/cuda/lib64/stubs/libcuda.so /tmp/driver/libcuda.so.1 \
 && LD_LIBRARY_PATH="/tmp/driver:$LD_LIBRARY_PATH" python3 -c "import torch, sglang, transformer_engine.pytorch, \
amp_C, fused_weight_gradient_mlp_cuda, megatron.core, pppo_megatron.loop" \
 && rm -r /tmp/driver
