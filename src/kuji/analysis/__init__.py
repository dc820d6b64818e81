"""Analyses of logs and counts: traffic splits, sequential tests and off-policy evaluation."""
