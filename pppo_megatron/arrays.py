"""Tokens and log-probs travel between ranks as arrays. Methods read them as lists."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from pppo_megatron.types import Continuation, Output, Row

LISTS: dict[type, dict[str, type]] = {
    Row: {"prompt": np.int32, "tokens": np.int32},
    Output: {"ids": np.int32, "log_probs": np.float64},
    Continuation: {"ids": np.int32, "log_probs": np.float64},
}
"""The fields that have a number for each token, and the type that holds those numbers exactly."""


def with_arrays[T: (Row, Output)](value: T) -> T:
    """A copy to send to another rank."""
    return _converted(value, np.array)


def with_lists[T: (Row, Output)](value: T) -> T:
    """The reverse of `with_arrays`."""
    return _converted(value, lambda array, _: array.tolist())


def _converted(value: Any, convert: Callable[[Any, type], Any]) -> Any:
    changes = {}
    fields = next(fields for kind, fields in LISTS.items() if isinstance(value, kind))
    for name, dtype in fields.items():
        if (numbers := getattr(value, name)) is not None:
            changes[name] = convert(numbers, dtype)
    if isinstance(value, Output):
        changes["continuations"] = [_converted(each, convert) for each in value.continuations]
    return replace(value, **changes)
