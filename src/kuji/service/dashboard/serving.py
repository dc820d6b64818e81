"""Whether an experiment can make decisions, which its state alone does not tell."""

from collections.abc import Mapping

from kuji.experiments.status import ArmStatus, Status


def get_arm_state(arm: ArmStatus, decision_counts: Mapping[str, int]) -> str:
    """Return "retired", "stopped", "capped" or "live". `decision_counts` has the capped arms, by name."""
    if not arm.live:
        return "retired"
    if arm.stopped:
        return "stopped"
    return "capped" if arm.cap is not None and decision_counts.get(str(arm.name), 0) >= arm.cap else "live"


def is_blocked(status: Status, decision_counts: Mapping[str, int]) -> bool:
    """Return whether a running or finished experiment has no arm left for a new decision.

    One with candidates never is, since each request brings its own.
    """
    arms = [arm for arm in status.arms if status.final is None or arm.name == status.final]
    is_active = status.state in ("running", "finished") and status.attributes is None
    return is_active and all(get_arm_state(arm, decision_counts) != "live" for arm in arms)
