"""A fleet of SGLang servers behind the engine protocol."""
