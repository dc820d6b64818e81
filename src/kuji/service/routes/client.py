"""The routes that the client key may call: decide, rank, reward and cancel."""

import functools
import re
from collections.abc import Callable

import msgspec

from kuji.errors import KujiError
from kuji.experiments import times
from kuji.experiments.commands import messages
from kuji.experiments.commands.messages import DecisionBatch, DecisionCommand, FeedbackEvent
from kuji.experiments.db.records import FeedbackStatus
from kuji.experiments.settings import Settings
from kuji.features.candidates import Candidates
from kuji.service import metrics
from kuji.service.errors import HTTPError
from kuji.service.routes.router import ClientRoute
from kuji.service.schemas import (
    MAX_LIST_ITEMS,
    CancellationRequest,
    DecisionRequest,
    DecisionResponse,
    FeedbackResponse,
    RankingRequest,
    RewardRequest,
    decode_body,
    reject_repeated_candidates,
)
from kuji.service.state import ServiceState

type OneOrMany[Item] = Item | list[Item]
type DecisionRow = tuple[
    str | None, str | None, messages.Eligible, Candidates | None
]  # unit and context first

_MAX_INLINE_ITEMS = 500  # a longer list is validated in a thread
_DECISION_DECODER = msgspec.json.Decoder(OneOrMany[DecisionRequest])
_RANKING_DECODER = msgspec.json.Decoder(RankingRequest)
_REWARD_DECODER = msgspec.json.Decoder(OneOrMany[RewardRequest])
_CANCELLATION_DECODER = msgspec.json.Decoder(OneOrMany[CancellationRequest])


async def create_decisions(
    state: ServiceState, name: str, body: bytes, idempotency_key: str | None
) -> OneOrMany[DecisionResponse]:
    """Make a decision, or a list of them: all, or none. A repeated `Idempotency-Key` gets the same answer."""
    items = decode_body(_DECISION_DECODER, body)
    if any(item.candidates for item in items) if isinstance(items, list) else items.candidates:
        reject_repeated_candidates(body)
    decisions = await submit_decisions(state, name, items, _read_decision_request, idempotency_key)
    return decisions if type(items) is list else decisions[0]


async def create_ranking(
    state: ServiceState, name: str, body: bytes, idempotency_key: str | None
) -> list[DecisionResponse]:
    """Make a decision for each slot, first slot first. A repeated `Idempotency-Key` gets the same answer."""
    item, request_digest = decode_body(_RANKING_DECODER, body), _read_idempotency_key(idempotency_key)
    if item.candidates:
        reject_repeated_candidates(body)

    def build_command(settings: Settings) -> DecisionCommand:
        command = messages.read_ranking_command(
            settings, item.slot_count, item.context, item.eligible, item.unit, item.candidates
        )
        command.request_digest = request_digest
        return command

    return await _submit_command(state, name, build_command)


async def record_rewards(
    state: ServiceState, name: str, body: bytes, idempotency_key: str | None, max_amount: float | None = None
) -> OneOrMany[FeedbackResponse]:
    """Reward a decision or a unit, or a list of them. `Idempotency-Key` is the default of `event`."""
    items = decode_body(_REWARD_DECODER, body)
    if digest := _read_idempotency_key(idempotency_key):
        for index, item in enumerate(items if isinstance(items, list) else [items]):
            if item.event is None:
                item.event = f"request:{digest}:{index}"
    read_item = functools.partial(_read_reward_request, max_amount, state.database.clock.get_current_time())
    return await _submit_feedback(state, name, items, read_item)


async def record_cancellations(
    state: ServiceState, name: str, body: bytes, _idempotency_key: str | None
) -> OneOrMany[FeedbackResponse]:
    """Cancel a decision that was never shown, or a list of them."""
    items = decode_body(_CANCELLATION_DECODER, body)
    return await _submit_feedback(state, name, items, _read_cancellation_request)


async def submit_decisions[Item](
    state: ServiceState,
    name: str,
    items: OneOrMany[Item],
    read_item: Callable[[Settings, Item], DecisionRow],
    idempotency_key: str | None,
) -> list[DecisionResponse]:
    """Validate each item with `read_item`, and commit a decision for each."""
    request_digest = _read_idempotency_key(idempotency_key)

    def build_command(settings: Settings) -> DecisionCommand:
        command = DecisionCommand([], [], [], request_digest)
        command.candidates = [] if settings.spec.has_candidates else None
        for unit, context, eligible, candidates in _read_items(settings, items, read_item):
            command.units.append(unit)
            command.contexts.append(context)
            command.eligible.append(eligible)
            if candidates and command.candidates is not None:
                command.candidates.append(candidates)
        return command

    return await _submit_command(state, name, build_command, is_large=_is_long_list(items))


def _is_long_list(items: object) -> bool:
    return isinstance(items, list) and len(items) > _MAX_INLINE_ITEMS


async def _submit_command(
    state: ServiceState,
    name: str,
    build_command: Callable[[Settings], DecisionCommand],
    *,
    is_large: bool = False,
) -> list[DecisionResponse]:
    submitted: list[tuple[Settings, DecisionCommand]] = []

    def build_and_keep_command(settings: Settings) -> DecisionCommand:
        submitted.append((settings, command := build_command(settings)))
        return command

    batch: DecisionBatch = await state.submit_command(name, build_and_keep_command, is_large=is_large)
    metrics.get_decision_counter(name).inc(batch.new_count)
    settings, command = submitted[-1]
    if command.candidates is not None:
        return _build_candidate_responses(settings, command.candidates, batch)
    arms = batch.experiment_state.arms
    return [
        DecisionResponse(decision_id, arms[index].name, arms[index].attributes, probability)
        for decision_id, index, probability in zip(batch.ids, batch.arms, batch.probabilities, strict=True)
    ]


