"""Executes decision commands within a transaction: repeated requests, waves and the isolation of errors."""

from collections.abc import Sequence

import msgspec
import numpy as np

from kuji.errors import ConflictError, KujiError, PausedError
from kuji.experiments.chunks import iter_chunks
from kuji.experiments.commands.abandon import TOMBSTONE_CHECKSUM
from kuji.experiments.commands.decision_log import find_unexpired_decisions, get_seed
from kuji.experiments.commands.messages import DecisionBatch, DecisionCommand, compute_checksum
from kuji.experiments.commands.ranking_sampler import RankingSampler
from kuji.experiments.commands.sampler import BatchSampler
from kuji.experiments.db.records import StoredRequest
from kuji.experiments.ids import encode_ids
from kuji.experiments.projections.replica import Replica
from kuji.experiments.transaction import Transaction


class _RowSelection(msgspec.Struct):
    """The rows of a command that get decisions."""

    command: DecisionCommand  # with only those rows
    row_indices: list[int] | range  # in the original command, for each decision
    remaining_count: int  # the units that are left for later waves


def execute_decisions(
    transaction: Transaction, replica: Replica, commands: list[DecisionCommand]
) -> list[DecisionBatch | KujiError]:
    """Return each command's result or error. A batch that fails is bisected to isolate the cause."""
    if len(commands) == 1 or _can_share_batch(commands):
        try:
            return list(_execute_batch(transaction, replica, commands))
        except KujiError as error:
            if len(commands) == 1:
                return [error]
    middle = len(commands) // 2
    return [
        *execute_decisions(transaction, replica, commands[:middle]),
        *execute_decisions(transaction, replica, commands[middle:]),
    ]


def _can_share_batch(commands: list[DecisionCommand]) -> bool:
    """A wave or a repeated request key must see the stored results of the commands before it.

    Commands with slots or candidates have a sampler of their own.
    """
    digests = _list_request_digests(commands)
    has_items = commands[0].has_items
    return len(set(digests)) == len(digests) and all(
        command.wave_size is None and command.has_items == has_items for command in commands
    )


def _list_request_digests(commands: list[DecisionCommand]) -> list[str]:
    return [command.request_digest for command in commands if command.request_digest]


def _execute_batch(
    transaction: Transaction, replica: Replica, commands: list[DecisionCommand]
) -> list[DecisionBatch]:
    """Execute all commands, or raise `KujiError` and change nothing."""
    stored_requests = transaction.repository.find_requests(_list_request_digests(commands))
    repeated_results: dict[str | None, DecisionBatch] = {
        command.request_digest: _load_response(transaction, command, stored_requests[command.request_digest])
        for command in commands
        if command.request_digest in stored_requests
    }
    new_commands = [command for command in commands if command.request_digest not in stored_requests]
    if new_commands and transaction.experiment_state.phase == "paused":
        raise PausedError("the experiment is paused: resume it to get decisions")
    new_results = iter(_execute_new_commands(transaction, replica, new_commands))
    return [repeated_results.get(command.request_digest) or next(new_results) for command in commands]


def _execute_new_commands(
    transaction: Transaction, replica: Replica, commands: list[DecisionCommand]
) -> list[DecisionBatch]:
    selections = [_select_rows(transaction, command) for command in commands]
    selected_commands = [selection.command for selection in selections]
    sampler = (
        RankingSampler(transaction, replica, selected_commands)
        if commands and commands[0].has_items
        else BatchSampler(transaction, replica, selected_commands)
    )
    sampler.decide_rows()
    ids, arms = encode_ids(sampler.keys, transaction.salt), sampler.arms.tolist()
    probabilities, is_new = sampler.probabilities.tolist(), sampler.is_new.tolist()
    results, requests, batches, offset = [], [], [], 0
    for command, selection in zip(commands, selections, strict=True):
        rows = slice(offset, offset + len(selection.row_indices))
        offset = rows.stop
        result = DecisionBatch(
            row_indices=selection.row_indices,
            ids=ids[rows],
            arms=arms[rows],
            probabilities=probabilities[rows],
            experiment_state=transaction.experiment_state,
            new_count=sum(is_new[rows]),
            remaining_count=selection.remaining_count,
        )
        results.append(result)
        first_key = int(sampler.keys[rows][sampler.is_new[rows]].min()) if result.new_count else None
        if first_key and result.new_count > 1 and command.slot_count is None:
            batches.append(range(first_key, first_key + result.new_count))
        if digest := command.request_digest:
            requests.append(
                StoredRequest(
                    digest, compute_checksum(command), selection.row_indices, sampler.keys[rows], first_key
                )
            )
    transaction.repository.append_requests(requests)
    transaction.repository.append_batches(batches)
    return results


def _load_response(
    transaction: Transaction, command: DecisionCommand, request: StoredRequest
) -> DecisionBatch:
    if request.checksum == TOMBSTONE_CHECKSUM:
        raise ConflictError("the request with this key was cancelled")
    if request.checksum != compute_checksum(command):
        raise ConflictError("this request key was used before, for another request")
    arms: list[int] = []
    probabilities = []
    for keys in iter_chunks(request.decision_keys.tolist()):
        decisions = {decision.key: decision for decision in transaction.repository.find_decisions(keys)}
        if command.candidates is None:
            arms += [decisions[key].arm for key in keys]
        else:
            names = transaction.find_arm_names(decisions.values())
            for row, key in zip(request.row_indices[len(arms) :], keys, strict=False):
                arms.append(list(map(str, command.candidates[row].names)).index(names[key]))
        probabilities += [decisions[key].probability for key in keys]
    return DecisionBatch(
        row_indices=request.row_indices,
        ids=encode_ids(request.decision_keys, transaction.salt),
        arms=arms,
        probabilities=probabilities,
        experiment_state=transaction.experiment_state,
        new_count=0,
        is_repeated=True,
    )


def _select_rows(transaction: Transaction, command: DecisionCommand) -> _RowSelection:
    """Select all rows, or for a wave, a random sample of the units that have no decision."""
    if command.slot_count is not None:
        row_indices = [row for row in range(len(command.units)) for _ in range(command.slot_count)]
        return _RowSelection(command, row_indices, remaining_count=0)
    if command.wave_size is None:
        return _RowSelection(command, range(len(command.units)), remaining_count=0)
    first_row_by_unit = {unit: row for row, unit in reversed(list(enumerate(command.units)))}
    for units in iter_chunks(command.units):
        # A cancelled decision excludes its unit too, since the address may have bounced.
        for decision in find_unexpired_decisions(transaction, units):
            first_row_by_unit.pop(decision.unit, None)
    candidate_rows = np.fromiter(first_row_by_unit.values(), np.int64)
    rng = np.random.default_rng([get_seed(transaction), transaction.head.decision_count])
    rows = np.sort(rng.permutation(candidate_rows)[: command.wave_size]).tolist()
    wave = DecisionCommand(
        _take_rows(command.units, rows),
        _take_rows(command.contexts, rows),
        _take_rows(command.eligible, rows),
        candidates=command.candidates and _take_rows(command.candidates, rows),
    )
    return _RowSelection(wave, rows, remaining_count=len(candidate_rows) - len(rows))


def _take_rows[T](column: Sequence[T], rows: list[int]) -> list[T]:
    return [column[row] for row in rows]
