"""Group Relative Policy Optimization."""

from pppo_megatron.methods.base import Method
from pppo_megatron.methods.settings import AlgorithmSettings, NotNegative, OutputCount
from pppo_megatron.types import Group, Output


class GRPO(Method):
    """Train whole outputs on their standardised scores, held near the starting model.

    Shao et al., arXiv 2402.03300. The objective is the mean over questions and over their outputs of

        Σ_t [min(r_it A_i, clip(r_it, 1 − ε, 1 + ε) A_i) − β KL(π_θ ‖ π_ref)] / |o_i|
    """

    class Settings(AlgorithmSettings):
        name: str = "grpo"
        outputs: OutputCount = 64
        clip_high: NotNegative = 0.2
        kl: NotNegative = 0.04

    def normaliser(self, group: Group, output: Output) -> float:
        return len(group.outputs) * len(output.ids)
