"""Algorithm 1, for PPPO and for any other method.

Every rank runs this loop. A step's groups are on the leader alone: on the other ranks their list is empty.
"""

import logging
import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from typing import Any

import torch

from pppo_megatron.config import Config
from pppo_megatron.data.splits import draw
from pppo_megatron.errors import Interrupted, NoProgress, RunError
from pppo_megatron.interrupts import deferred_signals
from pppo_megatron.measuring import measure
from pppo_megatron.methods import Method
from pppo_megatron.ranks import local_ranks, run_ranks
from pppo_megatron.rollout.engine import Sampling
from pppo_megatron.rollout.sampler import Plan, stream_seed
from pppo_megatron.run import Run
from pppo_megatron.training.metrics import rollout_metrics
from pppo_megatron.training.step import assess, learn
from pppo_megatron.types import Group
from pppo_megatron.world import World

log = logging.getLogger(__name__)


def train_on_this_machine(config: Config) -> None:
    """Start the ranks that the layout needs, or join those of torchrun, and train on them."""
    run_ranks(lambda: local_ranks(config.parallel, torch.cuda.device_count()), train, config)


def train(world: World, config: Config) -> None:
    """One rank's part of a run."""
    with ExitStack() as stack:
        run = Run(config, world, stack)
        stack.enter_context(deferred_signals())
        try:
            loop(run)
        except Interrupted:
            stop_early(run, "as it was interrupted")
            raise


def loop(run: Run) -> None:
    evaluate(run)  # the untrained model, or a step whose validation was interrupted
    run.begin_saving()
    longest_step = 0.0
    while run.progress.step < run.config.steps:
        started = time.time()
        with run.clock("step"):
            groups, figures = sample(run)
            run.finish_saving()
            groups = score(run, groups)
            figures |= update(run, groups)
            sync(run)
        advance(run, groups, figures)
        evaluate(run)
        stop_if_stalled(run)
        run.begin_saving()
        longest_step = max(longest_step, time.time() - started)
        if out_of_time(run, longest_step):
            return stop_early(run, "as the deadline is near")
    run.finish_saving()
    log.info("finished at step %d; the model is in %s", run.progress.step, run.folder.final)


def sample(run: Run) -> tuple[list[Group], dict[str, Any]]:
    """Draw questions, and sample and grade their outputs and continuations. Also returns the engine's figures."""
    config, method, progress = run.config, run.method, run.progress
    plan = Plan(
        outputs=config.algorithm.outputs,
        max_tokens=config.rollout.max_response_tokens,
        sampling=Sampling(config.rollout.temperature),
        continuations=method.continuations,
        cut=lambda ids, log_probs: method.cut(ids, log_probs, progress.schedule.eta),
        log_probs=True,
        allot=method.continuation_counts if method.allots_continuations else None,
        keep_continuations=method.trains_continuations,
        prefix_routes_only=method.reads_only_prefixes,
    )
    position, calls = progress.position, count()

    def sample_questions(questions: int) -> list[Group]:
        nonlocal position
        prompts = draw(run.inputs.train, position, questions, config.seed)
        position += questions
        stream = f"retry {call}" if (call := next(calls)) else "train"
        return run.sampler.sample(prompts, plan, stream_seed(config.seed, stream, progress.step + 1))

    run.policy.engine.take_metrics()  # those of a validation
    with run.clock("sample"):
        groups = _collect(method, sample_questions, config.rollout.questions_per_step, run.world)
    progress.position = position  # only now, so that an interrupted step draws the same questions again
    return groups, {"eta": progress.schedule.eta} | run.policy.engine.take_metrics()


def _collect(
    method: Method, sample_questions: Callable[[int], list[Group]], questions: int, world: World
) -> list[Group]:
    """The leader's method decides how many questions each round draws, and the other ranks follow it."""
    if not world.leads:
        while (asked := world.broadcast(None)) is not None:
            sample_questions(asked)
        return []
    groups = method.collect(lambda asked: sample_questions(world.broadcast(asked)), questions)
    world.broadcast(None)
    return groups


