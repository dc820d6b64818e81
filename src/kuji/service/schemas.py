"""The JSON bodies of the API.

Generated clients depend on field names and on OpenAPI component names, so both are declared explicitly. A
struct's docstring may be published as its description.
"""

import datetime as dt
from collections import Counter
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType, field

from kuji.errors import KujiError
from kuji.experiments.db.records import FeedbackStatus
from kuji.experiments.holdout import Holdout
from kuji.experiments.imports import ImportStatus
from kuji.experiments.metrics import Metric
from kuji.experiments.revisions import Change
from kuji.experiments.settings import Phase
from kuji.experiments.status import ArmStatus, Status
from kuji.features.attributes import ArmName, Attributes

MAX_LIST_ITEMS = 10_000

type Scalar = str | int | float | bool | None
type Value = Scalar | list[Scalar]  # the experiment checks a vector, so that its error names the item
type Candidates = dict[str, dict[str, Value] | None]
type OptionalKey = str | int | None
type EvaluationErrorCode = Literal[
    "PARSE_ERROR", "TARGETING_KEY_MISSING", "INVALID_CONTEXT", "FLAG_NOT_FOUND", "GENERAL"
]


class ErrorResponse(Struct):
    error: str = field(name="error")


# Queries and decisions


class EstimatesRequest(Struct, forbid_unknown_fields=True):
    """Without declared arms, `candidates` maps each id to its attributes, or lists the ids."""

    context: dict[str, Value] | list[float | None] | None = field(name="context", default=None)
    candidates: Candidates | list[ArmName] | None = field(name="candidates", default=None)


class SharesRequest(EstimatesRequest):
    eligible: list[ArmName] | None = field(name="eligible", default=None)


class DecisionRequest(SharesRequest):
    unit: OptionalKey = field(name="unit", default=None)


class RankingRequest(DecisionRequest, kw_only=True):
    slot_count: int = field(name="slot_count")


class DecisionResponse(Struct):
    """A candidate's `attributes` omit its vectors."""

    id: str = field(name="id")
    arm: ArmName = field(name="arm")
    attributes: Attributes = field(name="attributes")
    probability: float = field(name="probability")


# Feedback


class _FeedbackTarget(Struct, forbid_unknown_fields=True):
    id: str | None = field(name="id", default=None)
    unit: OptionalKey = field(name="unit", default=None)
    arm: ArmName | None = field(name="arm", default=None)


class CancellationRequest(_FeedbackTarget):
    """Give `id`, `unit` or `request`, which is the `Idempotency-Key` of a request for decisions.

    With `unit`, `arm` selects the decision that showed it.
    """

    request_key: str | None = field(name="request", default=None)


class RewardRequest(_FeedbackTarget):
    """Give `id` or `unit`. `value` defaults to 1 if binary, `at` to now, and `metric` to the objective."""

    value: float | bool | UnsetType = field(name="value", default=UNSET)
    event: OptionalKey = field(name="event", default=None)
    timestamp: Annotated[dt.datetime, Meta(tz=True)] | float | None = field(name="at", default=None)
    age_seconds: Annotated[float, Meta(ge=0, le=1e9)] | None = field(name="age", default=None)
    metric: str | None = field(name="metric", default=None)


class FeedbackResponse(Struct):
    status: FeedbackStatus = field(name="status")


# OpenFeature


class EvaluationRequest(Struct):
    """`targetingKey` is the unit, and `flagType` the value's type. Other attributes may be context fields."""

    context: dict[str, Any] | None = field(name="context", default=None)


class EvaluationResponse(Struct, kw_only=True):
    """`metadata` holds `decisionId`, `probability` and the arm's attributes. A paused flag has no `value`."""

    key: str = field(name="key")
    value: str | bool | int | float | dict[str, Any] | UnsetType = field(name="value", default=UNSET)
    variant: str = field(name="variant")
    reason: Literal["SPLIT", "DISABLED"] = field(name="reason")
    metadata: dict[str, str | int | float | bool] = field(name="metadata")


class EvaluationErrorResponse(Struct, kw_only=True):
    key: str | UnsetType = field(name="key", default=UNSET)
    error_code: EvaluationErrorCode = field(name="errorCode")
    error_details: str = field(name="errorDetails")


# Administration


class MetricOptions(Struct, forbid_unknown_fields=True):
    """`type` defaults to "binary". `guardrail` bounds each arm's mean: from above with `minimize`."""

    type: str | UnsetType = field(name="type", default=UNSET)
    minimize: bool | UnsetType = field(name="minimize", default=UNSET)
    guardrail: float | UnsetType | None = field(name="guardrail", default=UNSET)


class HoldoutOptions(Struct, forbid_unknown_fields=True):
    """Without `arm`, the holdout gets an even split."""

    arm: ArmName | UnsetType | None = field(name="arm", default=UNSET)
    share: float | UnsetType = field(name="share", default=UNSET)


