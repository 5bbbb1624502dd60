"""The entry point through which SGLang finds the attention back end `pppo`. Every SGLang process loads it."""

from typing import Any

NAME = "pppo"


def register() -> None:
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.server_args import add_attention_backend_choices

    add_attention_backend_choices([NAME])

    @register_attention_backend(NAME)
    def create(runner: Any) -> Any:
        from pppo_megatron.rollout.sglang.backend import SharedReadsBackend

        return SharedReadsBackend(runner)
