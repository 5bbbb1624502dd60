"""Failures that the command line reports as one message, with no traceback."""


class InputError(Exception):
    """The user's settings, files or arguments are wrong. Exit status 2."""


class RunError(Exception):
    """A run that was set up correctly cannot go on. Exit status 1."""


class NoProgress(RunError):
    """Step after step has changed no weight. Starting the same run again would not help."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM stopped a run. Exit status 128 plus the signal's number."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
