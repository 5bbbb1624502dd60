"""Validation, benchmarks and the lock-in probes."""
