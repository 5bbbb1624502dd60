# SGLang's image with the trainer added. This recipe has not been built yet: see docs/gpu.md.
#
#   docker build -f launch/Dockerfile -t pppo .
#   enroot import -o pppo.sqsh dockerd://pppo
#
# The full image, as the -runtime one has no compiler. It brings CUDA 13, Python 3.12, torch and transformers.
FROM lmsysorg/sglang:v1.0.1

ARG MEGATRON_CORE=0.21.0
# The latest release whose compiled packages are published.
ARG TRANSFORMER_ENGINE=2.21.0
# NVIDIA's apex has no releases on PyPI, where that name is an unrelated package's. Leave it empty to do without.
ARG APEX_COMMIT=6424da3b4faa6c8f062da4a48c424fff3f02d42d
# Hopper.
ARG TORCH_CUDA_ARCH_LIST=9.0
ARG MAX_JOBS=8
ARG PIP_BREAK_SYSTEM_PACKAGES=1

# Packages in a mounted home folder would otherwise replace the image's.
ENV PYTHONNOUSERSITE=1

# SGLang's kernels are built for these exact versions, so nothing below may replace them.
RUN python3 -m pip list --format=freeze \
  | grep -iE '^(torch|triton|transformers|tokenizers|nvidia-(cublas|cudnn|nccl)(-cu13)?)==' > /opt/keep.txt
ENV PIP_CONSTRAINT=/opt/keep.txt

# Its PyTorch binding is compiled here, against the cuDNN and NCCL that torch loads.
RUN nvidia=$(python3 -c "import nvidia; print(list(nvidia.__path__)[0])") \
 && CPATH="$nvidia/cudnn/include:$nvidia/nccl/include" CUDNN_HOME="$nvidia/cudnn" \
    NVTE_FRAMEWORK=pytorch NVTE_PYTORCH_FORCE_BUILD=TRUE \
    python3 -m pip install --no-cache-dir --no-build-isolation \
      "transformer-engine[pytorch,core_cu13]==${TRANSFORMER_ENGINE}" "megatron-core==${MEGATRON_CORE}"

# Apex compiles only with the very CUDA release that torch was built with. The trainer also runs without it.
RUN if [ -n "$APEX_COMMIT" ] && nvcc --version | grep -q "release $(python3 -c 'import torch; print(torch.version.cuda)'),"; then \
      APEX_CPP_EXT=1 APEX_CUDA_EXT=1 python3 -m pip install --no-cache-dir --no-build-isolation \
        "apex @ git+https://github.com/NVIDIA/apex.git@${APEX_COMMIT}" \
      && touch /opt/has-apex; \
    else echo "building without apex"; fi

# Without the `launch` extra, which conflicts with SGLang. A launch brings its own copy of the code; this brings
# the dependencies and the entry points.
COPY pyproject.toml README.md LICENSE /opt/pppo/
COPY configs /opt/pppo/configs
COPY pppo_megatron /opt/pppo/pppo_megatron
RUN python3 -m pip install --no-cache-dir "/opt/pppo[wandb]"

# The build fails unless Transformer Engine loads, Megatron finds it, and cuDNN, cuBLAS and NCCL are each mapped from
# one folder. A build has no GPU driver, so the toolkit's stub stands in for it.
RUN mkdir /tmp/driver && ln -s /usr/local/cuda/lib64/stubs/libcuda.so /tmp/driver/libcuda.so.1 \
 && export LD_LIBRARY_PATH="/tmp/driver:$LD_LIBRARY_PATH" \
 && python3 -m pppo_megatron.cluster.doctor.libraries \
 && python3 -c "import pppo_megatron.loop, sglang; from pppo_megatron.model.backends import HAVE_TE; assert HAVE_TE" \
 && if [ -e /opt/has-apex ]; then python3 -c "import torch, amp_C, fused_weight_gradient_mlp_cuda"; fi \
 && rm -r /tmp/driver
