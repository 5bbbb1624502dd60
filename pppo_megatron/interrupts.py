"""Ctrl-C and SIGTERM stop a run at a point where all its ranks can still save the last finished step.

Sampling is most of a step and touches no weight, so it is abandoned at once. An update or a save is finished first.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from pppo_megatron.errors import Interrupted
from pppo_megatron.world import World

_received = 0
"""The number of the signal that asked this process to stop, or 0."""
_abandonable = False


@contextmanager
def deferred_signals() -> Iterator[None]:
    """Inside, the two signals take effect only in `unless_interrupted`. A second Ctrl-C stops at once."""
    global _received
    heard = [s for s in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(s) != signal.SIG_IGN]
    before = {number: signal.signal(number, _receive) for number in heard}
    try:
        yield
    finally:
        _received = 0
        for number, handler in before.items():
            signal.signal(number, handler)


def unless_interrupted[T](work: Callable[[], T], world: World) -> T:
    """This rank's `work()`, which must not wait for other ranks. If any rank is interrupted, all raise."""
    global _abandonable
    result: Any = None
    with suppress(Interrupted):
        try:
            _abandonable = True
            if not _received:
                result = work()
        finally:
            _abandonable = False
    if number := max(world.gather(_received)):
        raise Interrupted(number)
    return result


def _receive(number: int, _frame: Any) -> None:
    global _received
    if _received:
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        return  # Slurm and a parent process may both send SIGTERM
    _received = number
    if _abandonable:
        raise Interrupted(number)
