"""The numerical inner loops."""
