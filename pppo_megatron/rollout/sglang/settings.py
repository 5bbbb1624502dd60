"""Settings of the SGLang fleet, mounted at `rollout.sglang`."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from pppo_megatron.section import Section


class SglangSettings(Section):
    placement: Literal["colocated", "disaggregated"] = "colocated"
    """Colocated servers take turns with the trainer on its GPUs. Disaggregated ones have their own."""
    servers: int | None = Field(default=None, ge=1)
    """Servers on each node that runs any. By default, as many as its GPUs hold; one without a GPU."""
    tensor_parallel: int = Field(default=1, ge=1)
    """GPUs for each server."""
    nodes: int = Field(default=0, ge=0)
    """Disaggregated: how many other nodes run `python -m pppo_megatron.rollout.sglang.node`.
    With 0, the servers take the GPUs that the trainer leaves free on its own nodes."""
    urls: tuple[Annotated[str, Field(pattern=r"^https?://[^/@\s]+$")], ...] = ()
    """Disaggregated: attach to these running servers (`http://host:port`) and start none."""
    sync: Literal["auto", "shared", "broadcast", "disk"] = "auto"
    """How weights travel. `auto` is `shared` when colocated and `broadcast` when disaggregated."""
    bucket_megabytes: float = Field(default=512, gt=0)
    """Weights travel in buckets of about this size."""
    requests_per_server: int = Field(default=512, ge=1)
    """How many requests a server holds at once. The rest wait for whichever server has room first."""
    shared_reads: bool | None = None
    """Read a prefix's KV once for all its continuations. Left out, it is on for GPUs and off for CPUs."""
    python: Path | None = None
    """The Python that has SGLang. By default this one or, on a CPU, the checkout's `.venv-sglang`."""
    flags: tuple[str, ...] = ()
    """More arguments for every server, such as `["--mem-fraction-static", "0.8"]`."""
    start_seconds: float = Field(default=1200, gt=0)
    """How long a server may take to start, or to read or hash the whole model."""
    hang_seconds: float = Field(default=300, gt=0)
    """A server that has work and shows no life for this long is replaced."""
    retries: int = Field(default=3, ge=0)
    """How many times a request may be sent again before the run stops."""

    @property
    def colocated(self) -> bool:
        return self.placement == "colocated"

    @property
    def route(self) -> str:
        """`sync`, with `auto` decided."""
        if self.sync != "auto":
            return self.sync
        return "shared" if self.colocated else "broadcast"

    @model_validator(mode="after")
    def _fits_the_placement(self) -> Self:
        if self.colocated and (self.urls or self.nodes):
            raise ValueError("`urls` and `nodes` need rollout.sglang.placement=disaggregated")
        if self.urls and self.nodes:
            raise ValueError("give `urls` or `nodes`, not both")
        if self.urls and self.shared_reads:
            raise ValueError(
                "for shared reads, start the servers at `urls` with --decode-attention-backend=pppo"
            )
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("`urls` names a server twice")
        if any(re.match(r"--(admin-)?api-k", flag) for flag in self.flags):
            raise ValueError("`flags` are saved with the run, so they take no key; each run makes its own")
        if any(flag.startswith("--spec") for flag in self.flags):
            raise ValueError(
                "`flags` take no --speculative-* option, as SGLang's own speculation ignores seeds and may not "
                "sample from the model's distribution; use rollout.drafts"
            )
        if any(flag.startswith("--kv-cache-d") for flag in self.flags):
            raise ValueError("`flags` take no --kv-cache-dtype, which has no scales; use rollout.kv_dtype")
        if self.sync == "shared" and not self.colocated:
            raise ValueError("sync=shared needs colocated servers; use broadcast or disk")
        if self.sync == "broadcast" and self.colocated:
            raise ValueError("NCCL cannot broadcast between two ranks on one GPU; use sync=shared or disk")
        return self