def score(run: Run, groups: list[Group]) -> list[Group]:
    """Give the devices to the trainer, and each output its reward and advantage (Eq. 10 and 4)."""
    with run.clock("sync"):
        run.policy.to_trainer()
    with run.clock("train"):
        return assess(run.policy.trainer.passes, groups, run.method)


def update(run: Run, groups: list[Group]) -> dict[str, Any]:
    """Maximise the method's objective (Eq. 2), and check that the trainer and the engine ran the same model."""
    config, step = run.config, run.progress.step + 1
    rate = config.optimizer.rate(step, config.steps)
    run.policy.trainer.set_learning_rate(rate)
    with run.clock("train"):
        figures = learn(run.policy.trainer, groups, run.method, run.policy.reference)
    if (gap := figures.get("log_prob_gap", 0)) > config.rollout.max_log_prob_gap:
        raise RunError(
            f"at step {step} the trainer's and the engine's log-probs differ by {gap:.3g} nats a token, above "
            f"rollout.max_log_prob_gap={config.rollout.max_log_prob_gap}: they are not running the same model"
        )
    return figures | {"lr": rate}


def sync(run: Run) -> None:
    """Give the devices back to the engine, with the new weights."""
    with run.clock("sync"):
        run.policy.sync(run.progress.step + 1)


def advance(run: Run, groups: list[Group], figures: dict[str, Any]) -> None:
    """Count the step as done. Its line is logged once it has been evaluated."""
    progress = run.progress
    progress.step += 1
    if figures["updates"]:
        progress.idle_steps = progress.nonfinite_steps = 0
    else:
        progress.idle_steps += 1
        if not math.isfinite(figures["grad_norm"]):
            progress.nonfinite_steps += 1
    line = run.world.lead(
        lambda: figures | rollout_metrics(groups, run.inputs.graded) | run.method.metrics(groups)
    )
    if changed := {c.key: c.after for c in progress.changes if c.step == progress.step}:
        line["changed_settings"] = changed
    progress.unfinished_line = line
    run.record_samples(groups)


def evaluate(run: Run) -> None:
    """Validate and run benchmarks where they are due, which may raise η (Eq. 6). Then log the step's line."""
    progress = run.progress
    if progress.unfinished_line is None:
        return
    eta = progress.schedule.eta
    if line := progress.unfinished_line | measure(run):
        run.record({"eta": eta} | line)
    progress.unfinished_line = None


def stop_if_stalled(run: Run) -> None:
    progress, settings = run.progress, run.config.optimizer
    if progress.nonfinite_steps >= settings.max_nonfinite_steps:
        cause = (
            f"the gradient was not finite in {progress.nonfinite_steps} steps (optimizer.max_nonfinite_steps)"
        )
        remedy = "lower optimizer.lr, or turn model.fp8 off"
    elif progress.idle_steps >= settings.max_idle_steps:
        cause = f"{progress.idle_steps} steps in a row had no signal (optimizer.max_idle_steps)"
        remedy = "all samples of a question got the same reward, so look at them with `pppo show`"
    else:
        return
    raise NoProgress(
        f"stopping at step {progress.step}, as {cause}: {remedy}. No checkpoint has been pruned since "
        f"step {progress.step - progress.idle_steps}, the last that changed the model"
    )


def out_of_time(run: Run, longest_step: float) -> bool:
    """The next step may bring a validation and a save, and a validation takes about as long as a step."""
    deadline = run.config.deadline
    if deadline is None or run.progress.step == run.config.steps:
        return False
    needed = 3 * (longest_step + run.saver.longest_seconds)
    return run.world.broadcast(time.time() + needed > deadline)


def stop_early(run: Run, reason: str) -> None:
    """Save the last finished step. This needs neither the engine nor the grader, which may be gone."""
    run.policy.close()
    if run.progress.unfinished_line:  # a resume replaces it with the whole line
        run.record(run.progress.unfinished_line)
    run.begin_saving(stopping=True)
    run.finish_saving()
    log.info("stopping after step %d, %s; run again to go on", run.progress.step, reason)
