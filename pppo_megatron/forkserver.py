"""Sets up the process from which ranks are forked, which imports this first."""

import signal

from pppo_megatron.console import start_logging

start_logging()  # so that no rank repeats Megatron's notices as it starts
# It reports the ranks' exit statuses, so it must outlive a SIGTERM to the whole group. It ends with its parent.
signal.signal(signal.SIGTERM, lambda *_: None)
