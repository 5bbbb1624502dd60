"""Short numerical self-tests of the paths that this machine will use."""
