"""The entry point through which SGLang finds our attention back ends and our drafts.

Every SGLang process in this environment loads it, so it only adds choices: a server that asks for none of them
is unchanged. SGLang is imported inside the functions, as the trainer reads these names without having it.
"""

import os
from functools import partial
from typing import Any

SHARED_BACKEND = "pppo"
UNSHARED_BACKEND = "pppo_unshared"
"""The same attention with each row reading for itself, for drafts or FP8 KV without shared reads."""
BACKENDS = (SHARED_BACKEND, UNSHARED_BACKEND)
ALGORITHM = "PPPO"


def register() -> None:
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.server_args import add_attention_backend_choices

    add_attention_backend_choices(list(BACKENDS))
    for name in BACKENDS:
        register_attention_backend(name)(partial(_create_backend, share=name == SHARED_BACKEND))
    _register_drafts()
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        _allow_fp8_on_a_cpu()
        _allow_routes_on_a_cpu()


def _create_backend(runner: Any, share: bool) -> Any:
    from pppo_megatron.rollout.sglang.backend import SharedReadsBackend

    return SharedReadsBackend(runner, share)


def _register_drafts() -> None:
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
    from sglang.srt.speculative.spec_registry import CustomSpecAlgo

    class Drafts(CustomSpecAlgo):
        def is_ngram(self) -> bool:
            """The scheduler and the CUDA graphs treat these drafts as they do SGLang's own n-gram drafts."""
            return True

        def has_draft_kv(self) -> bool:
            return False

        def handle_server_args(self, server_args: Any) -> None:
            """The drafts are one chain, which our decode back end checks."""
            if (server_args.speculative_num_draft_tokens or 0) < 2:
                raise ValueError("set --speculative-num-draft-tokens to the number of drafts plus one")
            server_args.speculative_num_steps = server_args.speculative_num_draft_tokens - 1
            server_args.speculative_eagle_topk = 1
            server_args.speculative_attention_mode = "decode"
            server_args.enable_mixed_chunk = False

    @SpeculativeAlgorithm.register(ALGORITHM, supports_overlap=True, spec_class=Drafts)
    def worker_class(server_args: Any) -> type:
        from pppo_megatron.rollout.sglang.drafting import DraftingWorker

        return DraftingWorker


def _allow_fp8_on_a_cpu() -> None:
    """On a CPU, SGLang offers FP8 KV only to its AMX kernels. Our back end reads the pool that a GPU would have."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def configure(original: Any, configurator: Any, **arguments: Any) -> Any:
        from sglang.srt.platforms import current_platform
        from sglang.srt.runtime_context import attention_backends

        if attention_backends()[0] not in BACKENDS:
            return original(configurator, **arguments)
        current_platform.is_cpu = lambda: False
        try:
            return original(configurator, **arguments)
        finally:
            del current_platform.is_cpu  # which uncovers its class's own method

    target = "sglang.srt.mem_cache.kv_cache_configurator.KVCacheConfigurator.configure"
    HookRegistry.register(target, configure, HookType.AROUND)


def _allow_routes_on_a_cpu() -> None:
    """SGLang pins its record of routed experts through CUDA, even where there is none."""
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def leave_unpinned(original: Any, *arguments: Any) -> None:
        pass

    target = "sglang.srt.mem_cache.pool_host.common._cuda_host_register"
    HookRegistry.register(target, leave_unpinned, HookType.AROUND)
