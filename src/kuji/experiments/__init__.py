"""Durable experiments. The log is the source of truth; the model and the report aggregates are caches of it.

`experiment.Experiment` is the public class, and `api` has the further functions that the commands need.
"""
