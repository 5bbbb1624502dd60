"""The settings of each command. Every package declares its own section, in its `settings.py`."""

from typing import Self

from pydantic import Field, SerializeAsAny, model_validator

from pppo_megatron.data.settings import DataSettings, FormatSettings
from pppo_megatron.evaluation.benchmarks import OPEN_BENCHMARKS
from pppo_megatron.evaluation.settings import EvaluationSettings, ProbeSettings
from pppo_megatron.methods import PPPO, AlgorithmSettings
from pppo_megatron.model.settings import ModelSettings, ParallelSettings
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.rollout.settings import RolloutSettings, ValidationSettings
from pppo_megatron.section import Section
from pppo_megatron.training.settings import CheckpointSettings, LoggingSettings, OptimizerSettings

DAPO_MATH = "bytedtsinghua-sia/dapo-math-17k"
FP8_IMPORTANCE_CAP = 2.0


class Config(Section):
    """The settings of `pppo train`."""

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
    accept_changed_code: bool = False
    """Resume although the file of your verifier or method has been edited. The change is recorded."""
    overridden: tuple[str, ...] = ()
    """Filled in for you: the keys that were given after the recipe. A resume that forgets one is refused."""
    algorithm: SerializeAsAny[AlgorithmSettings] = PPPO.Settings()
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
        """A run on the paper's training set is evaluated on the paper's benchmarks."""
        on_dapo_math = DAPO_MATH in (source.lower() for source in self.data.sources)
        if on_dapo_math and "benchmarks" not in self.evaluation.model_fields_set:
            self._fill_in("evaluation", benchmarks=OPEN_BENCHMARKS)
        if self.evaluation.every and not self.evaluation.benchmarks:
            raise ValueError(
                "evaluation.every is set, but evaluation.benchmarks names nothing to evaluate on"
            )
        return self

    @model_validator(mode="after")
    def _corrects_for_fp8(self) -> Self:
        """Samples from FP8 KV do not quite follow the trainer's policy."""
        if self.rollout.kv_dtype == "fp8" and "importance_cap" not in self.algorithm.model_fields_set:
            self._fill_in("algorithm", importance_cap=FP8_IMPORTANCE_CAP)
        return self

    def _fill_in(self, section: str, **defaults: object) -> None:
        """Set defaults that depend on another section."""
        object.__setattr__(self, section, getattr(self, section).model_copy(update=defaults))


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
        for key in sorted(
            self.rollout.model_fields_set - {"engine", "embedded", "sglang", "drafts", "kv_dtype"}
        ):
            hint = f"; set evaluation.{key}" if key in EvaluationSettings.model_fields else ""
            raise ValueError(f"rollout.{key} applies only to training{hint}")
        if not self.evaluation.benchmarks:
            raise ValueError("evaluation.benchmarks names nothing to evaluate on")
        return self


class ProbeConfig(EvalConfig):
    """The settings of `pppo probe`."""

    probe: ProbeSettings = ProbeSettings()
