"""The commands that go into a commit, their results, and the validation of their fields."""

import hashlib
import math
import reprlib
import uuid
import zlib
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from kuji.bandit.bandit import Decision
from kuji.bandit.rewards import read_reward
from kuji.errors import KujiError
from kuji.experiments import times
from kuji.experiments.contexts import read_context
from kuji.experiments.settings import ExperimentState, Settings
from kuji.features.attributes import ArmName
from kuji.features.candidates import Candidates
from kuji.spec import read_eligible
from kuji.validation import convert_value, to_builtin

MAX_KEY_LENGTH = 512  # characters of a unit, an id, an event key or a request key
MAX_ROWS = 20_000_000
MAX_SLOTS = 100
MAX_CATEGORY_BYTES = 2**22  # of all candidates of a request
MAX_ROWS_WITH_CANDIDATES = 100_000
MAX_LOGGED_PROBABILITIES = 10_000_000  # decisions × candidates, in one command
_RANKING_COLUMNS = ("slot", "ranking")

type Eligible = tuple[str, ...] | None
type Command = DecisionCommand | list[FeedbackEvent]


class DecisionCommand(msgspec.Struct):
    """Requests a decision for each row of three equally long columns: all of them, or none."""

    units: list[str | None]
    contexts: list[str | None]
    eligible: list[Eligible]
    request_digest: str | None = None  # a command that repeats it gets the same decisions
    wave_size: int | None = None  # decide only for this many random units among those without a decision
    candidates: list[Candidates] | None = None  # a fourth column, if the experiment has no declared arms
    slot_count: int | None = None  # with it, each row gets a ranking: a decision for each slot, in order

    @property
    def has_items(self) -> bool:
        """Whether it has candidates or slots."""
        return self.candidates is not None or self.slot_count is not None


class DecisionBatch(msgspec.Struct):
    """The result of a `DecisionCommand`."""

    row_indices: list[int] | range  # the command's rows that the other columns are for
    ids: list[str]
    arms: list[int]  # indices into `experiment_state.arms`, or into each row's candidates
    probabilities: list[float]
    experiment_state: ExperimentState
    new_count: int  # the other rows reuse a decision
    remaining_count: int = 0  # with `wave_size`, the units that still have no decision
    is_repeated: bool = False  # it is the stored response to an earlier command

    def list_arm_names(self, command: DecisionCommand) -> list[ArmName]:
        if command.candidates is None:
            return list(map(self.experiment_state.arm_names.__getitem__, self.arms))
        rows = zip(self.row_indices, self.arms, strict=True)
        return [command.candidates[row].names[arm] for row, arm in rows]


class FeedbackEvent(NamedTuple):
    """A reward, or if `value` is None, a cancellation. It has either a decision's `id` or a `unit`."""

    id: str | None
    unit: str | None
    value: float | None = None
    event: str | None = None  # the key that distinguishes a decision's amounts
    at: int | None = None  # when the reward happened; without it, the reward is not late
    time_span: int = 0  # by how much the true time may exceed `at`: a day, if only the date is known
    metric: str | None = None  # None for the objective, and in an import, whose command names it
    arm: str | None = None  # with `unit`, selects among its decisions those that showed this arm or candidate
    max_total: float = math.inf  # an amount that would take its decision's total beyond ± this is refused
    request_digest: str | None = None  # in place of `id` and `unit`: cancels what that request created


def count_rows(command: Command) -> int:
    return len(command.units if isinstance(command, DecisionCommand) else command)


# Request keys. Databases store these results, so any change to them makes retries fail.


def read_request_digest(request: Any) -> str | None:
    """Validate a caller's request key, and return its digest."""
    key = read_key(request, "request")
    return key and hashlib.blake2b(key.encode(), digest_size=16).hexdigest()


def compute_file_request_digest(command: DecisionCommand, absolute_output_path: Path) -> str:
    """Return the request digest of `kuji assign`, which is the same for the same command and output file."""
    data = msgspec.msgpack.encode([_to_canonical_form(command), bytes(absolute_output_path)])
    return hashlib.sha256(data).hexdigest()


def compute_checksum(command: DecisionCommand) -> int:
    """Return the checksum that detects the reuse of a request key for another command."""
    return zlib.crc32(msgspec.msgpack.encode(_to_canonical_form(command)))


def _to_canonical_form(command: DecisionCommand) -> dict[str, Any]:
    """These keys, in this order, are part of the stored format."""
    form: dict[str, Any] = {
        "units": command.units,
        "contexts": command.contexts,
        "eligible": command.eligible,
        "request": command.request_digest,
        "size": command.wave_size,
    }
    if command.slot_count is not None:
        form["slots"] = command.slot_count
    if command.candidates is not None:
        checksums: dict[int, int] = {}  # rows may share their candidates
        for each in command.candidates:
            if id(each) not in checksums:
                checksums[id(each)] = zlib.crc32(each.values.tobytes(), zlib.crc32(each.keys.tobytes()))
        form["candidates"] = [checksums[id(each)] for each in command.candidates]
    return form


# Validation


def read_decision_row(
    settings: Settings, context: Any, eligible: Any, unit: Any
) -> tuple[str | None, str | None, Eligible]:
    """Return the unit, context and eligible arms for one row of a `DecisionCommand`."""
    return read_key(unit, "unit"), read_context(context, settings), read_eligible_names(eligible)


