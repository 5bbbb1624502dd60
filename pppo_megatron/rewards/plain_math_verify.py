"""math-verify with none of our rules, for scores that can be set beside published ones."""

import logging
from collections.abc import Sequence

from math_verify import parse, verify

from pppo_megatron.rewards.extraction import accepted_golds

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time-outs are off


def math_verify_reward(question: str, response: str, gold: str | Sequence[str]) -> float:
    """1 if math-verify, with its default extraction from the whole response, finds the gold; otherwise 0.

    Its own time-outs are off: they count wall-clock time, so a busy machine would turn right answers wrong.
    """
    answer = parse(response, parsing_timeout=None)
    for text in accepted_golds(gold):
        if verify(parse(rf"\boxed{{{text}}}", parsing_timeout=None), answer, timeout_seconds=None):
            return 1.0
    return 0.0
