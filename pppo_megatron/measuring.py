"""Validation and benchmarks during a run. Both sample and count as `pppo eval` does."""

from itertools import chain
from typing import Any

from pppo_megatron.evaluation.conditions import describe_grader
from pppo_megatron.evaluation.evaluation import evaluate_benchmark, summarize
from pppo_megatron.evaluation.results import Producer
from pppo_megatron.evaluation.samples import SavedSampler, kv_dtype, sampling_plan, without_texts
from pppo_megatron.model.fingerprint import tensors_fingerprint
from pppo_megatron.rollout.sampler import stream_seed
from pppo_megatron.run import Run
from pppo_megatron.training.metrics import cut_off_metrics
from pppo_megatron.training.rollouts import write_rollouts
from pppo_megatron.types import Group


def measure(run: Run) -> dict[str, Any]:
    """Validate and run the benchmarks, each if it is due: on its own schedule, and after the last step.

    Sampling may be interrupted, so the run's progress changes only after all of it.
    """
    config = run.config
    progress = run.progress
    is_last = progress.step == config.steps
    on_schedule = progress.step % config.validation.every == 0
    metrics: dict[str, Any] = {}
    if run.inputs.validation and (on_schedule or is_last):
        with run.clock("validation"):
            metrics |= _validate(run)
    if config.evaluation.every and (progress.step % config.evaluation.every == 0 or is_last):
        with run.clock("evaluation"):
            metrics |= _run_benchmarks(run)

    score = metrics.get("validation_score")
    if score is not None:
        progress.validations.append((progress.step, progress.schedule.eta, score))
        if on_schedule:  # the extra one at the last step must not move η, as the run may be extended
            progress.schedule = run.method.next_schedule(progress.schedule, score)
    return metrics


def _validate(run: Run) -> dict[str, Any]:
    config = run.config
    plan = sampling_plan(config.validation, config.validation.samples, config.rollout.max_response_tokens)
    seed = stream_seed(config.seed, "validation", run.progress.step)
    groups = run.sampler.sample(run.inputs.validation, plan, seed, "validating")
    return run.world.lead(lambda: _record_validation(run, groups))


def _record_validation(run: Run, groups: list[Group]) -> dict[str, Any]:
    """Store the samples like a step's rollouts, which bounds their size, and return their figures."""
    write_rollouts(run.folder.validation_of(run.progress.step), groups, run.config.logging.rollout_tokens)
    summary = summarize([without_texts(group) for group in groups], run.config.rollout.max_response_tokens)
    figures = {
        **summary["accuracy"].as_metrics("accuracy"),
        "score": summary["score"],
        "mean_length": summary["mean_length"],
        "truncation_rate": summary["truncation_rate"],
        "exhausted_answers": summary["exhausted"],
        "kv_dtype": kv_dtype(run.sampler.engine),
        **cut_off_metrics(list(chain.from_iterable(group.outputs for group in groups))),
    }
    return {f"validation_{name}": value for name, value in figures.items()}


def _run_benchmarks(run: Run) -> dict[str, float]:
    config = run.config
    step = run.progress.step
    with run.policy.trainer_at_hand() as trainer:
        weights = tensors_fingerprint(trainer.weights(), run.source.config)
    producer = Producer(
        model=f"{run.folder.path} at step {step}",
        step=step,
        weights=weights,
        dtype=config.model.dtype,
        engine=config.rollout.engine,
        levers=run.sampler.engine.levers,
        seed=config.seed,
    )
    grader = describe_grader(run.provenance.sources.verifier, config.grading)
    saved = SavedSampler(run.sampler, config, run.folder.evaluation(step), producer, grader)
    cap = min(config.evaluation.max_response_tokens, config.rollout.max_response_tokens)
    metrics = {}
    for name, prompts in run.inputs.benchmarks.items():
        result = evaluate_benchmark(saved, name, prompts, cap)
        metrics[f"evaluation/{name}"] = result.accuracy.mean
        if config.grading.user_verifier and result.score is not None:
            metrics[f"evaluation_score/{name}"] = result.score
    return metrics
