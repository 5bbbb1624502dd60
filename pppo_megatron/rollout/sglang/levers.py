"""A server's departures from stock decoding: which to use, the flags for them, and which a running server has."""

from dataclasses import dataclass
from typing import Any, Self

from pppo_megatron.errors import InputError
from pppo_megatron.rollout.engine import Decoding
from pppo_megatron.rollout.sglang import plugin
from pppo_megatron.rollout.sglang.settings import SglangSettings

GPU_DRAFTS = 3
"""A server's CUDA graphs fix the number. By `rollout.costs`, three gain nearly as much as any with long rows,
and lose less than more would while the rows are many and short."""


@dataclass(frozen=True)
class Levers:
    shared_reads: bool = False
    drafts: int = 0
    fp8: bool = False

    @classmethod
    def choose(cls, settings: SglangSettings, decoding: Decoding, cuda: bool) -> Self:
        """What was asked for. Left out, the exact levers are on for GPUs and off for CPUs, where they never pay."""
        automatic_drafts = GPU_DRAFTS if cuda else 0
        return cls(
            shared_reads=cuda if settings.shared_reads is None else settings.shared_reads,
            drafts=automatic_drafts if decoding.drafts is None else decoding.drafts,
            fp8=decoding.kv_dtype == "fp8",
        )

    @classmethod
    def of_server(cls, info: dict[str, Any]) -> Self:
        """From a running server's `/server_info`. Raises InputError for speculation that is not ours."""
        algorithm = info.get("speculative_algorithm")
        if algorithm not in (None, plugin.ALGORITHM):
            raise InputError(
                f"a server runs --speculative-algorithm={algorithm}, which ignores seeds and may not sample "
                f"from the model's distribution: start it with {plugin.ALGORITHM}, or with none"
            )
        backend = info.get("decode_attention_backend") or info.get("attention_backend")
        return cls(
            shared_reads=backend == plugin.SHARED_BACKEND,
            drafts=info["speculative_num_draft_tokens"] - 1 if algorithm else 0,
            fp8=info.get("kv_cache_dtype", "auto").startswith("fp8"),
        )

    @property
    def names(self) -> list[str]:
        in_use = {"shared reads": self.shared_reads, "drafts": self.drafts > 0, "FP8 KV": self.fp8}
        return [name for name, used in in_use.items() if used]

    @property
    def flags(self) -> list[str]:
        if not self.names:
            return []
        backend = plugin.SHARED_BACKEND if self.shared_reads else plugin.UNSHARED_BACKEND
        flags = [f"--decode-attention-backend={backend}"]
        if self.drafts:
            flags += [f"--speculative-algorithm={plugin.ALGORITHM}"]
            flags += [f"--speculative-num-draft-tokens={self.drafts + 1}"]
        if self.fp8:
            flags += ["--kv-cache-dtype=fp8_e4m3", f"--prefill-attention-backend={backend}"]
            flags += ["--page-size=1", "--disable-prefill-cuda-graph"]
        return flags


def check_attached(server: str, levers: Levers, decoding: Decoding) -> None:
    """A server at `urls` decodes as it was started, so the run's settings must not say otherwise."""
    if levers.fp8 and decoding.kv_dtype != "fp8":
        raise InputError(f"{server} keeps its KV in FP8, which is approximate: set rollout.kv_dtype=fp8")
    if decoding.kv_dtype == "fp8" and not levers.fp8:
        raise InputError(f"rollout.kv_dtype is fp8, but {server} was started without FP8 KV")
    if decoding.drafts and decoding.drafts != levers.drafts:
        raise InputError(
            f"rollout.drafts is {decoding.drafts}, but {server} was started with {levers.drafts}"
        )
