"""`Bandit`: decisions and learning, in memory."""

import math
import os
import secrets
import threading
from collections.abc import Iterable, Mapping
from itertools import compress, starmap
from pathlib import Path
from typing import Annotated, Any, Self, Unpack

import msgspec
import numpy as np
from msgspec import Meta
lazy import polars as pl

from kuji.bandit import forks
from kuji.bandit.rewards import invert_rewards, read_reward
from kuji.bandit.runtime import BanditRuntime
from kuji.bandit.serialization import deserialize_runtime, serialize_runtime
from kuji.bandit.tracking import MAX_PENDING, CandidateLimit, TrackingRuntime
from kuji.engine.dispatcher import CANCEL, CHOOSE, LEARN, REFUSED
from kuji.errors import KujiError
from kuji.features.attributes import ArmName, read_arm_name
from kuji.features.candidates import Candidates, CandidatesLike
from kuji.files import write_atomically
from kuji.policies import Policy, parse_policy
from kuji.spec import ArmsLike, Cap, ContextLike, SchemaLike, Spec, is_new_arm, read_arm
from kuji.validation import Seed, convert_value
lazy from kuji.bandit.batches import (
    choose_for_encoded_rows,
    choose_for_rows,
    learn_table,
    reject_read_options,
)
lazy from kuji.tables import ReadOptions, TableLike
lazy from kuji.tables.outcomes.options import ColumnChoice, OutcomeOptions, format_keyword

type Eligible = Iterable[ArmName] | None
_BUILTIN_NUMBER_TYPES = frozenset([bool, int, float])
_BINARY_REWARDS = frozenset([0, 1])


class Decision(msgspec.Struct, frozen=True, gc=False):
    """The arm that was chosen for one request.

    Attributes:
        id: The key under which its reward is reported: an integer from a `Bandit`, text from an `Experiment`.
        arm: The arm's name.
        probability: The propensity with which the arm was drawn, after eligibility, caps and the floor.
            It is None for a bandit with `probabilities=False`.
    """

    id: Any
    arm: Any
    probability: float | None


