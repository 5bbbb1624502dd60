"""A grading process. It answers each (function name, arguments) on its connection with (kind, value)."""

import ctypes
import importlib
import inspect
import os
import runpy
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

_PR_SET_PDEATHSIG = 1


def _load_verifier(name: str) -> Callable[..., Any]:
    source, _, attribute = name.rpartition(":")
    if not source or not attribute:
        raise ValueError("write it as module:function or path/to/file.py:function")
    sys.path.insert(0, os.getcwd())
    if source.endswith(".py"):
        sys.path.insert(0, os.path.dirname(os.path.abspath(source)))
        names = runpy.run_path(source)
    else:
        names = vars(importlib.import_module(source))
    if not callable(function := names.get(attribute)):
        raise ValueError(f"{source} has no function {attribute}")
    try:
        inspect.signature(function).bind("question", "response", "gold")
    except TypeError:
        raise TypeError("it must take three arguments: question, response, gold") from None
    return function


def _load(verifier: str | None) -> dict[str, Callable[..., Any]]:
    if verifier is not None:
        return {"verifier": _load_verifier(verifier)}
    from pppo_megatron.rewards import algebra

    algebra.warm_up()
    return {"answer": algebra.answer_matches, "reply": algebra.reply_matches}


def _call(function: Callable[..., Any], arguments: tuple[str, ...]) -> tuple[str, Any]:
    try:
        result = function(*arguments)
        if result not in (True, False):
            return "error", f"it returned {result!r:.80}, where True or False is needed"
        return "verdict", bool(result)
    except MemoryError:
        return "exhausted", None
    except (Exception, SystemExit) as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return "error", f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"


def main(descriptor: str, parent: str, verifier: str | None = None) -> None:
    # The kernel ends us with the parent, even in the middle of a computation that never yields.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != int(parent):
        return
    os.set_inheritable(int(descriptor), False)
    with suppress(EOFError, ConnectionError), Connection(int(descriptor)) as connection:
        try:
            functions = _load(verifier)
        except (Exception, SystemExit) as error:
            return connection.send(("error", f"{type(error).__name__}: {error}"))
        connection.send(("ready", None))
        while True:
            name, arguments = connection.recv()
            connection.send(_call(functions[name], arguments))


if __name__ == "__main__":
    main(*sys.argv[1:])
