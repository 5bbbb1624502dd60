"""Settings of the SGLang fleet, mounted at `rollout.sglang`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from pppo_megatron.section import Section


class SglangSettings(Section):
    placement: Literal["colocated", "disaggregated"] = "colocated"
    """Colocated servers take turns with the trainer on its GPUs. Disaggregated ones have GPUs of their own."""
    servers: int | None = Field(None, ge=1)
    """Servers on each node that runs any. By default, as many as its GPUs hold; one without a GPU."""
    tensor_parallel: int = Field(1, ge=1)
    """GPUs for each server."""
    nodes: int = Field(0, ge=0)
    """Disaggregated: how many other nodes run `python -m pppo_megatron.rollout.sglang.node`.
    With 0, the servers take the GPUs that the trainer leaves free on its own nodes."""
    urls: tuple[str, ...] = ()
    """Disaggregated: attach to these running servers and start none."""
    sync: Literal["auto", "shared", "broadcast", "disk"] = "auto"
    """How weights travel. `auto` is `shared` when colocated and `broadcast` when disaggregated."""
    bucket_megabytes: float = Field(512, gt=0)
    """Weights travel in buckets of about this size."""
    python: Path | None = None
    """The Python that has SGLang. By default the checkout's `.venv-sglang` if it exists, or else this one."""
    flags: tuple[str, ...] = ()
    """More arguments for every server, such as `["--mem-fraction-static", "0.8"]`."""
    start_seconds: float = Field(1200, gt=0)
    """How long a server may take to start, or to answer a control call."""
    hang_seconds: float = Field(120, gt=0)
    """A server that has work and makes no progress for this long is replaced."""
    restarts: int = Field(3, ge=0)
    """How many times a server may fail within one step before the run stops."""

    @model_validator(mode="after")
    def _fits_the_placement(self) -> Self:
        colocated = self.placement == "colocated"
        if colocated and (self.urls or self.nodes):
            raise ValueError("`urls` and `nodes` need rollout.sglang.placement=disaggregated")
        if self.urls and self.nodes:
            raise ValueError("give `urls` or `nodes`, not both")
        if self.sync == "shared" and not colocated:
            raise ValueError("sync=shared needs colocated servers; use broadcast or disk")
        if self.sync == "broadcast" and colocated:
            raise ValueError("NCCL cannot broadcast between two ranks on one GPU; use sync=shared or disk")
        return self
