"""Reads Vowpal Wabbit's contextual-bandit logs into the columns of kuji's own."""

from kuji.tables.vowpal_wabbit.dsjson import is_dsjson, read_dsjson
from kuji.tables.vowpal_wabbit.text import is_text_log, read_text_log

__all__ = ["is_dsjson", "is_text_log", "read_dsjson", "read_text_log"]
