"""Validation and benchmarks during a run."""

from statistics import fmean

from pppo_megatron.evaluation.evaluation import evaluate
from pppo_megatron.evaluation.samples import SavedSampler
from pppo_megatron.evaluation.statistics import accuracy
from pppo_megatron.rollout.engine import Sampling
from pppo_megatron.rollout.sampler import Plan, stream_seed
from pppo_megatron.run import Run
from pppo_megatron.training.metrics import cut_off_metrics
from pppo_megatron.training.rollouts import write_rollouts


def measure(run: Run) -> dict[str, float]:
    """Each is on its own schedule, and also follows the last step.

    Sampling may be interrupted, so the run's progress changes only after all of it.
    """
    config, progress = run.config, run.progress
    step, is_last = progress.step, progress.step == config.steps
    on_schedule = step % config.validation.every == 0
    metrics: dict[str, float] = {}
    if run.inputs.validation and (on_schedule or is_last):
        metrics |= _validate(run)
    if config.evaluation.every and (step % config.evaluation.every == 0 or is_last):
        metrics |= _benchmarks(run)
    if (score := metrics.get("validation_score")) is not None:
        progress.validations.append((step, progress.schedule.eta, score))
        if on_schedule:  # the extra one at the last step must not move η, as the run may be extended
            progress.schedule = run.method.next_schedule(progress.schedule, score)
    return metrics


def _validate(run: Run) -> dict[str, float]:
    config, settings = run.config, run.config.validation
    sampling = Sampling(settings.temperature, settings.top_p, settings.top_k)
    plan = Plan(settings.samples, config.rollout.max_response_tokens, sampling)
    seed = stream_seed(config.seed, "validation", run.progress.step)
    with run.clock("validation"):
        groups = run.sampler.sample(run.inputs.validation, plan, seed, "validating")
    if run.world.leads:
        write_rollouts(run.folder.validation_of(run.progress.step), groups, config.logging.rollout_tokens)
    outputs = [output for group in groups for output in group.outputs]
    estimate = accuracy([[output.correct for output in group.outputs] for group in groups])
    figures = {
        "accuracy": estimate.mean,
        "accuracy_low": estimate.low,
        "accuracy_high": estimate.high,
        "score": fmean(output.score for output in outputs),
        **cut_off_metrics(outputs),
    }
    return {f"validation_{name}": value for name, value in figures.items()}


def _benchmarks(run: Run) -> dict[str, float]:
    config, step = run.config, run.progress.step
    saved = SavedSampler(run.sampler, config.evaluation, config.seed, run.folder.evaluation(step), step)
    cap = min(config.evaluation.max_response_tokens, config.rollout.max_response_tokens)
    with run.clock("evaluation"):
        results = evaluate(saved, f"{run.folder.path} at step {step}", run.inputs.benchmarks, cap)
    return {f"evaluation/{result.benchmark}": result.accuracy.mean for result in results}
