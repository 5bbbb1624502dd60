"""From a recipe and its overrides to a run's settings."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, ValidationError

from pppo_megatron.errors import InputError
from pppo_megatron.methods import AlgorithmSettings
from pppo_megatron.methods.loading import BUILT_IN, method_class
from pppo_megatron.parsing import fields, flatten, load_settings, read_yaml
from pppo_megatron.settings import Config, EvalConfig, ProbeConfig

__all__ = [
    "Config",
    "EvalConfig",
    "ProbeConfig",
    "load_config",
    "make_config",
    "read_recipe",
    "stored_config",
]

log = logging.getLogger(__name__)

RECIPES = Path(__file__).parent / "recipes"
METHOD = "algorithm.name"
TUNED_TO_A_METHOD = (
    "algorithm.outputs",
    "algorithm.continuations",
    "algorithm.budget",
    "algorithm.prefix",
    "algorithm.clip_high",
    "algorithm.kl",
    "algorithm.suffix_weight",
)
"""A recipe's values for these are left behind when an override names another method."""


def load_config(recipe: str | Path, overrides: Sequence[str] | Mapping[str, Any] = ()) -> Config:
    """The settings of a training run.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        overrides: `key=value` words from the command line, or a mapping from dotted keys to values.
    """
    words: Sequence[str] = ()
    if isinstance(overrides, Mapping):
        given = dict(flatten(dict(overrides)))
        values = _merged(read_recipe(recipe), given)
    else:
        words = overrides
        given = dict(word.partition("=")[::2] for word in words)
        values = _merged(read_recipe(recipe), {METHOD: given[METHOD]} if METHOD in given else {})
    values["overridden"] = sorted({*(values.get("overridden") or ()), *given})
    return make_config(values, words)


def read_recipe(recipe: str | Path, extended_by: tuple[Path, ...] = ()) -> dict[str, Any]:
    """A recipe's values by dotted key, on top of those of the recipe that it `extends`. Nothing is checked yet."""
    folder = extended_by[-1].parent if extended_by else Path()
    path = folder / Path(recipe).expanduser()
    if not path.is_file():
        path = RECIPES / f"{recipe}.yaml"
    if not path.is_file():
        shipped = ", ".join(sorted(path.stem for path in RECIPES.glob("*.yaml")))
        raise InputError(f"{str(recipe)!r} is neither a file nor a shipped recipe ({shipped})")
    if path.resolve() in extended_by:
        raise InputError(f"the recipe {path} extends itself")
    values = dict(flatten(read_yaml(path)))
    parent = values.pop("extends", None)
    if parent is None:
        return values
    if not isinstance(parent, str):
        raise InputError(f"{path}: `extends` takes one recipe: a shipped one's name, or a file's path")
    return _merged(read_recipe(parent, (*extended_by, path.resolve())), values)


def make_config(values: Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """From nested or dotted `values`, and `key=value` words that do not name the method anew."""
    flat = dict(flatten(dict(values)))
    name = flat.get(METHOD) or "pppo"
    if not isinstance(name, str):
        raise InputError(f"{METHOD} takes text: a method's name, FILE.py:Class or module:Class")
    method = method_class(name)
    unused = _keys_of_other_methods(method.Settings)
    for key in sorted(unused & {*flat, *(word.partition("=")[0] for word in overrides)}):
        log.warning("%s is not used: %s has no such setting", key, method.title)
    return load_settings(
        Config,
        [word for word in overrides if word.partition("=")[0] not in unused],
        {key: value for key, value in flat.items() if key not in unused},
        sections={"algorithm": method.Settings},
    )


class UnloadedSettings(AlgorithmSettings):
    """The stored settings of a user's method, whose code has not been imported."""

    model_config = ConfigDict(extra="allow")


def stored_config(values: Mapping[str, Any], source: Path) -> Config:
    """The settings that a run stored in the file `source`, for reading. No code that they name is run."""
    try:
        algorithm = dict(values["algorithm"])
        kind: type[AlgorithmSettings] = UnloadedSettings
        if algorithm["name"] in BUILT_IN:
            kind = BUILT_IN[algorithm["name"]].Settings
            # Format 1 stored the keys of every method.
            algorithm = {key: value for key, value in algorithm.items() if key in kind.model_fields}
        return Config.model_validate({**values, "algorithm": kind(**algorithm)})
    except (ValidationError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{source} does not hold a run's settings: {error}") from None


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    if _is_another_method(base.get(METHOD), changes.get(METHOD)):
        base = {key: value for key, value in base.items() if not key.startswith(TUNED_TO_A_METHOD)}
    return base | changes


def _is_another_method(before: Any, now: Any) -> bool:
    """A user's subclass of the recipe's method takes the recipe's values as they are."""
    if not (isinstance(before, str) and isinstance(now, str)) or before == now:
        return False
    if now in BUILT_IN or before not in BUILT_IN:
        return now in BUILT_IN
    return not issubclass(method_class(now), BUILT_IN[before])


def _keys_of_other_methods(settings: type[AlgorithmSettings]) -> set[str]:
    """These are passed over, not refused, so that one command line can serve a sweep over methods."""
    keys: set[str] = set()
    for method in BUILT_IN.values():
        keys.update(dict(fields(method.Settings, "algorithm.")))
    return keys - set(dict(fields(settings, "algorithm.")))
