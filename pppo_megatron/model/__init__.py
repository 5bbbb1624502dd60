"""From a Hugging Face folder to a Megatron model and back."""
