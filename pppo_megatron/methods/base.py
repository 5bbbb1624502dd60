"""What a method decides, in the order in which a step asks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from pppo_megatron.errors import RunError
from pppo_megatron.methods.objective import clipped_objective
from pppo_megatron.methods.prefix import Schedule
from pppo_megatron.methods.settings import AlgorithmSettings
from pppo_megatron.types import Group, Output, Row

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["AlgorithmSettings", "Method", "standardised"]


def standardised(values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Eq. 4: (R − mean) / (sample standard deviation + 1e-6). Equal values give exactly 0."""
    rewards = np.asarray(values, dtype=np.float64)
    if rewards.min() == rewards.max():  # their mean may round to something else
        return np.zeros_like(rewards)
    return (rewards - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)


class Method:
    """A policy-gradient method on groups of outputs. Override the parts that differ.

    As it stands it trains whole outputs. For each question, with outputs o_1 … o_N, it maximises

        Σ_i Σ_t min(r_it A_i, clip(r_it, 1 − ε_low, 1 + ε_high) A_i) / Σ_i |o_i|

    where r_it = π_θ / π_old at token t of o_i, and A_i is o_i's score, standardised within the question.

    Every rank has an instance, but only the first rank's is given a step's groups. So `cut`, `loss` and
    `next_schedule` must not read attributes that other calls set. Draw no unseeded random numbers. Checkpoints do
    not hold an instance's attributes.

    Example:
        class Centred(PPPO):
            class Settings(PPPO.Settings):
                scale: float = 1.0  # set with algorithm.scale=2

            def advantages(self, rewards):
                return self.settings.scale * (rewards - rewards.mean())
    """

    Settings: ClassVar[type[AlgorithmSettings]] = AlgorithmSettings
    """Its fields are the keys under `algorithm`."""
    title: ClassVar[str] = "Method"
    """Its name in reports. By default, the class's."""
    needs_golds: ClassVar[bool] = True
    """False if it can train on a set without gold answers."""
    needs_scores: ClassVar[bool] = False
    """True to have the trainer fill each kept output's `scores` before rewards are asked for."""
    trains_continuations: ClassVar[bool] = False
    """True to have the sampler keep every continuation's `ids` and `log_probs`."""

    def __init_subclass__(cls) -> None:
        if "title" not in vars(cls):
            cls.title = cls.__name__

    def __init__(self, settings: AlgorithmSettings) -> None:
        self.settings: Any = settings

    # What the run and the planner must provide.

    @property
    def needs_reference(self) -> bool:
        """Whether the loss gets `terms["reference"]`, the starting model's log-probs."""
        return self.settings.kl > 0

    @property
    def needs_entropy(self) -> bool:
        """Whether the loss gets `terms["entropy"]`, the policy's entropy with its gradient."""
        return self.settings.entropy_bonus > 0

    def trained_share(self, eta: float) -> float:
        """How much of each output goes through the trainer. `pppo plan` sizes memory and time by it."""
        return 1.0

    @property
    def reads_only_prefixes(self) -> bool:
        """True if the trainer never reads an output past its prefix, so an MoE's routes there need not be kept."""
        return False

    @property
    def decoded_share(self) -> float:
        """How much is decoded of what N outputs with G continuations each would take. For `pppo plan`."""
        return 1.0

    # Sampling.

    @property
    def etas(self) -> tuple[float, float]:
        """η at the first step, and the most that it can become."""
        return 1.0, 1.0

    def next_schedule(self, schedule: Schedule, validation_score: float) -> Schedule:
        """η and its history after a validation."""
        return schedule

    def collect(self, sample: Callable[[int], list[Group]], questions: int) -> list[Group]:
        """A step's groups. Each call of `sample(count)` draws that many new questions; return all that it gave."""
        return sample(questions)

    def cut(self, ids: list[int], log_probs: list[float], eta: float) -> int:
        """The length of an output's prefix, from its tokens and the engine's log-probs of them."""
        return len(ids)

    @property
    def continuations(self) -> int:
        """G: the most continuations that are sampled from a prefix."""
        return 0

    @property
    def allots_continuations(self) -> bool:
        """True if continuations wait for all the step's outputs, and then follow `continuation_counts`."""
        return False

    def continuation_counts(self, groups: list[Group]) -> list[int]:
        """For each question, how many continuations every one of its prefixes gets, from the graded outputs."""
        return [self.continuations] * len(groups)

    # From grades to advantages.

    def rewards(self, group: Group) -> np.ndarray:
        """A reward for each of a question's outputs."""
        return np.array([output.score for output in group.outputs])

    def advantages(self, rewards: np.ndarray) -> np.ndarray:
        """From one question's rewards to its outputs' advantages."""
        return standardised(rewards)

    def assess(self, group: Group) -> Group:
        """The group with each output's `reward` and `advantage` set. The rows and the log both read these."""
        rewards = self._one_for_each_output("rewards", self.rewards(group), group)
        advantages = np.zeros_like(rewards)
        if group.kept:
            advantages = self._one_for_each_output("advantages", self.advantages(rewards.copy()), group)
        outputs = [
            replace(output, reward=float(reward), advantage=float(advantage))
            for output, reward, advantage in zip(group.outputs, rewards, advantages, strict=True)
        ]
        return replace(group, outputs=outputs)

    # From advantages to the loss.

    def token_masks(self, groups: list[Group]) -> list[list[np.ndarray]]:
        """For each output of each of an update's groups, which of its tokens are optimized."""
        return [[np.ones(len(output.ids), bool) for output in group.outputs] for group in groups]

    def token_advantages(self, group: Group) -> list[np.ndarray]:
        """For each output, the advantage of each of its tokens, before the masks apply."""
        return [np.full(len(output.ids), output.advantage) for output in group.outputs]

    def normaliser(self, group: Group, output: Output) -> float:
        """What divides the sum over this output's tokens: the summed full lengths of the question's outputs."""
        return sum(len(other.ids) for other in group.outputs)

    def rows(self, groups: list[Group]) -> list[Row]:
        """The sequences that one update trains on, with the terms that `loss` reads.

        Attention is causal, so ending a row at its last token that counts changes no gradient. What is left out
        still counts in the normaliser, and a question with no row still counts in the mean over questions.
        """
        rows = []
        for group, masks in zip(groups, self.token_masks(groups), strict=True):
            for output, mask, advantage in zip(
                group.outputs, masks, self.token_advantages(group), strict=True
            ):
                length = self._row_length(mask, advantage)
                if not length:
                    continue
                assert output.log_probs is not None
                terms: dict[str, Any] = {
                    "advantage": (advantage * mask)[:length],
                    "mask": mask[:length],
                    "weight": 1 / (len(groups) * self.normaliser(group, output)),
                    "sampled": np.array(output.log_probs[:length]),
                }
                if output.scores is not None and self.settings.updates > 1:  # saves a second pass
                    terms["old"] = output.scores.log_probs[:length]
                rows.append(Row(group.prompt.ids, output.ids[:length], terms))
        return rows

    def loss(self, log_probs: "Tensor", terms: dict[str, "Tensor"]) -> dict[str, "Tensor"]:
        """Sums over a chunk of tokens, of which `loss` is minimised and the others are logged as means.

        A chunk may hold parts of several rows, so each token's part must depend on that token alone.

        Args:
            log_probs: the policy's, with their gradient.
            terms: the rows' terms, each with one value for each token.
        """
        return clipped_objective(self.settings, log_probs, terms)

    def metrics(self, groups: list[Group]) -> dict[str, float]:
        """Figures of the method's own for the step's line, from all its assessed groups."""
        return {}

    def _row_length(self, mask: np.ndarray, advantage: np.ndarray) -> int:
        """Up to the last token that has a gradient."""
        if self.needs_reference:
            return len(mask)
        counts = mask if self.needs_entropy else advantage * mask
        return len(np.trim_zeros(counts, "b"))

    def _one_for_each_output(self, source: str, values: Any, group: Group) -> np.ndarray:
        array = np.asarray(values, dtype=np.float64)
        if array.shape != (len(group.outputs),) or not np.isfinite(array).all():
            raise RunError(
                f"{type(self).__name__}.{source} gave {values!r:.200} for question {group.prompt.problem.id}, "
                f"where {len(group.outputs)} finite numbers are needed"
            )
        return array
