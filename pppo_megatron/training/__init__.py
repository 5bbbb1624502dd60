"""The Megatron step, checkpoints and the run folder."""
