"""Names the code that decides grades, so that a checkpoint or an evaluation can say what graded it."""

import hashlib
from importlib.metadata import version

from pppo_megatron.errors import InputError
from pppo_megatron.rewards.settings import GradingSettings
from pppo_megatron.user_code import source_file

RULES_VERSION = 2
"""Raise it with every change that makes the `math` or `choice` reward grade some response differently."""


def describe(settings: GradingSettings) -> str:
    """A short text that changes when the reward does, such as `check (source 3f9a0c1e5b7d2a46)`.

    A user's verifier is known by its name and the content of its file, wherever that file lies. The files
    that it imports are not read. The limits and the number of workers are no part of the text.

    Raises:
        InputError: The verifier's file cannot be found or read.
    """
    if settings.user_verifier is not None:
        try:
            source = source_file(settings.user_verifier).read_bytes()
        except (InputError, OSError) as error:
            raise InputError(f"grading.verifier: {error}") from None
        name = settings.user_verifier.rpartition(":")[2]
        reward = f"{name} (source {hashlib.sha256(source).hexdigest()[:16]})"
    elif settings.verifier == "math-verify":
        reward = f"math-verify {version('math-verify')}"
    else:
        reward = f"{settings.verifier or 'built-in'} (rules {RULES_VERSION})"
    return f"{reward}, unfinished responses graded" if settings.grade_unfinished else reward
