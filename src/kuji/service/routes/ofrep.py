"""OpenFeature's remote evaluation protocol (OFREP), for a single flag. Each experiment is a flag."""

import asyncio
import dataclasses
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, cast

import msgspec
from starlette.convertors import StringConvertor, register_url_convertor

from kuji.errors import KujiError, PausedError
from kuji.experiments.commands import messages
from kuji.experiments.contexts import read_context
from kuji.experiments.experiment import Experiment
from kuji.experiments.settings import ArmState, Settings
from kuji.features.attributes import ArmName
from kuji.service.errors import FormattedError, format_error, get_public_message
from kuji.service.flag_values import FLAG_TYPES, FlagType, convert_arm, infer_flag_type
from kuji.service.routes.client import DecisionRow, submit_decisions
from kuji.service.routes.router import ClientRoute
from kuji.service.schemas import (
    EvaluationErrorCode,
    EvaluationErrorResponse,
    EvaluationRequest,
    EvaluationResponse,
    decode_body,
)
from kuji.service.state import ServiceState

_DECODER = msgspec.json.Decoder(EvaluationRequest)
_ERROR_CODE_BY_STATUS: dict[int, EvaluationErrorCode] = {400: "INVALID_CONTEXT", 404: "FLAG_NOT_FOUND"}


class _FlagKeyConvertor(StringConvertor):
    """Other providers' keys may contain slashes. Those are unknown flags, not paths of admin routes."""

    regex = "[^/]+(?:/[^/]+)*"


register_url_convertor("flag_key", _FlagKeyConvertor())


class _EvaluationError(KujiError):
    def __init__(self, code: EvaluationErrorCode, message: str) -> None:
        super().__init__(message)
        self.code = code


async def evaluate_flag(
    state: ServiceState, name: str, body: bytes, idempotency_key: str | None
) -> EvaluationResponse:
    """Evaluate an experiment as an OpenFeature flag."""
    try:
        context = decode_body(_DECODER, body).context or {}
    except KujiError as error:
        raise _EvaluationError("PARSE_ERROR", str(error)) from None
    flag_type = await state.registry.run_action(
        name, lambda experiment: _select_flag_type(experiment, context)
    )
    try:
        (decision,) = await submit_decisions(state, name, context, _read_evaluation_context, idempotency_key)
    except PausedError:  # without a value, the caller uses its default, and that is no error
        return EvaluationResponse(key=name, variant="default", reason="DISABLED", metadata={})
    if (value := convert_arm(decision.arm, decision.attributes, flag_type)) is None:  # it was just added
        await state.submit_command(name, lambda _: [messages.FeedbackEvent(decision.id, None)])
        raise _build_mismatch_error(decision.arm, flag_type)
    metadata = {key: each for key, each in decision.attributes.items() if not isinstance(each, list | None)}
    metadata |= {"decisionId": decision.id, "probability": decision.probability}
    return EvaluationResponse(
        key=name, value=value, variant=str(decision.arm), reason="SPLIT", metadata=metadata
    )


async def refuse_bulk_evaluation(*_arguments: object) -> NoReturn:
    raise _EvaluationError(
        "GENERAL",
        "bulk evaluation is not supported, since it would count a decision for every flag, shown or not: "
        "evaluate each flag when it is shown, or in a browser, use /kuji.js",
    )


async def _select_flag_type(experiment: Experiment, context: dict[str, Any]) -> FlagType:
    """Return the stated type, or else that of the initial arms. Raise if a live arm has no such value."""
    store, flag_type = experiment.store, context.get("flagType")
    if flag_type is None or "flagType" in store.settings.fields:
        flag_type = infer_flag_type(arm.name for arm in store.settings.spec.arms)
    elif flag_type not in FLAG_TYPES:
        raise KujiError(f"flagType must be one of {', '.join(FLAG_TYPES)}, not {reprlib.repr(flag_type)}")
    if flag_type == "string" or store.settings.spec.has_candidates:
        return "string"

    def list_mismatches(arms: Iterable[ArmState]) -> list[ArmName]:
        return [
            arm.name
            for arm in arms
            if arm.is_live and convert_arm(arm.name, arm.attributes, flag_type) is None
        ]

    def read_arms() -> Iterable[ArmState]:
        with store.begin_read() as transaction:
            return transaction.experiment_state.arms

    cached_state = store.get_cached_state()
    may_mismatch = cached_state is None or list_mismatches(cached_state.arms)
    if may_mismatch and (names := list_mismatches(await asyncio.to_thread(read_arms))):
        raise _build_mismatch_error(names[0], flag_type)
    return cast(FlagType, flag_type)


def _build_mismatch_error(arm: ArmName, flag_type: str) -> KujiError:
    return _EvaluationError("GENERAL", f"the flag's type is {flag_type}, and arm {arm!r} has no such value")


def _read_evaluation_context(settings: Settings, context: dict[str, Any]) -> DecisionRow:
    unit = context.get("targetingKey")
    if unit in (None, ""):
        raise _EvaluationError("TARGETING_KEY_MISSING", "context lacks targetingKey, which is the unit")
    if settings.spec.has_candidates:
        raise KujiError(
            "a flag's evaluation has no candidates, which this experiment needs: use its decisions"
        )
    names = settings.fields if isinstance(settings.spec.context, int) else settings.spec.context
    fields = {name: context[name] for name in names if name in context}
    return messages.read_key(unit, "targetingKey"), read_context(fields, settings), None, None


def _format_evaluation_error(error: KujiError, path_parameters: Mapping[str, str]) -> FormattedError:
    default = format_error(error, path_parameters)
    if isinstance(error, _EvaluationError):
        code = error.code
    else:
        code = _ERROR_CODE_BY_STATUS.get(default.status, "GENERAL")
    body = EvaluationErrorResponse(
        key=path_parameters.get("name", msgspec.UNSET),
        error_code=code,
        error_details=get_public_message(error),
    )
    status = 400 if default.status == 409 else default.status  # the protocol has no 409
    return FormattedError(status, body, default.headers)


ROUTE = ClientRoute(
    path="/ofrep/v1/evaluate/flags/{name:flag_key}",
    handler=evaluate_flag,
    operation_id="evaluate",
    metric_label="evaluate",
    request_type=EvaluationRequest,
    response_type=EvaluationResponse,
    error_type=EvaluationErrorResponse,
    format_error=_format_evaluation_error,
    accepts_idempotency_key=True,
)
BULK_ROUTE = dataclasses.replace(ROUTE, path="/ofrep/v1/evaluate/flags", handler=refuse_bulk_evaluation)
