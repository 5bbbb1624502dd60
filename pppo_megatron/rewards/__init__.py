"""Answer extraction and checking, in worker processes that can be killed."""
