"""Rewards: functions from a question, a response and a gold to a score, and the processes that run them."""
