"""`Holdout`: the units that the policy does not decide for, against which its lift is measured."""

from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field

from kuji.errors import KujiError, build_unknown_name_error
from kuji.features.attributes import ArmName, read_arm_name
from kuji.validation import convert_value

BUCKET_COUNT = 256  # part of the stored format
MIN_SHARE = 0.001

type HoldoutLike = Mapping[str, Any] | float | None
_OPTION_NAMES = ("arm", "share")


class Holdout(msgspec.Struct, frozen=True):
    """The settings of a holdout.

    Attributes:
        arm: The arm that it gets, or None for an even split.
        share: The probability that a new unit joins it. It is 0 if the holdout has ended.
    """

    arm: ArmName | None = field(name="arm")
    share: float = field(name="share")


def read_holdout(
    holdout: HoldoutLike, arm_names: list[ArmName] | None, current: Holdout | None = None
) -> Holdout:
    """Validate a share, or a mapping of `arm` and `share` whose defaults are those of `current`.

    With `arm_names` of None, the arm may be any candidate's id.
    """
    holdout = msgspec.to_builtins(holdout) if isinstance(holdout, Holdout) else holdout
    options = dict(holdout) if isinstance(holdout, Mapping) else {"share": holdout}
    for key in options:
        if key not in _OPTION_NAMES:
            raise build_unknown_name_error("holdout option", key, _OPTION_NAMES)
    options = (msgspec.to_builtins(current) or {"arm": None}) | options
    if "share" not in options:
        raise KujiError("holdout needs a share, such as 0.1")
    share = convert_value(options["share"], Annotated[float, Meta(ge=0, lt=1)], "holdout share")
    if share < MIN_SHARE and (share or current is None):
        raise KujiError(f"holdout share must be at least {MIN_SHARE}, not {share:g}")
    if options["arm"] is None:
        return Holdout(None, share)
    if arm_names is None:
        return Holdout(str(read_arm_name(options["arm"], "the holdout's arm")), share)
    arms_by_text = {str(name): name for name in arm_names}
    if str(options["arm"]) not in arms_by_text:
        raise build_unknown_name_error("holdout arm", options["arm"], arm_names)
    return Holdout(arms_by_text[str(options["arm"])], share)
