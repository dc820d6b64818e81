"""Undoes an import: each of its decisions gets the outcome that its other events alone would have given."""

from collections import Counter, defaultdict

from kuji.errors import ConflictError, NotFoundError
from kuji.experiments.chunks import iter_chunks
from kuji.experiments.commands.feedback import OutcomeEditor, add_tallies
from kuji.experiments.commands.outcomes import NO_OUTCOME, OutcomeAccumulator
from kuji.experiments.db.records import ACTIVE, FeedbackStatus, ImportRecord, Outcome
from kuji.experiments.store import ExperimentStore
from kuji.experiments.transaction import Transaction
from kuji.forks import check_polars_usable

type _TallyDeltas = dict[int | None, Counter[FeedbackStatus]]  # by import id, or None for other events


def undo_import(store: ExperimentStore, import_id: int | None) -> ImportRecord:
    """Undo the import `import_id`, by default the latest that is not undone, and return its record.

    The undo is one transaction, and projections follow it as they follow any correction. They are then
    rebuilt, because a regression applies corrections only approximately.
    """
    check_polars_usable("undo_import")
    with store.begin_write(is_bulk=True) as transaction:
        imports = transaction.repository.imports
        records = {record.id: record for record in imports.read_records()}
        record = _select_record(records, import_id)
        deltas: _TallyDeltas = defaultdict(Counter)
        # The objective comes first, because it restores the statuses of cancelled decisions.
        metrics = [None, *transaction.settings.metrics] if record.kind == "cancel" else [record.metric]
        for keys in iter_chunks(sorted(set(imports.void_events(record)))):
            for metric in metrics:
                _recompute_outcomes(transaction.select_metric(metric), keys, deltas)
        view = transaction.select_metric(record.metric)
        for keys in iter_chunks(imports.read_zero_keys(record)):
            zeros = (each for each in view.repository.find_decisions(keys) if each.reward == 0)
            _recompute_outcomes(view, [decision.key for decision in zeros], deltas)
        for other_id, status_counts in deltas.items():
            add_tallies(transaction.head, status_counts)
            if other_id is not None:
                add_tallies(records[other_id], status_counts)
                imports.update_record(records[other_id])
        add_tallies(
            transaction.head, Counter({status: -count for status, count in record.get_tallies().items()})
        )
        record.undone_at = transaction.now
        imports.update_record(record)
        store.apply_guardrails(transaction, transaction.experiment_state.without_stops(metrics))
    store.replace_snapshots(rebuild=True)
    return record


def _select_record(records: dict[int, ImportRecord], import_id: int | None) -> ImportRecord:
    if import_id is None:
        import_id = max((record.id for record in records.values() if record.undone_at is None), default=None)
        if import_id is None:
            raise NotFoundError("there is no import to undo")
    if import_id not in records:
        known_ids = f"the ids are 1 to {len(records)}" if records else "there are none"
        raise NotFoundError(f"there is no import {import_id}: {known_ids}")
    if records[import_id].undone_at is not None:
        raise ConflictError(f"import {import_id} is already undone: to redo it, import its file again")
    return records[import_id]


def _recompute_outcomes(transaction: Transaction, keys: list[int], deltas: _TallyDeltas) -> None:
    """Replay the decisions' remaining events, and add the changes in their statuses to `deltas`."""
    decisions = [
        decision for decision in transaction.repository.find_decisions(keys) if not decision.is_erased
    ]
    editor, events_by_key, updated_events = OutcomeEditor(transaction), defaultdict(list), []
    for event in transaction.repository.find_events(decision.key for decision in decisions):
        events_by_key[event.decision_key].append(event)
    for decision in decisions:
        deadline = transaction.get_deadline(decision)
        accumulator = OutcomeAccumulator(NO_OUTCOME, [], deadline, transaction.is_binary)
        for event in events_by_key.get(decision.key, ()):
            if (status := accumulator.apply_event(event)) != event.status:
                deltas[event.import_id][status] += 1
                deltas[event.import_id][event.status or status] -= 1
                event.status = status
                updated_events.append(event)
        if decision.reward == 0 and decision.status == ACTIVE and accumulator.outcome is NO_OUTCOME:
            editor.outcomes_by_key[decision.key] = NO_OUTCOME  # it affects no projection
        elif accumulator.outcome != Outcome(decision.status, decision.reward, decision.late_reward):
            editor.log_change("undo", decision.key, decision, accumulator.outcome)
    editor.write_changes()
    transaction.repository.update_event_statuses(updated_events)
