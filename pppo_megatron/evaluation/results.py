"""What `pppo eval` and `pppo probe` write, and `pppo report` reads."""

from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ValidationError

from pppo_megatron.errors import InputError
from pppo_megatron.evaluation.statistics import Estimate
from pppo_megatron.training.folder import replace_text


class Result(BaseModel):
    KIND: ClassVar[str]
    model: str
    benchmark: str
    questions: int
    sample_files: list[str]

    def save(self, folder: Path) -> None:
        replace_text(folder / f"{self.benchmark}.{self.KIND}.json", self.model_dump_json(indent=1))

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        results = []
        for path in sorted(folder.glob(f"*.{cls.KIND}.json")):
            try:
                results.append(cls.model_validate_json(path.read_bytes()))
            except ValidationError as error:
                raise InputError(f"{path} is damaged; run the command that wrote it again") from error
        return results


class Evaluation(Result):
    KIND = "eval"
    samples: int
    cap: int
    accuracy: Estimate
    short_cap: int
    short_accuracy: Estimate
    pass_at: dict[int, float]
    mean_length: float
    truncation_rate: float


class Cut(BaseModel):
    """Accuracy from the prefixes of right outputs and of wrong ones."""

    right: Estimate
    wrong: Estimate
    gap: Estimate


class LockIn(Result):
    KIND = "lock-in"
    eta: float
    unprompted: Estimate
    cuts: dict[float, Cut]
    recovery: dict[str, Estimate]
    """For each word, the accuracy that it adds to the wrong outputs' prefixes."""


class Transfer(Result):
    KIND = "transfer"
    eta: float
    finisher: str
    opener_alone: Estimate
    finisher_alone: Estimate
    together: Estimate
    gain: Estimate
    """Over the finisher alone."""
