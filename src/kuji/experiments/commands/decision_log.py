"""What every sampler shares: the seed, the units' earlier decisions, and the keys and rows of new ones."""

from collections.abc import Sequence

from kuji.arrays import Flags
from kuji.experiments.db.probabilities import StoredDistributions
from kuji.experiments.db.records import ACTIVE, Enrollment, StoredDecision
from kuji.experiments.times import MAX_CLOCK_SKEW
from kuji.experiments.transaction import Transaction


def get_seed(transaction: Transaction) -> int:
    return transaction.salt if transaction.settings.seed is None else transaction.settings.seed


def find_unexpired_decisions(transaction: Transaction, units: Sequence[str | None]) -> list[StoredDecision]:
    """Return the units' latest decisions, except those that are older than a `sticky` duration."""
    if not transaction.head.decision_count:
        return []
    sticky = transaction.settings.sticky
    decisions = transaction.repository.find_latest_decisions(filter(None, units))
    if isinstance(sticky, bool):
        return decisions
    return [
        decision
        for decision in decisions
        if transaction.get_decision_time(decision) > transaction.now - sticky
    ]


def find_sticky_choices(transaction: Transaction, units: Sequence[str | None]) -> list[StoredDecision]:
    """Return the decisions that `choose` gives these units again, if their arms are still allowed."""
    decisions = find_unexpired_decisions(transaction, units) if transaction.settings.sticky else ()
    return [each for each in decisions if each.status == ACTIVE and each.slot is None]


def get_next_keys(transaction: Transaction, last_key: int, count: int) -> range:
    """Return `count` consecutive keys after `last_key`, from the present time if that is later."""
    first_key = max(transaction.now, last_key + 1)
    return range(first_key, first_key + count)


def get_stored_time(transaction: Transaction, keys: range) -> int | None:
    """Return the column `time` of new decisions, which is None if their keys give their time."""
    return transaction.now if keys.start > transaction.now + MAX_CLOCK_SKEW else None


def append_choices(
    transaction: Transaction,
    keys: range,
    *,
    units: Sequence[str | None],
    contexts: Sequence[str | None],
    arms: Sequence[int],
    probabilities: Sequence[float],
    is_eligible: Flags,
    distributions: StoredDistributions,
    enrollments: Sequence[Enrollment] | None = None,
) -> None:
    """Store decisions that had the same eligible arms, and advance the head."""
    head = transaction.head
    numbers = range(head.decision_count, head.decision_count + len(keys))
    transaction.repository.append_decisions(
        keys=keys,
        time=get_stored_time(transaction, keys),
        numbers=numbers,
        units=units,
        contexts=contexts,
        arms=arms,
        probabilities=probabilities,
        is_eligible=is_eligible,
        distributions=distributions,
        enrollments=enrollments,
    )
    head.last_key, head.decision_count = keys[-1], numbers.stop
