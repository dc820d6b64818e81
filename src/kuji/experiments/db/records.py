"""The data types that the queries take and return.

Where a struct maps to a table's row, each field's declared name is its SQL column.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import field

from kuji.arrays import Floats, Ints
from kuji.experiments.settings import Settings

ACTIVE, CANCELLED, ERASED = 0, 1, 2  # a decision's status; the last two are bits that can be combined
UNLISTED_ARM = -1  # the `arm` of a decision whose candidate is not among the state's arms

FeedbackStatus = Literal["counted", "late", "duplicate", "unknown", "cancelled", "refused"]
type ImportKind = Literal["reward", "cancel"]
# "void" is an event that was undone. "clear" removes a metric's value after a cancellation or an erasure.
type ChangeKind = Literal["reward", "cancel", "erase", "undo", "void", "clear"]


class ExperimentRecord(NamedTuple):
    """The immutable part of an experiment."""

    id: int
    name: str
    created_at: int
    salt: int  # of its decision ids
    settings: Settings


class Head(msgspec.Struct):
    """An experiment's counters. Every writer locks this row first."""

    revision: int = field(name="revision")  # of the `ExperimentState`
    generation: int = field(name="generation")  # a projection loaded under an older one is invalid
    last_key: int = field(name="last_key")
    decision_count: int = field(name="decisions")
    change_count: int = field(name="changes")  # the sequence number of the last `OutcomeChange`
    cancelled_count: int = field(name="cancelled")
    late_count: int = field(name="late")
    duplicate_count: int = field(name="duplicate")
    unknown_count: int = field(name="unknown")


class Outcome(msgspec.Struct, frozen=True, gc=False):
    """The mutable part of a decision."""

    status: int = field(name="status")
    reward: float | None = field(name="reward")  # None until one is reported
    late_reward: float | None = field(name="late_reward")  # the part of `reward` after the window

    @property
    def is_erased(self) -> bool:
        return self.status >= ERASED

    @property
    def may_have_events(self) -> bool:
        return self.reward is not None or self.status != ACTIVE


class StoredDecision(Outcome, frozen=True, gc=False):
    key: int = field(name="key")  # its timestamp, increased as necessary to exceed the last key
    time: int | None = field(
        name="time"
    )  # its timestamp, if the key exceeds that by more than the clock skew
    unit: str | None = field(name="unit")
    arm: int = field(name="arm")
    probability: float = field(name="probability")
    # These are None outside a ranking.
    ranking_key: int | None = field(name="ranking")  # of its first decision
    slot_count: int | None = field(name="slot_count")
    slot: int | None = field(name="slot")

    @property
    def ranking_keys(self) -> range:
        """The keys of its ranking's decisions, or outside a ranking, its own."""
        first_key = self.ranking_key or self.key
        return range(first_key, first_key + (self.slot_count or 1))


class Enrollment(NamedTuple):
    """A unit's place in the comparison with the holdout. It is drawn once, and copied to each decision."""

    is_held_out: bool
    share: float  # the probability with which it was to be held out
    bucket: int


class LoggedEvent(msgspec.Struct, gc=False):
    """The cause of an `OutcomeChange`."""

    sequence_number: int = field(name="sequence")
    decision_key: int = field(name="decision")
    kind: ChangeKind = field(name="kind")
    import_id: int | None = field(name="import_id")
    event: str | None = field(name="event")
    at: int | None = field(name="at")
    value: float | None = field(name="value")  # None unless it is a reward
    status: FeedbackStatus | None = field(name="status")  # an undo may change it


class OutcomeChange(LoggedEvent, gc=False):
    """The log entry for a reward, cancellation, erasure or undo."""

    outcome_count_delta: int = field(name="outcomes")  # -1 if the decision stops being active; 1 if it starts
    old_reward: float = field(name="old_reward")
    old_late_reward: float = field(name="old_late_reward")
    new_reward: float = field(name="new_reward")
    new_late_reward: float = field(name="new_late_reward")
    metric: str | None = field(name="metric")  # None for the objective
    # When it was logged, and the newest decision then. Only the factorized model needs them.
    time: int | None = field(name="time")
    last_key: int | None = field(name="last_key")


class ImportRecord(msgspec.Struct):
    """A table of rewards or cancellations that was imported. The tallies include its repetitions."""

    id: int = field(name="id")
    time: int = field(name="time")
    kind: ImportKind = field(name="kind")
    source: str = field(name="source")
    digest: str = field(name="digest")  # of its events
    row_count: int = field(name="row_count")
    counted_count: int = field(name="counted", default=0)
    late_count: int = field(name="late", default=0)
    cancelled_count: int = field(name="cancelled", default=0)
    duplicate_count: int = field(name="duplicate", default=0)
    unknown_count: int = field(name="unknown", default=0)
    first_sequence_number: int = field(name="first_sequence", default=0)  # of its changes
    last_sequence_number: int = field(name="last_sequence", default=0)
    undone_at: int | None = field(name="undone", default=None)
    metric: str | None = field(name="metric", default=None)

    def get_tallies(self) -> dict[FeedbackStatus, int]:
        return {
            "counted": self.counted_count,
            "late": self.late_count,
            "cancelled": self.cancelled_count,
            "duplicate": self.duplicate_count,
            "unknown": self.unknown_count,
        }


class EventDigest(NamedTuple):
    """Keyed hashes that identify an imported event whose unit had no decision."""

    unit: int
    event: int


