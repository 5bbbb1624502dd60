"""Progressive prefix retention: how much of an output is trained, and when that share grows."""

from dataclasses import dataclass
from fractions import Fraction

from pppo_megatron.methods.settings import PrefixSettings


def exact(value: float) -> Fraction:
    """The decimal that the user wrote. In floats 0.35 × 180 is just under 63."""
    return Fraction(str(value))


def prefix_length(eta: float, output_length: int) -> int:
    """Eq. 5 and 8: ⌊η·|o|⌋."""
    return int(exact(eta) * output_length)


@dataclass(frozen=True)
class Schedule:
    eta: float
    best: float | None = None
    """The best validation accuracy since η last rose."""
    misses: int = 0

    def after(self, accuracy: float, settings: PrefixSettings) -> "Schedule":
        """Eq. 6, with patience, so that noise in the validation accuracy does not drive η."""
        if self.best is None or accuracy > self.best:
            return Schedule(self.eta, accuracy)
        if self.misses + 1 < settings.patience:
            return Schedule(self.eta, self.best, self.misses + 1)
        # The accuracy at the moment of the rise is the mark for the new η to beat.
        return Schedule(min(float(exact(self.eta) + exact(settings.increment)), settings.end), accuracy)
