"""`train` for scripts and notebooks."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pppo_megatron.config import load_config
from pppo_megatron.isolation import call_in_new_process
from pppo_megatron.training.folder import RunFolder


@dataclass(frozen=True)
class TrainResult:
    output_dir: Path
    metrics: list[dict[str, Any]]
    """The lines of `metrics.jsonl`, those before a resume included. Step 0 has one only if it was validated."""
    model_dir: Path
    """The model after the last step that was done: `hf/`, or a checkpoint if the `deadline` came first."""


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
    return TrainResult(
        folder.path, metrics, folder.final if step == config.steps else folder.checkpoint(step)
    )