class StoredRequest(msgspec.Struct, frozen=True):
    """The response to a command that had a request key."""

    digest: str  # of the request key
    checksum: int  # of the command
    row_indices: list[int] | range  # the command's rows that got decisions
    decision_keys: Ints
    first_created_key: int | None  # lower keys are reused decisions. None if it created none

    def get_created_keys(self) -> Ints:
        keys = self.decision_keys
        return keys[:0] if self.first_created_key is None else keys[keys >= self.first_created_key]


class DecisionPage(NamedTuple):
    """Consecutive decisions, as columns. `db.probabilities` unpacks the masks and distributions."""

    keys: Sequence[int] = ()
    times: Sequence[int] = ()
    units: Sequence[str | None] = ()
    contexts: Sequence[str | None] = ()
    arms: Sequence[int] = ()
    probabilities: Sequence[float] = ()
    eligible_masks: Sequence[bytes] = ()
    distributions: Sequence[bytes | None] = ()
    statuses: Sequence[int] = ()
    rewards: Sequence[float | None] = ()
    late_rewards: Sequence[float | None] = ()
    holdout_flags: Sequence[bool | None] = ()
    ranking_keys: Sequence[int | None] = ()
    slots: Sequence[int | None] = ()


class Position(msgspec.Struct, frozen=True):
    """How much of the log a projection has applied. Snapshots store it under the declared names."""

    last_change_number: int = field(name="changes")
    last_decision_key: int = field(name="decided")
    last_closed_key: int = field(name="closed")  # decisions up to it are outcomes; later ones are pending

    def is_ahead_of(self, head: Head) -> bool:
        """Return whether it is past the end of the log, as after a restore from a backup."""
        return self.last_change_number > head.change_count or self.last_decision_key > head.last_key


START_POSITION = Position(last_change_number=0, last_decision_key=0, last_closed_key=0)


class Partition(NamedTuple):
    """Buckets of three widths, the narrowest last. A bucket starts at a multiple of its width."""

    coarse_width: int
    medium_start: int
    medium_width: int
    fine_start: int
    fine_width: int


class ModelReaderOptions(NamedTuple):
    """What a model needs beyond sums of closed outcomes."""

    with_propensities: bool  # groups by probability and eligible arms
    with_provisional_rewards: bool
    groups_by_reward: bool
    with_slot_weights: bool = False


class GroupKeys(NamedTuple):
    """The values by which log rows were grouped, as columns. Those that were not used are empty."""

    buckets: Ints  # the start of the bucket of a decision's time or number
    contexts: Sequence[Any]
    arms: Sequence[int]
    probabilities: Sequence[float] = ()
    eligible_masks: Sequence[bytes] = ()
    distributions: Sequence[Any] = ()
    distribution_keys: Sequence[int | None] = ()
    later_draw_flags: Sequence[int] = ()  # 1 for each draw of a ranking except its first
    holdout_flags: Sequence[bool | None] = ()  # these three are the fields of an `Enrollment`
    holdout_shares: Sequence[float | None] = ()
    holdout_buckets: Sequence[int | None] = ()
    slot_weights: Sequence[float] = ()


class GroupedSums(NamedTuple):
    """Increments to a projection, for groups of log rows in chronological order. They may be negative."""

    kind: Literal["correction", "closed", "pending"]
    keys: GroupKeys
    decision_counts: Floats  # those that count toward caps
    pending_counts: Floats
    outcome_sums: Floats  # a row for the outcome count, then one for each measure; a column for each group
    provisional_sums: Floats  # a row for each measure, of pending decisions
    row_count: int  # of the log
    replaced_squares: float = 0.0  # the sum of the squares of the rewards that a correction replaces


class ArmSums(NamedTuple):
    """Increments to one arm's outcome count, or to its sums of one metric's values within the window."""

    arm: Any  # its index, or a candidate's id
    metric: str | None  # if None, only `outcome_count` and `row_count` apply
    outcome_count: int
    total: float
    squares: float
    nonzero_count: int
    replaced_squares: float
    row_count: int  # of the log


# Rankings and candidates. A field of a type that is inserted has the name of its column.


class NewDecision(NamedTuple):
    key: int
    number: int
    time: int | None
    unit: str | None
    context: str | None
    arm: int
    probability: float
    eligible: bytes
    probabilities: bytes | None
    holdout: bool | None
    holdout_share: float | None
    holdout_bucket: int | None
    ranking: int | None
    slot_count: int | None
    slot: int | None
    slot_weight: float | None
    neighbours: bytes | None
    item: int | None


class StoredItem(NamedTuple):
    """A candidate as it was shown."""

    id: int  # the key of the first decision that showed it
    name: str
    digest: str
    attributes: bytes


class CandidateList(NamedTuple):
    """The candidates of one request."""

    key: int  # of its first decision
    names: str | None  # a JSON array
    names_key: int | None  # in place of `names`, the key of an earlier list that has the same
    probabilities: bytes  # a row for each draw, and a column for each candidate


class ShownDecision(NamedTuple):
    """A decision with what it showed. The last three fields are None for a declared arm."""

    key: int
    status: int
    context: str | None
    arm: int
    slot_weight: float | None
    item: int | None
    name: str | None
    attributes: bytes | None


class PlacedDecision(NamedTuple):
    """The last three fields are the arguments of `unpack_placement`, or None outside a ranking."""

    key: int
    arm: int
    slot: Any
    slot_weight: Any
    neighbours: Any


class DecisionChange(NamedTuple):
    """Some fields of an `OutcomeChange`, then its decision's present status and `PlacedDecision` fields."""

    sequence_number: int
    decision_key: int
    kind: ChangeKind
    value: float | None
    status: FeedbackStatus | None
    count_delta: int
    old_reward: float
    new_reward: float
    time: int
    last_key: int
    decision_status: int
    arm: int
    slot: Any
    slot_weight: Any
    neighbours: Any
