"""The paper's equations. Pure functions: no Megatron, no I/O."""
