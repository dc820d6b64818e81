"""`HoldoutLift`: what a policy earned over an experiment's holdout."""

from dataclasses import dataclass


@dataclass(frozen=True)
class HoldoutLift:
    """The policy's mean reward compared with the holdout's. A value that the data cannot support is None.

    Attributes:
        lift: The policy's relative lift over the holdout. With `minimize`, a negative lift is an improvement.
        low: The lower bound of `lift`.
        high: The upper bound of `lift`.
        gain: The total reward of the policy's decisions, less what the holdout's rate would have given them.
        gain_low: The lower bound of `gain`.
        gain_high: The upper bound of `gain`.
        count: The number of outcomes in the holdout.
    """

    lift: float | None
    low: float | None
    high: float | None
    gain: float | None
    gain_low: float | None
    gain_high: float | None
    count: int
