"""What a person watching sees: a line a step, TensorBoard, and optionally Weights & Biases."""

import hashlib
import importlib.util
import textwrap
import time
from contextlib import ExitStack
from typing import Any

from tqdm import tqdm

from pppo_megatron.config import Config
from pppo_megatron.errors import InputError
from pppo_megatron.model.source import ModelSource
from pppo_megatron.training.folder import RunFolder, replace_text
from pppo_megatron.training.rollouts import write_rollouts
from pppo_megatron.types import Group

SHOWN = {
    "reward": "reward {:.2f}",
    "accuracy": "right {:.1%}",
    "eta": "η {:.0%}",
    "lock_in": "lock-in {:.2f}",
    "truncation_rate": "cut off {:.0%}",
    "saved_share": "saved {:.0%}",
    "entropy": "entropy {:.2f}",
    "kl": "KL {:.2g}",
    "grad_norm": "grad {:.2g}",
    "clip_fraction": "clipped {:.1%}",
    "log_prob_gap": "gap {:.0e}",
    "exhausted_answers": "timed out {}",
    "validation_accuracy": "validation {:.1%}",
}
SHOWN_UNLESS_ZERO = ("clip_fraction", "exhausted_answers")
PHASES = ("sample", "train", "sync")
SAMPLE_COLUMNS = ["question", "gold", "prefix", "rest", "score", "advantage"]
SAMPLED_QUESTIONS = 2
"""For this many of a step's questions, the best and the worst output go to TensorBoard and Weights & Biases."""


def check_logging(config: Config) -> None:
    if config.logging.wandb_project and not importlib.util.find_spec("wandb"):
        raise InputError("logging.wandb_project is set, but the wandb package is not installed")


def terminal_line(metrics: dict[str, Any], seconds_left: float | None) -> str:
    parts = [f"step {metrics['step']}"]
    for name, form in SHOWN.items():
        value = metrics.get(name)
        if value is not None and (value or name not in SHOWN_UNLESS_ZERO):
            parts.append(form.format(value))
    parts += [f"{name} {value:.1%}" for name, value in metrics.items() if _is_benchmark_accuracy(name)]
    if "step_seconds" in metrics:
        phases = ", ".join(f"{phase} {metrics.get(f'{phase}_seconds', 0):.1f}" for phase in PHASES)
        parts.append(f"{metrics['step_seconds']:.1f}s ({phases})")
    if seconds_left is not None:
        parts.append(f"{tqdm.format_interval(seconds_left)} left")
    return " | ".join(parts)


def _is_benchmark_accuracy(name: str) -> bool:
    return name.startswith("evaluation/") and name.count("/") == 1


class Monitor:
    """Lives on the leading rank. `stack` closes it."""

    def __init__(
        self, config: Config, folder: RunFolder, source: ModelSource, first_step: int, stack: ExitStack
    ) -> None:
        """`first_step` is the first whose line is still to be logged."""
        self.config = config
        self.folder = folder
        self.decode = source.decode
        self.board: Any = None
        self.wandb: Any = None
        self._started = time.monotonic()
        self._timed_steps = 0
        # For `pppo show`, which must work before there is a checkpoint.
        replace_text(folder.tokenizer, source.tokenizer.backend_tokenizer.to_str())
        if config.logging.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = stack.enter_context(
                SummaryWriter(folder.path / "tensorboard", purge_step=first_step)
            )
        if project := config.logging.wandb_project:
            import wandb

            name = hashlib.sha256(bytes(folder.path.resolve())).hexdigest()[:16]  # the same when resumed
            settings = config.model_dump(mode="json")
            run = wandb.init(project=project, id=name, resume="allow", dir=folder.path, config=settings)
            run.define_metric("*", step_metric="step")
            self.wandb = stack.enter_context(run)

    def record_samples(self, step: int, groups: list[Group]) -> None:
        write_rollouts(self.folder.rollouts_of(step), groups, self.config.logging.rollout_tokens)
        if self.board:
            for number, sample in enumerate(self._some_samples(groups)):
                text = "\n".join(f"{name}: {cell}" for name, cell in zip(SAMPLE_COLUMNS, sample, strict=True))
                # TensorBoard reads Markdown, in which an indented block stays text.
                self.board.add_text(f"samples/{number}", textwrap.indent(text, "    ", lambda _: True), step)
        if self.wandb:
            import wandb

            table = wandb.Table(columns=list(SAMPLE_COLUMNS), data=self._some_samples(groups))
            self.wandb.log({"step": step, "samples": table})

    def record(self, metrics: dict[str, Any]) -> None:
        self.folder.add_metrics(metrics)
        with tqdm.external_write_mode():
            print(terminal_line(metrics, self._seconds_left(metrics)), flush=True)
        if self.board:
            for name, value in metrics.items():
                if name != "step" and isinstance(value, int | float):
                    self.board.add_scalar(name, value, metrics["step"])
        if self.wandb:
            self.wandb.log(metrics)

    def _seconds_left(self, metrics: dict[str, Any]) -> float | None:
        """At the pace of this process's steps so far, their validations and saves included."""
        if "step_seconds" not in metrics:
            self._started = time.monotonic()
            return None
        self._timed_steps += 1
        steps_left = self.config.steps - metrics["step"]
        return (time.monotonic() - self._started) / self._timed_steps * steps_left if steps_left else None

    def _some_samples(self, groups: list[Group]) -> list[list[Any]]:
        samples = []
        for group in groups[:SAMPLED_QUESTIONS]:
            problem = group.prompt.problem
            ranked = sorted(group.outputs, key=lambda output: output.reward)
            for output in (ranked[-1], ranked[0]):
                prefix = self.decode(output.ids[: output.prefix_length])
                rest = self.decode(output.ids[output.prefix_length :])
                samples.append(
                    [problem.question, problem.answer, prefix, rest, output.score, output.advantage]
                )
        return samples