class CreateExperimentRequest(Struct, forbid_unknown_fields=True, kw_only=True):
    """`context` and `attributes` map each name to "category", "number" or a vector's length.

    With `attributes` and no `arms`, each request gives its candidates. `history` has a row for each arm and
    context.
    """

    name: str = field(name="name")
    arms: list[ArmName] | Candidates | None = field(name="arms", default=None)
    attributes: dict[str, str | int] | None = field(name="attributes", default=None)
    window: str | float = field(name="window")
    context: dict[str, str | int] | int | None = field(name="context", default=None)
    reward: str = field(name="reward", default="binary")
    policy: str = field(name="policy", default="auto")
    caps: dict[str, int] | None = field(name="caps", default=None)
    terms: list[str] | None = field(name="terms", default=None)
    sticky: bool | str = field(name="sticky", default=True)
    history: list[dict[str, Value]] | None = field(name="history", default=None)
    history_columns: dict[str, str | bool] | None = field(name="history_columns", default=None)
    seed: int | None = field(name="seed", default=None)
    minimize: bool = field(name="minimize", default=False)
    metrics: dict[str, MetricOptions] | None = field(name="metrics", default=None)
    holdout: HoldoutOptions | None = field(name="holdout", default=None)


class UpdateSettingsRequest(Struct):
    """Only the given settings change. Null removes a guardrail, or ends the holdout. Others are refused."""

    policy: str | UnsetType = field(name="policy", default=UNSET)
    guardrails: dict[str, float | None] | UnsetType = field(name="guardrails", default=UNSET)
    metrics: dict[str, MetricOptions] | UnsetType = field(name="metrics", default=UNSET)
    holdout: HoldoutOptions | UnsetType | None = field(name="holdout", default=UNSET)


class UpdateArmRequest(Struct, forbid_unknown_fields=True):
    """The arm keeps the attributes that are not given."""

    arm: ArmName = field(name="arm")
    attributes: dict[str, Value] = field(name="attributes")


class AddArmRequest(Struct, forbid_unknown_fields=True):
    name: ArmName = field(name="name")
    attributes: dict[str, Value] | None = field(name="attributes", default=None)
    cap: int | None = field(name="cap", default=None)


class SetCapRequest(Struct, forbid_unknown_fields=True):
    arm: ArmName = field(name="arm")
    cap: int | None = field(name="cap")


class SetStateRequest(Struct, forbid_unknown_fields=True):
    """`arm` is the final arm, for the state "finished"."""

    state: Phase = field(name="state")
    arm: ArmName | None = field(name="arm", default=None)


class EraseUnitsRequest(Struct, forbid_unknown_fields=True):
    units: Annotated[list[str | int], Meta(max_length=MAX_LIST_ITEMS)] = field(name="units")


class PlanRequest(Struct, forbid_unknown_fields=True):
    """Give `lift` to get the traffic, the traffic to get the detectable lift, or both to get the power."""

    baseline: float = field(name="baseline")
    lift: float | None = field(name="lift", default=None)
    arm_count: int = field(name="arm_count", default=2)
    power: float | None = field(name="power", default=None)
    alpha: float = field(name="alpha", default=0.05)
    daily_traffic: float | None = field(name="daily_traffic", default=None)
    decision_count: int | None = field(name="decision_count", default=None)
    day_count: int | None = field(name="day_count", default=None)
    standard_deviation: float | None = field(name="standard_deviation", default=None)
    final: bool = field(name="final", default=False)
    minimize: bool = field(name="minimize", default=False)


COMPONENT_NAMES: dict[type[Struct], str] = {
    AddArmRequest: "NewArm",
    ArmStatus: "ArmStatus",
    CancellationRequest: "Cancellation",
    Change: "Change",
    CreateExperimentRequest: "NewExperiment",
    DecisionRequest: "DecisionRequest",
    DecisionResponse: "Decision",
    EraseUnitsRequest: "Erasure",
    ErrorResponse: "Failure",
    EstimatesRequest: "Situation",
    EvaluationErrorResponse: "EvaluationFailure",
    EvaluationRequest: "EvaluationRequest",
    EvaluationResponse: "Evaluation",
    FeedbackResponse: "Acknowledgement",
    Holdout: "Holdout",
    HoldoutOptions: "HoldoutOptions",
    ImportStatus: "Import",
    Metric: "Metric",
    MetricOptions: "MetricOptions",
    PlanRequest: "PlanRequest",
    RankingRequest: "RankingRequest",
    RewardRequest: "Reward",
    SetCapRequest: "NewCap",
    SetStateRequest: "NewState",
    SharesRequest: "Question",
    Status: "Status",
    UpdateArmRequest: "ArmUpdate",
    UpdateSettingsRequest: "SettingsUpdate",
}


class _CandidateKey(str):
    """It equals no other key, so a decoded object keeps those that are repeated."""

    __slots__ = ()
    __eq__, __hash__ = object.__eq__, object.__hash__


class _CandidateKeys(Struct):
    candidates: dict[_CandidateKey, msgspec.Raw] | list[ArmName] | None = None


_KEYS_DECODER = msgspec.json.Decoder(
    _CandidateKeys | list[_CandidateKeys], dec_hook=lambda _type, text: _CandidateKey(text)
)


def reject_repeated_candidates(content: bytes) -> None:
    """Raise `KujiError` if a valid body's `candidates` repeat a key. Decoding keeps only the last."""
    items = decode_body(_KEYS_DECODER, content)
    for item in items if isinstance(items, list) else [items]:
        if isinstance(item.candidates, dict):
            for name, count in Counter(map(str, item.candidates)).most_common(1):
                if count > 1:
                    raise KujiError(f"candidate {name!r} is listed twice")


def decode_body[Body](decoder: msgspec.json.Decoder[Body], content: bytes) -> Body:
    """Decode a request body. Raises `KujiError`, naming the invalid field."""
    try:
        return decoder.decode(content)
    except msgspec.ValidationError as error:
        raise KujiError(f"body: {str(error).replace('`$.', '`')}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise KujiError(f"the body is not valid JSON, or is nested too deeply ({error})") from None