class Bandit:
    """Chooses among arms and learns from the outcomes. Safe to share between threads.

    >>> bandit = Bandit(["a", "b", "c"], seed=1)
    >>> decision = bandit.choose()
    >>> bandit.learn(decision, 1)

    Args:
        arms: The arms' names, all text or all integers, or a mapping from each name to its attributes.
            Without it, each request gives its own `candidates`.
        attributes: A mapping from each of the candidates' attributes to `str` (a category), `float` (a
            number) or a vector's length.
        context: Such a mapping for the context's fields, or if the context is one vector, its length.
        reward: "binary" for rewards of 0 or 1, or "amount".
        minimize: Whether a lower reward is better, as for bounces or costs.
        policy: A `Policy`, or its text form, such as "thompson:floor=0.05".
        caps: The maximum number of decisions for some arms. Pending decisions count; cancelled ones do not.
        terms: A regression's exact features, such as ["campaign", "audience:design"].
        seed: With the same seed and calls, the decisions and their ids are the same.
        probabilities: Whether decisions report their probability. False is faster for some policies.

    Raises:
        KujiError: An argument is invalid, or the policy does not support it. Every method raises it for
            invalid input too, and then changes nothing.
    """

    def __init__(
        self,
        arms: ArmsLike | None = None,
        *,
        attributes: SchemaLike | None = None,
        context: ContextLike = None,
        reward: str = "binary",
        minimize: bool = False,
        policy: str | Policy = "auto",
        caps: Mapping[Any, int] | None = None,
        terms: Iterable[str] | None = None,
        seed: int | None = None,
        probabilities: bool = True,
    ) -> None:
        spec = Spec.create(
            arms,
            attributes=attributes,
            context=context,
            reward=reward,
            policy=policy,
            caps=caps,
            terms=terms,
            minimize=minimize,
        )
        seed = convert_value(seed, Seed | None, "seed")
        runtime = TrackingRuntime(
            spec, computes_probabilities=convert_value(probabilities, bool, "probabilities")
        )
        runtime.set_seed(seed)
        self._attach_runtime(runtime, seed is not None)

    def _attach_runtime(self, runtime: TrackingRuntime, is_seeded: bool) -> None:
        self._runtime, self._is_seeded, self._lock = runtime, is_seeded, threading.RLock()
        # Copies of what `choose` and `learn` read, to save attribute lookups.
        self._dispatch, self._arm_names = runtime.dispatch, runtime.arm_names
        self._has_context, self._is_binary = bool(runtime.spec.context), runtime.spec.is_binary
        self._has_probabilities, self._minimize = runtime.computes_probabilities, runtime.spec.minimize
        self._has_candidates, self._shown = runtime.spec.has_candidates, runtime.shown
        forks.register_runtime(runtime, self._lock, is_seeded)

    def choose(
        self, context: Any = None, eligible: Eligible = None, candidates: CandidatesLike | None = None
    ) -> Decision:
        """Draw an arm. The decision is pending until it is learned, cancelled or expired.

        Args:
            context: A dict with a value for each declared field, None where it is missing, or a vector.
            eligible: The arms that may be chosen. By default, all live arms below their caps.
            candidates: For a bandit without declared arms, a mapping from each item's id to its attributes,
                or if it has no attributes, a list of ids.

        Returns:
            The decision, with its id, arm and probability.

        Raises:
            ConflictError: No arm is eligible.
            KujiError: The context or a candidate is invalid, or `eligible` names an unknown arm.
        """
        with self._lock:
            runtime = self._runtime
            if candidates is not None or self._has_candidates:
                items = self._set_arms(eligible, candidates)
                assert items is not None
                runtime.contexts.set_context(context)
                return self._create_decision(*runtime.choose_candidate(items))
            if eligible is not None or runtime.eligible_names is not None:
                runtime.set_eligible(eligible)
            if context is not None or self._has_context:
                runtime.contexts.set_context(context)
            arm, decision_id, probability = self._dispatch(CHOOSE, 0, 0.0)
            if arm == REFUSED:
                runtime.reserve_decisions(1)
                arm, decision_id, probability = self._dispatch(CHOOSE, 0, 0.0)
        return Decision(decision_id, self._arm_names[arm], probability if self._has_probabilities else None)

    def learn(self, decision: Decision | int, reward: float) -> None:
        """Learn a decision's outcome, once. Learn the zeros too, or `expire` them.

        Args:
            decision: A pending decision, or its id.
            reward: 0 or 1, or any finite number for a bandit with `reward="amount"`.

        Raises:
            KujiError: The decision is not pending, or the reward is invalid.
        """
        if type(reward) not in _BUILTIN_NUMBER_TYPES or reward not in _BINARY_REWARDS:
            reward = read_reward(reward, self._is_binary)
        decision_id = decision.id if type(decision) is Decision else _read_id(decision)
        with self._lock:
            if self._shown and decision_id in self._shown:
                self._runtime.settle_shown(decision_id, float(reward))
                return
            if self._minimize:
                reward = invert_rewards(reward, self._is_binary)
            if status := self._dispatch(LEARN, decision_id, reward)[0]:
                if status == REFUSED:
                    raise _build_not_pending_error(decision_id)
                self._runtime.ensure_history_capacity(1)

    def cancel(self, decision: Decision | int) -> None:
        """Discard a decision that was never shown. It no longer counts toward its arm's cap.

        Args:
            decision: A pending decision, or its id.

        Raises:
            KujiError: The decision is not pending.
        """
        decision_id = _read_id(decision)
        with self._lock:
            if decision_id in self._shown:
                self._runtime.settle_shown(decision_id, None)
            elif self._dispatch(CANCEL, decision_id, 0.0)[0] == REFUSED:
                raise _build_not_pending_error(decision_id)

    def expire(self) -> int:
        """Learn a reward of 0 for every pending decision, and return their number."""
        with self._lock:
            entries = self._runtime.list_pending_entries()
            self._runtime.settle_entries(entries, np.zeros(len(entries)))
        return len(entries)

    def rank(
        self,
        count: int,
        context: Any = None,
        eligible: Eligible = None,
        candidates: CandidatesLike | None = None,
    ) -> list[Decision]:
        """Fill the slots of a page or a list with distinct arms, each as its own decision.

        The bandit learns how much each slot is seen, and credits each outcome accordingly.

        Args:
            count: The number of slots.
            context: As for `choose`.
            eligible: As for `choose`.
            candidates: As for `choose`.

        Returns:
            A decision for each slot, in order. The most seen slot is filled first and has the lowest id, and
            each probability is conditional on the slots that were filled before.

        Raises:
            KujiError: Fewer than `count` arms are eligible, or an argument is invalid.
        """
        if type(count) is not int or count < 1:
            count = convert_value(count, Annotated[int, Meta(ge=1)], "count")
        with self._lock:
            runtime, items = self._runtime, self._set_arms(eligible, candidates)
            runtime.check_slot_count(count)
            runtime.reserve_decisions(count)
            runtime.contexts.set_context(context)
            return list(starmap(self._create_decision, runtime.choose_ranking(count, items)))

    def choose_many(
        self,
        contexts: TableLike | np.ndarray | int,
        context: Any = None,
        eligible: Eligible = None,
        candidates: CandidatesLike | None = None,
        **read_options: Unpack[ReadOptions],
    ) -> pl.DataFrame:
        """Make a batch of decisions: all of them, or none.

        Args:
            contexts: A table or a matrix with a context in each row, or a number of decisions.
            context: With a number of decisions, the context that they share.
            eligible: As for `choose`, for every row.
            candidates: Likewise.
            read_options: The options of `read_table`, such as `where` and `encoding`.

        Returns:
            A frame with the columns `id`, `arm` and `probability`, in the order of the rows.

        Raises:
            ConflictError: The eligible arms' caps allow fewer decisions.
            KujiError: A row or an argument is invalid.
        """
        with self._lock:
            runtime = self._runtime
            if isinstance(contexts, int | float | np.number):
                reject_read_options(read_options)
                count_type = Annotated[int, Meta(ge=0, le=MAX_PENDING)]
                count = convert_value(contexts, count_type, "the number of decisions")
                items = self._prepare_decisions(context, eligible, candidates, count)
                return choose_for_encoded_rows(runtime, np.tile(runtime.contexts.row, (count, 1)), items)
            if context is not None:
                raise KujiError("give a table of contexts, or a number and one context, not both")
            return choose_for_rows(runtime, contexts, self._set_arms(eligible, candidates), **read_options)

    def learn_many(
        self,
        table: TableLike | np.ndarray,
        *,
        arm: str | None = None,
        reward: str | None = None,
        count: ColumnChoice = None,
        unit: ColumnChoice = None,
        cumulative: bool | None = None,
        **read_options: Unpack[ReadOptions],
    ) -> None:
        """Learn a table of outcomes: all of its rows, or none.

        Args:
            table: With the columns `id` and `reward`, it settles pending decisions. With `arm`, `reward` and
                the context fields, it is history, oldest first. With a `count` column, `reward` is the sum
                of that many outcomes, and amounts also need `reward_squares`.
            arm: The column of arm names. By default, each column is found by its usual names.
            reward: The column of rewards or rates or, if the rows are events, the rewarded event.
            count: The column with each row's number of outcomes, or False if each row is one.
            unit: The column of people's ids, each of which counts once, or False to count every row.
            cumulative: Whether the rows are running totals. By default, rows that look so are an error.
            read_options: The options of `read_table`, such as `where` and `encoding`.

        Raises:
            KujiError: The table is unreadable, or a row is invalid. The message names the row.
        """
        options = OutcomeOptions(
            arm=arm,
            reward=reward,
            count=count,
            unit=unit,
            is_cumulative=cumulative,
            format_option=format_keyword,
        )
        with self._lock:
            learn_table(self._runtime, table, options, **read_options)

    def shares(
        self, context: Any = None, eligible: Eligible = None, candidates: CandidatesLike | None = None
    ) -> dict[Any, float]:
        """Return each live arm's probability of being chosen now, by name.

        The arguments and errors are those of `choose`.
        """
        with self._lock:
            self._prepare_decisions(context, eligible, candidates, 0)
            return self._runtime.compute_probabilities()

    def estimates(self, context: Any = None, candidates: CandidatesLike | None = None) -> pl.DataFrame:
        """Return the model's estimates for a context, without exploration. They are for the first slot.

        Args:
            context: As for `choose`.
            candidates: As for `choose`.

        Returns:
            A row for each arm: `arm`, its `count` of outcomes, its `mean` reward, and the 95% interval from
            `low` to `high`.

        Raises:
            KujiError: The context or a candidate is invalid.
        """
        with self._lock:
            if candidates is not None or self._has_candidates:
                self._set_arms(None, candidates)
            self._runtime.contexts.set_context(context, remember=False)
            return self._runtime.compute_estimates()

    def add_arm(
        self, name: ArmName, attributes: Mapping[str, Any] | None = None, *, cap: int | None = None
    ) -> None:
        """Add an arm, or restore a retired one with all that was learned about it.

        Args:
            name: The arm's name, of the same type as the others.
            attributes: Its values for the attributes that the other arms have.
            cap: Its maximum number of decisions.

        Raises:
            ConflictError: The arm is live already, or was retired with other attributes.
            KujiError: An argument is invalid, or the model would exceed a size limit.
        """
        arm = read_arm(name, attributes, cap)
        with self._lock:
            runtime = self._runtime
            if self._has_candidates:
                limit = runtime.candidate_limits.get(str(arm.name))
                if attributes or not (limit and limit.is_retired):
                    raise KujiError(f"this bandit has no declared arms: give {name!r} in candidates")
                limit.is_retired, limit.cap = False, limit.cap if arm.cap is None else arm.cap
                return
            known = {each.name: each.attributes for each in (*runtime.spec.arms, *runtime.added_arms)}
            if is_new_arm(arm, known, lambda name: runtime.is_live[runtime.get_arm_index(name)]):
                runtime.add_arms([arm])
            runtime.update_arms(runtime.get_arm_index(arm.name), is_live=True, caps=arm.cap)

    def retire_arm(self, name: ArmName) -> None:
        """Stop choosing the arm `name`. Its pending decisions can still be learned.

        Raises:
            KujiError: There is no such arm.
        """
        with self._lock:
            if self._has_candidates:
                self._get_candidate_limit(name).is_retired = True
            else:
                self._runtime.update_arms(self._runtime.get_arm_index(name), is_live=False)

    def set_cap(self, name: ArmName, cap: int | None) -> None:
        """Set the maximum total number of decisions for the arm `name`. A `cap` of None removes the limit.

        A candidate's decisions are counted from when it first has a cap.

        Raises:
            KujiError: There is no such arm, or `cap` is not a non-negative integer.
        """
        cap = convert_value(cap, Cap | None, "cap")
        with self._lock:
            if self._has_candidates:
                self._get_candidate_limit(name).cap = cap
                return
            self._runtime.update_arms(
                self._runtime.get_arm_index(name), caps=math.inf if cap is None else cap
            )

    @property
    def arms(self) -> list[Any]:
        """The names of the arms that are declared and not retired."""
        with self._lock:
            return list(compress(self._arm_names, self._runtime.is_live))

    @property
    def slot_visibilities(self) -> list[float]:
        """How much each slot of `rank` is seen, relative to the first, as learned so far."""
        with self._lock:
            return self._runtime.slots.visibilities

    @property
    def pending(self) -> int:
        """The number of decisions that await an outcome."""
        return self._runtime.pending_count

    @property
    def policy(self) -> Policy:
        """The policy, with its settings."""
        return parse_policy(self._runtime.spec.policy)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the bandit and its pending decisions to `path`. A crash leaves the old or new file, whole.

        Raises:
            KujiError: The file cannot be written.
        """
        # The lock covers the write, so that an older state never replaces a newer one.
        with self._lock, write_atomically(Path(path)) as file:
            file.write(serialize_runtime(self._runtime, is_seeded=self._is_seeded))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, reseed: bool = False) -> Self:
        """Read a file that `save` wrote.

        Args:
            path: The file.
            reseed: Whether to start a new random stream, as each worker that loads one file should.

        Returns:
            A bandit that continues exactly as the saved one would, unless it is reseeded.

        Raises:
            KujiError: The file is unreadable or damaged, or was saved by a newer kuji.
        """
        try:
            data = Path(path).read_bytes()
        except OSError as error:
            raise KujiError(f"cannot read {path}: {error.strerror}") from None
        runtime, is_seeded = deserialize_runtime(data, TrackingRuntime, str(path))
        if reseed:
            runtime.set_seed(None)
        elif not is_seeded:  # rewards may still arrive for decisions made since the save
            runtime.skip_ids(secrets.randbits(64))
        bandit = cls.__new__(cls)
        bandit._attach_runtime(runtime, is_seeded and not reseed)
        return bandit

    def __getstate__(self) -> bytes:
        with self._lock:
            return serialize_runtime(self._runtime, is_seeded=self._is_seeded)

    def __setstate__(self, data: bytes) -> None:
        self._attach_runtime(*_copy_from_archive(data))

    def __repr__(self) -> str:
        arms = "candidates" if self._has_candidates else f"{len(self.arms):,} arms"
        return f"<Bandit {self._runtime.spec.policy}: {arms}, {self.pending:,} pending>"

    def _create_decision(self, decision_id: int, arm: ArmName, probability: float) -> Decision:
        return Decision(decision_id, arm, probability if self._has_probabilities else None)

    def _set_arms(self, eligible: Eligible, candidates: CandidatesLike | None) -> Candidates | None:
        """Set the arms of the next decisions. Return the validated candidates, if the bandit takes any."""
        runtime = self._runtime
        if self._has_candidates:
            items = runtime.candidate_reader.read_candidates(candidates)
            runtime.set_capped_candidates(items, eligible)
            return items
        if candidates is not None:
            raise KujiError(
                "this bandit has declared arms, so it takes no candidates: name some in eligible, or create "
                "it without arms"
            )
        runtime.set_eligible(eligible)
        return None

    def _prepare_decisions(
        self, context: Any, eligible: Eligible, candidates: CandidatesLike | None, count: int
    ) -> Candidates | None:
        items = self._set_arms(eligible, candidates)
        self._runtime.reserve_decisions(count)
        self._runtime.contexts.set_context(context, remember=count > 0)
        return items

    def _get_candidate_limit(self, name: ArmName) -> CandidateLimit:
        return self._runtime.ensure_candidate_limit(read_arm_name(name))


def copy_runtime(bandit: Bandit) -> BanditRuntime:
    """Return a copy of a bandit's runtime, which the caller may change."""
    return _copy_from_archive(bandit.__getstate__())[0]


def _copy_from_archive(data: bytes) -> tuple[TrackingRuntime, bool]:
    runtime, is_seeded = deserialize_runtime(data, TrackingRuntime, "the copy")
    if not is_seeded:  # as after a fork
        runtime.set_seed(None)
    return runtime, is_seeded


def _read_id(decision: Any) -> int:
    decision_id = decision.id if isinstance(decision, Decision) else decision
    if (
        isinstance(decision_id, str)
        and decision_id.isascii()
        and decision_id.isdigit()
        and len(decision_id) < 20
    ):
        decision_id = int(decision_id)  # as from a URL
    if isinstance(decision_id, bool) or not isinstance(decision_id, int | np.integer):
        raise KujiError(f"decision must be what choose returned, or its id, not {decision!r}")
    if not 0 <= decision_id < 2**63:
        raise _build_not_pending_error(int(decision_id))
    return int(decision_id)


def _build_not_pending_error(decision_id: int) -> KujiError:
    return KujiError(
        f"decision {decision_id} is not pending: it was already learned, cancelled or expired, or never made"
    )
