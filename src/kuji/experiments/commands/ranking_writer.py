"""`RankingWriter`: buffers the rows of new rankings and of their candidates, and stores them together."""

import msgspec
import numpy as np
from msgspec.structs import replace

from kuji.bandit.runtime import RankedDecision
from kuji.experiments.commands.decision_log import get_next_keys, get_stored_time
from kuji.experiments.db.probabilities import MAX_DISTRIBUTION_SIZE, pack_distribution, pack_eligible
from kuji.experiments.db.records import UNLISTED_ARM, CandidateList, Enrollment, NewDecision, StoredItem
from kuji.experiments.items import compute_item_digest, pack_attributes, pack_neighbours
from kuji.experiments.projections.replica import Replica
from kuji.experiments.transaction import Transaction
from kuji.features.candidates import Candidates

_MAX_CACHED_ITEM_IDS = 4_096


class RankingWriter:
    """Until `write_rows`, it changes neither the log nor the head."""

    def __init__(self, transaction: Transaction, replica: Replica) -> None:
        self._transaction, self._replica = transaction, replica
        self.decision_count, self._last_key = transaction.head.decision_count, transaction.head.last_key
        self._decisions: list[NewDecision] = []
        self._lists: list[CandidateList] = []
        self._rankings: list[tuple[str | None, list[RankedDecision], int]] = []  # with context and number
        self._digests: list[str] = []  # of each decision's candidate
        self._items_by_digest: dict[str, StoredItem] = {}
        self._last_list = replica.last_candidate_list

    def add_ranking(
        self,
        unit: str | None,
        context: str | None,
        candidates: Candidates | None,
        draws: list[RankedDecision],
        enrollment: Enrollment | None,
        *,
        is_ranking: bool,
    ) -> tuple[range, list[int]]:
        """Return the draws' keys, and their indices in the state's arms, or `UNLISTED_ARM`."""
        state, arms = self._transaction.experiment_state, [draw.arm for draw in draws]
        keys = get_next_keys(self._transaction, self._last_key, len(draws))
        time = get_stored_time(self._transaction, keys)
        if candidates:
            self._add_candidates(keys, candidates, draws)
            arms = [state.arm_indices.get(str(candidates.names[arm]), UNLISTED_ARM) for arm in arms]
        for index, (key, arm, draw) in enumerate(zip(keys, arms, draws, strict=True)):
            placement = draw.placement
            # A missing distribution excludes the decision from reports, as `finish` requires.
            has_distribution = (
                not candidates
                and state.phase != "finished"
                and draw.is_eligible.sum() <= MAX_DISTRIBUTION_SIZE
            )
            distribution = (
                pack_distribution(draw.distribution[draw.is_eligible]) if has_distribution else None
            )
            self._decisions.append(
                NewDecision(
                    key=key,
                    number=self.decision_count + index,
                    time=time,
                    unit=unit,
                    context=context,
                    arm=arm,
                    probability=draw.probability,
                    eligible=pack_eligible(draw.is_eligible),
                    probabilities=distribution,
                    holdout=enrollment.is_held_out if enrollment else None,
                    holdout_share=enrollment.share if enrollment else None,
                    holdout_bucket=enrollment.bucket if enrollment else None,
                    ranking=keys.start if is_ranking else None,
                    slot_count=len(draws) if is_ranking else None,
                    slot=placement.slot if is_ranking else None,
                    slot_weight=placement.weight if is_ranking else None,
                    neighbours=pack_neighbours(placement) if is_ranking else None,
                    item=None,
                )
            )
        self._rankings.append((context, draws, self.decision_count))
        self.decision_count, self._last_key = self.decision_count + len(draws), keys[-1]
        return keys, arms

    def revert_decisions(self) -> None:
        """Remove the buffered decisions from the model."""
        for context, draws, number in reversed(self._rankings):
            self._replica.add_ranking(context, draws, number, sign=-1)

    def write_rows(self) -> None:
        transaction, replica, rows = self._transaction, self._replica, self._decisions
        if not rows:
            return
        new_items: list[StoredItem] = []
        if self._digests:
            ids, new_items = self._assign_item_ids()
            rows = [row._replace(item=ids[digest]) for row, digest in zip(rows, self._digests, strict=True)]
        transaction.repository.items.append_rows(rows, new_items, self._lists)
        transaction.head.decision_count, transaction.head.last_key = self.decision_count, self._last_key
        replica.last_candidate_list = self._last_list
        draws = (draw for _, ranking, _ in self._rankings for draw in ranking)
        for row, draw in zip(rows, draws, strict=True):
            replica.record_decision(row.arm, None if row.slot is None else draw.placement)
        if not transaction.experiment_state.has_rankings and any(row.ranking for row in rows):
            transaction.set_experiment_state(replace(transaction.experiment_state, has_rankings=True))

    def _add_candidates(self, keys: range, candidates: Candidates, draws: list[RankedDecision]) -> None:
        reader = self._transaction.settings.candidate_reader
        for key, draw in zip(keys, draws, strict=True):
            name = str(candidates.names[draw.arm])
            attributes = pack_attributes(reader.get_attributes(candidates, draw.arm))
            self._digests.append(digest := compute_item_digest(name, attributes))
            self._items_by_digest.setdefault(digest, StoredItem(key, name, digest, attributes))
        packed = pack_distribution(np.concatenate([draw.distribution for draw in draws]))
        if candidates.names == self._last_list[1]:
            self._lists.append(CandidateList(keys[0], None, self._last_list[0], packed))
        else:
            names = msgspec.json.encode(list(map(str, candidates.names))).decode()
            self._lists.append(CandidateList(keys[0], names, None, packed))
            self._last_list = keys[0], candidates.names

    def _assign_item_ids(self) -> tuple[dict[str, int], list[StoredItem]]:
        """Return the ids by digest, and the items that are not stored yet."""
        ids, items = self._replica.item_ids, self._items_by_digest
        if len(ids) > _MAX_CACHED_ITEM_IDS:
            ids.clear()
        ids |= self._transaction.repository.items.find_item_ids(
            digest for digest in items if digest not in ids
        )
        new_items = [item for digest, item in items.items() if digest not in ids]
        ids |= {item.digest: item.id for item in new_items}
        return ids, new_items
