"""Settings under `rollout` and `validation`."""

from typing import Annotated, Literal, Self

from pydantic import Field

from pppo_megatron.rollout.sglang.settings import SglangSettings
from pppo_megatron.section import Section


class EmbeddedSettings(Section):
    kv_gib: float | None = Field(default=None, gt=0)
    """Each rank's KV pool. By default 4 on a CPU; on a GPU, 80% of its memory less the weights."""
    max_rows: int = Field(default=512, ge=1)
    """The most samples decoded at once."""
    shared_reads: bool = True
    """On a GPU, read a prefix's KV once for all the samples that follow it. A CPU always does."""


class RolloutSettings(Section):
    engine: Literal["embedded", "sglang"] = "embedded"
    """What samples: a copy of the model inside each rank, or SGLang servers."""
    questions_per_step: int = Field(default=32, ge=1)
    """Questions drawn for each step."""
    max_response_tokens: int = Field(default=10240, ge=1)
    """The cap on an output, and on a prefix with its continuation. A response that it cuts off is wrong."""
    temperature: float = Field(default=1.0, gt=0)
    """For sampling and for the log-probs that are trained. Training never uses top-p or top-k."""
    max_log_prob_gap: float = Field(default=0.1, gt=0)
    """The run stops if trainer and engine differ by more than this, in mean nats a trained token."""
    drafts: int | None = Field(default=None, ge=0, le=15)
    """Drafted tokens that a decode pass checks for each sample. 0 is none; left out, as many as pay on the device."""
    kv_dtype: Literal["auto", "fp8"] = "auto"
    """`auto` keeps keys and values in the model's type. `fp8` halves what decoding reads, and is approximate."""
    replay_routing: bool = True
    """For an MoE model, the trainer sends each token to the experts that the engine chose for it."""
    embedded: EmbeddedSettings = EmbeddedSettings()
    sglang: SglangSettings = SglangSettings()

    @property
    def colocated(self) -> bool:
        """Engine and trainer take turns on the same devices."""
        return self.engine == "embedded" or self.sglang.colocated

    def stock(self) -> Self:
        """These settings with every decoding lever off: no drafts, no FP8 KV, and no shared reads."""
        unshared = {"shared_reads": False}
        return self.model_copy(
            update={
                "drafts": 0,
                "kv_dtype": "auto",
                "embedded": self.embedded.model_copy(update=unshared),
                "sglang": self.sglang.model_copy(update=unshared),
            }
        )


_Source = Annotated[str, Field(min_length=1)]


class ValidationSettings(Section):
    data: _Source | Annotated[tuple[_Source, ...], Field(min_length=1)] | None = None
    """A set, or a list of sets, to validate on. By default, a part of the training set is held out."""
    split: str | None = None
    """The split of `data`, if that is a Hub set or a folder with several."""
    size: int = Field(default=512, ge=0)
    """The most questions taken from `data`, or held out of the training set (at most a tenth). With 0, η stays."""
    every: int = Field(default=10, ge=1)
    """Steps between validations."""
    samples: int = Field(default=4, ge=1)
    """Samples for each question."""
    temperature: float = Field(default=0.6, gt=0)
    """Sampling temperature."""
    top_p: float = Field(default=0.95, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability."""
    top_k: int | None = Field(default=20, ge=1)
    """Sample from this many likeliest tokens; `null` for all."""
