"""The short path for commands of one decision each. It stores what `execute_decisions` would for each alone.

Spread over many experiments, a group commit has about one request for each, so the fixed cost of a batch's
arrays would dominate.
"""

import numpy as np

from kuji.errors import KujiError
from kuji.experiments.commands.decision_log import (
    append_choices,
    find_sticky_choices,
    get_next_keys,
    get_seed,
)
from kuji.experiments.commands.messages import DecisionBatch, DecisionCommand, compute_checksum
from kuji.experiments.db.records import StoredDecision, StoredRequest
from kuji.experiments.ids import encode_id
from kuji.experiments.projections.replica import Replica
from kuji.experiments.transaction import Transaction

_MAX_COMMAND_COUNT = 12  # a batch is faster for more
_FIRST_ROW = range(1)


def try_single_decisions(
    transaction: Transaction, replica: Replica, commands: list[DecisionCommand]
) -> list[DecisionBatch | KujiError] | None:
    """Return each command's result or error, or do nothing if they need `execute_decisions`."""
    state = transaction.experiment_state
    if len(commands) > _MAX_COMMAND_COUNT or state.phase == "paused" or state.active_holdout:
        return None
    units, digests = [], []
    for command in commands:
        if len(command.units) != 1 or command.wave_size or command.has_items:
            return None
        if command.units[0] is not None:
            units.append(command.units[0])
        if command.request_digest:
            digests.append(command.request_digest)
    if len(commands) > 1 and (len(set(units)) < len(units) or len(set(digests)) < len(digests)):
        return None
    if digests and transaction.repository.find_requests(digests):
        return None
    by_unit = {each.unit: each for each in find_sticky_choices(transaction, units)}
    results: list[DecisionBatch | KujiError] = []
    for command in commands:
        try:
            results.append(_execute_command(transaction, replica, command, by_unit.get(command.units[0])))
        except KujiError as error:
            results.append(error)
    return results


def _execute_command(
    transaction: Transaction, replica: Replica, command: DecisionCommand, stored: StoredDecision | None
) -> DecisionBatch:
    replica.set_eligible(command.eligible[0])
    if stored and replica.runtime.is_allowed[stored.arm]:
        key, arm, probability, new_count = stored.key, stored.arm, stored.probability, 0
    else:
        (key, arm, probability), new_count = _sample_and_store(transaction, replica, command), 1
    if digest := command.request_digest:
        request = StoredRequest(
            digest, compute_checksum(command), _FIRST_ROW, np.array([key]), key if new_count else None
        )
        transaction.repository.append_requests([request])
    ids = [encode_id(key, transaction.salt)]
    return DecisionBatch(_FIRST_ROW, ids, [arm], [probability], transaction.experiment_state, new_count)


def _sample_and_store(
    transaction: Transaction, replica: Replica, command: DecisionCommand
) -> tuple[int, int, float]:
    """Return the new decision's key, arm and probability."""
    replica.set_seed(get_seed(transaction), transaction.head.decision_count)
    [key] = keys = get_next_keys(transaction, transaction.head.last_key, 1)
    sampled = replica.sample_decision(command.contexts[0], key)
    is_finished = transaction.experiment_state.final_arm_index is not None
    append_choices(
        transaction,
        keys,
        units=command.units,
        contexts=command.contexts,
        arms=(sampled.arm,),
        probabilities=(sampled.probability,),
        is_eligible=sampled.is_eligible,
        distributions=replica.distribution_packer.pack_distribution(
            key, None if is_finished else sampled.distribution
        ),
    )
    return key, sampled.arm, sampled.probability
