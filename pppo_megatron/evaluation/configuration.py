"""The settings of `pppo eval` and `pppo probe`: those that are given, then those that the model was trained with."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pppo_megatron.config import EvalConfig, ProbeConfig
from pppo_megatron.evaluation.benchmarks import BENCHMARKS
from pppo_megatron.evaluation.origin import Origin, find_origin, is_run
from pppo_megatron.evaluation.recorded_verifier import find_verifier
from pppo_megatron.parsing import flatten, load_settings
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.section import Section


def load_eval_config[C: EvalConfig](
    kind: type[C], model: str, values: Mapping[str, Any], overrides: Sequence[str] = ()
) -> C:
    """The settings with which to evaluate or probe `model`. Nothing is downloaded.

    Args:
        kind: `EvalConfig` or `ProbeConfig`.
        model: A Hub id, a model's folder or a run's folder.
        values: Settings by dotted key.
        overrides: `key=value` words from the command line.
    """
    command = "probe" if kind is ProbeConfig else "eval"
    label = re.sub(r"[^\w.-]+", "-", model).strip(".-")
    defaults: dict[str, Any] = {
        "model.path": model,
        "output_dir": f"runs/{command}/{label}",
        "evaluation.benchmarks": ["aime24"] if kind is ProbeConfig else list(BENCHMARKS),
    }
    named = Path(model).expanduser()
    if is_run(named):
        origin = find_origin(named)
        defaults["model.path"] = origin.folder
        defaults["output_dir"] = named / command
        if origin.settings:
            defaults["rollout.engine"] = origin.settings.rollout.engine
    config = load_settings(kind, overrides, defaults | dict(flatten(values)))
    folder = Path(config.model.path).expanduser()
    return as_trained(config, find_origin(folder)) if folder.is_dir() else config


def as_trained[C: EvalConfig](config: C, origin: Origin) -> C:
    """`config`, with the run's type, wording and grading wherever it gives none. A second call changes nothing."""
    trained = origin.settings
    if trained is None:
        return config
    grading = trained.grading
    if grading.user_verifier is not None and "verifier" not in config.grading.model_fields_set:
        grading = grading.model_copy(update={"verifier": find_verifier(origin, grading.user_verifier)})
    grading_keys = set(GradingSettings.model_fields) - {"workers"}  # which depends on the machine
    sections = {
        "model": _filled(config.model, trained.model, {"dtype"}),
        "data": _filled(config.data, trained.data, {*trained.data.wording, "gold"}),
        "grading": _filled(config.grading, grading, grading_keys),
    }
    return config.model_copy(update=sections)


def _filled[S: Section](given: S, recorded: Section, keys: set[str]) -> S:
    return given.model_copy(update={key: getattr(recorded, key) for key in keys - given.model_fields_set})
