"""What a person watching sees: a line a step, TensorBoard, and optionally Weights & Biases."""

import hashlib
import importlib.util
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean
from time import perf_counter
from typing import Any

from tqdm import tqdm

from pppo_megatron.config import Config
from pppo_megatron.errors import InputError
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.training.rollouts import write_rollouts
from pppo_megatron.types import Group, Response

SHOWN = {
    "reward": "reward {:.2f}",
    "accuracy": "right {:.1%}",
    "eta": "η {:.0%}",
    "truncation_rate": "cut off {:.0%}",
    "saved_share": "saved {:.0%}",
    "entropy": "entropy {:.2f}",
    "kl": "KL {:.2g}",
    "grad_norm": "grad {:.2g}",
    "clip_fraction": "clipped {:.1%}",
    "log_prob_gap": "gap {:.0e}",
    "sample_seconds": "sample {:.1f}s",
    "train_seconds": "train {:.1f}s",
    "sync_seconds": "sync {:.1f}s",
    "validation_accuracy": "validation {:.1%}",
}


def rollout_metrics(groups: list[Group], graded: bool) -> dict[str, float]:
    """A step's figures that hold for any method. `graded` is False for a set that no grader can score."""
    outputs = [output for group in groups for output in group.outputs]
    continuations = [continuation for output in outputs for continuation in output.continuations]
    responses: list[Response] = [*outputs, *continuations]
    tokens = sum(len(output.ids) for output in outputs)
    metrics = {
        "reward": fmean(output.reward for output in outputs),
        "truncation_rate": fmean(output.truncated for output in outputs),
        # The mean of −log p over sampled tokens estimates the policy's entropy, with no pass over the logits.
        "entropy": -sum(sum(output.log_probs or ()) for output in outputs) / tokens,
        "output_tokens": tokens,
        "prefix_tokens": sum(output.prefix_length for output in outputs),
        "decoded_tokens": sum(output.decoded_tokens for output in outputs),
        "exhausted_answers": sum(response.verdict.exhausted for response in responses),
        "questions": len(groups),
        "kept_questions": sum(group.kept for group in groups),
    }
    if graded:
        metrics["accuracy"] = fmean(output.correct for output in outputs)
        metrics["score"] = fmean(output.score for output in outputs)
    # These openings are known to allow a right answer, so a fall here points at the untrained rest.
    if finishes := [c.correct for output in outputs if output.correct for c in output.continuations]:
        metrics["finish_accuracy"] = fmean(finishes)
    figures = defaultdict(list)
    for output in outputs:
        for name, value in output.verdict.figures.items():
            figures[f"verifier/{name}"].append(value)
    return metrics | {name: fmean(values) for name, values in figures.items()}


class Stopwatch:
    """Seconds by phase."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = perf_counter()
        yield
        self._seconds[phase] = self._seconds.get(phase, 0) + perf_counter() - start

    def take(self) -> dict[str, float]:
        seconds, self._seconds = self._seconds, {}
        return {f"{phase}_seconds": value for phase, value in seconds.items()}


def check_logging(config: Config) -> None:
    if config.logging.wandb_project and not importlib.util.find_spec("wandb"):
        raise InputError("logging.wandb_project is set, but the wandb package is not installed")


class Monitor:
    """Lives on the leading rank. `stack` closes it."""

    def __init__(self, config: Config, folder: RunFolder, first_step: int, stack: ExitStack) -> None:
        self.folder, self.board, self.wandb = folder, None, None
        done = max(first_step - 1, 0)
        self.bar = stack.enter_context(tqdm(desc="steps", total=config.steps, initial=done, disable=None))
        if config.logging.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = stack.enter_context(
                SummaryWriter(folder.path / "tensorboard", purge_step=first_step)
            )
        if project := config.logging.wandb_project:
            import wandb

            name = hashlib.sha256(bytes(folder.path.resolve())).hexdigest()[:16]  # the same when resumed
            run = wandb.init(
                project=project, id=name, resume="allow", dir=folder.path, config=config.model_dump()
            )
            run.define_metric("*", step_metric="step")
            self.wandb = stack.enter_context(run)

    def record_samples(self, step: int, groups: list[Group]) -> None:
        write_rollouts(self.folder.rollouts_of(step), groups)

    def record(self, metrics: dict[str, Any]) -> None:
        step = metrics["step"]
        if step:
            self.bar.update()
        self.folder.add_metrics(metrics)
        shown = [form.format(metrics[name]) for name, form in SHOWN.items() if metrics.get(name) is not None]
        shown += [f"{name} {value:.1%}" for name, value in metrics.items() if name.startswith("evaluation/")]
        with tqdm.external_write_mode():
            print(f"step {step}", *shown, sep=" | ", flush=True)
        if self.board:
            for name, value in metrics.items():
                if name != "step" and isinstance(value, int | float):
                    self.board.add_scalar(name, value, step)
        if self.wandb:
            self.wandb.log(metrics)
