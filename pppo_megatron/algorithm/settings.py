"""Settings under `algorithm`."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from pppo_megatron.section import Section


def _share(value: float) -> float:
    if not 0 < value <= 1:
        hint = f"; for {value:g}% write {value / 100:g}" if 1 < value <= 100 else ""
        raise ValueError(f"must be a fraction above 0 and at most 1{hint}")
    return value


Share = Annotated[float, AfterValidator(_share)]


class PrefixSettings(Section):
    start: Share = 0.15
    """η at the first step: the share of each output that is trained."""
    end: Share = 0.35
    """η stops rising here. Left out, it is 0.35, or `start` if that is larger."""
    increment: Share = 0.05
    """Δη of Eq. 6."""
    patience: int = Field(default=3, ge=1)
    """η rises after this many validations in a row fail to beat the best since the last rise."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.end < self.start:
            if "end" in self.model_fields_set:
                raise ValueError(f"end ({self.end}) is below start ({self.start})")
            object.__setattr__(self, "end", self.start)
        return self


class AlgorithmSettings(Section):
    name: Literal["pppo"] = "pppo"
    """The method."""
    outputs: int = Field(default=8, ge=2)
    """N: outputs sampled for each question."""
    continuations: int = Field(default=8, ge=0)
    """G: continuations sampled from each prefix. With 0 a prefix is scored by its own output alone."""
    prefix: PrefixSettings = PrefixSettings()
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """ε_low of Eq. 2."""
    clip_high: float = Field(default=0.28, ge=0)
    """ε_high of Eq. 2."""
    updates: int = Field(default=1, ge=1)
    """Optimizer updates a step, each on its own share of the questions. With 1 the clip never acts."""
    importance_cap: float | None = Field(default=None, ge=1)
    """Weight each token by π_old / π_engine, cut off at this value (truncated importance sampling)."""
