"""Failures that the command line reports as one message, with no traceback."""


class InputError(Exception):
    """The user's settings, files or arguments are wrong. Exit status 2."""


class RunError(Exception):
    """A run that was set up correctly cannot go on. Exit status 1."""
