"""PPPO and the paper's four baselines, one class a file. Subclass any of them to make a method of your own.

Nothing here imports torch or Megatron, so that settings are checked at once.
"""

from pppo_megatron.methods.base import AlgorithmSettings, Method
from pppo_megatron.methods.dapo import DAPO
from pppo_megatron.methods.dapo_ft import DAPOForkingTokens
from pppo_megatron.methods.grpo import GRPO
from pppo_megatron.methods.intuitor import Intuitor
from pppo_megatron.methods.pppo import PPPO

__all__ = ["DAPO", "GRPO", "PPPO", "AlgorithmSettings", "DAPOForkingTokens", "Intuitor", "Method"]
