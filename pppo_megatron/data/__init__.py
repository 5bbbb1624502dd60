"""Problem sets, prompts and splits."""
