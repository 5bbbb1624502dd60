"""A grading process: it loads one reward function, and answers the calls that arrive on its connection.

It first sends the function's `Signature`, or the reason why it cannot be loaded. Then it answers each
`(number, arguments, columns)` with `(number, outcome)`, where the outcome is a `Verdict` or a failure's text.
"""

import asyncio
import ctypes
import inspect
import math
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, SupportsFloat

from pppo_megatron.errors import InputError
from pppo_megatron.rewards.settings import BUILT_IN_REWARDS
from pppo_megatron.rewards.signature import read_signature
from pppo_megatron.rewards.verdict import EXHAUSTED, Verdict
from pppo_megatron.user_code import describe_error, load_object

_PR_SET_PDEATHSIG = 1
# The parser and sympy build their tables on first use, which no answer should be charged for.
_WARM_UP = ("", r"It is $\frac{\sqrt{2}}{2} (x^2 + 2x + 1)$.", r"\frac{1}{\sqrt{2}} (x + 1)^2")


def main(descriptor: str, parent: str, verifier: str) -> None:
    # The kernel ends us with the parent, even in the middle of a computation that never yields.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(parent):
        return
    os.set_inheritable(int(descriptor), False)
    with suppress(EOFError, ConnectionError), Connection(int(descriptor)) as connection:
        try:
            function = load_object(BUILT_IN_REWARDS.get(verifier, verifier))
            signature = read_signature(function)
        except InputError as error:
            connection.send(str(error))
            return
        if verifier in BUILT_IN_REWARDS:
            function(*_WARM_UP)
        connection.send(signature)
        if signature.is_async:
            _serve_together(function, connection)
        else:
            _serve_in_turn(function, connection)


def _serve_in_turn(function: Callable[..., Any], connection: Connection) -> None:
    """Calls on the main thread with no event loop, so a verifier may use signals or `asyncio.run`."""
    while True:
        number, arguments, columns = connection.recv()
        try:
            result = function(*arguments, **columns)
            if inspect.iscoroutine(result):  # an async function behind a plain decorator
                result = asyncio.run(result)
            outcome = _outcome(result)
        except BaseException as error:
            outcome = _failure(error)
        connection.send((number, outcome))


def _serve_together(function: Callable[..., Awaitable[Any]], connection: Connection) -> None:
    async def answer(number: int, arguments: tuple[Any, ...], columns: dict[str, Any]) -> None:
        try:
            outcome = _outcome(await function(*arguments, **columns))
        except BaseException as error:
            outcome = _failure(error)
        connection.send((number, outcome))

    async def serve() -> None:
        async with asyncio.TaskGroup() as calls:
            while True:
                calls.create_task(answer(*await asyncio.to_thread(connection.recv)))

    with suppress(ExceptionGroup):  # the parent has closed the connection
        asyncio.run(serve())


def _failure(error: BaseException) -> Verdict | str:
    return EXHAUSTED if isinstance(error, MemoryError) else f"raised {describe_error(error)}"


def _outcome(result: Any) -> Verdict | str:
    """The verdict in what a verifier returned: a number, or a mapping with `score` and other figures."""
    entries = result if isinstance(result, Mapping) else {"score": result}
    figures = {}
    for name, value in entries.items():
        if isinstance(value, SupportsFloat) and not isinstance(value, str):
            with suppress(TypeError, ValueError):  # an array
                if math.isfinite(value):
                    figures[str(name)] = float(value)
    if "score" not in figures:
        return f"returned {result!r:.80}, where a finite number or a mapping with such a `score` is needed"
    score = figures.pop("score")
    correct = figures.get("acc", figures.get("correct", score)) >= 1
    return Verdict(score, correct, figures=figures)


if __name__ == "__main__":
    main(*sys.argv[1:])
