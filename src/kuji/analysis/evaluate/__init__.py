"""Off-policy evaluation: what another policy would have earned on a log."""

from kuji.analysis.evaluate.api import evaluate
from kuji.analysis.evaluate.result import Evaluation

__all__ = ["Evaluation", "evaluate"]
