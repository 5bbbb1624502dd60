"""What grading says about one response."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace


@dataclass(frozen=True, slots=True)
class Verdict:
    score: float
    """The reward. The built-in rewards give 0 or 1."""
    correct: bool
    """What accuracy counts: the verifier's `acc` or `correct` if it gives one, otherwise `score >= 1`."""
    exhausted: bool = False
    """The answer itself ran into the time or memory limit, which makes it wrong."""
    figures: dict[str, float] = field(default_factory=dict, hash=False)
    """The other numbers that the verifier returned, for the log."""
    unfinished: bool = False
    """The response was cut off or left its thinking open, so the verifier never saw it."""


UNFINISHED = Verdict(0.0, False, unfinished=True)
EXHAUSTED = Verdict(0.0, False, exhausted=True)


def with_lowest_scores(verdicts: Sequence[Verdict]) -> list[Verdict]:
    """Gives each unfinished or exhausted response the lowest score among `verdicts`, at most 0.

    The verifier did not score these responses. A fixed 0 would rank them above the wrong answers of a
    verifier that pays -1 for those, and training would learn to run into the cap.

    Args:
        verdicts: Those of all responses to one question, continuations included.
    """
    lowest = min([0.0, *(verdict.score for verdict in verdicts)])
    return [
        replace(verdict, score=lowest) if verdict.unfinished or verdict.exhausted else verdict
        for verdict in verdicts
    ]
