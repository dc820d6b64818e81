"""Learns which arm to show to whom, as a few rules, and estimates their gain out of sample."""

from kuji.analysis.targeting.api import learn_targeting
from kuji.analysis.targeting.result import Targeting

__all__ = ["Targeting", "learn_targeting"]