def _build_candidate_responses(
    settings: Settings, candidates: list[Candidates], batch: DecisionBatch
) -> list[DecisionResponse]:
    responses = []
    for row, decision_id, arm, probability in zip(
        batch.row_indices, batch.ids, batch.arms, batch.probabilities, strict=True
    ):
        values = settings.candidate_reader.get_attributes(candidates[row], arm)
        attributes = {name: values[name] for name in settings.scalar_attributes}
        responses.append(DecisionResponse(decision_id, candidates[row].names[arm], attributes, probability))
    return responses


async def _submit_feedback[Item](
    state: ServiceState,
    name: str,
    items: OneOrMany[Item],
    read_item: Callable[[Settings, Item], FeedbackEvent],
) -> OneOrMany[FeedbackResponse]:
    statuses: list[FeedbackStatus] = await state.submit_command(
        name, lambda settings: _read_items(settings, items, read_item), is_large=_is_long_list(items)
    )
    for status in set(statuses):
        metrics.get_feedback_counter(name, status).inc(statuses.count(status))
    return list(map(FeedbackResponse, statuses)) if type(items) is list else FeedbackResponse(statuses[0])


def _read_items[Item, Row](
    settings: Settings, items: OneOrMany[Item], read_item: Callable[[Settings, Item], Row]
) -> list[Row]:
    """Apply `read_item` to one item or a list. An error in a list is prefixed with the item's index."""
    if not isinstance(items, list):
        return [read_item(settings, items)]
    if len(items) > MAX_LIST_ITEMS:
        raise HTTPError(413, f"a list may hold at most {MAX_LIST_ITEMS:,} items, not {len(items):,}")
    rows: list[Row] = []
    try:
        for item in items:
            rows.append(read_item(settings, item))
    except KujiError as error:
        raise KujiError(f"[{len(rows)}]: {error}") from None
    return rows


def _read_idempotency_key(key: str | None) -> str | None:
    """Validate the header, and return its digest."""
    return None if key is None else messages.read_request_digest(messages.read_key(key, "Idempotency-Key"))


def _read_decision_request(settings: Settings, item: DecisionRequest) -> DecisionRow:
    unit, context, eligible = messages.read_decision_row(settings, item.context, item.eligible, item.unit)
    return unit, context, eligible, messages.read_candidates(settings, item.candidates)


def _read_reward_request(
    max_amount: float | None, now: int, settings: Settings, item: RewardRequest
) -> FeedbackEvent:
    if item.age_seconds is not None and item.timestamp is not None:
        raise KujiError("give at or age, and not both")
    value = ... if item.value is msgspec.UNSET else item.value
    try:
        event = messages.read_reward_event(
            settings, item.id, item.unit, value, item.event, item.timestamp, item.metric, item.arm, now=now
        )
    except KujiError as error:  # in the body, the reward's field is named `value`
        raise KujiError(re.sub("^reward ", "value ", str(error))) from None
    if item.age_seconds:
        event = event._replace(at=now - round(item.age_seconds * times.SECOND))
    if max_amount is None or settings.is_metric_binary(item.metric):
        return event
    if abs(event.value or 0) > max_amount:
        raise HTTPError(
            403,
            f"value {event.value:g} is beyond the client key's limit of {max_amount:g}: "
            "send it with the admin key, or raise --max-amount",
        )
    return event._replace(max_total=max_amount)


def _read_cancellation_request(_settings: Settings, item: CancellationRequest) -> FeedbackEvent:
    if item.request_key is None:
        return messages.read_cancellation(item.id, item.unit, item.arm)
    if item.id is not None or item.unit is not None or item.arm is not None:
        raise KujiError("request goes alone, without id, unit or arm")
    return FeedbackEvent(None, None, request_digest=messages.read_request_digest(item.request_key))


ROUTES = [
    ClientRoute(
        path="/v1/experiments/{name}/decisions",
        handler=create_decisions,
        operation_id="decide",
        metric_label="decide",
        request_type=OneOrMany[DecisionRequest],
        response_type=OneOrMany[DecisionResponse],
        accepts_idempotency_key=True,
    ),
    ClientRoute(
        path="/v1/experiments/{name}/rankings",
        handler=create_ranking,
        operation_id="rank",
        metric_label="rank",
        request_type=RankingRequest,
        response_type=list[DecisionResponse],
        accepts_idempotency_key=True,
    ),
    ClientRoute(
        path="/v1/experiments/{name}/rewards",
        handler=record_rewards,
        operation_id="reward",
        metric_label="reward",
        request_type=OneOrMany[RewardRequest],
        response_type=OneOrMany[FeedbackResponse],
        accepts_idempotency_key=True,
    ),
    ClientRoute(
        path="/v1/experiments/{name}/cancellations",
        handler=record_cancellations,
        operation_id="cancel",
        metric_label="cancel",
        request_type=OneOrMany[CancellationRequest],
        response_type=OneOrMany[FeedbackResponse],
    ),
]
