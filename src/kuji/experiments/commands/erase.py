"""Erases units from the log, the projections and the database file."""

from kuji.experiments.commands.feedback import OutcomeEditor
from kuji.experiments.commands.unmatched_events import erase_unmatched_events
from kuji.experiments.db.records import ERASED, Outcome
from kuji.experiments.store import ExperimentStore
from kuji.experiments.transaction import Transaction
from kuji.forks import check_polars_usable


def erase_units(store: ExperimentStore, units: list[str]) -> int:
    """Return the number of the units' decisions, which still count toward caps.

    The units are redacted in the last transaction, so that an interrupted erasure can be retried.
    """
    check_polars_usable("erase")
    with store.begin_write() as transaction:
        keys = _mark_units_erased(transaction, units)
        had_unmatched_events = erase_unmatched_events(transaction, units)
    if keys:
        has_context = bool(store.settings.fields)  # then the projections retain values, and must be rebuilt
        store.replace_snapshots(rebuild=has_context or store.settings.spec.is_factorized, keys_to_redact=keys)
    store.database.purge_deleted_data(compact=bool(keys) or had_unmatched_events)
    return len(keys)


def _mark_units_erased(transaction: Transaction, units: list[str]) -> list[int]:
    """Remove the outcomes of the units' decisions, and return those decisions' keys."""
    editor, decisions = OutcomeEditor(transaction), transaction.repository.find_unit_decisions(units)
    for decision in decisions:
        if not decision.is_erased:
            editor.log_change("erase", decision.key, decision, Outcome(decision.status | ERASED, None, None))
    editor.write_changes()
    return [decision.key for decision in decisions]
