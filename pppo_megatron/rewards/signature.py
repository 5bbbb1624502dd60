"""What a reward function asks to be called with."""

import inspect
from dataclasses import dataclass
from typing import Any

from pppo_megatron.errors import InputError


@dataclass(frozen=True)
class Signature:
    takes_gold: bool = True
    columns: tuple[str, ...] = ()
    """Its keyword-only parameters without a default. Each receives the row's column of that name."""
    optional_columns: tuple[str, ...] = ()
    """Its keyword-only parameters with a default."""
    is_async: bool = False


def read_signature(function: Any) -> Signature:
    """Raises InputError unless `function` takes (question, response) or (question, response, gold)."""
    if not callable(function) or inspect.isclass(function):
        raise InputError(f"it must be a function, and is {function!r:.80}")
    try:
        signature = inspect.signature(function)
    except ValueError as error:
        raise InputError(str(error)) from None
    keywords = [entry for entry in signature.parameters.values() if entry.kind is entry.KEYWORD_ONLY]
    columns = tuple(entry.name for entry in keywords if entry.default is entry.empty)
    optional_columns = tuple(entry.name for entry in keywords if entry.default is not entry.empty)
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(function.__call__)
    for arguments in (("question", "response", "gold"), ("question", "response")):
        try:
            signature.bind(*arguments, **dict.fromkeys(columns))
        except TypeError:
            continue
        return Signature("gold" in arguments, columns, optional_columns, is_async)
    raise InputError(
        f"it takes {signature}, and must take (question, response, gold) or (question, response), "
        "with any columns as keyword-only parameters after a `*`"
    )
