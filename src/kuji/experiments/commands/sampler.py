"""`BatchSampler`: gives each row its unit's sticky decision, or samples and stores a new one."""

from collections.abc import Iterable
from itertools import chain, groupby

import msgspec
import numpy as np

from kuji.bandit.runtime import SampledDecisions
from kuji.errors import KujiError
from kuji.experiments.chunks import iter_chunks
from kuji.experiments.commands.decision_log import (
    append_choices,
    find_sticky_choices,
    get_next_keys,
    get_seed,
)
from kuji.experiments.commands.holdout_sampler import HoldoutSampler
from kuji.experiments.commands.messages import DecisionCommand, Eligible
from kuji.experiments.db.records import Enrollment
from kuji.experiments.projections.replica import Replica
from kuji.experiments.transaction import Transaction

_NO_ARM = -1


class BatchSampler:
    """The concatenated rows of several commands.

    After `decide_rows`, the arrays `keys`, `arms`, `probabilities` and `is_new` have an item for each row.
    """

    def __init__(self, transaction: Transaction, replica: Replica, commands: list[DecisionCommand]) -> None:
        self._transaction, self._replica = transaction, replica
        self._units = list(chain.from_iterable(command.units for command in commands))
        self._contexts = list(chain.from_iterable(command.contexts for command in commands))
        self._eligible = list(chain.from_iterable(command.eligible for command in commands))
        row_count = len(self._units)
        self.keys = np.zeros(row_count, np.int64)
        self.arms = np.full(row_count, _NO_ARM)
        self.probabilities = np.zeros(row_count)
        self.is_new = np.zeros(row_count, bool)
        self._source_row_by_unit: dict[str | None, int] = {}  # the row that has the unit's current decision

    def decide_rows(self) -> None:
        """Give every row a decision, or raise `KujiError` and leave the log and the model unchanged."""
        transaction, head, replica = self._transaction, self._transaction.head, self._replica
        initial_last_key, initial_decision_count = head.last_key, head.decision_count
        replica.set_seed(get_seed(transaction), head.decision_count)
        if transaction.settings.sticky:
            self._load_sticky_decisions()
        try:
            start = 0
            for eligible, group in groupby(self._eligible):
                rows = range(start, start + len(list(group)))
                self._decide_group(rows, eligible)
                start = rows.stop
        except KujiError:
            if new_rows := np.flatnonzero(self.is_new).tolist():
                contexts = [self._contexts[row] for row in new_rows]
                replica.revert_decisions(contexts, self.arms[new_rows].tolist(), initial_decision_count)
                transaction.repository.delete_decisions_after(initial_last_key)
                head.last_key, head.decision_count = initial_last_key, initial_decision_count
            raise
        # Sampling has already counted the new decisions as pending in the model.
        replica.position = msgspec.structs.replace(replica.position, last_decision_key=head.last_key)

    def _load_sticky_decisions(self) -> None:
        """Copy each unit's stored active decision into its first row."""
        for chunk in iter_chunks(range(len(self._units))):
            units = self._units[chunk.start : chunk.stop]
            if decisions := find_sticky_choices(self._transaction, units):
                first_row_by_unit = dict(zip(reversed(units), reversed(chunk), strict=True))
                rows = [first_row_by_unit[decision.unit] for decision in decisions]
                self.keys[rows] = [decision.key for decision in decisions]
                self.arms[rows] = [decision.arm for decision in decisions]
                self.probabilities[rows] = [decision.probability for decision in decisions]

    def _decide_group(self, rows: range, eligible: Eligible) -> None:
        """Decide consecutive rows that have the same `eligible`."""
        self._replica.set_eligible(eligible)
        is_sticky = self._transaction.settings.sticky
        new_rows, source_by_row = self._classify_sticky_rows(rows) if is_sticky else (list(rows), {})
        if new_rows:
            self._replica.check_capacity(len(new_rows))
        for chunk in iter_chunks(new_rows):
            self._sample_and_store(chunk)
        if source_by_row:
            target_rows, source_rows = list(source_by_row), list(source_by_row.values())
            for column in (self.keys, self.arms, self.probabilities):
                column[target_rows] = column[source_rows]

    def _classify_sticky_rows(self, rows: range) -> tuple[list[int], dict[int, int]]:
        """Return the rows that need a new decision, and the source row for each that copies an earlier one.

        The remaining rows keep the stored decision that `_load_sticky_decisions` gave them.
        """
        is_allowed = np.append(self._replica.runtime.is_allowed, False)  # `_NO_ARM` indexes the last item
        units = self._units[rows.start : rows.stop]
        has_allowed_arms = is_allowed[self.arms[rows.start : rows.stop]].tolist()
        new_rows, source_by_row, source_row_by_unit = [], {}, self._source_row_by_unit
        for row, unit, has_allowed_arm in zip(rows, units, has_allowed_arms, strict=True):
            source_row = source_row_by_unit.get(unit)
            if source_row is not None and (source_row >= rows.start or is_allowed[self.arms[source_row]]):
                source_by_row[row] = source_row
                continue
            if unit is not None:
                source_row_by_unit[unit] = row
            if source_row is not None or not has_allowed_arm:
                new_rows.append(row)
        return new_rows, source_by_row

    def _sample_decisions(
        self, units: list[str | None], contexts: list[str | None]
    ) -> Iterable[tuple[SampledDecisions, list[Enrollment] | None]]:
        transaction = self._transaction
        if holdout := transaction.experiment_state.active_holdout:
            sampler = HoldoutSampler(transaction, self._replica, holdout, get_seed(transaction))
            return sampler.sample_decisions(units, contexts)
        return ((sampled, None) for sampled in self._replica.sample_decisions(contexts))

    def _sample_and_store(self, rows: list[int]) -> None:
        transaction = self._transaction
        units = [self._units[row] for row in rows]
        contexts = [self._contexts[row] for row in rows]
        is_finished = transaction.experiment_state.final_arm_index is not None
        offset = 0
        for sampled, enrollments in self._sample_decisions(units, contexts):
            count = len(sampled.arms)
            part = slice(offset, offset + count)
            keys = get_next_keys(transaction, transaction.head.last_key, count)
            distributions = None if is_finished else sampled.distributions  # None excludes it from reports
            append_choices(
                transaction,
                keys,
                units=units[part],
                contexts=contexts[part],
                arms=sampled.arms.tolist(),
                probabilities=sampled.probabilities.tolist(),
                is_eligible=sampled.is_eligible,
                distributions=self._replica.distribution_packer.pack_distributions(keys, distributions),
                enrollments=enrollments,
            )
            indices = np.array(rows[part])
            self.keys[indices] = np.arange(keys.start, keys.stop)
            self.arms[indices] = sampled.arms
            self.probabilities[indices] = sampled.probabilities
            self.is_new[indices] = True
            offset += count
