"""What a person watching sees: a line a step, TensorBoard, and optionally Weights & Biases."""

import hashlib
import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from statistics import fmean
from time import perf_counter
from typing import Any

from tqdm import tqdm

from pppo_megatron.config import Config
from pppo_megatron.errors import InputError
from pppo_megatron.methods.budget import round_tokens
from pppo_megatron.methods.rewards import reward
from pppo_megatron.rollout.sampler import Plan
from pppo_megatron.training.folder import RunFolder
from pppo_megatron.types import Continuation, Group, Output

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


def rollout_metrics(groups: list[Group], plan: Plan) -> dict[str, float]:
    outputs = [output for group in groups for output in group.outputs]
    continuations = [continuation for output in outputs for continuation in output.continuations]
    samples: list[Output | Continuation] = [*outputs, *continuations]
    tokens = sum(len(output.ids) for output in outputs)
    metrics = {
        "reward": fmean(map(reward, outputs)),
        "accuracy": fmean(output.correct for output in outputs),
        "truncation_rate": fmean(output.truncated for output in outputs),
        # The mean of −log p over sampled tokens estimates the policy's entropy, with no pass over the logits.
        "entropy": -sum(sum(output.log_probs or ()) for output in outputs) / tokens,
        "output_tokens": tokens,
        "prefix_tokens": sum(output.prefix_length for output in outputs),
        "decoded_tokens": tokens + sum(continuation.length for continuation in continuations),
        "exhausted_answers": sum(sample.exhausted for sample in samples),
        "questions": len(groups),
        "kept_questions": sum(group.kept for group in groups),
    }
    if plan.budgeted:  # an estimate, as what was not sampled has no length
        saved = sum(
            (plan.branches - len(g.outputs[0].continuations)) * round_tokens(g.outputs) for g in groups
        )
        metrics |= {"saved_tokens": saved, "saved_share": saved / (saved + metrics["decoded_tokens"])}
    if not groups[0].prompt.problem.answer:
        del metrics["accuracy"]
    # These openings are known to allow a right answer, so a fall here points at the untrained rest.
    if finishes := [c.correct for output in outputs if output.correct for c in output.continuations]:
        metrics["finish_accuracy"] = fmean(finishes)
    return metrics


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

    def record(self, metrics: dict[str, Any], groups: list[Group]) -> None:
        step = metrics["step"]
        if step:
            self.folder.add_rollouts(step, groups)
            self.bar.update()
        self.folder.add_metrics(metrics)
        shown = [form.format(metrics[name]) for name, form in SHOWN.items() if name in metrics]
        shown += [f"{name} {value:.1%}" for name, value in metrics.items() if name.startswith("evaluation/")]
        with tqdm.external_write_mode():
            print(f"step {step}", *shown, sep=" | ", flush=True)
        if self.board:
            for name in metrics.keys() - {"step"}:
                self.board.add_scalar(name, metrics[name], step)
        if self.wandb:
            self.wandb.log(metrics)
