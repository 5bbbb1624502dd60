"""Settings under `evaluation` and `probe`."""

from typing import Annotated

from pydantic import Field, field_validator

from pppo_megatron.evaluation.benchmarks import benchmark_name
from pppo_megatron.section import Section

Eta = Annotated[float, Field(gt=0, lt=1)]


class EvaluationSettings(Section):
    benchmarks: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    """Names, files or Hub ids. Training drops their questions. With DAPO-Math-17K: the paper's four maths sets."""
    every: int | None = Field(default=None, ge=1)
    """In training: steps between evaluations, which also come first and last. By default there are none."""
    samples: int = Field(default=32, ge=1)
    """Samples for each question: the k of avg@k."""
    questions: int | None = Field(default=None, ge=1)
    """Use only this many of each benchmark's questions, its first ones."""
    max_response_tokens: int = Field(default=32768, ge=1)
    """The cap, or less if the model's positions end sooner. In training, at most `rollout.max_response_tokens`."""
    short_cap: int = Field(default=10240, ge=1)
    """Accuracy is also given as if the samples had been cut off here. The paper's cap."""
    temperature: float = Field(default=0.6, gt=0)
    """Sampling temperature."""
    top_p: float = Field(default=0.95, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: int | None = Field(default=20, ge=1)
    """Sample from this many likeliest tokens; `null` for all."""
    batch_samples: int = Field(default=1024, ge=1)
    """Samples are drawn and saved about this many at a time. An interruption loses one batch."""

    @field_validator("benchmarks")
    @classmethod
    def _named_apart(cls, sources: tuple[str, ...]) -> tuple[str, ...]:
        names = [benchmark_name(source) for source in sources]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two of them would be filed as {twice[0]!r}; rename or remove one")
        return sources


class ProbeSettings(Section):
    eta: Eta = 0.15
    """Where outputs are cut for the lock-in, recovery and transfer probes."""
    sweep: tuple[Eta, ...] = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5)
    """More places to cut at, from which an η range is suggested. `[]` leaves the sweep out."""
    words: tuple[Annotated[str, Field(min_length=1)], ...] = ("wait", "however")
    """Each is put after the wrong outputs' prefixes, to see whether the model recovers. `[]` leaves that out."""
    outputs: int = Field(default=4, ge=1)
    """The most right outputs, and the most wrong ones, that are cut for each question."""
    continuations: int = Field(default=8, ge=1)
    """Samples from each prefix."""
    finisher: str | None = None
    """Another model. With it, the probe is the transfer of prefixes to that model, and nothing else."""
