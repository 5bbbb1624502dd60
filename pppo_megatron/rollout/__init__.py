"""The prefix-continuation sampler and the engines behind it."""
