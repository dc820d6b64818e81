"""Exploration rules. `rule.py` defines the interface."""
