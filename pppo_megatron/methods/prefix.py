"""Progressive prefix retention: how much of an output is trained, and when that share grows."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Self

from pydantic import Field, model_validator

from pppo_megatron.methods.settings import Share
from pppo_megatron.section import Section


class PrefixSettings(Section):
    start: Share = 0.15
    """PPPO: η at the first step, the share of each output that is trained."""
    end: Share = 0.35
    """PPPO: η stops rising here. Left out, it is 0.35, or `start` if that is larger."""
    increment: Share = 0.05
    """PPPO: Δη of Eq. 6."""
    patience: int = Field(default=3, ge=1)
    """PPPO: η rises after this many validations in a row fail to beat the best since the last rise."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.end < self.start:
            if "end" in self.model_fields_set:
                raise ValueError(f"end ({self.end}) is below start ({self.start})")
            object.__setattr__(self, "end", self.start)
        return self


def exact(value: float) -> Fraction:
    """The decimal that the user wrote. In floats 0.35 × 180 is just under 63."""
    return Fraction(str(value))


def prefix_length(eta: float, output_length: int) -> int:
    """Eq. 5 and 8: ⌊η·|o|⌋."""
    return int(exact(eta) * output_length)


@dataclass(frozen=True)
class Schedule:
    """The current η, and the validations that decide when it rises."""

    eta: float
    best: float | None = None
    """The best validation score since η last rose."""
    misses: int = 0
    """Validations in a row that did not beat it."""

    def after(self, score: float, settings: PrefixSettings) -> "Schedule":
        """Eq. 6, with patience, so that noise in the validation score does not drive η."""
        if self.best is None or score > self.best:
            return Schedule(self.eta, best=score)
        if self.misses + 1 < settings.patience:
            return Schedule(self.eta, self.best, self.misses + 1)
        raised = float(exact(self.eta) + exact(settings.increment))
        # The score at the moment of the rise is the mark for the new η to beat.
        return Schedule(min(raised, settings.end), best=score)
