"""The in-process engine: a `transformers` model over a paged KV pool with shared prefixes."""
