"""The settings of each command, and recipes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from pppo_megatron.data.settings import DataSettings, FormatSettings
from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.benchmarks import OPEN_BENCHMARKS
from pppo_megatron.evaluation.settings import EvaluationSettings, ProbeSettings
from pppo_megatron.methods.settings import AlgorithmSettings
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.parsing import flatten, load_settings, read_yaml
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.rollout.settings import RolloutSettings, ValidationSettings
from pppo_megatron.section import Section
from pppo_megatron.training.settings import CheckpointSettings, LoggingSettings, OptimizerSettings

RECIPES = Path(__file__).parent / "recipes"
DAPO = "bytedtsinghua-sia/dapo-math-17k"

MAY_CHANGE_ON_RESUME = (
    *("steps", "output_dir", "deadline", "toy_task", "checkpoint.", "logging.", "parallel."),
    *(
        "model.recompute",
        "model.micro_batch_tokens",
        "model.head_chunk_tokens",
        "model.transformer_engine",
        "grading.workers",
    ),
    *("rollout.engine", "rollout.embedded.", "rollout.sglang.", "rollout.max_log_prob_gap"),
    *("evaluation.every", "evaluation.batch_samples"),
)
OF_THE_METHOD = tuple(
    f"algorithm.{key}"
    for key in ("outputs", "continuations", "budget", "prefix", "clip_high", "kl", "suffix_weight")
)


class Config(Section):
    model: ModelSettings
    data: DataSettings
    output_dir: str = Field(min_length=1)
    """Where the run is written. A run that is already there is resumed."""
    steps: int = Field(default=500, ge=1)
    """Steps in all, those before a resume included."""
    seed: int = Field(default=0, ge=0)
    """Decides the validation split, the order of questions and every sample."""
    deadline: float | None = None
    """A Unix time. The run saves a checkpoint and stops when another step might not end before it."""
    toy_task: str | None = None
    """A folder in which to generate the toy task's `model` and `problems.jsonl`, unless they are there."""
    algorithm: AlgorithmSettings = AlgorithmSettings()
    rollout: RolloutSettings = RolloutSettings()
    grading: GradingSettings = GradingSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    validation: ValidationSettings = ValidationSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    parallel: ParallelSettings = ParallelSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    logging: LoggingSettings = LoggingSettings()

    @model_validator(mode="after")
    def _updates_divide_the_step(self) -> Self:
        updates, questions = self.algorithm.updates, self.rollout.questions_per_step
        if questions % updates:
            raise ValueError(
                f"algorithm.updates={updates} does not divide rollout.questions_per_step={questions}"
            )
        return self

    @model_validator(mode="after")
    def _knows_its_benchmarks(self) -> Self:
        """The paper's training set holds some of its benchmarks' questions."""
        evaluation = self.evaluation
        if "benchmarks" not in evaluation.model_fields_set and self.data.train.lower() == DAPO:
            object.__setattr__(
                self, "evaluation", evaluation.model_copy(update={"benchmarks": OPEN_BENCHMARKS})
            )
        if evaluation.every and not self.evaluation.benchmarks:
            raise ValueError(
                "evaluation.every is set, but evaluation.benchmarks names nothing to evaluate on"
            )
        return self


class EvalConfig(Section):
    """The settings of `pppo eval`."""

    model: ModelSettings
    output_dir: str = Field(min_length=1)
    """Where samples and results are written. Samples that are already there are not drawn again."""
    seed: int = Field(default=0, ge=0)
    """Decides every sample, and the order of multiple choices."""
    data: FormatSettings = FormatSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    rollout: RolloutSettings = RolloutSettings()
    grading: GradingSettings = GradingSettings()

    @model_validator(mode="after")
    def _is_about_evaluation(self) -> Self:
        for key in sorted(self.rollout.model_fields_set - {"engine", "embedded", "sglang"}):
            hint = f"; set evaluation.{key}" if key in EvaluationSettings.model_fields else ""
            raise ValueError(f"rollout.{key} applies only to training{hint}")
        if not self.evaluation.benchmarks:
            raise ValueError("evaluation.benchmarks names nothing to evaluate on")
        return self


class ProbeConfig(EvalConfig):
    """The settings of `pppo probe`."""

    probe: ProbeSettings = ProbeSettings()


def load_config(recipe: str, overrides: Sequence[str] = ()) -> Config:
    """`recipe` is a YAML file or a shipped recipe's name."""
    path = Path(recipe) if Path(recipe).is_file() else RECIPES / f"{recipe}.yaml"
    if not path.is_file():
        shipped = ", ".join(sorted(path.stem for path in RECIPES.glob("*.yaml")))
        raise InputError(f"{recipe!r} is neither a file nor a shipped recipe ({shipped})")
    values = dict(flatten(read_yaml(path)))
    chosen = dict(override.partition("=")[::2] for override in overrides).get("algorithm.name")
    if chosen and values.get("algorithm.name", chosen) != chosen:  # the recipe's values suit another method
        values = {key: value for key, value in values.items() if not key.startswith(OF_THE_METHOD)}
    return load_settings(Config, overrides, values)


def changed_meaning(before: Config, now: Config) -> list[str]:
    """The differences that would make a resumed run another run."""
    old, new = (dict(flatten(config.model_dump(mode="json"))) for config in (before, now))
    changed = (key for key in new if old[key] != new[key] and not key.startswith(MAY_CHANGE_ON_RESUME))
    return [f"{key} was {old[key]!r} and is now {new[key]!r}" for key in changed]
