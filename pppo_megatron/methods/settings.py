"""The settings under `algorithm` that every method has. A method's own stand in its class."""

from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, Field

from pppo_megatron.section import Section

if TYPE_CHECKING:
    from pppo_megatron.methods.base import Method


def _share(value: float) -> float:
    if 1 < value <= 100:
        raise ValueError(f"must be a fraction above 0 and at most 1; for {value:g}% write {value / 100:g}")
    if not 0 < value <= 1:
        raise ValueError("must be a fraction above 0 and at most 1")
    return value


Share = Annotated[float, AfterValidator(_share)]
OutputCount = Annotated[int, Field(ge=2)]
NotNegative = Annotated[float, Field(ge=0)]


class AlgorithmSettings(Section):
    name: str = "pppo"
    """`pppo`, `grpo`, `dapo`, `dapo_ft`, `intuitor`, or a class of your own as `FILE.py:Class` or `module:Class`."""
    outputs: OutputCount = 8
    """N: outputs sampled for each question. A baseline's default is 64."""
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """ε_low of Eq. 2."""
    clip_high: NotNegative = 0.28
    """ε_high of Eq. 2. The default of GRPO and INTUITOR is 0.2."""
    updates: int = Field(default=1, ge=1)
    """Optimizer updates a step, each on its own share of the questions. With 1 the clip never acts."""
    importance_cap: float | None = Field(default=None, ge=1)
    """Weight each token by π_old / π_engine, cut off at this value. Left out, it is 2 with FP8 KV and otherwise off."""
    kl: NotNegative = 0
    """β: the weight of a KL term to the starting model, on whole outputs. GRPO's default is 0.04, INTUITOR's 0.005."""
    entropy_bonus: NotNegative = 0
    """Add this multiple of the policy's entropy to the objective, at each token that the method trains."""

    @property
    def method(self) -> "Method":
        """A new instance of the class that `name` stands for, with these settings."""
        from pppo_megatron.methods.loading import method_class  # which imports every method, and so this file

        return method_class(self.name)(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by name and values, so that another rank loads a user's class from its file."""
        from pppo_megatron.methods.loading import algorithm_settings

        return algorithm_settings, (self.model_dump(),)
