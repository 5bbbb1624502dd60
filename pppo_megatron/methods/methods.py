"""PPPO and the paper's four baselines, each as a set of choices within one objective."""

from dataclasses import dataclass, field, replace
from typing import Literal


@dataclass(frozen=True)
class Method:
    title: str
    reward: Literal["accumulated", "shaped", "self_certainty"]
    """With no continuations, the accumulated reward is 1 for a right answer and 0 for a wrong one."""
    tokens: Literal["prefix", "all", "forking"]
    normaliser: Literal["question", "output"]
    """Whose tokens a mean is taken over: all of a question's at once, or each output's in turn."""
    dynamic_sampling: bool = False
    defaults: dict[str, float] = field(default_factory=dict)
    """The settings in which it departs from PPPO's defaults."""


_DAPO = Method("DAPO", "shaped", "all", "question", dynamic_sampling=True, defaults={"outputs": 64})
_GRPO_DEFAULTS = {"outputs": 64, "clip_high": 0.2, "kl": 0.04}

METHODS = {
    "grpo": Method("GRPO", "accumulated", "all", "output", defaults=_GRPO_DEFAULTS),
    "dapo": _DAPO,
    "intuitor": Method(
        "INTUITOR", "self_certainty", "all", "output", defaults=_GRPO_DEFAULTS | {"kl": 0.005}
    ),
    "dapo_ft": replace(_DAPO, title="DAPO-FT", tokens="forking"),
    "pppo": Method("PPPO", "accumulated", "prefix", "question"),
}
