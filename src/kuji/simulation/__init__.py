"""Scenarios, the executors that run them, and their results."""
