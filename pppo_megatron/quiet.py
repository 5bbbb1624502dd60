"""The fork server imports this first, so that no rank repeats Megatron's notices as it starts."""

from pppo_megatron.console import start_logging

start_logging()
