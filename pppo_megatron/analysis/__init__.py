"""Evaluation, the lock-in probes and reports."""
