"""Progressive Prefix-token Policy Optimization on Megatron-Core and SGLang."""
