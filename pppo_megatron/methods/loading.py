"""From `algorithm.name` to a class. A user's method is found and checked exactly as ours are used."""

import inspect
from collections.abc import Mapping
from typing import Any

from pppo_megatron.errors import InputError
from pppo_megatron.methods import DAPO, GRPO, PPPO, AlgorithmSettings, DAPOForkingTokens, Intuitor, Method
from pppo_megatron.user_code import load_object

BUILT_IN: dict[str, type[Method]] = {
    "grpo": GRPO,
    "dapo": DAPO,
    "intuitor": Intuitor,
    "dapo_ft": DAPOForkingTokens,
    "pppo": PPPO,
}


def method_class(name: str) -> type[Method]:
    """The class behind a built-in name, `FILE.py:Class` or `module:Class`."""
    if name in BUILT_IN:
        return BUILT_IN[name]
    if ":" not in name:
        raise InputError(
            f"algorithm.name={name}: the methods are {', '.join(BUILT_IN)}; "
            "name your own as FILE.py:Class or module:Class"
        )
    try:
        found = load_object(name)
        _check(found)
    except InputError as error:
        raise InputError(f"algorithm.name={name}: {error}") from None
    return found


def algorithm_settings(values: Mapping[str, Any]) -> AlgorithmSettings:
    """The settings of the method that `values["name"]` names."""
    return method_class(values["name"]).Settings(**values)


def _check(found: Any) -> None:
    """Refuse now what would otherwise fail after the first step's sampling."""
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise InputError("it is not a subclass of pppo_megatron.methods.Method, such as PPPO")
    parent: Any = next(base for base in found.__mro__ if base is Method or base in BUILT_IN.values())
    if not (isinstance(found.Settings, type) and issubclass(found.Settings, parent.Settings)):
        raise InputError(f"its Settings must be a subclass of {parent.__name__}.Settings")
    for name, ours in inspect.getmembers(parent, inspect.isfunction):
        expected = list(inspect.signature(ours).parameters)
        arguments = expected
        if isinstance(inspect.getattr_static(found, name), staticmethod | classmethod):
            arguments = expected[1:]
        try:
            inspect.signature(getattr(found, name)).bind(*arguments)
        except TypeError:
            raise InputError(f"its {name} must be defined as {name}({', '.join(expected)})") from None
