"""`ItemRepository`: the reads and writes that only rankings, candidates and the factorized model need."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap
from typing import Any

import msgspec
import sqlalchemy as sa

from kuji.experiments.db.base_repository import Repository, select_rows
from kuji.experiments.db.log_reader import Expression, to_literal
from kuji.experiments.db.records import (
    ERASED,
    CandidateList,
    DecisionChange,
    NewDecision,
    PlacedDecision,
    ShownDecision,
    StoredItem,
)
from kuji.experiments.db.schema import candidate_lists, candidates, changes, decisions
from kuji.experiments.db.statements import (
    BulkInsert,
    BulkUpdate,
    CompiledQuery,
    build_values_table,
    is_in_experiment,
)

_PAGE_ROWS = 1_000  # a row may have two vectors

_decision = decisions.c
_is_shown_item = is_in_experiment(candidates) & (candidates.c.id == _decision.item)
_SHOWN_COLUMNS = (
    *_decision["key", "status", "context", "arm", "slot_weight", "item"],
    *candidates.c["name", "attributes"],
)


def _build_range_query(source: sa.FromClause, columns: Sequence[Expression], *predicates: Expression) -> Any:
    """Select a page of the rows whose first column is above `after` and at most `last`."""
    cursor: Any = columns[0]
    is_in_range = cursor > sa.bindparam("after"), cursor <= sa.bindparam("last")
    query = sa.select(*columns).select_from(source).where(is_in_experiment(cursor.table), *is_in_range)
    return CompiledQuery(query.where(*predicates).order_by(cursor).limit(to_literal(_PAGE_ROWS)))


def _join_values(column: sa.Column[Any]) -> sa.Join:
    """An outer join makes both planners probe the index of `column` for each of `bind_values`."""
    values = build_values_table()
    is_match = column == sa.cast(values.c.value, column.type)
    return values.outerjoin(column.table, is_in_experiment(column.table) & is_match)


_PLACEMENT_COLUMNS = _decision["slot", "slot_weight", "neighbours"]
_PLACED_COLUMNS = (_decision.key, _decision.arm, *_PLACEMENT_COLUMNS)
_CHANGE_SOURCE = changes.outerjoin(
    decisions, is_in_experiment(decisions) & (_decision.key == changes.c.decision)
)
_CHANGE_COLUMNS = (
    *changes.c["sequence", "decision", "kind", "value", "status", "outcomes", "old_reward", "new_reward"],
    *changes.c["time", "last_key"],
    *(_decision.status.label("decision_status"), _decision.arm, *_PLACEMENT_COLUMNS),
)
# By whether they select only the decisions of rankings.
_PREDICATES = {False: [], True: [_decision.slot.is_not(None)]}
_SELECT_PLACED = {
    is_ranked: _build_range_query(decisions, _PLACED_COLUMNS, *predicates)
    for is_ranked, predicates in _PREDICATES.items()
}
_SELECT_CHANGES = {
    is_ranked: _build_range_query(_CHANGE_SOURCE, _CHANGE_COLUMNS, changes.c.metric.is_(None), *predicates)
    for is_ranked, predicates in _PREDICATES.items()
}
_SELECT_SHOWN_RANGE = _build_range_query(decisions.outerjoin(candidates, _is_shown_item), _SHOWN_COLUMNS)
_SELECT_SHOWN = CompiledQuery(
    sa.select(*_SHOWN_COLUMNS).select_from(_join_values(_decision.key).outerjoin(candidates, _is_shown_item))
)
_SELECT_NAMES = CompiledQuery(
    sa.select(_decision.key, candidates.c.name).select_from(
        _join_values(_decision.key).outerjoin(candidates, _is_shown_item)
    )
)
_SELECT_ITEM_IDS = CompiledQuery(
    sa.select(*candidates.c["digest", "id"]).select_from(_join_values(candidates.c.digest))
)
_SELECT_LISTS = CompiledQuery(
    sa.select(*candidate_lists.c[CandidateList._fields]).select_from(_join_values(candidate_lists.c.key))
)
_INSERT_DECISIONS = BulkInsert(decisions, ["experiment", *NewDecision._fields])
_INSERT_ITEMS = BulkInsert(candidates, ["experiment", *StoredItem._fields])
_INSERT_LISTS = BulkInsert(candidate_lists, ["experiment", *CandidateList._fields])
_REDACT_ITEMS = BulkUpdate(candidates, ["digest", "attributes"])


class ItemRepository(Repository):
    """A range excludes its start, and includes its end."""

    def append_rows(
        self, new_decisions: list[NewDecision], items: list[StoredItem], lists: list[CandidateList]
    ) -> None:
        for insert, rows in (
            (_INSERT_DECISIONS, new_decisions),
            (_INSERT_ITEMS, items),
            (_INSERT_LISTS, lists),
        ):
            insert.execute_rows(self._connection, [(self._id, *row) for row in rows])

    def redact_items(self, keys: Iterable[int]) -> None:
        """Clear the attributes of the items that these erased decisions showed, and no other decision did."""
        if not (item_ids := {each.item for each in self.find_shown_decisions(keys).values() if each.item}):
            return
        query = select_rows(_decision.item).where(_decision.key >= min(item_ids), _decision.status < ERASED)
        for item_id in self._execute(query.distinct()).scalars():
            item_ids.discard(item_id)
        rows = [(f"erased {item_id}", b"", self._id, item_id) for item_id in sorted(item_ids)]
        _REDACT_ITEMS.execute_rows(self._connection, rows)

    def find_item_ids(self, digests: Iterable[str]) -> dict[str, int]:
        return dict(self._fetch_matching(_SELECT_ITEM_IDS, digests))

    def find_item_names(self, keys: Iterable[int]) -> dict[int, str]:
        """Return the id, as text, of the candidate that each decision showed."""
        return dict(self._fetch_matching(_SELECT_NAMES, keys))

    def find_shown_decisions(self, keys: Iterable[int]) -> dict[int, ShownDecision]:
        return {row[0]: ShownDecision(*row) for row in self._fetch_matching(_SELECT_SHOWN, keys)}

    def find_candidate_lists(self, keys: Iterable[int]) -> dict[int, tuple[list[str], bytes]]:
        """Return the candidates' ids and the packed distributions of the requests with these first keys."""
        rows = list(starmap(CandidateList, self._fetch_matching(_SELECT_LISTS, keys)))
        sources = self._fetch_matching(_SELECT_LISTS, filter(None, (row.names_key for row in rows)))
        names_by_key = {
            row.key: msgspec.json.decode(row.names, type=list[str])
            for row in (*rows, *starmap(CandidateList, sources))
            if row.names
        }
        return {row.key: (names_by_key[row.names_key or row.key], row.probabilities) for row in rows}

    def count_decisions(self, last_key: int) -> int:
        """Return the number of decisions up to `last_key`."""
        return last.number + 1 if (last := self._find_earlier_decision(last_key, 0)) else 0

    def find_tail(self, last_key: int, max_count: int) -> tuple[int, int]:
        """Locate the whole rankings among the latest `max_count` decisions up to `last_key`.

        Returns:
            The key before them, and the number of decisions before them.
        """
        if not (skipped := self._find_earlier_decision(last_key, max_count)):
            return 0, 0
        after_key = (skipped.ranking or skipped.key) + (skipped.slot_count or 1) - 1
        return after_key, skipped.number + 1 + after_key - skipped.key

    def measure_candidate_count(self, last_key: int) -> int:
        """Return about the mean number of candidates of the latest decisions up to `last_key`."""
        query = self._select_latest(last_key, sa.func.length(_decision.eligible)).limit(_PAGE_ROWS)
        mask_sizes = self._connection.scalars(query, {"experiment_id": self._id}).all()
        return 8 * sum(mask_sizes) // max(len(mask_sizes), 1)

    def iter_page_ends(self, after_key: int, last_key: int, page_size: int) -> Iterator[int]:
        """Yield the keys that divide a range into pages of `page_size` decisions, and then `last_key`."""
        query = sa.select(_decision.key).where(is_in_experiment(decisions), _decision.key < last_key)
        query = query.order_by(_decision.key).offset(page_size - 1).limit(1)
        while after_key < last_key and (
            key := self._connection.scalar(
                query.where(_decision.key > after_key), {"experiment_id": self._id}
            )
        ):
            yield (after_key := key)
        yield last_key

    def iter_shown_decisions(self, after_key: int, last_key: int) -> Iterator[ShownDecision]:
        for page in self._iter_pages(_SELECT_SHOWN_RANGE, after_key, last_key):
            yield from starmap(ShownDecision, page)

    def iter_placed_decisions(
        self, after_key: int, last_key: int, *, is_ranked: bool
    ) -> Iterator[PlacedDecision]:
        """With `is_ranked`, yield only the decisions of rankings."""
        for page in self._iter_pages(_SELECT_PLACED[is_ranked], after_key, last_key):
            yield from starmap(PlacedDecision, page)

    def iter_change_pages(self, after: int, last: int, *, is_ranked: bool) -> Iterator[list[DecisionChange]]:
        """Yield the objective's changes in a range of sequence numbers; with `is_ranked`, only rankings'."""
        for page in self._iter_pages(_SELECT_CHANGES[is_ranked], after, last):
            yield list(starmap(DecisionChange, page))

    def _find_earlier_decision(self, last_key: int, offset: int) -> Any:
        query = self._select_latest(last_key, *_decision["key", "number", "ranking", "slot_count"])
        return self._connection.execute(query.offset(offset).limit(1), {"experiment_id": self._id}).first()

    def _select_latest(self, last_key: int, *columns: Expression) -> sa.Select[*tuple[Any, ...]]:
        query = sa.select(*columns).where(is_in_experiment(decisions), _decision.key <= last_key)
        return query.order_by(_decision.key.desc())

    def _iter_pages(self, query: CompiledQuery, after: int, last: int) -> Iterator[list[Any]]:
        while after < last:
            rows = query.fetch_rows(
                self._connection, {"experiment_id": self._id, "after": after, "last": last}
            )
            yield rows
            after = rows[-1][0] if len(rows) == _PAGE_ROWS else last
