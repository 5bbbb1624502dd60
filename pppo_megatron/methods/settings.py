"""Settings under `algorithm`."""

import logging
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from pppo_megatron.methods.methods import METHODS, Method
from pppo_megatron.section import Section

log = logging.getLogger(__name__)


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
    name: Literal["pppo", "grpo", "dapo", "dapo_ft", "intuitor"] = "pppo"
    """The method. A baseline trains whole outputs, and brings defaults of its own."""
    outputs: int = Field(default=8, ge=2)
    """N: outputs sampled for each question. A baseline's default is 64."""
    continuations: int = Field(default=8, ge=0)
    """G: continuations sampled from each prefix. With 0 a prefix is scored by its own output alone."""
    budget: Share = 1.0
    """Below 1, decode only this share of the paper's tokens, by giving some questions fewer than G continuations."""
    prefix: PrefixSettings = PrefixSettings()
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """ε_low of Eq. 2."""
    clip_high: float = Field(default=0.28, ge=0)
    """ε_high of Eq. 2. The default of GRPO and INTUITOR is 0.2."""
    updates: int = Field(default=1, ge=1)
    """Optimizer updates a step, each on its own share of the questions. With 1 the clip never acts."""
    importance_cap: float | None = Field(default=None, ge=1)
    """Weight each token by π_old / π_engine, cut off at this value (truncated importance sampling)."""
    kl: float = Field(default=0, ge=0)
    """β: the weight of a KL term to the starting model, on whole outputs. GRPO's default is 0.04, INTUITOR's 0.005."""
    suffix_weight: float = Field(default=0, ge=0)
    """PPPO: train the rest of each output too, on its own grade, with this weight. The paper's is 0."""
    sampling_rounds: int = Field(default=10, ge=1)
    """DAPO and DAPO-FT: the most rounds of questions in a step. After them it trains on what it has."""
    overlong_share: float = Field(default=0.2, ge=0, le=1)
    """DAPO and DAPO-FT: the length penalty grows from 0 to 1 over this last share of the response cap."""
    forking_share: Share = 0.2
    """DAPO-FT: the share of an update's tokens, those of highest entropy, that is trained."""

    @property
    def method(self) -> Method:
        return METHODS[self.name]

    @model_validator(mode="after")
    def _as_the_method_has_it(self) -> Self:
        values: dict[str, object] = {
            key: value for key, value in self.method.defaults.items() if key not in self.model_fields_set
        }
        if self.method.tokens != "prefix":
            whole = {
                "continuations": 0,
                "budget": 1.0,
                "prefix": PrefixSettings(start=1),
                "suffix_weight": 0.0,
            }
            for key, value in whole.items():
                if getattr(self, key) not in (value, type(self).model_fields[key].default):
                    log.warning("algorithm.%s is not used: %s cuts no prefixes", key, self.method.title)
            values |= whole
        for key, value in values.items():
            object.__setattr__(self, key, value)
        return self
