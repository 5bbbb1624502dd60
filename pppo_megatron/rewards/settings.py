"""How responses are graded."""

from pydantic import Field

from pppo_megatron.section import Section

BUILT_IN_REWARDS = {
    "math": "pppo_megatron.rewards.maths:math_reward",
    "choice": "pppo_megatron.rewards.choice:choice_reward",
    "math-verify": "pppo_megatron.rewards.plain_math_verify:math_verify_reward",
}


class GradingSettings(Section):
    verifier: str | None = None
    """The reward: your own `function(question, response, gold) -> float`, as `module:function` or
    `file.py:function`, or one of `math`, `choice` and `math-verify`. Left out: `math` or `choice`, by the
    problem's answer type."""
    grade_unfinished: bool = False
    """Pass a response that was cut off, or whose thinking is unclosed, to the verifier like any other.
    Otherwise it is wrong, and gets the lowest score of its question, at most 0."""
    workers: int | None = Field(default=None, ge=1)
    """The most worker processes of a rank. Each starts when it is first needed. Left out: the rank's share
    of the machine's cores, from 2 to 16."""
    async_calls: int = Field(default=64, ge=1)
    """How many calls of an `async` verifier may wait at once in one worker."""
    time_limit_seconds: float | None = Field(default=None, gt=0)
    """How long one answer may compute or sleep. Waiting for a worker or a busy CPU does not count.
    Left out: 300 for your own verifier, 10 for `math-verify`, otherwise 1.5."""
    memory_limit_mb: int | None = Field(default=None, ge=1)
    """How far one answer may grow its worker's resident memory. Left out: 8192 for your own verifier,
    otherwise 1024."""
    timeout_is_wrong: bool = False
    """Count a response as wrong when your verifier runs into the time or memory limit on it, as suits one
    that runs the model's code. Otherwise the call is tried again, and then stops the run."""

    @property
    def user_verifier(self) -> str | None:
        """The reference to the user's own function, or None if a built-in reward grades."""
        return None if self.verifier in BUILT_IN_REWARDS else self.verifier
