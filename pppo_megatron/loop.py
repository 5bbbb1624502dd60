"""Algorithm 1."""

import logging
import time
from contextlib import ExitStack
from statistics import fmean
from typing import Any

from pppo_megatron.config import Config
from pppo_megatron.data.splits import draw
from pppo_megatron.errors import RunError
from pppo_megatron.methods.dynamic_sampling import dynamic_sampling
from pppo_megatron.rollout.engine import Sampling
from pppo_megatron.rollout.sampler import Plan, stream_seed
from pppo_megatron.run import Run
from pppo_megatron.training.monitor import rollout_metrics
from pppo_megatron.training.step import assess, learn
from pppo_megatron.types import Group
from pppo_megatron.world import World

log = logging.getLogger(__name__)


def train(world: World, config: Config) -> None:
    with ExitStack() as stack:
        run = Run(config, world, stack)
        if run.progress.step == 0 and (measured := measure(run)):
            run.record({"eta": run.progress.schedule.eta} | measured, [])
        run.save()
        longest = 0.0
        while run.progress.step < config.steps:
            started = time.time()
            with run.clock("step"):
                groups, metrics = step(run)
            run.record(metrics | measure(run), groups)
            run.save()
            longest = max(longest, time.time() - started)
            if run.progress.step < config.steps and out_of_time(run, longest):
                run.save(stopping=True)
                log.info(
                    "stopping after step %d, as the deadline is near; run again to go on", run.progress.step
                )
                return


def step(run: Run) -> tuple[list[Group], dict[str, Any]]:
    """Lines 2 to 15."""
    config, progress = run.config, run.progress
    algorithm, rollout, eta = config.algorithm, config.rollout, progress.schedule.eta
    progress.step += 1
    sampling = Sampling(rollout.temperature)
    sizes = algorithm.outputs, rollout.max_response_tokens
    plan = Plan(*sizes, sampling, algorithm.continuations, eta, log_probs=True, budget=algorithm.budget)

    def sample(questions: int, retry: int = 0) -> list[Group]:
        prompts = draw(run.inputs.train, progress.position, questions, config.seed)
        progress.position += questions
        seed = stream_seed(config.seed, f"retry {retry}" if retry else "train", progress.step)
        return run.sampler.sample(prompts, plan, seed)

    run.engine.take_metrics()  # those of a validation
    with run.clock("sample"):
        if algorithm.method.dynamic_sampling:
            groups = dynamic_sampling(sample, rollout.questions_per_step, algorithm.sampling_rounds)
        else:
            groups = sample(rollout.questions_per_step)
    metrics = {"eta": eta} | run.engine.take_metrics()

    with run.trainer_turn() as trainer, run.clock("train"):
        groups = assess(trainer.passes, groups, algorithm, rollout.max_response_tokens)
        metrics |= learn(trainer, groups, algorithm, run.reference)
    if (gap := metrics.get("log_prob_gap", 0)) > rollout.max_log_prob_gap:
        raise RunError(
            f"at step {progress.step} the trainer's and the engine's log-probs differ by {gap:.3g} nats a token, "
            f"above rollout.max_log_prob_gap={rollout.max_log_prob_gap}: they are not running the same model"
        )
    return groups, metrics | rollout_metrics(groups, plan)


def measure(run: Run) -> dict[str, float]:
    """Validation and benchmarks, each on its own schedule and after the last step."""
    config, step = run.config, run.progress.step
    metrics: dict[str, float] = {}
    if run.inputs.validation and (on_schedule(run) or step == config.steps):
        metrics |= validate(run)
    if config.evaluation.every and (step % config.evaluation.every == 0 or step == config.steps):
        metrics |= run.evaluate()
    return metrics


def validate(run: Run) -> dict[str, float]:
    """Lines 16 to 18."""
    config, progress, settings = run.config, run.progress, run.config.validation
    sampling = Sampling(settings.temperature, settings.top_p, settings.top_k)
    plan = Plan(settings.samples, config.rollout.max_response_tokens, sampling)
    seed = stream_seed(config.seed, "validation", progress.step)
    with run.clock("validation"):
        groups = run.sampler.sample(run.inputs.validation, plan, seed, "validating")
    accuracy = fmean(output.correct for group in groups for output in group.outputs)
    progress.validations.append((progress.step, progress.schedule.eta, accuracy))
    if on_schedule(run):  # the extra one at the last step must not move η, as the run may be extended
        progress.schedule = progress.schedule.after(accuracy, config.algorithm.prefix)
    return {"validation_accuracy": accuracy}


def out_of_time(run: Run, longest_step: float) -> bool:
    """The next step may bring a validation and a save, and a validation takes about as long as a step."""
    deadline = run.config.deadline
    return deadline is not None and run.world.broadcast(time.time() + 3 * longest_step > deadline)


def on_schedule(run: Run) -> bool:
    return run.progress.step % run.config.validation.every == 0
