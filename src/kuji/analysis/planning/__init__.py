"""Plans a test before it starts: its traffic, its detectable lift or its power."""

from kuji.analysis.planning.api import plan_traffic
from kuji.analysis.planning.result import TrafficPlan

__all__ = ["TrafficPlan", "plan_traffic"]
