"""`train`, `evaluate` and `probe`, for scripts and notebooks."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pppo_megatron.config import EvalConfig, ProbeConfig, load_config
from pppo_megatron.evaluation.configuration import load_eval_config
from pppo_megatron.isolation import call_in_new_process
from pppo_megatron.training.folder import RunFolder


@dataclass(frozen=True)
class TrainResult:
    """What `train` returns."""

    output_dir: Path
    metrics: list[dict[str, Any]]
    """The lines of `metrics.jsonl`, those before a resume included. Step 0 has one only if it was validated."""
    model_dir: Path
    """The model after the last step that was done: `hf/`, or a checkpoint if the `deadline` came first."""


@dataclass(frozen=True)
class EvalResult:
    """What `evaluate` and `probe` return."""

    output_dir: Path
    metrics: list[dict[str, Any]]
    """One for each benchmark, in order, with the fields of its result file. An evaluation's has `benchmark`,
    `accuracy`, `accuracy_low`, `accuracy_high`, `score` and `step`. `sample_files` are relative to `output_dir`."""


def train(recipe: str | Path, overrides: Mapping[str, Any] | None = None) -> TrainResult:
    """Train a model, or resume its run, as `pppo train` does.

    The run has processes of its own, one for each rank. So a script needs no `__main__` guard, its signal handlers
    and logging stay as they are, and the GPUs are free afterwards. Interrupting it saves the last finished step.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        overrides: Settings by dotted key.

    Raises:
        InputError: A setting or a file is wrong. No model has been loaded.
        RunError: The run could not go on. Calling again resumes it.

    Example:
        result = train("quickstart", {"steps": 20, "algorithm.name": "grpo", "output_dir": "runs/grpo"})
        print(result.metrics[-1]["validation_accuracy"], result.model_dir)
    """
    config = load_config(recipe, overrides or {})
    call_in_new_process("pppo_megatron.loop:train_on_this_machine", config)
    folder = RunFolder(Path(config.output_dir).expanduser().absolute())
    metrics = folder.read_metrics()
    step = metrics[-1]["step"]
    model_dir = folder.final if step == config.steps else folder.checkpoint(step)
    return TrainResult(folder.path, metrics, model_dir)


def evaluate(model: str | Path, overrides: Mapping[str, Any] | None = None) -> EvalResult:
    """Measure a model's accuracy on benchmarks, as `pppo eval` does. Like `train`, it has processes of its own.

    A model that a run made is put to the test with that run's wording and grading, unless `overrides` says otherwise.
    Samples that are already in `output_dir` are graded again, not drawn again.

    Args:
        model: A Hub id, a Hugging Face folder, a Megatron checkpoint, or a run's folder for its latest weights.
        overrides: Settings by dotted key. `evaluation.benchmarks` is by default the paper's five.

    Raises:
        InputError: A setting or a file is wrong. No model has been loaded.
        RunError: The evaluation could not go on. Calling again resumes it.

    Example:
        result = evaluate("runs/grpo", {"evaluation.benchmarks": ["test.jsonl"], "evaluation.samples": 8})
        print(result.metrics[0]["accuracy"], result.metrics[0]["step"])
    """
    config = load_eval_config(EvalConfig, str(model), overrides or {})
    return _measure("pppo_megatron.evaluation.evaluation:evaluate_on_this_machine", config)


def probe(model: str | Path, overrides: Mapping[str, Any] | None = None) -> EvalResult:
    """Measure how strongly a model's openings decide its answers, as `pppo probe` does.

    The arguments and exceptions are those of `evaluate`, and `evaluation.benchmarks` is by default AIME'24.

    Example:
        result = probe("Qwen/Qwen3-4B", {"probe.sweep": []})
        gap, low, high = result.metrics[0]["cuts"][0.15]["gap"]
    """
    config = load_eval_config(ProbeConfig, str(model), overrides or {})
    return _measure("pppo_megatron.evaluation.probes:probe_on_this_machine", config)


def _measure(function: str, config: EvalConfig) -> EvalResult:
    results = call_in_new_process(function, config)
    output_dir = Path(config.output_dir).expanduser().absolute()
    return EvalResult(output_dir, [result.as_metrics() for result in results])