def read_candidates(settings: Settings, candidates: Any) -> Candidates | None:
    """Validate one request's candidates. The result is None for an experiment with declared arms."""
    if not settings.spec.has_candidates:
        if candidates is not None:
            raise KujiError(
                "this experiment has declared arms, so it takes no candidates: name some in eligible, or "
                "create it without arms"
            )
        return None
    items = settings.candidate_reader.read_candidates(candidates)
    names = list(map(str, items.names))
    if max(map(len, names)) > MAX_KEY_LENGTH or not "".join(names).isprintable():
        for name in names:
            read_key(name, "each candidate's id")
    try:
        size = len(msgspec.msgpack.encode(items.categories, enc_hook=str))
    except UnicodeEncodeError:
        raise KujiError(
            "a candidate's attribute has an unpaired surrogate, which is not valid Unicode"
        ) from None
    except OverflowError:  # an integer, which is stored as text
        size = len(str(items.categories))
    if size > MAX_CATEGORY_BYTES:
        raise KujiError(f"the candidates' categories exceed the limit of {MAX_CATEGORY_BYTES:,} bytes")
    return items


def repeat_candidates(settings: Settings, candidates: Any, row_count: int) -> list[Candidates] | None:
    """Return the column `DecisionCommand.candidates` for rows that share these."""
    if (items := read_candidates(settings, candidates)) is None:
        return None
    max_count = min(MAX_ROWS_WITH_CANDIDATES, MAX_LOGGED_PROBABILITIES // len(items.names))
    if row_count > max_count:
        raise KujiError(
            f"one call makes at most {max_count:,} decisions among {len(items.names):,} candidates, "
            f"not {row_count:,}"
        )
    return [items] * row_count


def read_ranking_command(
    settings: Settings, slot_count: Any, context: Any, eligible: Any, unit: Any, candidates: Any
) -> DecisionCommand:
    """Validate the arguments of `Experiment.rank`, except the request key."""
    if type(slot_count) is not int or not 1 <= slot_count <= MAX_SLOTS:
        slot_count = convert_value(slot_count, Annotated[int, msgspec.Meta(ge=1, le=MAX_SLOTS)], "slot_count")
    for name in _RANKING_COLUMNS:
        if name in settings.fields or name in settings.metrics:
            raise KujiError(
                f"rankings add the column {name!r} to the log, and a field or metric has that name"
            )
    unit, context, eligible = read_decision_row(settings, context, eligible, unit)
    items = repeat_candidates(settings, candidates, 1)
    return DecisionCommand([unit], [context], [eligible], candidates=items, slot_count=slot_count)


def read_eligible_names(eligible: Any) -> Eligible:
    """Return the names as text. The commit checks that they exist, since another process may add arms."""
    return None if eligible is None else tuple(map(str, read_eligible(eligible)))


def read_cancellation(decision: Any, unit: Any, arm: Any = None) -> FeedbackEvent:
    """Validate a reference to a decision: a `Decision` or its id, or else a unit."""
    if (decision is None) == (unit is None):
        raise KujiError("give a decision's id or a unit, and not both")
    decision_id = decision.id if isinstance(decision, Decision) else decision
    if arm is not None and unit is None:
        raise KujiError("arm goes with unit: a decision's id needs none")
    return FeedbackEvent(read_key(decision_id, "id"), read_key(unit, "unit"), arm=read_key(arm, "arm"))


def read_reward_event(
    settings: Settings,
    decision: Any,
    unit: Any,
    value: Any,
    event: Any,
    at: Any,
    metric: Any = None,
    arm: Any = None,
    *,
    now: int,
) -> FeedbackEvent:
    """Validate the arguments of `Experiment.reward`. `value` `...` is a click, and `at` None is `now`."""
    is_binary = settings.is_metric_binary(metric)
    if value is ...:
        if not is_binary:
            subject = "this experiment's rewards" if metric is None else f"the values of metric {metric!r}"
            raise KujiError(f"value is missing: {subject} are amounts")
        value = 1
    target = read_cancellation(decision, unit, arm)
    timestamp = now if at is None else times.read_timestamp(at, "at")
    value, event = read_reward(value, is_binary, metric), read_key(event, "event")
    return FeedbackEvent(
        target.id,
        target.unit,
        value,
        event,
        timestamp,
        times.DAY * times.is_date_only(at),
        metric,
        target.arm,
    )


def read_key(value: Any, field: str) -> str | None:
    """Return text, an integer or a UUID as text, and None unchanged. An error names `field`."""
    if value is None:
        return None
    key = to_builtin(value)
    if isinstance(key, uuid.UUID) or (type(key) is int and key.bit_length() < MAX_KEY_LENGTH):
        return str(key)
    if not isinstance(key, str) or not 0 < len(key) <= MAX_KEY_LENGTH:
        raise KujiError(
            f"{field} must be a whole number, or text of 1 to {MAX_KEY_LENGTH} characters, "
            f"not {reprlib.repr(value)}"
        )
    has_surrogate = not key.isascii() and key.encode(errors="replace").decode() != key
    if has_surrogate or "\0" in key:
        raise KujiError(f"{field} holds a character that is not text: {reprlib.repr(value)}")
    return str(key)
