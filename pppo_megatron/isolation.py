"""Calling one of this package's functions in a new Python process, which keeps a run apart from its caller.

`multiprocessing` would import the caller's script again. The process runs this file, with a scratch folder through
which the call goes in and its outcome comes back.
"""

import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from pathlib import Path
from typing import Any

from pppo_megatron.console import share_cores_politely, start_logging
from pppo_megatron.errors import InputError, Interrupted, RunError


def call_in_new_process(function: str, *arguments: Any) -> Any:
    """Return what `function`, named as `module:name`, returns, or raise what it raises."""
    with tempfile.TemporaryDirectory(prefix="pppo-") as scratch:
        call, outcome = Path(scratch, "call"), Path(scratch, "outcome")
        call.write_bytes(pickle.dumps((function, arguments)))
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, scratch],
            stdin=subprocess.PIPE,  # its end tells the process that the caller has died
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            process_group=0,  # so that Ctrl-C reaches it once, through the caller
        )
        with process:
            _wait(process)
        if not outcome.exists():
            raise RunError(f"the run's process ended with status {process.returncode}; run again to resume")
        result = pickle.loads(outcome.read_bytes())
    if isinstance(result, BaseException):
        raise result
    return result


def _wait(process: subprocess.Popen) -> None:
    """The first interruption lets the run save, and a second kills it."""
    try:
        process.wait()
    except BaseException:
        process.terminate()
        try:
            process.wait()
        finally:
            process.kill()
        raise


def _answer_the_call(scratch: Path) -> None:
    threading.Thread(target=_stop_with_the_caller, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # so that what was started is stopped
    signal.signal(
        signal.SIGTTOU, signal.SIG_IGN
    )  # it writes to the terminal from outside the foreground group
    start_logging()
    share_cores_politely()
    try:
        function, arguments = pickle.loads((scratch / "call").read_bytes())
        result = pkgutil.resolve_name(function)(*arguments)
    except (InputError, RunError, OSError, Interrupted) as error:
        result = error
    except Exception:
        result = RuntimeError(f"the run failed:\n{traceback.format_exc()}")
    (scratch / "outcome").write_bytes(pickle.dumps(result))


def _stop_with_the_caller() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    _answer_the_call(Path(sys.argv[1]))
