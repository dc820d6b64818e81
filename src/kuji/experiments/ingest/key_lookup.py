"""Looks up units and decision ids in the log, to identify a table's columns and to explain unknown rows."""

from collections.abc import Iterable, Sequence

from kuji.experiments.chunks import iter_chunks
from kuji.experiments.ids import INVALID_KEY, decode_ids
from kuji.experiments.store import ExperimentStore

_MAX_SEARCHED_DECISIONS = 1_000_000
_MAX_SEARCHED_UNITS = 1_000
_STRIPPED_PREFIX_CHARACTERS = "0+"  # a spreadsheet removes these from the start of a number


def find_valid_ids(store: ExperimentStore, values: Iterable[str | None]) -> set[str]:
    """Return the values that are decision ids of this experiment."""
    ids = list(filter(None, values))
    keys = decode_ids(ids, store.record.salt)
    return {decision_id for decision_id, key in zip(ids, keys, strict=True) if key != INVALID_KEY}


def find_known_units(store: ExperimentStore, units: Sequence[str]) -> set[str]:
    """Return the units that have a decision, whatever its status."""
    with store.begin_read() as transaction:
        return {
            str(decision.unit)
            for chunk in iter_chunks(units)
            for decision in transaction.repository.find_latest_decisions(chunk)
        }


def find_similar_units(store: ExperimentStore, unknown_units: Sequence[str]) -> dict[str, str]:
    """Map unknown units to recent ones that differ only in letter case, leading zeros or a leading +."""
    if not unknown_units:
        return {}
    by_normalized = {_normalize_unit(unit): unit for unit in unknown_units[:_MAX_SEARCHED_UNITS]}
    with store.begin_read() as transaction:
        matches = transaction.repository.search_recent_units(
            by_normalized, _STRIPPED_PREFIX_CHARACTERS, _MAX_SEARCHED_DECISIONS
        )
    return {
        by_normalized[normalized]: unit
        for unit in matches
        if (normalized := _normalize_unit(unit)) in by_normalized  # SQL's lower case may differ from Python's
    }


def _normalize_unit(unit: str) -> str:
    return unit.lower().lstrip(_STRIPPED_PREFIX_CHARACTERS)
